"""Cutting a table into chunks of one read or write each, and moving one in host memory."""

from collections.abc import Iterator
from typing import NamedTuple

import msgspec

from tensorlift._os.libc import HUGE_PAGE_BYTES, prefer_huge_pages
from tensorlift._pump.failures import misuse
from tensorlift._pump.portable.checksums import crc32c, crc32c_share
from tensorlift._pump.portable.content import FileContent
from tensorlift._pump.portable.memory import view_at
from tensorlift._pump.portable.pattern import Grid
from tensorlift._pump.table import CopyTable


class Piece(msgspec.Struct, gc=False):
    row: int  # Its number in the table.
    start: int  # In that row.
    nbytes: int
    bytes_after: int  # In that row.
    address: int


class Chunk(NamedTuple):
    """A stretch of the file, and the pieces of memory that it covers in order.

    With a grid, it is some of the runs of one row, whose grid starts at `offset`.
    """

    content: FileContent
    writing: bool
    offset: int
    nbytes: int
    pieces: list[Piece]
    grid: Grid | None = None


def cut(table: CopyTable, content: FileContent, limit: int) -> Iterator[Chunk]:
    """A large row gives many chunks, and small neighbours share one. Raises at a bad row."""
    writing = table.access.writes
    if writing and not content.writable:
        raise misuse("the file is read-only")
    pieces: list[Piece] = []
    begin = end = 0  # Of those pieces, in the file.
    for number, row in enumerate(table.rows):
        address = row.address + row.start
        if row.nbytes and not row.address:
            raise misuse("a copy does not fit its memory")
        if row.nbytes >= HUGE_PAGE_BYTES and not writing:
            prefer_huge_pages(address, row.nbytes)
        if row.pattern:
            if writing:
                raise misuse("a write has a pattern")
            grid = Grid(row.pattern)
            grid.check(content, row.offset, row.nbytes)
            for piece in pieces_of(number, address, row.nbytes, 1 + limit // grid.cost_per_byte):
                yield Chunk(content, writing, row.offset, piece.nbytes, [piece], grid)
            continue
        room = min(begin + limit, content.size) - end
        if pieces and row.offset == end and 0 < row.nbytes <= room:
            # It joins its neighbour. A file of tiny tensors has little else, so this is kept short.
            pieces.append(Piece(number, 0, row.nbytes, 0, address))
            end += row.nbytes
            continue
        content.check_range(row.offset, row.nbytes)
        # Two threads should not fault in the same huge page, of the file or of the memory.
        phase = row.offset if writing else address
        for piece in pieces_of(number, address, row.nbytes, limit, phase):
            offset = row.offset + piece.start
            if offset != end or end + piece.nbytes - begin > limit:
                if pieces:
                    yield Chunk(content, writing, begin, end - begin, pieces)
                pieces, begin = [], offset
            pieces.append(piece)
            end = offset + piece.nbytes
    if pieces:
        yield Chunk(content, writing, begin, end - begin, pieces)


def pieces_of(row: int, address: int, nbytes: int, limit: int, phase: int = 0) -> Iterator[Piece]:
    start = 0
    while start < nbytes:
        left = nbytes - start
        size = left if left <= limit else limit - (phase + start) % limit
        yield Piece(row, start, size, left - size, address + start)
        start += size


def move_on_host(chunk: Chunk, summing: bool) -> list[int]:
    """When `summing`, returns each piece's share of its row's CRC32C."""
    content, writing, offset, _, pieces, grid = chunk
    if grid:
        [it] = pieces
        grid.gather(content, offset, grid.first + it.start, it.address, it.nbytes)
    else:
        content.copy(offset, [(it.address, it.nbytes) for it in pieces], writing)
    if not summing:
        return []
    return [crc32c_share(crc32c(view_at(it.address, it.nbytes)), it.bytes_after) for it in pieces]
