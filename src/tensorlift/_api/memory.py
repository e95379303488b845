"""Copies between host tensors and a GPU. To the pump, host memory is one more file."""

from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from tensorlift._frameworks import Device
from tensorlift._pump import IO, Access, Failure, File, Job, Pattern, Stop
from tensorlift._pump.settings import choose_settings, choose_write_settings
from tensorlift._storage.failures import explain


class Row(NamedTuple):
    host: range  # From the first byte on the host to the last.
    on_gpu: range
    pattern: Pattern = ()  # Where the host's bytes have gaps.


class MemoryCopies:
    """A job in one direction. When a method raises, it is closed and nothing is copying."""

    def __init__(self, io: IO, expected_bytes: int, outward: bool = False) -> None:
        """`outward` is from the GPU."""
        if outward:
            settings = choose_write_settings(io, expected_bytes, files=None, gpu=True)
        else:
            settings = choose_settings(io, expected_bytes, gpu=True, from_disk=False)
        self._access = Access.WRITE if outward else Access.BUFFERED
        self._finished = self.pending_bytes = 0
        self.pending: deque[Sequence[Row]] = deque()
        self._job = None
        with self._guarded():
            self._job = Job(settings)

    @property
    def batches(self) -> int:
        """How many were queued."""
        return self._finished + len(self.pending)

    def queue(self, rows: Sequence[Row], owners: Sequence[object], gpu: Device) -> None:
        assert self._job
        base, end = min(row.host.start for row in rows), max(row.host.stop for row in rows)
        table: list[int] = []
        for host, on_gpu, _ in rows:
            table += (host.start - base, len(on_gpu), on_gpu.start, len(on_gpu))
        patterns = {number: row.pattern for number, row in enumerate(rows) if row.pattern}
        file = File.at_address(base, end - base)
        with self._guarded():
            self._job.add(file, table, self._access, owners, gpu.ordinal, gpu.stream(), patterns)
        self.pending.append(rows)
        self.pending_bytes += sum(len(row.on_gpu) for row in rows)

    def wait(self, most_bytes: int = 0, most_batches: int = 0) -> None:
        """Until no more than this is pending."""
        before = self._finished
        while self.pending_bytes > most_bytes or len(self.pending) > most_batches:
            self.pending_bytes -= sum(len(row.on_gpu) for row in self.pending.popleft())
            self._finished += 1
        if self._job and self._finished > before:
            with self._guarded():
                self._job.wait(batches=self._finished)

    def close(self) -> None:
        self.pending.clear()
        self.pending_bytes = 0
        if self._job:
            self._job.close()

    @contextmanager
    def _guarded(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            self.close()
            if isinstance(error, Failure):
                raise explain(Stop(*error.args), "<memory>", "move", "tensors") from None
            raise
