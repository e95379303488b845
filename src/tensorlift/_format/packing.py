"""Shapes as frameworks hold them. The header counts 4-bit values, and torch counts pairs."""

from tensorlift._format.dtypes import DTYPES
from tensorlift._format.entries import Entry


def item_bytes(code: str) -> int:
    return max(1, DTYPES[code].bits // 8)


def packed_shape(entry: Entry) -> tuple[int, ...] | None:
    """The shape in items of whole bytes, or None where rows do not consist of such items."""
    if DTYPES[entry.dtype].bits >= 8:
        return entry.shape
    if entry.dtype != "F4" or entry.shape[-1] % 2:
        return None
    return (*entry.shape[:-1], entry.shape[-1] // 2)


def header_shape(code: str, packed: tuple[int, ...]) -> tuple[int, ...]:
    """A lone pair of 4-bit values has no dimension to double, and keeps its empty shape."""
    return (*packed[:-1], 2 * packed[-1]) if code == "F4" and packed else packed
