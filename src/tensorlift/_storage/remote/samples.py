"""Noticing that a file has changed on a server that names no version of it."""

import hashlib
from collections.abc import Callable, Iterator

from tensorlift._storage.remote.threads import side_by_side

_SAMPLE_BYTES = 16 << 10
_SAMPLES_PER_CHECK = 16
_OF_THE_HEADER = 2  # It takes one answer or two.


class Samples:
    """Remembers how each answer began, so that the same bytes can be asked for again."""

    def __init__(self) -> None:
        self._taken: list[tuple[int, int, bytes]] = []

    def watching(self, offset: int, pieces: Iterator[bytes]) -> Iterator[bytes]:
        start = b""
        for piece in pieces:
            start += piece[: _SAMPLE_BYTES - len(start)]
            yield piece
        self._taken.append((offset, offset + len(start), hashlib.sha256(start).digest()))

    def still_match(self, fetch: Callable[[int, int], Iterator[bytes]]) -> bool:
        def matches(sample: tuple[int, int, bytes]) -> bool:
            begin, end, digest = sample
            return hashlib.sha256(b"".join(fetch(begin, end))).digest() == digest

        header, data = self._taken[:_OF_THE_HEADER], self._taken[_OF_THE_HEADER:]
        spread = data[:: len(data) // _SAMPLES_PER_CHECK + 1]
        return all(side_by_side(matches, header + spread))
