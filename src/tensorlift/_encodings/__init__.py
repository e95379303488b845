"""Every `Encoding`, and reading the header of a file that may use any."""

from collections.abc import Callable

from tensorlift._encodings.delta import Deltas
from tensorlift._encodings.encoding import (
    Codec,
    Decoding,
    DerivedEntry,
    EncodedEntry,
    Encoding,
    Frames,
)
from tensorlift._encodings.packed import PACKED, Packing
from tensorlift._format.header import Header

__all__ = [
    "PACKED",
    "RECORD_KEYS",
    "Codec",
    "Decoding",
    "DerivedEntry",
    "EncodedEntry",
    "Encoding",
    "Frames",
    "read_header",
]

# A delta also has packing's key, so that older releases refuse it. So its record is read first.
_ENCODINGS: tuple[type[Encoding], ...] = (Deltas, Packing)
RECORD_KEYS = frozenset(encoding.key for encoding in _ENCODINGS)


def read_header(
    name: str, size: int, read: Callable[[int, int], bytearray], parse: type[Header] = Header
) -> Header:
    """The header of the real tensors, in which each plain one is a plain `Entry`."""
    header = parse(name, size, read)
    for encoding in _ENCODINGS:
        header.apply_record(encoding.key, encoding.read_record)
    return header
