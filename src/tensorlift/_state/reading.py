"""`Reading`: the tensors that one load of a state fills, in two runs.

The first fills the new tensors, so all that can be wrong with those shows before anything is
overwritten. The second fills the caller's own. Every rank of a distributed load makes both.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import pairwise

from tensorlift._frameworks import Device, Tensor, is_instance
from tensorlift._load.checkpoint import Checkpoint
from tensorlift._load.deltas.versions import remember_parts
from tensorlift._load.direct import going_direct
from tensorlift._load.plan import Planner
from tensorlift._load.reads import Into
from tensorlift._progress import Progress, Reporter, progress_bar
from tensorlift._state.stored import StoredDense

# A stored tensor with the contiguous memory that takes its bytes: the owner, device and address.
StraightFill = tuple[StoredDense, Tensor, Device, int]


class Reading:
    def __init__(self, checkpoint: Checkpoint, *, strict: bool, verify: bool | None) -> None:
        self._checkpoint, self._strict, self._verify = checkpoint, strict, verify
        self._report: Reporter = None
        self._done = 0
        self.new: list[StraightFill] = []
        self.shaped: list[
            tuple[StoredDense, Tensor]
        ] = []  # New as well, but strided, cast or sharded.
        self.existing: list[tuple[StoredDense, Tensor]] = []

    @contextmanager
    def showing(self, progress: Progress) -> Iterator[None]:
        total = _nbytes([*self.new, *self.shaped, *self.existing]) if progress else 0
        with progress_bar(progress, "Loading", total) as self._report:
            yield

    def fill_new(self) -> None:
        if self.shaped:
            self._match_and_read([*(it[:2] for it in self.new), *self.shaped])
        else:
            self._read(self.new)

    def fill_existing(self) -> None:
        if (landings := _landings_of(self.existing)) is None:
            return self._match_and_read(self.existing)
        if landings:
            from tensorlift._load.into.torch.targets import mark_changed

            mark_changed([it[1] for it in landings])
        self._read(landings, overwrites=bool(landings))

    def _read(self, landings: Sequence[StraightFill], overwrites: bool = False) -> None:
        """Fills tensors that take their bytes as stored, without `load_into`'s matching."""
        checkpoint, shards = self._checkpoint, self._checkpoint._shards
        planner, holding, position = Planner(checkpoint._io), shards.holding, shards.position
        into = partial(Into, is_blank=not overwrites)
        reads = [
            planner.read(holding[it.name], it.name, device, into=into(tensor, address))
            for it, tensor, device, address in sorted(landings, key=lambda it: position(it[0].name))
        ]
        with going_direct(planner.plan(reads, verify=self._verify)) as plan:
            report = self._reporter(landings)
            run = checkpoint._run(
                planner, plan, report and (lambda done: report(done, plan.nbytes))
            )
            try:
                run.take_all()
            except BaseException as error:
                if overwrites:
                    error.unreliable = sorted(it.name for it in run.unreliable)  # type: ignore[attr-defined]
                    error.add_note("into= is partly loaded. Load another checkpoint into it.")
                raise
        remember_parts(plan)

    def _match_and_read(self, places: Sequence[tuple[StoredDense, Tensor]]) -> None:
        # For each tensor in the files, one of its places. `load_into` finds the others as ties.
        names: dict[str, str] = {}
        for stored, _ in places:
            if stored.own_name == stored.name or stored.name not in names:
                names[stored.name] = stored.own_name
        self._checkpoint.load_into(
            {stored.own_name: tensor for stored, tensor in places},
            select=list(names),
            rename=names,
            strict=self._strict,
            verify=self._verify,
            progress=self._reporter(places) or False,
        )

    def _reporter(self, places: Sequence[Sequence[Tensor]]) -> Callable[[int, int], None] | None:
        """Shows one run as its share of the whole load."""
        if not (report := self._report):
            return None
        start, share = self._done, _nbytes(places)
        self._done += share
        return lambda done, total: report(start + share * done // max(total, 1))


def _nbytes(places: Sequence[Sequence[Tensor]]) -> int:
    return sum(it[0].entry.nbytes for it in places)


def _landings_of(places: Sequence[tuple[StoredDense, Tensor]]) -> list[StraightFill] | None:
    """Where each tensor's bytes go. None if any needs a cast, is strided or overlaps another."""
    if not places:
        return []
    if not is_instance(places[0][1], "torch", "Tensor"):
        return None
    from tensorlift._frameworks import torch as adapter
    from tensorlift._state.tensors import address_to_fill

    found: dict[tuple[int, str], StraightFill] = {}  # A tie on both sides is read once.
    for stored, tensor in places:
        if (address := address_to_fill(tensor, stored.entry)) is None:
            return None
        found[address, stored.name] = stored, tensor, adapter.device_of(tensor), address
    spans = sorted((it[3], it[0].entry.nbytes) for it in found.values() if it[0].entry.nbytes)
    if any(start + size > following for (start, size), (following, _) in pairwise(spans)):
        return None
    return list(found.values())
