"""`Lazy`: one view of values that have not been read, and what can be done with it unread."""

import functools
import weakref
from collections.abc import Sequence
from typing import Any, Protocol

import msgspec
import torch

from tensorlift._frameworks.torch import TorchDevice
from tensorlift._plan.regions import Region
from tensorlift._plan.views import View, in_order, memory_order, whole_view
from tensorlift._record.values import (
    CopyRegion,
    Joined,
    Operand,
    Stored,
    Values,
    can_be_operand,
    can_cast,
    fill,
)


class Reader(Protocol):
    made: list[weakref.ref[torch.Tensor]]  # Each stored tensor.

    def copy(self, stored: Stored, region: Region | None, target: torch.Tensor) -> None:
        """Into a tensor that the library asked to have filled."""

    def read(self, stored: Stored, region: Region | None, target: torch.Tensor) -> None:
        """Into one of ours, for an operation that needs the values."""

    def mapped(self, stored: Stored, whole: bool) -> torch.Tensor | None:
        """A view of the file, where that is better than a read. `whole` if all of it is used."""


class Memory(msgspec.Struct, eq=False):
    """What all views of one tensor share, as those of a real one share its storage."""

    values: Values
    reader: Reader
    device: TorchDevice
    storage: torch.UntypedStorage | None = None  # Once set, it may have been written to.
    items_read: int = 0

    def like(self, values: Values) -> "Memory":
        return Memory(values, self.reader, self.device)

    def loaded(self, asked: View) -> torch.UntypedStorage:
        if self.storage is None:
            values, tensor = self.values, None
            whole = Lazy(self, whole_view(values.shape), values.dtype)
            if isinstance(values, Stored) and self.device.kind == "host":
                tensor = self.reader.mapped(values, asked.size >= whole.view.size)
            if tensor is None:
                tensor = whole.new_tensor(self.device, self.reader.read)
            assert tensor is not None
            if self.storage is None:  # Or another thread was first.
                self.storage = tensor.untyped_storage()
        return self.storage


class Lazy(msgspec.Struct, eq=False):
    memory: Memory
    view: View
    dtype: torch.dtype  # A view may take the bits for another of the same width.

    def fill(self, target: torch.Tensor, copy: CopyRegion) -> bool:
        """Copies into a target of its shape. False, with nothing done, where that needs values."""
        values = self.memory.values
        if self.dtype != values.dtype:
            if target.dtype != self.dtype:
                return False
            target = target.view(values.dtype)
        return self.memory.storage is None and fill(values, self.view, target, copy)

    def new_tensor(self, device: TorchDevice, copy: CopyRegion) -> torch.Tensor | None:
        """A real one, laid out as a clone would be. None where `fill` cannot make it."""
        shape, strides, _ = in_order(self.view, memory_order(self.view))
        tensor = device.empty_with_strides(shape, strides, self.dtype)
        return tensor if self.fill(tensor, copy) else None

    def copied(self, dtype: torch.dtype, contiguous: bool) -> "Lazy | None":
        """A cast or a clone."""
        values, view = self.memory.values, self.view
        if not (self._can_be_operand() and can_cast(values, dtype)):
            return None
        order = range(len(view.shape)) if contiguous else memory_order(view)
        operand = Operand(values, view.permuted(order))
        casts = values.casts or dtype != self.dtype
        copy = Joined([operand], 0, dtype, operand.view.shape, casts)
        return Lazy(self.memory.like(copy), in_order(view, order), dtype)

    def _can_be_operand(self) -> bool:
        memory = self.memory
        unchanged = memory.storage is None and self.dtype == memory.values.dtype
        return unchanged and can_be_operand(memory.values, self.view)


def joined(lazies: Sequence[Lazy], dim: int, stack: bool) -> Lazy | None:
    """None also where they do not fit together, which is torch's to say."""
    first = lazies[0]
    rank = len(first.view.shape) + stack
    if not -rank <= dim < rank:
        return None
    dim %= rank
    operands, length, kinds = [], 0, set()
    for lazy in lazies:
        view = lazy.view.unsqueezed(dim) if stack else lazy.view
        if len(view.shape) != rank or not lazy._can_be_operand():
            return None
        kinds.add((view.shape[:dim], view.shape[dim + 1 :], lazy.dtype, lazy.memory.device))
        operands.append(Operand(lazy.memory.values, view, length))
        length += view.shape[dim]
    # torch keeps the layout of tensors whose channels come last.
    if len(kinds) > 1 or (rank > 3 and memory_order(operands[0].view) != tuple(range(rank))):
        return None
    before, after, *_ = kinds.pop()
    shape, casts = (*before, length, *after), any(it.values.casts for it in operands)
    memory = first.memory.like(Joined(operands, dim, first.dtype, shape, casts))
    return Lazy(memory, whole_view(shape), first.dtype)


@functools.lru_cache(maxsize=4096)
def views_after(
    operation: Any, view: View, dtype: torch.dtype, *arguments: Any
) -> tuple[torch.dtype, View | list[View]]:
    """The result of one of torch's views, which torch works out on the meta device."""
    last = sum(max(size - 1, 0) * stride for size, stride in zip(*view[:2], strict=True))
    room = torch.empty(view.offset + last + 1, dtype=dtype, device="meta")
    result = operation(room.as_strided(*view), *arguments)
    if isinstance(result, torch.Tensor):
        return result.dtype, _view_of(result)
    return dtype, list(map(_view_of, result))


def _view_of(tensor: torch.Tensor) -> View:
    return View(tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset()))
