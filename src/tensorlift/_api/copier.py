"""Copying tensors into files, through the pump in reverse."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from tensorlift._api.devices import pump_reaches
from tensorlift._api.progress import Reporter
from tensorlift._format.header import LENGTH_BYTES
from tensorlift._format.layout import Layout
from tensorlift._frameworks import Block, Outgoing
from tensorlift._pump import IO, Access, Failure, File, Job, Stop, address_of, extend_checksum
from tensorlift._pump.settings import choose_write_settings
from tensorlift._storage.failures import explain
from tensorlift._text import quoted

_MOST_SCRATCH_BYTES = 32 << 20
_STREAM_WINDOW_BYTES = 16 << 20


@dataclass
class _Batch:
    names: list[str | None] = field(default_factory=list)  # None for bytes of no one tensor.
    table: list[int] = field(default_factory=list)
    owners: list[object] = field(default_factory=list)

    def name_at(self, offset: int) -> str | None:
        spans = zip(self.names, self.table[::4], self.table[1::4], strict=True)
        return next((name for name, start, size in spans if start <= offset < start + size), None)


class Copier:
    """Gathers copies and runs them together. A tensor's blocks must come in order."""

    def __init__(
        self,
        location: str,
        io: IO,
        *,
        checksums: bool = False,
        durable: bool = False,
        report: Reporter = None,
    ) -> None:
        self.checksums: dict[str, int] = {}
        self._location = location
        self._io = io
        self._summing = checksums
        self._access = Access.WRITE_THROUGH if durable else Access.WRITE
        self._report = report
        self._batches: dict[tuple[File, int | None, int], _Batch] = {}
        self._scratch_bytes = 0
        self._done_bytes = 0

    def fill(
        self, files: Sequence[File], layouts: Sequence[Layout], tensors: Mapping[str, Outgoing]
    ) -> None:
        """Writes whole files, side by side."""
        # Packed tensors go first and in one job. The others must wait for their scratch memory.
        for packed in (True, False):
            for file, layout in zip(files, layouts, strict=True):
                for name in layout.entries:
                    if tensors[name].packed == packed:
                        self.put_tensor(file, layout, name, tensors[name])
        self.run()
        self.seal(files, [layout.header(self.checksums) for layout in layouts])

    def windows(self, layout: Layout, tensors: Mapping[str, Outgoing]) -> Iterator[bytes]:
        """A file's data in order, a bounded part at a time."""
        window = memoryview(bytearray(min(layout.size, _STREAM_WINDOW_BYTES)))
        file, used = File.in_memory(window), 0
        for name in layout.entries:
            for block in self._blocks(name, tensors[name]):
                start = 0
                while start < block.nbytes:
                    part = block.part(start, len(window) - used)
                    self.put(file, used, name, part)
                    start, used = start + part.nbytes, used + part.nbytes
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

    def seal(self, files: Sequence[File], starts: Sequence[bytes | memoryview]) -> None:
        """Writes the start of each file, and its length field last: that makes the file valid."""
        self._report = None
        for first, end in ((LENGTH_BYTES, None), (0, LENGTH_BYTES)):
            for file, start in zip(files, starts, strict=True):
                part = memoryview(start)[first:end]
                self.put(file, first, None, Block(part, address_of(part), len(part)))
            self.run()

    def run(self) -> None:
        """Returns, or raises, only when no copy is running."""
        batches, self._batches, self._scratch_bytes = self._batches, {}, 0
        if not batches:
            return
        total = sum(sum(batch.table[1::4]) for batch in batches.values())
        files = {file for file, _, _ in batches}
        settings = choose_write_settings(
            self._io,
            total,
            files=None if any(file.fileno() < 0 for file in files) else len(files),
            gpu=any(gpu is not None for _, gpu, _ in batches),
        )
        try:
            job = Job(settings, self._summing)
            try:
                for (file, gpu, stream), batch in batches.items():
                    job.add(file, batch.table, self._access, batch.owners, gpu, stream)
                job.wait(self._report_done)
                if self._summing:
                    for number, batch in enumerate(batches.values()):
                        self._take_checksums(batch, job.checksums(number))
            finally:
                job.close()
        except Failure as failure:
            stop = Stop(*failure.args)
            name = list(batches.values())[stop.batch].name_at(stop.offset)
            part = "it" if name is None else f"tensor {quoted(name)}"
            raise explain(stop, self._location, "save", part) from None
        self._done_bytes += total

    def _blocks(self, name: str, tensor: Outgoing) -> Iterator[Block]:
        self.checksums[name] = 0
        if tensor.spec.nbytes:
            yield from tensor.blocks(tensor.gpu is not None and pump_reaches(tensor.gpu, self._io))

    def put(self, file: File, offset: int, name: str | None, block: Block) -> None:
        key = (file, block.gpu, block.stream)
        batch = self._batches.get(key) or self._batches.setdefault(key, _Batch())
        batch.names.append(name)
        batch.table += (offset, block.nbytes, block.address, block.nbytes)
        batch.owners.append(block.owner)
        self._scratch_bytes += block.nbytes * block.scratch
        if self._scratch_bytes >= _MOST_SCRATCH_BYTES:
            self.run()

    def _take_checksums(self, batch: _Batch, of_rows: list[int]) -> None:
        for name, size, checksum in zip(batch.names, batch.table[1::4], of_rows, strict=True):
            if name is not None:
                self.checksums[name] = extend_checksum(self.checksums[name], checksum, size)

    def _report_done(self, done: int) -> None:
        if self._report:
            self._report(self._done_bytes + done)
