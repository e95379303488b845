"""Checking tensors that the ranks read in pieces, from the sums of those pieces."""

from collections.abc import Mapping
from itertools import chain

from tensorlift._distributed.group import Ranks
from tensorlift._frameworks import Tensor
from tensorlift._load.plan import LoadPlan
from tensorlift._load.reads import Read
from tensorlift._load.run import LoadRun
from tensorlift._load.verify import Verifier
from tensorlift._progress import Reporter
from tensorlift._pump import Copy


def unchecked_parts(plan: LoadPlan) -> dict[Read, int]:
    """The reads that a rank cannot check by itself, each with its tensor's checksum."""
    found = {}
    for read in plan.reads if plan.verify is not False else ():
        is_part = read.nbytes and not read.derived and read not in plan.checksums
        stored = read.shard.header.checksums if is_part else None
        if stored and (checksum := stored.of(read.name)) is not None:
            found[read] = checksum
    return found


class SharedSums:
    """A part is checked where the ranks happen to read all of its tensor. It reads no more."""

    def __init__(self, ranks: Ranks, plan: LoadPlan, parts: Mapping[Read, int]) -> None:
        self._ranks, self._plan, self._parts = ranks, plan, parts
        self._own: list[tuple[str, int, int, int]] = []  # Of the ranges that this rank has read.

    def take(self, read: Read, row: Copy, checksum: int) -> None:
        if not row.pattern:
            self._own.append((read.name, row.offset, row.nbytes, checksum))

    def check(self, whole: Mapping[Read, int]) -> None:
        """Every rank calls it. Unlike a part, each of `whole` is checked whatever that takes."""
        expected = {**self._parts, **whole}
        verifier = Verifier(self._plan._replace(checksums=expected))
        reads = {read.name: read for read in expected}
        # The first sum of a range counts, and ranks may have copies of their own of a file.
        for name, offset, nbytes, checksum in chain(self._own, *self._ranks.gather(self._own)):
            if name in reads:
                verifier.add(reads[name], offset, nbytes, checksum)
        verifier.check(it for it in reads.values() if it in whole or verifier.has_all_of(it))


class SummedRun:
    """The `Run` of a load in which each rank reads for itself, and some take parts."""

    def __init__(
        self, ranks: Ranks, plan: LoadPlan, parts: Mapping[Read, int], report: Reporter
    ) -> None:
        self._sums, self._parts = SharedSums(ranks, plan, parts), parts
        self._run = LoadRun(plan, report, take_sum=self._take_sum)
        self.unreliable = self._run.unreliable

    def take_all(self) -> list[Tensor]:
        tensors = self._run.take_all()
        try:
            self._sums.check({})
        except BaseException:
            tensors.clear()  # A traceback keeps its frames' variables, and with them the memory.
            self.unreliable.update(read for read in self._parts if read.into)
            raise
        return tensors

    def _take_sum(self, read: Read, row: Copy, checksum: int) -> None:
        if read in self._parts:
            self._sums.take(read, row, checksum)
