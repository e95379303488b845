"""The host calls of the native codec of deltas, in NumPy and on one thread."""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from tensorlift._encodings.delta.numpy_blocks import Array, Decoded, decode_blocks, encode_block
from tensorlift._pump.failures import misuse
from tensorlift._pump.portable.checksums import crc32c
from tensorlift._pump.portable.memory import view_at

_View: TypeAlias = tuple[int, int, int, Sequence[tuple[int, int, int]]]
_Block: TypeAlias = tuple[int, int, int, int]
_Found: TypeAlias = tuple[int, int, int, list[_Block], bytes]

_BLOCK_WORDS = 1 << 22
_MOST_SPAN = (1 << 32) - 1
_PIECE_WORDS = 1 << 15  # So that the arrays between NumPy's passes stay in the cache.
_BATCH_BYTES = 1 << 20
_MODULUS = 1 << 64


def hash_views(where: object, views: Sequence[_View]) -> list[int]:
    return [
        sum(
            _hash(*words.piece(at, at + _PIECE_WORDS)) for at in range(0, words.count, _PIECE_WORDS)
        )
        % _MODULUS
        for words in map(_Words, views)
    ]


def apply_steps(
    where: object, steps: Sequence[Sequence[tuple[int, Sequence[_Block], _View]]]
) -> list[list[int | None]]:
    targets = [[_Words(view) for _, _, view in step] for step in steps]
    return [
        _apply([(source, blocks) for source, blocks, _ in step], views)
        for step, views in zip(steps, targets, strict=True)
    ]


def find_changes(
    where: object, work: Sequence[tuple[_View, _View, int]], scratch: int, capacity: int
) -> list[_Found]:
    return [_find(_Words(before), _Words(after), most) for before, after, most in work]


class _Words:
    """A view. A word's ordinal is its number among the view's, in the order of their indices."""

    def __init__(self, view: _View) -> None:
        address, self.width, self.first, dimensions = view
        self.count = math.prod(count for count, _, _ in dimensions)
        kept = [it for it in dimensions if it[0] > 1 and self.count]
        self.layout = (self.width, self.first, [(count, step) for count, step, _ in dimensions])
        self._dimensions: list[tuple[int, int, int]] = []  # The innermost first.
        span = low = high = 0
        for count, step, stride in sorted(kept, key=lambda it: it[1]):
            if step <= span:
                raise misuse("a view's dimensions overlap")
            span += (count - 1) * step
            low, high = low + min(0, (count - 1) * stride), high + max(0, (count - 1) * stride)
            inner = self._dimensions[-1] if self._dimensions else (0, 0, 0)
            if (step, stride) == (inner[0] * inner[1], inner[0] * inner[2]):
                self._dimensions[-1] = (inner[0] * count, inner[1], inner[2])
            else:
                self._dimensions.append((count, step, stride))
        self.end, self._origin = self.first + span + 1, -low
        nbytes = (high - low + 1) * self.width
        content = view_at(address + low * self.width, nbytes) if self.count else b""
        self.memory: Array = np.frombuffer(content, f"<u{self.width}")

    def piece(self, begin: int, end: int) -> tuple[Array, Array]:
        """The indices and a copy of the words, between two ordinals."""
        end = min(end, self.count)
        if self._dimensions == [(self.count, 1, 1)]:
            indices = np.arange(self.first + begin, self.first + end, dtype=np.int64)
            return indices, self.memory[begin:end].copy()
        indices, places = self._at(np.arange(begin, end, dtype=np.int64))
        return indices, self.memory[places]

    def index_at(self, ordinal: int) -> int:
        return int(self._at(np.array([ordinal], np.int64))[0][0])

    def places_of(self, indices: Array) -> tuple[Array, Array]:
        """Which of these words the view holds, and where each of those is in `memory`."""
        rest, places = indices - self.first, np.full_like(indices, self._origin)
        held = rest >= 0
        for count, step, stride in reversed(self._dimensions):
            along, rest = np.divmod(rest, step)
            held &= along < count
            places += along * stride
        held &= rest == 0
        return held, places[held]

    def _at(self, ordinals: Array) -> tuple[Array, Array]:
        indices, places = np.full_like(ordinals, self.first), np.full_like(ordinals, self._origin)
        for count, step, stride in self._dimensions:
            ordinals, along = np.divmod(ordinals, count)
            indices += along * step
            places += along * stride
        return indices, places


