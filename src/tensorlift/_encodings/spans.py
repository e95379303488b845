"""Cutting what is read of an encoded tensor into spans of frames, each of which fits scratch."""

import itertools
import operator
from collections.abc import Iterator, Sequence

import msgspec

from tensorlift._encodings.encoding import EncodedEntry, Frames
from tensorlift._format.dtypes import item_bytes
from tensorlift._format.entries import Entry
from tensorlift._plan.regions import Region, region_of

SLAB_BYTES = 32 << 20
# The real bytes of a span. It fits a slab even where its frames grew, which is by under a fifth.
SPAN_BYTES = 16 << 20  # Through the buffer.
_STRAIGHT_SPAN_BYTES = 22 << 20  # Two of these fill a slab, as bf16 weights usually pack.


class Span(msgspec.Struct, gc=False):
    """A range of a tensor's values, and the part of the result that is made of them."""

    frames: Frames
    position: int = 0  # In place: the byte of the result at which they start.
    # Otherwise: a window of the result, its shape, and the bytes between its values in the range.
    window: tuple[slice, ...] = ()
    shape: tuple[int, ...] = ()
    strides: tuple[int, ...] = ()


def straight_spans(entry: EncodedEntry, region: Region | None) -> list[Span]:
    """For one run of values that is decoded in place. No frame is in two spans."""
    width = item_bytes(entry.dtype)
    first = region.start // width if region else 0
    last = first + (region or entry).nbytes // width
    step = _STRAIGHT_SPAN_BYTES // width // entry.frame_values * entry.frame_values
    cuts = [first, *range(first - first % entry.frame_values + step, last, step), last]
    return [Span(entry.frames_of(a, b), (a - first) * width) for a, b in itertools.pairwise(cuts)]


def buffered_spans(entry: EncodedEntry, region: Region | None) -> list[Span]:
    """For values that are decoded into a buffer, from which the framework takes its part."""
    width = item_bytes(entry.dtype)
    region = region or region_of(entry.shape, width, ...)
    strides = strides_of(region, width)
    spans = []
    for window, shape, start in _windows(region.shape, strides, width):
        first = (region.start + start) // width
        frames = entry.frames_of(first, first + _extent(shape, strides, width) // width)
        spans.append(Span(frames, window=window, shape=shape, strides=strides))
    return spans


def covers(spans: Sequence[Span], entry: Entry) -> bool:
    """Whether the spans of one read, which are in order, leave out none of the stored bytes."""
    end = 0
    for span in spans:
        if span.frames.offset > end:
            return False
        end = span.frames.offset + span.frames.nbytes
    return 0 < end == entry.stored_nbytes


def strides_of(region: Region, width: int) -> tuple[int, ...]:
    """Of its dimensions, in bytes. Its run and each of its levels are made of whole ones."""
    counts, pitches = [*region.levels[::2], region.run // width], [*region.levels[1::2], width]
    strides, inside = [], 1
    for size in reversed(region.shape):
        if size > 1 and inside == counts[-1]:
            del counts[-1], pitches[-1]
            inside = 1
        strides.append(pitches[-1] * inside)
        inside *= size
    return tuple(reversed(strides))


def _extent(shape: Sequence[int], strides: Sequence[int], width: int) -> int:
    return width + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))


def _windows(
    shape: tuple[int, ...], strides: tuple[int, ...], width: int
) -> Iterator[tuple[tuple[slice, ...], tuple[int, ...], int]]:
    """Windows whose values lie within `SPAN_BYTES`, each with its shape and its first byte."""
    extents = [_extent(shape[d:], strides[d:], width) for d in range(len(shape) + 1)]
    if extents[0] <= SPAN_BYTES:
        yield (), shape, 0
        return
    cut = next(d for d in range(len(shape)) if extents[d + 1] <= SPAN_BYTES)
    step = (SPAN_BYTES - extents[cut + 1]) // strides[cut] + 1
    for corner in itertools.product(*map(range, shape[:cut]), range(0, shape[cut], step)):
        sizes = (*[1] * cut, min(step, shape[cut] - corner[-1]))
        window = tuple(slice(at, at + size) for at, size in zip(corner, sizes, strict=True))
        yield window, (*sizes, *shape[cut + 1 :]), sum(map(operator.mul, corner, strides))
