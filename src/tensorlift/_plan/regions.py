"""From an index or a `Part` to the bytes of a tensor that it selects."""

import functools
import itertools
import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

# Others may equal an integer without being one, or change after they were cached.
_PLAIN_BOUNDS = frozenset({int, type(None)})


@dataclass(frozen=True)
class Part:
    """Part `index` of `of` along dimension `dim`, as `torch.chunk` cuts them.

    Where that makes too few parts, the rest are empty.
    """

    dim: int
    index: int
    of: int

    def __post_init__(self) -> None:
        for field in ("dim", "index", "of"):
            object.__setattr__(self, field, operator.index(getattr(self, field)))
        if not 0 <= self.index < self.of:
            raise ValueError(f"a Part needs 0 <= index < of, not index={self.index}, of={self.of}")


def index_of_part(part: Part, shape: Sequence[int]) -> tuple[slice, ...]:
    if not -len(shape) <= part.dim < len(shape):
        raise IndexError(f"there is no dimension {part.dim} in shape {list(shape)}")
    dim = part.dim % len(shape)
    size = -(-shape[dim] // part.of)
    return (*[slice(None)] * dim, slice(part.index * size, (part.index + 1) * size))


class Region(NamedTuple):
    """Equal runs of bytes on a grid, which laid end to end are the result in row-major order."""

    shape: tuple[int, ...]
    nbytes: int
    start: int  # Of the first run, from the start of the tensor.
    run: int
    levels: tuple[int, ...]  # A count and a stride for each, outermost first. Empty for one run.
    box: tuple[range, ...]  # What it takes of each of the tensor's dimensions.


def region_of(shape: Sequence[int], item_bytes: int, index: Any) -> Region:
    """Indexes as NumPy does, with integers, slices of positive step, None and one ellipsis."""
    if index is ...:
        return _region_of_slices(tuple(shape), item_bytes, ())
    items = index if type(index) is tuple else (index,)
    if all(type(item) is slice for item in items):
        bounds = tuple([(item.start, item.stop, item.step) for item in items])
        if _PLAIN_BOUNDS.issuperset(map(type, itertools.chain(*bounds))):
            return _region_of_slices(tuple(shape), item_bytes, bounds)
    return _worked_out(shape, item_bytes, index)


@functools.lru_cache(maxsize=256)
def _region_of_slices(
    shape: tuple[int, ...], item_bytes: int, bounds: tuple[tuple[int | None, ...], ...]
) -> Region:
    """A model cuts a few shapes in the same way, layer after layer."""
    return _worked_out(shape, item_bytes, tuple(itertools.starmap(slice, bounds)))


def _worked_out(shape: Sequence[int], item_bytes: int, index: Any) -> Region:
    result: list[int] = []
    ranges: list[range] = []
    for item in _spelled_out(index, len(shape)):
        if item is None:
            result.append(1)
            continue
        ranges.append(_range_of(item, len(ranges), shape[len(ranges)]))
        if isinstance(item, slice):
            result.append(len(ranges[-1]))
    nbytes = item_bytes * math.prod(result)
    if not nbytes:
        return Region(tuple(result), 0, 0, 0, (), tuple(ranges))

    pitches = list(itertools.accumulate(reversed(shape), operator.mul, initial=item_bytes))[-2::-1]
    pairs = list(zip(ranges, pitches, strict=True))
    strides = [taken.step * pitch for taken, pitch in pairs]
    grid = grid_of(list(map(len, ranges)), strides, item_bytes)
    assert grid
    start = sum(taken.start * pitch for taken, pitch in pairs)
    return Region(tuple(result), nbytes, start, *grid[1:], tuple(ranges))


def grid_of(
    shape: Sequence[int], byte_strides: Sequence[int], item_bytes: int
) -> tuple[int, int, tuple[int, ...]] | None:
    """The extent, run and levels of a view that is not empty. None unless its items ascend."""
    extent = run = item_bytes
    levels: list[int] = []
    for count, stride in zip(reversed(shape), reversed(byte_strides), strict=True):
        if count == 1:
            continue
        if stride < extent:
            return None
        if not levels and stride == run:
            run *= count
        elif levels and stride == levels[0] * levels[1]:
            levels[0] *= count
        else:
            levels[:0] = (count, stride)
        extent += (count - 1) * stride
    return extent, run, tuple(levels)


def as_integer(item: Any) -> int | None:
    """The number that an item of an index stands for. Booleans and arrays index differently."""
    if type(item) is int:
        return item
    dtype = str(getattr(item, "dtype", ""))
    if (
        isinstance(item, bool)
        or getattr(item, "ndim", 0) != 0
        or dtype.endswith(("bool", "torch.uint8"))
    ):
        return None
    try:
        return operator.index(item)
    except TypeError:
        return None


def _spelled_out(index: Any, rank: int) -> list[Any]:
    items = list(index) if isinstance(index, tuple) else [index]
    ellipses = [place for place, item in enumerate(items) if item is ...]
    if len(ellipses) > 1:
        raise IndexError("an index may have only one ellipsis")
    given = sum(item is not None for item in items) - len(ellipses)
    if given > rank:
        raise IndexError(f"{given} indices are too many for {rank} dimension(s)")
    place = ellipses[0] if ellipses else len(items)
    items[place : place + 1] = [slice(None)] * (rank - given)
    return items


def _range_of(item: Any, dimension: int, size: int) -> range:
    if isinstance(item, slice):
        taken = range(size)[item]
        if taken.step < 0:
            raise ValueError("a slice's step must be positive")
        return taken
    number = as_integer(item)
    if number is None:
        raise TypeError(f"an index takes integers, slices, None and ..., not {type(item).__name__}")
    if not -size <= number < size:
        raise IndexError(f"index {number} is out of range for dimension {dimension} of size {size}")
    return range(number % size, number % size + 1)