def _hash(indices: Array, words: Array) -> int:
    half = np.uint64(32)
    x = (indices + 1).view(np.uint64)
    x *= np.uint64(0x9E3779B97F4A7C15)
    x += words
    x ^= x >> half
    x *= x + x + np.uint64(1)
    x ^= x >> half
    x *= x + x + np.uint64(1)
    x ^= x >> half
    return int(x.sum())


class _Located(NamedTuple):
    owner: int
    first: int
    words: int
    content: memoryview


def _located(work: Sequence[tuple[int, Sequence[_Block]]]) -> Iterator[_Located]:
    for owner, (source, blocks) in enumerate(work):
        for first, words, nbytes, _ in blocks:
            yield _Located(owner, first, words, view_at(source, nbytes))
            source += nbytes


def _decoded(blocks: Iterable[_Located]) -> Iterator[tuple[_Located, Decoded | None]]:
    """In batches, since decoding takes thousands of NumPy's calls however little there is."""
    batches: list[list[_Located]] = []
    nbytes = _BATCH_BYTES
    for it in blocks:
        if nbytes >= _BATCH_BYTES:
            batches.append([])
            nbytes = 0
        batches[-1].append(it)
        nbytes += max(len(it.content), 128)  # Even one change takes the memory of a whole group.
    for batch in batches:
        decoded = decode_blocks([(bytes(it.content), it.words) for it in batch])
        yield from zip(batch, decoded, strict=True)


def _apply(work: Sequence[tuple[int, Sequence[_Block]]], views: list[_Words]) -> list[int | None]:
    def needed(it: _Located) -> bool:
        view = views[it.owner]
        return view.count > 0 and it.first < view.end and it.first + it.words > view.first

    added, damaged = [0] * len(work), set()
    for it, changes in _decoded(filter(needed, _located(work))):
        if changes is None:
            damaged.add(it.owner)
            continue
        view, indices = views[it.owner], it.first + changes.positions
        held, places = view.places_of(indices)
        before = view.memory[places]
        view.memory[places] = after = before + changes.differences[held].astype(before.dtype)
        added[it.owner] += _hash(indices[held], after) - _hash(indices[held], before)
    return [None if owner in damaged else it % _MODULUS for owner, it in enumerate(added)]


def _find(before: _Words, after: _Words, most_changes: int) -> _Found:
    if before.layout != after.layout:
        raise misuse("the two views hold different words")
    old_hash = added = changes = 0
    blocks, contents = [], []
    for begin, end, first, span in _cuts(before):
        positions, differences = [], []
        for at in range(begin, end, _PIECE_WORDS):
            indices, old = before.piece(at, min(at + _PIECE_WORDS, end))
            _, new = after.piece(at, min(at + _PIECE_WORDS, end))
            old_hash += _hash(indices, old)
            changed = np.flatnonzero(old != new)
            indices, old, new = indices[changed], old[changed], new[changed]
            added += _hash(indices, new) - _hash(indices, old)
            if (changes := changes + len(changed)) <= most_changes and len(changed):
                positions.append(indices - first)
                differences.append((new - old).view(f"<i{before.width}").astype(np.int64))
        if positions and changes <= most_changes:
            contents.append(encode_block(np.concatenate(positions), np.concatenate(differences)))
            blocks.append((first, span, len(contents[-1]), crc32c(contents[-1])))
    if changes > most_changes:
        blocks, contents = [], []
    return old_hash % _MODULUS, (old_hash + added) % _MODULUS, changes, blocks, b"".join(contents)


def _cuts(view: _Words) -> Iterator[tuple[int, int, int, int]]:
    """The ordinals at which each block begins and ends, its first index, and the words it spans."""
    begin = 0
    while begin < view.count:
        first, words = view.index_at(begin), min(_BLOCK_WORDS, view.count - begin)
        while (span := view.index_at(begin + words - 1) - first + 1) > _MOST_SPAN:
            words //= 2
        yield begin, (begin := begin + words), first, span
