"""Reading one version of a file from a server that names none.

Nothing but the bytes can show a change there. So the whole file is read once for the digests of its
blocks, and only then for its tensors, which must match those. Every byte that is used was thus the
same before and after the moment between the two passes.
"""

import hashlib
import threading
from collections.abc import Callable, Iterable, Iterator

from tensorlift._storage.remote.client import changed
from tensorlift._storage.remote.threads import side_by_side

_BLOCK_BYTES = 64 << 10
_REQUEST_BYTES = 16 << 20


class Fingerprints:
    def __init__(self, name: str, size: int) -> None:
        self._name, self._size = name, size
        self._lock = threading.Lock()
        self._digests: list[bytes] = []
        self._unchecked: list[tuple[int, int, bytes]] = []

    def remember(self, offset: int, content: bytes | bytearray) -> None:
        """For the header, which is read before the first pass."""
        self._unchecked.append((offset, offset + len(content), _digest(content)))

    def fetch(
        self, begin: int, end: int, from_server: Callable[[int, int], Iterator[bytes]]
    ) -> Iterator[bytes]:
        def digests_from(at: int) -> list[bytes]:
            pieces = from_server(at, min(self._size, at + _REQUEST_BYTES))
            return list(map(_digest, _blocks(pieces)))

        def checked(begin: int, end: int) -> Iterator[bytes]:
            at, last = begin - begin % _BLOCK_BYTES, min(self._size, end + -end % _BLOCK_BYTES)
            for block in _blocks(from_server(at, last)):
                if _digest(block) != self._digests[at // _BLOCK_BYTES]:
                    raise changed(self._name)
                yield block[max(0, begin - at) : end - at]
                at += len(block)

        with self._lock:
            if not self._digests:
                parts = side_by_side(digests_from, range(0, self._size, _REQUEST_BYTES))
                self._digests = [digest for part in parts for digest in part]
            while self._unchecked:
                first, last, digest = self._unchecked[0]
                if _digest(b"".join(checked(first, last))) != digest:
                    raise changed(self._name)
                del self._unchecked[0]
        return checked(begin, end)


def _blocks(pieces: Iterable[bytes]) -> Iterator[bytes]:
    rest = b""
    for piece in pieces:
        rest += piece
        whole = len(rest) - len(rest) % _BLOCK_BYTES
        yield from (rest[at : at + _BLOCK_BYTES] for at in range(0, whole, _BLOCK_BYTES))
        rest = rest[whole:]
    if rest:
        yield rest


def _digest(content: bytes | bytearray) -> bytes:
    return hashlib.sha256(content).digest()[:16]
