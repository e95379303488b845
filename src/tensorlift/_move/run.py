"""Running copies between host tensors and a GPU. To the pump, host memory is one more file."""

from collections import deque
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from tensorlift._frameworks import Device, Tensor
from tensorlift._pump import IO, Access, CopyTable, File, Pattern, closing_on_error, open_pump_job
from tensorlift._pump.settings import choose_settings, choose_write_settings


class Move(NamedTuple):
    host: range  # From the first byte on the host to the last.
    on_gpu: range
    owners: tuple[Tensor, Tensor]  # On the GPU, and on the host.
    pattern: Pattern = ()  # Where the host's bytes have gaps.


class MoveRun:
    """A job in one direction. When a method raises, it is closed and nothing is copying."""

    def __init__(
        self, io: IO, expected_bytes: int, gpus: Iterable[Device], to_host: bool = False
    ) -> None:
        streams = [gpu.gpu_stream() for gpu in gpus]
        if to_host:
            settings = choose_write_settings(io, expected_bytes, streams, files=None)
        else:
            settings = choose_settings(io, expected_bytes, streams)
        self._access = Access.WRITE if to_host else Access.READ
        self._finished = self.pending_bytes = 0
        self._pending: deque[int] = deque()  # Each table's bytes.
        self._job = open_pump_job(settings)

    @property
    def submitted(self) -> int:
        return self._finished + len(self._pending)

    def submit(self, moves: Sequence[Move], gpu: Device) -> None:
        base, end = min(it.host.start for it in moves), max(it.host.stop for it in moves)
        file = File.at_address("<memory>", base, end - base)
        table = CopyTable("move", file, self._access, gpu.gpu_stream())
        for host, on_gpu, owners, pattern in moves:
            size = len(on_gpu)
            table.add(host.start - base, size, on_gpu.start, size, pattern, owner=owners)
        with closing_on_error(self.close):
            self._job.submit(table)
        self._pending.append(table.nbytes)
        self.pending_bytes += table.nbytes

    def wait(self, most_bytes: int = 0, most_tables: int = 0) -> None:
        """Waits until no more than this is pending."""
        before = self._finished
        while self.pending_bytes > most_bytes or len(self._pending) > most_tables:
            self.pending_bytes -= self._pending.popleft()
            self._finished += 1
        if self._finished > before:
            with closing_on_error(self.close):
                self._job.wait(self._finished)

    def close(self) -> None:
        self._pending.clear()
        self.pending_bytes = 0
        self._job.close()
