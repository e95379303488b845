"""Turning tensors into tables of copies towards files, and running those on the pump."""

from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from typing import cast

from tensorlift._format.header import LENGTH_BYTES
from tensorlift._format.layout import Layout, headers_of
from tensorlift._frameworks import Block, Outgoing
from tensorlift._progress import Reporter
from tensorlift._pump import (
    IO,
    Access,
    CopyTable,
    File,
    GpuStream,
    Job,
    address_of,
    extend_checksum,
    open_pump_job,
)
from tensorlift._pump.settings import choose_write_settings

PART_BYTES = 16 << 20  # Of a file that is sent from front to back.

_MOST_SCRATCH_BYTES = 32 << 20
_BYTES_PER_BLOCK = 1024  # Its Python objects, which outweigh a tiny tensor.


class Copier:
    """Gathers copies and runs them together. A tensor's blocks must come in order."""

    def __init__(
        self, io: IO, *, checksums: bool = False, durable: bool = False, report: Reporter = None
    ) -> None:
        self.checksums: dict[str, int] = {}
        self._io = io
        self._summing = checksums
        self._access = Access.WRITE_THROUGH if durable else Access.WRITE
        self._report = report
        self._tables: dict[tuple[File, GpuStream | None], CopyTable] = {}
        self._running: deque[tuple[Job, list[CopyTable]]] = deque()
        self._jobs_behind = 0  # How many may still be running while more blocks are made.
        self._scratch_bytes = self._started_bytes = self._done_bytes = 0

    def fill(
        self, files: Sequence[File], layouts: Sequence[Layout], tensors: Mapping[str, Outgoing]
    ) -> None:
        """Writes whole files, side by side."""
        self._jobs_behind = 1  # So the disk works while tensors are packed or made contiguous.
        try:
            # Contiguous tensors go first and in one job. The others wait for their scratch memory.
            for contiguous in (True, False):
                for file, layout in zip(files, layouts, strict=True):
                    for name in layout.entries:
                        if tensors[name].contiguous == contiguous:
                            self.put_tensor(file, layout, name, tensors[name])
            self.run()
        finally:
            self._jobs_behind = 0
            self._abandon()
        self.write_headers(files, headers_of(layouts, self.checksums))

    def windows(
        self, location: str, layout: Layout, tensors: Mapping[str, Outgoing]
    ) -> Iterator[bytes]:
        """A file's data in order, a bounded part at a time."""
        window = memoryview(bytearray(min(layout.size, PART_BYTES)))
        file, used = File.in_memory(location, window), 0
        for name in layout.entries:
            for block in self._blocks(name, tensors[name]):
                start = 0
                while start < block.nbytes:
                    nbytes = min(block.nbytes - start, len(window) - used)
                    self.put(file, used, name, block, start, nbytes)
                    start, used = start + nbytes, used + nbytes
                    if used == len(window):
                        self.run()
                        yield bytes(window)
                        used = 0
        self.run()
        yield bytes(window[:used])

    def put_tensor(self, file: File, layout: Layout, name: str, tensor: Outgoing) -> None:
        offset = layout.data_start + layout.entries[name].data_offsets[0]
        for block in self._blocks(name, tensor):
            self.put(file, offset, name, block)
            offset += block.nbytes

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
            self._run(self._jobs_behind)

    def write_headers(self, files: Sequence[File], starts: Sequence[bytes | memoryview]) -> None:
        """Writes the start of each file, and its length field last: that makes the file valid."""
        self._report = None
        for first, end in ((LENGTH_BYTES, None), (0, LENGTH_BYTES)):
            for file, start in zip(files, starts, strict=True):
                part = memoryview(start)[first:end]
                self.put(file, first, None, Block(part, address_of(part), len(part)))
            self.run()

    def run(self) -> None:
        """Returns, or raises, only when no copy is running."""
        self._run(0)

    def _run(self, left_running: int) -> None:
        try:
            if self._tables:
                self._start()
            if left_running:
                self._running[-1][0].start()
            while len(self._running) > left_running:
                self._finish_oldest()
        except BaseException:
            self._abandon()
            raise

    def _start(self) -> None:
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
        job = open_pump_job(settings, self._summing)
        self._running.append((job, tables))
        for table in tables:
            job.submit(table)

    def _finish_oldest(self) -> None:
        job, tables = self._running[0]
        job.wait(None, self._report_done)
        for number, table in enumerate(tables) if self._summing else ():
            self._take_checksums(table, job.checksums(number))
        self._done_bytes += sum(table.nbytes for table in tables)
        self._running.popleft()[0].close()

    def _abandon(self) -> None:
        while self._running:
            self._running.pop()[0].close()

    def _blocks(self, name: str, tensor: Outgoing) -> Iterator[Block]:
        self.checksums[name] = 0
        if tensor.spec.nbytes:
            yield from tensor.blocks(tensor.on_pumped_gpu(self._io))

    def _take_checksums(self, table: CopyTable, of_rows: list[int]) -> None:
        for row, checksum in zip(table.rows, of_rows, strict=True):
            if (name := row.tensor_name) is not None:
                self.checksums[name] = extend_checksum(self.checksums[name], checksum, row.nbytes)

    def _report_done(self, done: int) -> None:
        if self._report:
            self._report(self._done_bytes + done)
