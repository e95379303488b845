"""From a strided view of a contiguous tensor back to the part of that tensor which it shows."""

import functools
import itertools
import math
import operator
from collections.abc import Sequence
from typing import NamedTuple

from tensorlift._plan.regions import Region, grid_of


class View(NamedTuple):
    """Its strides and its offset count items."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int = 0

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def permuted(self, order: Sequence[int]) -> "View":
        shape, strides = (tuple(it[d] for d in order) for it in (self.shape, self.strides))
        return View(shape, strides, self.offset)

    def unsqueezed(self, dim: int) -> "View":
        shape, strides = ((*it[:dim], 1, *it[dim:]) for it in (self.shape, self.strides))
        return View(shape, strides, self.offset)

    def cut(self, box: Sequence[range]) -> "View":
        strides = tuple(it.step * stride for it, stride in zip(box, self.strides, strict=True))
        start = sum(it.start * stride for it, stride in zip(box, self.strides, strict=True))
        return View(tuple(map(len, box)), strides, self.offset + start)


# A model cuts a few shapes in the same way, layer after layer.
_remembered = functools.lru_cache(maxsize=4096)


@_remembered
def whole_view(shape: tuple[int, ...]) -> View:
    pitches = itertools.accumulate(reversed(shape), lambda a, b: a * max(b, 1), initial=1)
    return View(shape, tuple(pitches)[-2::-1])


@_remembered
def memory_order(view: View) -> tuple[int, ...]:
    """Its dimensions, from the longest stride to the shortest. Those of size 1 keep their place."""
    longer = [d for d, size in enumerate(view.shape) if size != 1]
    falling = iter(sorted(longer, key=view.strides.__getitem__, reverse=True))
    return tuple(d if size == 1 else next(falling) for d, size in enumerate(view.shape))


def in_order(view: View, order: Sequence[int]) -> View:
    """A view of this shape whose items lie end to end, with its dimensions in this order."""
    dense = whole_view(view.permuted(order).shape)
    return dense.permuted(sorted(range(len(order)), key=order.__getitem__))


@_remembered
def region_of_view(view: View, item_bytes: int) -> Region | None:
    """The view's bytes, or None unless they ascend. The region's `box` is left empty."""
    grid = grid_of(view.shape, [it * item_bytes for it in view.strides], item_bytes)
    if not grid:
        return None
    return Region(view.shape, view.size * item_bytes, view.offset * item_bytes, *grid[1:], ())


@_remembered
def box_of_view(
    view: View, shape: tuple[int, ...]
) -> tuple[tuple[range, ...], tuple[int | None, ...]] | None:
    """What it takes of each of the tensor's dimensions, and which of its own runs along that one.

    None where it has split or merged dimensions.
    """
    pitches = whole_view(shape).strides
    starts = map(operator.mod, (view.offset // pitch for pitch in pitches), shape)
    box = [range(start, start + 1) for start in starts]
    along: list[int | None] = [None] * len(shape)
    for own, (size, stride) in enumerate(zip(view.shape, view.strides, strict=True)):
        if size == 1:
            continue
        dim = next((d for d, pitch in enumerate(pitches) if pitch <= stride and shape[d] > 1), None)
        if dim is None or along[dim] is not None or stride % pitches[dim]:
            return None
        start, step = box[dim].start, stride // pitches[dim]
        box[dim], along[dim] = range(start, start + size * step, step), own
        if box[dim][-1] >= shape[dim]:
            return None
    return tuple(box), tuple(along)
