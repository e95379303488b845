"""`Feed`: one job for the steps of many small plans, which come as a library asks for tensors."""

from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

from tensorlift._load.plan import Planner, Step
from tensorlift._load.reads import Read
from tensorlift._load.settings import ReadSettings
from tensorlift._load.verify import Verifier
from tensorlift._pump import CopyTable


class Wave(NamedTuple):
    """The plan of some reads."""

    steps: Sequence[Step]
    slab_bytes: int
    verifier: Verifier | None  # It has a read's sums once the read's last step is complete.


class Feed:
    def __init__(self, planner: Planner, settings: ReadSettings) -> None:
        self.planner, self._settings = planner, settings
        self._job = settings.open_job(any(header.checksums for header in settings.access))
        self._running: deque[tuple[Step, CopyTable, Verifier | None]] = deque()
        self._complete = 0

    def plan(self, reads: Sequence[Read]) -> Wave:
        plan = self.planner.plan(reads, settings=self._settings)
        return Wave(plan.steps, plan.slab_bytes, Verifier(plan) if plan.checksums else None)

    def start(self, wave: Wave, step: Step, table: CopyTable) -> int:
        """Returns the step's number."""
        self._job.submit(table)
        self._running.append((step, table, wave.verifier))
        self._job.start()
        return self._complete + len(self._running) - 1

    def wait_for(self, number: int) -> None:
        """And for all steps before it."""
        while self._complete <= number:
            self._job.wait(self._complete + 1)
            step, table, verifier = self._running.popleft()
            if verifier:
                sums = self._job.checksums(self._complete)
                for read, row, checksum in zip(step.reads_by_row, table.rows, sums, strict=True):
                    verifier.add_row(read, row, checksum)
            self._complete += 1
            step.reads[0].shard.source.check_unchanged()

    def close(self) -> None:
        """Abandons what is left. Nothing is still copying when this returns."""
        self._job.close()
        self._running.clear()
