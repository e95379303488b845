"""Turning a table of copies into few requests for ranges of a remote file."""

import bisect
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

# Inside a tensor, a request for each run would be thousands of requests.
PATTERN_GAP_BYTES = 128 << 10
# Between tensors, a gap is fetched where it is tiny, or a small share of the request.
_TINY_GAP_BYTES = 4 << 10
_USEFUL_PER_WASTED_BYTE = 16


class Segment(NamedTuple):
    row: int
    position: int  # Among the bytes of that row.
    nbytes: int
    begin: int  # In the file.
    end: int


def plan_fetches(
    rows: Iterable[tuple[int, int, Sequence[int]]], most_bytes: int
) -> Iterator[list[Segment]]:
    """`rows` gives the offset, the bytes and the pattern of each copy.

    Each list ascends, and is served by one request from its first byte to its last.
    """
    fetch: list[Segment] = []
    wasted = 0
    for row, (offset, nbytes, pattern) in enumerate(rows):
        for segment in _segments(row, offset, nbytes, pattern, most_bytes):
            if fetch:
                gap, span = segment.begin - fetch[-1].end, segment.end - fetch[0].begin
                cheap = gap <= _TINY_GAP_BYTES or (wasted + gap) * _USEFUL_PER_WASTED_BYTE <= span
                if gap >= 0 and cheap and span <= most_bytes:
                    wasted += gap
                else:
                    yield fetch
                    fetch, wasted = [], 0
            fetch.append(segment)
    if fetch:
        yield fetch


def _segments(
    row: int, offset: int, nbytes: int, pattern: Sequence[int], most_bytes: int
) -> Iterator[Segment]:
    first, run, *numbers = pattern or (0, nbytes or 1)
    levels = list(zip(numbers[::2], numbers[1::2], strict=True))[::-1]
    block = extent = run  # The bytes and the span of what is fetched through.
    for count, stride in levels:
        if stride - extent > PATTERN_GAP_BYTES:
            break
        block, extent = block * count, extent + (count - 1) * stride

    def offset_of(position: int) -> int:
        index, found = divmod(position, run)
        for count, stride in levels:
            index, digit = divmod(index, count)
            found += digit * stride
        return offset + found

    at, stop = first, first + nbytes
    while at < stop:
        begin = offset_of(at)
        in_block = range(at, min(stop, (at // block + 1) * block))
        taken = len(in_block)
        if offset_of(in_block[-1]) >= begin + most_bytes:
            taken = bisect.bisect_left(in_block, begin + most_bytes, key=offset_of)
        yield Segment(row, at - first, taken, begin, offset_of(at + taken - 1) + 1)
        at += taken
