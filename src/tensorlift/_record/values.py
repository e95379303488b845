"""Where a stand-in's values come from: a tensor of a file, or a copy of views of other values.

Filling a target with a view of them comes down to copies from regions of stored tensors.
"""

import bisect
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

import msgspec
import torch

from tensorlift._format.dtypes import CASTABLE
from tensorlift._frameworks import torch as adapter
from tensorlift._plan.regions import Region
from tensorlift._plan.views import View, box_of_view, memory_order, region_of_view, whole_view
from tensorlift._storage.tree import Shard

_CASTABLE = frozenset(map(adapter.torch_dtype, CASTABLE))

# Copies a region of a stored tensor, or all of it, into a target of that shape.
CopyRegion: TypeAlias = Callable[["Stored", Region | None, torch.Tensor], None]


class Stored(msgspec.Struct, eq=False, gc=False):
    """A tensor of a file."""

    shard: Shard
    name: str
    dtype: torch.dtype
    shape: tuple[int, ...]
    nbytes: int
    number: int  # In the order in which loaders go through a checkpoint.

    @property
    def casts(self) -> bool:
        return False

    def fill(self, view: View, target: torch.Tensor, copy: CopyRegion) -> bool:
        if view == whole_view(self.shape):
            copy(self, None, target)
            return True
        order = memory_order(view)
        if (ascending := view.permuted(order)) != view:
            target = target.permute(order)
        if not (region := region_of_view(ascending, self.dtype.itemsize)):
            return False
        whole = _viewed_as(target, self.shape) if region.nbytes == self.nbytes else None
        copy(self, *((region, target) if whole is None else (None, whole)))
        return True


class Operand(NamedTuple):
    """A view that `can_be_operand`."""

    values: "Values"
    view: View
    start: int = 0  # Along the dimension of the join.


class Joined(msgspec.Struct, eq=False, gc=False):
    """The contiguous result of a `cat` or a `stack`, or with one operand of a cast or a clone."""

    operands: Sequence[Operand]
    dim: int
    dtype: torch.dtype
    shape: tuple[int, ...]
    casts: bool  # Whether a stored tensor under it has another dtype.

    def fill(self, view: View, target: torch.Tensor, copy: CopyRegion) -> bool:
        if not (found := self._box_of(view, target)):
            return False
        box, target = found
        if len(self.operands) == 1:
            return self.operands[0].values.fill(self.operands[0].view.cut(box), target, copy)
        taken = box[self.dim]
        for operand in self.operands:
            first = bisect.bisect_left(taken, operand.start)
            last = bisect.bisect_left(taken, operand.start + operand.view.shape[self.dim])
            if inside := taken[first:last]:
                own = range(inside.start - operand.start, inside.stop - operand.start, inside.step)
                cut = operand.view.cut((*box[: self.dim], own, *box[self.dim + 1 :]))
                filled = operand.values.fill(cut, target.narrow(self.dim, first, len(own)), copy)
                assert filled
        return True

    def _box_of(
        self, view: View, target: torch.Tensor
    ) -> tuple[Sequence[range], torch.Tensor] | None:
        """The box that a view shows, and the target in the shape of that box."""
        if found := box_of_view(view, self.shape):
            box, along = found
            strides = [0 if own is None else target.stride(own) for own in along]
            return box, target.as_strided(list(map(len, box)), strides)
        order = memory_order(view)
        region, target = region_of_view(view.permuted(order), 1), target.permute(order)
        is_whole = region and region.run == whole_view(self.shape).size
        whole = _viewed_as(target, self.shape) if is_whole else None
        return None if whole is None else (list(map(range, self.shape)), whole)


Values: TypeAlias = Stored | Joined


def fill(values: Values, view: View, target: torch.Tensor, copy: CopyRegion) -> bool:
    """Gives the target what copying the view would. False, with nothing done, where it cannot."""
    if not view.size:
        return True
    return can_cast(values, target.dtype) and values.fill(view, target, copy)


def _viewed_as(target: torch.Tensor, shape: tuple[int, ...]) -> torch.Tensor | None:
    """Undoes a reshape of the source on the target, where its strides allow that."""
    try:
        return target.view(shape)
    except RuntimeError:
        return None


def can_cast(values: Values, dtype: torch.dtype) -> bool:
    """Two casts may round otherwise than one, so only one is left to the read."""
    return dtype == values.dtype or (not values.casts and {dtype, values.dtype} <= _CASTABLE)


def can_be_operand(values: Values, view: View) -> bool:
    """Whether `fill` serves this view, and so each box of it."""
    if not view.size:
        return False
    if isinstance(values, Joined):
        return box_of_view(view, values.shape) is not None
    return region_of_view(view.permuted(memory_order(view)), 1) is not None
