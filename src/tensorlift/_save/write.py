"""Writing this process's files of a save: side by side, or one after the other."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing

from tensorlift._encodings.supply import Supply, Team
from tensorlift._format.header import LENGTH_BYTES
from tensorlift._format.layout import Layout
from tensorlift._progress import Reporter
from tensorlift._pump import IO, File, address_of
from tensorlift._pump.blocks import Block, BlockWriter, HostWindows, NamedBlocks
from tensorlift._storage.sink import SequentialFile, Sink
from tensorlift._text import listed, printable
from tensorlift.errors import TransferError

PART_BYTES = 16 << 20  # Of a file that is sent from front to back.


class SeekableFiles:
    """Files that take their tensors in any order. Both mappings go by the files' numbers."""

    def __init__(
        self, files: Mapping[int, File], layouts: Mapping[int, Layout], io: IO, durable: bool
    ) -> None:
        self._files, self._layouts, self._io, self._durable = files, layouts, io, durable
        self._file_of = {name: number for number, it in layouts.items() for name in it.entries}
        self._summing = any(layout.checksums for layout in layouts.values())
        self._checksums: dict[str, int] = {}

    def __contains__(self, name: str) -> bool:
        return name in self._file_of

    def write(self, blocks: NamedBlocks, report: Reporter = None) -> None:
        """Takes whole tensors."""
        written: dict[str, int] = {}
        writer = BlockWriter(
            self._io, checksums=self._summing, durable=self._durable, report=report
        )
        with closing(writer):
            for name, block in blocks:
                number, done = self._file_of[name], written.get(name, 0)
                layout = self._layouts[number]
                start = layout.data_start + layout.entries[name].data_offsets[0]
                writer.put(self._files[number], start + done, name, block)
                written[name] = done + block.nbytes
            writer.run()
        self._checksums |= writer.checksums

    def write_headers(self, team: Team) -> None:
        """The length field comes last, since that makes a file valid."""
        headers = _headers(self._layouts, self._checksums, team)
        writer = BlockWriter(self._io, durable=self._durable)
        for first, end in ((LENGTH_BYTES, None), (0, LENGTH_BYTES)):
            for number, header in headers.items():
                part = memoryview(header)[first:end]
                block = Block(part, address_of(part), len(part))
                writer.put(self._files[number], first, None, block)
            writer.run()


def write_side_by_side(
    sink: Sink, layouts: Mapping[int, Layout], supply: Supply, durable: bool, report: Reporter
) -> None:
    created = {number: sink.create(number, layout.size) for number, layout in layouts.items()}
    files = SeekableFiles(created, layouts, supply.io, durable)
    files.write(supply.read_side_by_side([list(it.entries) for it in layouts.values()]), report)
    files.write_headers(supply.team)


def write_in_order(
    sink: Sink, layouts: Mapping[int, Layout], supply: Supply, checksums: bool, report: Reporter
) -> None:
    """Checksums stand before the data, so they take a pass of their own."""
    names = [name for layout in layouts.values() for name in layout.entries]
    expected = {}
    if checksums:
        nbytes = sum(layout.data_bytes for layout in layouts.values())
        expected = checksums_of(supply, names, nbytes)
    headers = _headers(layouts, expected, supply.team)

    writer = BlockWriter(supply.io, checksums=checksums)
    windows = HostWindows(PART_BYTES, writer, supply.location)
    blocks, done = supply.read(names), 0
    file: SequentialFile | None = None
    with ExitStack() as begun:
        for number, layout in layouts.items():
            if file:
                file.finish()
            file = sink.begin(number, layout.size, supply.team.look_around)
            begun.callback(file.close)
            file.feed(headers[number])
            for window in windows.over(blocks, layout.data_bytes):
                file.feed(bytes(window))
                if report:
                    report(done := done + len(window))
        next(blocks, None)  # The supply may have work to do after its last block.
        if changed := [name for name, it in expected.items() if writer.checksums[name] != it]:
            raise TransferError(
                f"{printable(supply.location)}: {listed(changed)} changed during the save, so the "
                "file would not match its checksums. Leave the tensors alone until the save "
                "returns."
            )
        supply.team.gather()  # In a bucket, the end of a lone file is its commit.
        if file:
            file.finish()


def checksums_of(supply: Supply, names: Sequence[str], nbytes: int) -> dict[str, int]:
    """Of those of these tensors that are not empty. `nbytes` is their stored size in all."""
    writer, blocks = BlockWriter(supply.io, checksums=True), supply.read(names)
    for _ in HostWindows(PART_BYTES, writer, supply.location).over(blocks, nbytes):
        supply.team.look_around()
    next(blocks, None)
    return writer.checksums


def _headers(
    layouts: Mapping[int, Layout], checksums: Mapping[str, int], team: Team
) -> dict[int, bytes]:
    """Every file's seal lists all files, and a rank has the checksums of only its own."""
    own = [(number, it.digest(checksums)) for number, it in layouts.items() if it.checksums]
    digests = [digest for _, digest in sorted(it for theirs in team.gather(own) for it in theirs)]
    return {number: layout.header(checksums, digests) for number, layout in layouts.items()}
