"""Writing and reading blocks of changes in NumPy. docs/delta-format.md lays one out."""

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]

_GROUP = 128
_MOST_ORDER = 31
_LENGTHS, _ORDERS = np.ogrid[:33, : _MOST_ORDER + 1]
_CODE_BITS = np.where(_LENGTHS > _ORDERS, 2 * _LENGTHS - _ORDERS, _ORDERS + 1)


class Decoded(NamedTuple):
    positions: Array
    differences: Array


def encode_block(positions: Array, differences: Array) -> bytes:
    """The positions rise, and the differences have signs. Both are int64."""
    count = len(positions)
    group = np.arange(count) // _GROUP
    firsts = np.arange(0, count, _GROUP)
    has_gap = np.append(group[1:] == group[:-1], False)
    gaps = np.where(has_gap, np.append(np.diff(positions), 0) - 1, 0)
    size_orders, size_zeros, size_bits, sizes = _codes(np.abs(differences) - 1, group, None)
    gap_orders, gap_zeros, gap_bits, gaps = _codes(gaps, group, has_gap)

    gap_at = 2 + size_zeros + size_bits
    lengths = gap_at + has_gap * (gap_zeros + 1 + gap_bits)
    group_bytes = 2 + (np.add.reduceat(lengths, firsts) + 7) // 8
    ends = 4 + 8 * len(firsts) + np.cumsum(group_bytes)
    begins = ends - group_bytes
    at = np.cumsum(lengths) - lengths
    at += (8 * (begins + 2) - at[firsts])[group]

    words = np.zeros(ends[-1] // 4 + 3, "<u4")
    for offsets, numbers in (
        (0, differences < 0),
        (1 + size_zeros, 1),
        (2 + size_zeros, sizes),
        (gap_at + has_gap * gap_zeros, has_gap),
        (gap_at + has_gap * (gap_zeros + 1), gaps),
    ):
        # No two numbers share a bit, so adding them sets their bits, and is exact in floats.
        word, shifted = (at + offsets) >> 5, numbers << ((at + offsets) & 31)
        words += np.bincount(word, shifted & 0xFFFFFFFF, len(words)).astype("<u4")
        words += np.bincount(word + 1, shifted >> 32, len(words)).astype("<u4")
    words[0] = count
    words[1 : 1 + 2 * len(firsts)] = np.stack([positions[firsts], ends], axis=1).ravel()
    content = words.view(np.uint8)
    content[begins], content[begins + 1] = gap_orders, size_orders
    return content[: ends[-1]].tobytes()


def _codes(numbers: Array, group: Array, used: Array | None) -> tuple[Array, Array, Array, Array]:
    """Each group's order. Then each number's zeros, how many bits follow its 1, and those bits."""
    lengths = _bit_lengths(numbers)
    counts = np.bincount(33 * group + lengths, used, 33 * (group[-1] + 1)).reshape(-1, 33)
    orders = np.argmin(counts.astype(np.int64) @ _CODE_BITS, axis=1)
    zeros = np.maximum(lengths - orders[group], 0)
    bits = orders[group] + zeros - (zeros > 0)
    return orders, zeros, bits, numbers & ((1 << bits) - 1)


def _bit_lengths(numbers: Array) -> Array:
    lengths: Array = np.frexp(numbers)[1].astype(np.int64)
    return lengths


def decode_blocks(blocks: Sequence[tuple[bytes, int]]) -> list[Decoded | None]:
    """From each block's bytes and words. None for a damaged one.

    The codes of a group can only be read in turn, so all groups of all blocks go side by side.
    """
    tables, start = [], 0
    for content, words in blocks:
        tables.append(_groups_of(content, words, start))
        start += len(content)
    counts, position, limits, begins, ends = np.concatenate(tables, axis=1)
    reader = _BitReader(b"".join(content for content, _ in blocks), 8 * begins)
    gap_orders, size_orders = reader.take(8, True), reader.take(8, True)
    reader.damaged |= np.maximum(gap_orders, size_orders) > _MOST_ORDER

    positions, differences = np.empty((2, counts.max(initial=0), len(counts)), np.int64)
    for number in range(len(positions)):
        negative = reader.take(1, number < counts)
        size = reader.take_code(size_orders, number < counts)
        reader.damaged |= size >= 1 << 31
        positions[number], differences[number] = position, np.where(negative, ~size, size + 1)
        more = number + 1 < counts
        position = position + reader.take_code(gap_orders, more) + more
    damaged = reader.damaged | (position >= limits) | ((reader.at + 7) // 8 != ends)

    decoded: list[Decoded | None] = []
    end = 0
    for table in tables:
        own = slice(end, end := end + table.shape[1])
        count = counts[own].sum()
        listed = (it[:, own].T.ravel()[:count] for it in (positions, differences))
        decoded.append(Decoded(*listed) if count and not damaged[own].any() else None)
    return decoded


def _groups_of(content: bytes, words: int, start: int) -> Array:
    """Rows of counts, first positions, limits, begins and ends. Empty if the block is damaged."""
    none = np.empty((5, 0), np.int64)
    count = int.from_bytes(content[:4], "little")
    groups = -(-count // _GROUP)
    if not count or 4 + 8 * groups > len(content):
        return none
    firsts, ends = np.frombuffer(content, "<u4", 2 * groups, 4).astype(np.int64).reshape(-1, 2).T
    begins, limits = np.append(4 + 8 * groups, ends[:-1]), np.append(firsts[1:], words)
    if ends[-1] != len(content) or (begins + 2 >= ends).any():
        return none
    counts = np.minimum(count - _GROUP * np.arange(groups), _GROUP)
    return np.stack([counts, firsts, limits, start + begins, start + ends])


class _BitReader:
    """Reads at many places at once. Where `active` is false it stays, and gives 0."""

    def __init__(self, content: bytes, at: Array) -> None:
        self._from_each_byte: Array = np.ndarray(len(content) + 1, "<i8", content + bytes(8), 0, 1)
        self.at = at
        self.damaged = np.zeros(len(at), bool)

    def take(self, bits: Array | int, active: Array | bool) -> Array:
        bits = bits * np.asarray(active, np.int64)
        numbers: Array = self._ahead() & ((1 << bits) - 1)
        self.at = self.at + bits
        return numbers

    def take_code(self, orders: Array, active: Array) -> Array:
        ahead = self._ahead() | 1 << 33
        zeros = (_bit_lengths(ahead & -ahead) - 1) * active
        self.damaged |= orders + zeros > 32
        self.at = self.at + zeros + active
        bits = np.minimum(orders + zeros - (zeros > 0), 31)
        numbers: Array = self.take(bits, active) | (zeros > 0) << bits
        return numbers

    def _ahead(self) -> Array:
        """At least 57 bits."""
        byte = np.minimum(self.at >> 3, len(self._from_each_byte) - 1)
        ahead: Array = self._from_each_byte[byte] >> (self.at & 7)
        return ahead
