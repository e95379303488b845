"""`Job`, the protocol for running tables of copies, and its simplest implementation."""

from collections import deque
from typing import Protocol, cast

from tensorlift._progress import Reporter
from tensorlift._pump.backend import crc32c
from tensorlift._pump.native import File
from tensorlift._pump.table import CopyTable


class Job(Protocol):
    """Runs one call's tables. It raises tensorlift's public errors, and must then be closed."""

    def submit(self, table: CopyTable) -> None:
        """Queues a table without waiting. Tables are numbered from 0."""

    def start(self) -> None:
        """Starts those tables that would otherwise wait for the next `wait`."""

    def wait(self, count: int | None = None, report: Reporter = None) -> None:
        """Returns when the first `count` tables are complete, or by default all of them."""

    def checksums(self, number: int) -> list[int]:
        """The CRC32C of each row of a complete table, for a job that was opened to sum them."""

    def close(self) -> None:
        """Abandons what is left. Nothing is still copying when this returns."""


class InlineJob:
    """Reads into host buffers on the calling thread, for `IO(pump=False)`."""

    def __init__(self, checksums: bool) -> None:
        self._summing = checksums
        self._pending: deque[CopyTable] = deque()
        self._checksums: list[list[int]] = []  # Of each complete table.
        self._done_bytes = 0

    def submit(self, table: CopyTable) -> None:
        self._pending.append(table)

    def start(self) -> None:
        """Nothing runs in the background."""

    def wait(self, count: int | None = None, report: Reporter = None) -> None:
        while self._pending and (count is None or len(self._checksums) < count):
            self._checksums.append(self._read(self._pending.popleft()))
            if report:
                report(self._done_bytes)

    def checksums(self, number: int) -> list[int]:
        return self._checksums[number]

    def close(self) -> None:
        self._pending.clear()

    def _read(self, table: CopyTable) -> list[int]:
        checksums = []
        for row in table.rows:
            target = memoryview(row.owner)[row.start : row.start + row.nbytes]
            cast(File, table.file).read_into(row.offset, target, row.pattern, row.tensor_name)
            checksums += [crc32c(target)] if self._summing else []
            self._done_bytes += row.nbytes
        return checksums
