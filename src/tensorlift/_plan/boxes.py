"""Rectangular parts of a tensor: boxes of indices, and windows that fit a buffer."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import TypeAlias

# One ascending range of indices for each dimension.
Box: TypeAlias = tuple[range, ...]


def whole(shape: Sequence[int]) -> Box:
    return tuple(map(range, shape))


def shape_of(box: Box) -> tuple[int, ...]:
    return tuple(map(len, box))


def items_in(box: Box) -> int:
    return math.prod(shape_of(box))


def index_of(box: Box) -> tuple[slice, ...]:
    return tuple(slice(taken.start, taken.stop, taken.step) for taken in box)


def bounds_of(boxes: Sequence[Box]) -> Box:
    """A box that holds all of these, none of which is empty. It has steps only where all agree."""
    return tuple(
        along[0]
        if len(set(along)) == 1
        else range(min(taken[0] for taken in along), max(taken[-1] for taken in along) + 1)
        for along in zip(*boxes, strict=True)
    )


def clipped(box: Box, limits: Box) -> Box:
    """What it has between the first and the last index of `limits`."""
    return tuple(
        taken[
            len(range(taken.start, to[0], taken.step)) : len(
                range(taken.start, to[-1] + 1, taken.step)
            )
        ]
        for taken, to in zip(box, limits, strict=True)
    )


def within(inner: Box, outer: Box) -> tuple[slice, ...]:
    """The index of `inner`, which is not empty, in a tensor that holds `outer`."""
    return tuple(
        slice(it.index(part[0]), it.index(part[-1]) + 1, max(1, part.step // it.step))
        for part, it in zip(inner, outer, strict=True)
    )


def pieces_of(box: Box, most_items: int) -> Iterator[Box]:
    """Cuts a box into boxes of at most so many items, in row-major order."""
    for window in windows(shape_of(box), most_items):
        yield (*(taken[cut] for taken, cut in zip(box, window, strict=False)), *box[len(window) :])


def between(box: Box, start: int, stop: int) -> Iterator[Box]:
    """The few boxes that make up its items from `start` up to `stop`, in row-major order."""
    if not box:
        yield ()
        return
    rows, inner = box[0], items_in(box[1:])
    while start < stop:
        row, inside = divmod(start, inner)
        if inside or stop - start < inner:
            taken = min(inner - inside, stop - start)
            yield from (
                (rows[row : row + 1], *it) for it in between(box[1:], inside, inside + taken)
            )
        else:
            taken = (stop - start) // inner * inner
            yield (rows[row : row + taken // inner], *box[1:])
        start += taken


def windows(shape: Sequence[int], most_elements: int) -> Iterator[tuple[slice, ...]]:
    """Indices that cover a tensor in row-major order, each at most so many elements."""
    return (window for window, _ in windows_with_sizes(shape, most_elements))


def windows_with_sizes(
    shape: Sequence[int], most_elements: int
) -> Iterator[tuple[tuple[slice, ...], int]]:
    if (whole := math.prod(shape)) <= most_elements:
        yield (), whole
        return
    cut = next(d for d in range(len(shape)) if math.prod(shape[d + 1 :]) <= most_elements)
    inner = math.prod(shape[cut + 1 :])
    step = most_elements // inner
    for outer in itertools.product(*map(range, shape[:cut])):
        leading = tuple(slice(at, at + 1) for at in outer)
        for start in range(0, shape[cut], step):
            yield (*leading, slice(start, start + step)), inner * min(step, shape[cut] - start)
