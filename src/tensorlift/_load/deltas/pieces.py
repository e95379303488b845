"""`Piece`: the words of a read, or some of them, end to end in memory where the codec works."""

from collections.abc import Iterator, Sequence
from typing import cast

import msgspec

from tensorlift._encodings.delta.codec import DeltaCodec, WordView
from tensorlift._encodings.delta.record import word_bytes
from tensorlift._encodings.spans import strides_of
from tensorlift._format.dtypes import item_bytes, item_shape
from tensorlift._frameworks import Device, Tensor, Window
from tensorlift._load.reads import Read
from tensorlift._plan.boxes import windows
from tensorlift._plan.regions import Region, region_of
from tensorlift._plan.views import View, region_of_view
from tensorlift._pump import IO, DriverStream


class Piece(msgspec.Struct, eq=False, gc=False):
    read: Read
    region: Region | None  # Of the stored tensor. None for all of it.
    device: Device
    words: WordView  # In scratch memory, its address is 0 until it has some.
    tensor: Tensor = None  # What owns that memory.
    window: Window = ()  # In scratch memory: the part of the read's tensor that it is for.
    hash: int = 0  # Of what its memory holds.

    @property
    def nbytes(self) -> int:
        return self.region.nbytes if self.region else self.read.nbytes


def piece_in(read: Read, tensor: Tensor, address: int) -> Piece:
    """All of a read, in its own tensor."""
    return Piece(read, read.region, read.device, _words(read, read.region, address), tensor)


def pieces_for_scratch(read: Read, device: Device, most_bytes: int) -> Iterator[Piece]:
    entry, width = read.entry, item_bytes(read.entry.dtype)
    shape = item_shape(entry.dtype, entry.shape)
    whole = read.region or region_of((entry.nbytes,) if shape is None else shape, width, ...)
    strides = tuple(it // width for it in strides_of(whole, width))
    view = View(whole.shape, strides, whole.start // width)
    for window in windows(whole.shape, most_bytes // width):
        padded = (*window, *[slice(None)] * (len(whole.shape) - len(window)))
        box = [range(size)[taken] for size, taken in zip(whole.shape, padded, strict=True)]
        region = region_of_view(view.cut(box), width)
        yield Piece(read, region, device, _words(read, region, 0), window=window)


def codec_on(device: Device, io: IO) -> DeltaCodec:
    return DeltaCodec(io, cast(DriverStream | None, device.gpu_stream()))


def by_device(pieces: Sequence[Piece]) -> dict[Device, list[Piece]]:
    groups: dict[Device, list[Piece]] = {}
    for piece in pieces:
        groups.setdefault(piece.device, []).append(piece)
    return groups


def take_hashes(pieces: Sequence[Piece], io: IO) -> None:
    for device, own in by_device(pieces).items():
        file = own[0].read.shard.source.name
        hashes = codec_on(device, io).hash(file, [it.words for it in own])
        for piece, found in zip(own, hashes, strict=True):
            piece.hash = found


def _words(read: Read, region: Region | None, address: int) -> WordView:
    if not region:
        return WordView.of_bytes(address, read.entry.dtype, read.nbytes)
    width = word_bytes(read.entry.dtype)
    dimensions = [(inside := region.run // width, 1, 1)]
    for count, stride in zip(region.levels[-2::-2], region.levels[::-2], strict=True):
        dimensions.append((count, stride // width, inside))
        inside *= count
    return WordView(address, width, region.start // width, tuple(dimensions))
