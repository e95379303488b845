"""Running a `LoadPlan`: allocate a step's tensors, give its table to a job, hand them out."""

import math
from collections import deque
from collections.abc import Callable
from typing import Protocol, TypeAlias

from tensorlift._frameworks import Tensor
from tensorlift._load.decode import DecodedCopies
from tensorlift._load.deltas.landing import DerivedCopies
from tensorlift._load.finish import Outputs, allocate
from tensorlift._load.plan import LoadPlan, Step
from tensorlift._load.reads import Read
from tensorlift._load.scratch import ScratchCopies, Slabs
from tensorlift._load.verify import Verifier
from tensorlift._progress import Reporter
from tensorlift._pump import (
    Copy,
    CopyTable,
    closing_on_error,
)

TakeSum: TypeAlias = Callable[[Read, Copy, int], None]  # Is given the checksum of a read's row.


class Run(Protocol):
    """A plan in progress. A distributed load has an implementation of its own."""

    unreliable: set[Read]  # Existing tensors that hold neither their old values nor the new ones.

    def take_all(self) -> list[Tensor]:
        """One complete tensor for each of the plan's reads."""


class Landing(Protocol):
    """One way for the bytes of a step to reach its tensors."""

    def begin(self, step: Step) -> CopyTable | None:
        """Allocates, and returns the step's table. None where an earlier step must end first."""

    def end(self, step: Step, table: CopyTable) -> list[tuple[Read, Tensor]]:
        """Once the table has run, returns the tensors that now have all of their bytes."""


def straight_table(step: Step) -> CopyTable:
    """Allocates the step's tensors, which are the owners of its rows."""
    table = step.new_table()
    for read in step.reads:
        tensor, address, capacity = allocate(read)
        offset, pattern = read.locate()
        table.add(
            offset, read.nbytes, address, capacity, pattern, owner=tensor, tensor_name=read.name
        )
    return table


class StraightCopies:
    """The file's bytes land in the tensors themselves."""

    def __init__(self, outputs: Outputs) -> None:
        self._outputs = outputs

    def begin(self, step: Step) -> CopyTable:
        table = straight_table(step)
        self._outputs.unreliable.update(read for read in step.reads if read.into)
        return table

    def end(self, step: Step, table: CopyTable) -> list[tuple[Read, Tensor]]:
        return [(read, row.owner) for read, row in zip(step.reads, table.rows, strict=True)]


class LoadRun:
    """Keeps a job supplied within the read-ahead, and hands out tensors in the order of the reads.

    One thread at a time may use it. When a method raises, it is closed and nothing is copying.
    """

    def __init__(
        self,
        plan: LoadPlan,
        report: Reporter = None,
        *,
        alone_above: float = math.inf,
        take_sum: TakeSum | None = None,
    ) -> None:
        """A tensor larger than `alone_above` is read only when it is asked for, and by itself.

        `take_sum` is for a caller who checks what the plan does not.
        """
        self._plan, self._report, self._alone_above = plan, report, alone_above
        self._verifier = Verifier(plan) if plan.checksums else None
        self._sum_takers = [take_sum] if take_sum else []
        if self._verifier:
            self._sum_takers.append(self._verifier.add_row)
        self._outputs = Outputs(plan)
        self.unreliable = self._outputs.unreliable

        self._landings: dict[type, Landing] = {StraightCopies: StraightCopies(self._outputs)}
        if plan.slab_bytes:
            slabs = Slabs(plan)
            self._landings[ScratchCopies] = ScratchCopies(self._outputs, slabs)
            self._landings[DecodedCopies] = DecodedCopies(plan, self._outputs, slabs)

        if any(step.reads[0].derived for step in plan.steps):
            self._landings[DerivedCopies] = DerivedCopies(plan, self._outputs, report, _run_whole)

        self._waiting = deque(plan.steps)
        self._running: deque[tuple[Step, CopyTable]] = deque()
        self._ready: deque[tuple[Read, Tensor]] = deque()
        self._ended_steps = 0
        self._ahead_bytes = 0  # Of the tensors that are running or ready.
        self._job = plan.settings.open_job(checksums=bool(self._sum_takers))

    def start(self) -> None:
        """Sets the job going on as much as the read-ahead allows."""
        with closing_on_error(self.close):
            self._begin_steps()
            self._job.start()

    def take(self) -> tuple[str, Tensor] | None:
        """The next tensor with its name, or None after the last."""
        with closing_on_error(self.close):
            while not self._ready and self._advance():
                pass
            self._settle()
            if not self._ready:
                return None
            read, tensor = self._ready.popleft()
            self._ahead_bytes -= read.new_bytes
            if read.new_bytes <= self._alone_above:
                self._begin_steps()
            self._job.start()
            return read.name, tensor

    def take_all(self) -> list[Tensor]:
        tensors: list[Tensor] = []
        try:
            with closing_on_error(self.close):
                while self._advance():
                    self._ahead_bytes -= sum(read.new_bytes for read, _ in self._ready)
                    tensors += (tensor for _, tensor in self._ready)
                    self._ready.clear()
                self._settle()
        except BaseException:
            tensors.clear()
            raise
        self.close()
        return tensors

    def close(self) -> None:
        try:
            self._job.close()
            self._outputs.synchronize()
        finally:
            # A traceback keeps its frames' variables, and with them the device's memory.
            self._waiting.clear()
            self._running.clear()
            self._ready.clear()
            self._landings.clear()

    def _advance(self) -> bool:
        """Completes one step. False where none is left."""
        self._begin_steps(asked=True)
        if not self._running:
            return False
        self._job.wait(self._ended_steps + 1, self._report)
        self._end_step(*self._running.popleft())
        return True

    def _begin_steps(self, asked: bool = False) -> None:
        """`asked` says that the caller is waiting for the next tensor."""
        while self._waiting and self._may_begin(step := self._waiting[0], asked):
            table = self._landing_of(step).begin(step)
            if table is None:
                return
            self._ahead_bytes += step.new_bytes
            self._running.append((self._waiting.popleft(), table))
            self._job.submit(table)

    def _landing_of(self, step: Step) -> Landing:
        if step.reads[0].derived:
            return self._landings[DerivedCopies]
        return self._landings[
            DecodedCopies if step.spans else ScratchCopies if step.pieces else StraightCopies
        ]

    def _may_begin(self, step: Step, asked: bool) -> bool:
        if step.new_bytes > self._alone_above and not asked:
            return False
        if not self._running and step.reads[0].wave:
            self._settle()  # The casts of the wave before may still be writing.
        if self._running and self._running[-1][0].reads[0].wave != step.reads[0].wave:
            return False
        fits = not step.new_bytes or self._ahead_bytes + step.new_bytes <= self._plan.read_ahead
        return fits or not (self._running or self._ready)

    def _end_step(self, step: Step, table: CopyTable) -> None:
        filled = self._landing_of(step).end(step, table)
        for take_sum in self._sum_takers:
            sums = self._job.checksums(self._ended_steps)
            for read, row, checksum in zip(step.reads_by_row, table.rows, sums, strict=True):
                take_sum(read, row, checksum)
        if self._verifier:
            filled = [(read, tensor) for read, tensor in filled if self._verifier.passes(read)]
        self._ended_steps += 1
        step.reads[0].shard.source.check_unchanged()
        self._ready += ((read, self._outputs.finish(read, tensor)) for read, tensor in filled)

    def _settle(self) -> None:
        self._outputs.synchronize()
        if self._verifier:
            self._verifier.raise_if_damaged()


def _run_whole(plan: LoadPlan, report: Reporter) -> None:
    LoadRun(plan, report).take_all()
