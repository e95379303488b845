"""Grouping a load's tensors into batches, each of which becomes one table of copies.

Allocating one batch then overlaps with copying the one before.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import Protocol, TypeVar

import msgspec

from tensorlift._plan.boxes import windows_with_sizes

# Small at first, so that the link starts early. Each batch then buys time to allocate the next.
_FIRST_BYTES = 16 << 20
_MOST_BYTES = 1 << 30
_MOST_TENSORS = 128
_SLAB_ALIGNMENT = 16
_GPU_ALIGNMENT = 512


class _HasBytes(Protocol):
    @property
    def nbytes(self) -> int: ...


_Item = TypeVar("_Item", bound=_HasBytes)


class Batcher:
    """One for a whole load, since batches go on growing from one shard to the next."""

    def __init__(self, most_bytes: float) -> None:
        """Only a batch of one tensor exceeds `most_bytes`."""
        self._most_bytes = min(most_bytes, _MOST_BYTES)
        self._target_bytes: float = _FIRST_BYTES

    def split(self, sizes: Sequence[int]) -> Iterator[slice]:
        start = filled = 0
        for stop, size in enumerate(sizes, 1):
            filled += size
            if (
                filled >= self._target_bytes
                or stop - start == _MOST_TENSORS
                or stop == len(sizes)
                or filled + sizes[stop] > self._most_bytes
            ):
                yield slice(start, stop)
                self._target_bytes = max(self._target_bytes, 2 * filled)
                start, filled = stop, 0


def in_batches(items: Iterable[_Item], most_bytes: int) -> Iterator[list[_Item]]:
    """Only a batch of one item exceeds `most_bytes`."""
    batch: list[_Item] = []
    nbytes = 0
    for item in items:
        if batch and nbytes + item.nbytes > most_bytes:
            yield batch
            batch, nbytes = [], 0
        batch.append(item)
        nbytes += item.nbytes
    if batch:
        yield batch


class Sizes(msgspec.Struct, gc=False):
    """The sizes of a tensor that passes through a slab of scratch memory."""

    shape: tuple[int, ...]
    item_bytes: int
    nbytes: int
    new_bytes: int  # What is allocated for it, with its first piece.


class SlabPiece(msgspec.Struct, gc=False):
    """A window of such a tensor."""

    tensor: int  # Its number.
    window: tuple[slice, ...]
    position: int  # Among the bytes of the tensor.
    nbytes: int
    start: int  # In the slab.


def fill_slabs(
    tensors: Sequence[Sizes], most_bytes: float, slab_bytes: int
) -> Iterator[list[SlabPiece]]:
    """Batches that each fit one slab, and allocate up to `most_bytes` or one tensor."""
    pieces: list[SlabPiece] = []
    start = allocated = 0
    for number, tensor in enumerate(tensors):
        position = 0
        for window, items in windows_with_sizes(tensor.shape, slab_bytes // tensor.item_bytes):
            nbytes = min(items * tensor.item_bytes, tensor.nbytes)
            new = 0 if position else tensor.new_bytes
            held = max(allocated, tensors[pieces[0].tensor].new_bytes if pieces else 0)
            full = start + nbytes > slab_bytes or (new and held + new > most_bytes)
            if pieces and (full or len(pieces) == _MOST_TENSORS):
                yield pieces
                pieces, start, allocated = [], 0, 0
            pieces.append(SlabPiece(number, window, position, nbytes, start))
            position, start, allocated = position + nbytes, aligned(start + nbytes), allocated + new
    yield pieces


def aligned(nbytes: int) -> int:
    """Rounds up to where the next piece of a slab starts."""
    return -(-nbytes // _SLAB_ALIGNMENT) * _SLAB_ALIGNMENT


def gpu_aligned(nbytes: int) -> int:
    """Rounds up as torch's allocator does on a GPU. Kernels and copies are chosen by alignment."""
    return -(-nbytes // _GPU_ALIGNMENT) * _GPU_ALIGNMENT
