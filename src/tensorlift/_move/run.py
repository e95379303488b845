"""Running copies between host tensors and a GPU. To the pump, host memory is one more file."""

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
        self.submitted = self._finished = 0  # These count tables.
        self._job = open_pump_job(settings)

    def submit(self, moves: Sequence[Move], gpu: Device) -> None:
        base, end = min(it.host.start for it in moves), max(it.host.stop for it in moves)
        file = File.at_address("<memory>", base, end - base)
        table = CopyTable("move", file, self._access, gpu.gpu_stream())
        for host, on_gpu, owners, pattern in moves:
            size = len(on_gpu)
            table.add(host.start - base, size, on_gpu.start, size, pattern, owner=owners)
        with closing_on_error(self.close):
            self._job.submit(table)
        self.submitted += 1

    def wait(self, tables: int) -> None:
        """Waits for the first so many tables. After `close` it returns at once."""
        if tables > self._finished:
            self._finished = tables
            with closing_on_error(self.close):
                self._job.wait(tables)

    def close(self) -> None:
        self._finished = self.submitted
        self._job.close()
