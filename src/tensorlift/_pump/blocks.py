"""Copying blocks of memory, on any device, into files or into windows of host memory."""

from collections import deque
from collections.abc import Iterator
from contextlib import closing
from typing import NamedTuple, TypeAlias, cast

from tensorlift._os.memory import allocate
from tensorlift._progress import Reporter
from tensorlift._pump.gpu import GpuStream
from tensorlift._pump.job import Job
from tensorlift._pump.native import File, extend_checksum
from tensorlift._pump.opening import open_pump_job
from tensorlift._pump.portable.memory import view_at
from tensorlift._pump.settings import IO, choose_write_settings
from tensorlift._pump.table import Access, CopyTable

_MOST_SCRATCH_BYTES = 32 << 20
_BYTES_PER_BLOCK = 4096  # Its Python objects outweigh a tiny tensor, so a job takes at most 8,192.


class Block(NamedTuple):
    """Bytes in row-major, little-endian order, which stay valid while `owner` lives."""

    owner: object
    address: int
    nbytes: int
    gpu: GpuStream | None = None  # Work queued there may still be producing the bytes.
    scratch: bool = False  # Whether the memory was taken only for this copy.


# Each with the name of its tensor. A tensor's blocks come in order, and an empty tensor has none.
NamedBlocks: TypeAlias = Iterator[tuple[str, Block]]


class BlockWriter:
    """Gathers copies and runs them together. It must be closed, unless `run` has just ended."""

    def __init__(
        self, io: IO, *, checksums: bool = False, durable: bool = False, report: Reporter = None
    ) -> None:
        self.summing = checksums
        self.checksums: dict[str, int] = {}  # Of each name's blocks so far.
        self._io = io
        self._access = Access.WRITE_THROUGH if durable else Access.WRITE
        self._report = report
        self._tables: dict[tuple[File, GpuStream | None], CopyTable] = {}
        self._running: deque[tuple[Job, list[CopyTable]]] = deque()
        self._scratch_bytes = self._started_bytes = self._done_bytes = 0

    def put(
        self,
        file: File,
        offset: int,
        name: str | None,
        block: Block,
        start: int = 0,
        nbytes: int | None = None,
    ) -> None:
        """Queues a block, or a part of it. `name` is None for bytes of no one tensor."""
        nbytes = block.nbytes if nbytes is None else nbytes
        key = (file, block.gpu)
        if key not in self._tables:
            self._tables[key] = CopyTable("save", file, self._access, block.gpu)
        self._tables[key].add(
            offset,
            nbytes,
            block.address,
            block.nbytes,
            owner=block.owner,
            start=start,
            tensor_name=name,
        )
        self._scratch_bytes += (nbytes + _BYTES_PER_BLOCK) * block.scratch
        if self._scratch_bytes >= _MOST_SCRATCH_BYTES:
            # One job stays running, so that the disk works while the next blocks are made.
            self._submit().start()
            while len(self._running) > 1:
                self._finish_oldest()

    def run(self) -> None:
        """Returns, or raises, only when no copy is running."""
        with closing(self):
            if self._tables:
                self._submit()
            while self._running:
                self._finish_oldest()

    def close(self) -> None:
        """Abandons the copies that are running."""
        while self._running:
            self._running.pop()[0].close()

    def _submit(self) -> Job:
        tables, self._tables, self._scratch_bytes = list(self._tables.values()), {}, 0
        # The ring is sized for all jobs so far, since many small ones repay it as well.
        self._started_bytes += sum(table.nbytes for table in tables)
        files = {cast(File, table.file) for table in tables}
        settings = choose_write_settings(
            self._io,
            self._started_bytes,
            [table.gpu for table in tables],
            files=None if any(file.fileno() < 0 for file in files) else len(files),
        )
        job = open_pump_job(settings, self.summing)
        self._running.append((job, tables))
        for table in tables:
            job.submit(table)
        return job

    def _finish_oldest(self) -> None:
        job, tables = self._running[0]
        job.wait(None, self._report_done)
        for number, table in enumerate(tables) if self.summing else ():
            for row, checksum in zip(table.rows, job.checksums(number), strict=True):
                if (name := row.tensor_name) is not None:
                    before = self.checksums.get(name, 0)
                    self.checksums[name] = extend_checksum(before, checksum, row.nbytes)
        self._done_bytes += sum(table.nbytes for table in tables)
        self._running.popleft()[0].close()

    def _report_done(self, done: int) -> None:
        if self._report:
            self._report(self._done_bytes + done)


class HostWindows:
    """Shows the bytes of blocks in host memory, a window at a time. `location` is for errors."""

    def __init__(self, window_bytes: int, writer: BlockWriter, location: str) -> None:
        self._buffer = memoryview(allocate(window_bytes, huge_pages=True))
        self._writer, self._location = writer, location

    def over(self, blocks: NamedBlocks, nbytes: int) -> Iterator[memoryview]:
        """Takes blocks of so many bytes in all. A window is valid until the next is asked for."""
        name, block, start, writer = "", Block(None, 0, 0), 0, self._writer
        with closing(File.in_memory(self._location, self._buffer)) as file, closing(writer):
            for at in range(0, nbytes, len(self._buffer)):
                window, used = self._buffer[: nbytes - at], 0
                while used < len(window):
                    while start == block.nbytes:
                        (name, block), start = next(blocks), 0
                    taken = min(block.nbytes - start, len(window) - used)
                    if taken == len(window) and block.gpu is None and not writer.summing:
                        window = view_at(block.address + start, taken)
                    else:
                        writer.put(file, used, name, block, start, taken)
                    start, used = start + taken, used + taken
                writer.run()
                yield window
