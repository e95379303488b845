"""Running a `SavePlan`: open the sink, copy the tensors into it, commit."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing
from functools import cached_property

from tensorlift._format.layout import digests_of
from tensorlift._frameworks import Outgoing
from tensorlift._progress import Reporter
from tensorlift._pump import File
from tensorlift._save.copier import Copier
from tensorlift._save.plan import SavePlan
from tensorlift._text import listed, printable
from tensorlift.errors import TransferError


def run_save(
    plan: SavePlan,
    tensors: Mapping[str, Outgoing],
    report: Reporter = None,
    before_commit: Callable[[], None] | None = None,
) -> None:
    with closing(plan.open_sink()) as sink:
        sink.write(TensorContent(plan, tensors, report))
        if before_commit:
            before_commit()
        sink.commit()


class TensorContent:
    """The `Content` of a save, taken from its tensors as a sink asks for it."""

    def __init__(self, plan: SavePlan, tensors: Mapping[str, Outgoing], report: Reporter) -> None:
        self._plan, self._tensors = plan, tensors
        self._writing = Copier(
            plan.io, checksums=plan.checksums, durable=plan.durable, report=report
        )
        self._streaming = Copier(plan.io, checksums=plan.checksums, report=report)

    def write_into(self, files: Sequence[File]) -> None:
        self._writing.fill(files, self._plan.layouts, self._tensors)

    def parts(self, number: int) -> Iterator[bytes]:
        layout, name = self._plan.layouts[number], self._plan.destination.name
        sums, digests = self._sums_and_digests
        yield layout.header(sums, digests)
        yield from self._streaming.windows(name, layout, self._tensors)
        found = self._streaming.checksums
        if changed := [it for it in layout.entries if it in sums and found[it] != sums[it]]:
            raise TransferError(
                f"{printable(name)}: {listed(changed)} changed during the save, so the file would "
                "not match its checksums. Leave the tensors alone until the save returns."
            )

    @cached_property
    def _sums_and_digests(self) -> tuple[dict[str, int], list[str]]:
        """They stand before the data, and neither a bucket nor every file object can seek back."""
        plan, summing = self._plan, Copier(self._plan.io, checksums=True)
        for layout in plan.layouts if plan.checksums else ():
            for _ in summing.windows(plan.destination.name, layout, self._tensors):
                pass
        return summing.checksums, digests_of(plan.layouts, summing.checksums)
