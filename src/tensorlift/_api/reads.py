"""What a load reads, tensor by tensor, and the steps that it does so in."""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import msgspec

from tensorlift._format.entries import Entry
from tensorlift._format.packing import header_shape, item_bytes, packed_shape
from tensorlift._frameworks import Device, Tensor, Window
from tensorlift._plan.batches import MOST_TENSORS, Batcher
from tensorlift._plan.regions import Region
from tensorlift._plan.windows import windows_with_sizes
from tensorlift._pump import Pattern
from tensorlift._storage.shards import Shard

_SCRATCH_ALIGNMENT = 16


class Into(NamedTuple):
    """A tensor that exists already."""

    tensor: Tensor
    address: int | None  # Where it is contiguous, and of the dtype that the read results in.


class Read(msgspec.Struct, eq=False, gc=False):
    """One tensor of a file, or a region of it, on its way to a device."""

    shard: Shard
    name: str
    entry: Entry
    region: Region | None
    nbytes: int  # In the file.
    result: Entry  # The tensor to allocate.
    device: Device
    direct: bool  # Whether the file's bytes land in the tensor, or pass through scratch.
    recast: bool  # Whether they are then cast where they lie.
    into: Into | None
    label: str  # What the caller knows it by.

    @property
    def as_stored(self) -> bool:
        return self.direct and not self.recast

    @property
    def new_bytes(self) -> int:
        return 0 if self.into else self.result.nbytes

    def source(self, position: int = 0) -> tuple[int, Pattern]:
        """Where its bytes lie in the file, from `position` on."""
        offset = self.shard.header.data_start + self.entry.data_offsets[0]
        region = self.region
        if region and region.levels:
            return offset + region.start, (position, region.run, *region.levels)
        return offset + (region.start if region else 0) + position, ()


def result_of(entry: Entry, region: Region | None, code: str | None) -> Entry:
    """The tensor that a region of an entry makes when it is cast to `code`."""
    shape = header_shape(entry.dtype, region.shape) if region else entry.shape
    items = (region or entry).nbytes // item_bytes(entry.dtype)
    code = code or entry.dtype
    return Entry(code, shape, (0, items * item_bytes(code)))


class Piece(NamedTuple):
    """A window of a tensor that passes through scratch memory."""

    read: Read
    window: Window
    position: int  # Among the bytes of the read.
    nbytes: int
    place: int  # In the scratch memory.


class Step(NamedTuple):
    """One batch of the pump: reads from one shard to one device."""

    reads: Sequence[Read]
    pieces: Sequence[Piece]  # One for each read, or none for direct reads.
    new_bytes: int


def scratch_bytes(read: Read) -> int:
    return _aligned(read.nbytes)


def plan_steps(reads: Sequence[Read], most_bytes: float, slab_bytes: int) -> Iterator[Step]:
    """A step allocates up to `most_bytes`, or one tensor, and fills at most one slab of scratch."""
    batcher = Batcher(most_bytes)
    for (_, _, direct), group in itertools.groupby(reads, _kind):
        alike = list(group)
        if not direct:
            yield from _scratch_steps(alike, most_bytes, slab_bytes)
            continue
        for part in batcher.split([read.nbytes for read in alike]):
            yield Step(alike[part], (), sum(read.new_bytes for read in alike[part]))


def _kind(read: Read) -> tuple[object, Device, bool]:
    return read.shard.header, read.device, read.direct


def _scratch_steps(reads: Sequence[Read], most_bytes: float, slab_bytes: int) -> Iterator[Step]:
    pieces: list[Piece] = []
    place = new_bytes = 0
    for read in reads:
        position = 0
        for window, nbytes in _windows(read, slab_bytes):
            new = 0 if position else read.new_bytes
            held = max(new_bytes, pieces[0].read.new_bytes if pieces else 0)
            full = place + nbytes > slab_bytes or (new and held + new > most_bytes)
            if pieces and (full or len(pieces) == MOST_TENSORS):
                yield Step([piece.read for piece in pieces], pieces, new_bytes)
                pieces, place, new_bytes = [], 0, 0
            pieces.append(Piece(read, window, position, nbytes, place))
            position, place, new_bytes = (
                position + nbytes,
                _aligned(place + nbytes),
                new_bytes + new,
            )
    yield Step([piece.read for piece in pieces], pieces, new_bytes)


def _windows(read: Read, slab_bytes: int) -> Iterator[tuple[Window, int]]:
    shape = read.region.shape if read.region else packed_shape(read.entry)
    size = item_bytes(read.entry.dtype)
    # Without a shape, allocating the tensor is what raises.
    for window, items in windows_with_sizes(
        shape if shape and read.nbytes else (), slab_bytes // size
    ):
        yield window, min(items * size, read.nbytes)


def _aligned(nbytes: int) -> int:
    return -(-nbytes // _SCRATCH_ALIGNMENT) * _SCRATCH_ALIGNMENT
