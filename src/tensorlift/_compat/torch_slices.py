"""Slices for torch, which equal torch's own indexing of the whole tensor."""

import math
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch

from tensorlift._compat.handle import OpenFile
from tensorlift._encodings import EncodedEntry
from tensorlift._frameworks.torch import INTEGERS, device_of
from tensorlift._plan.regions import Region

# Above this share of the rows, one long read is quicker than a read for each.
_MOST_ROWS_SHARE = 0.25


def slice_of(handle: OpenFile, name: str, index: Any) -> Any:
    if handle.lazy and not handle.reader.is_encoded(name):
        return _indexed(handle.tensor(name), index)
    reader, device = handle.reader, handle.device
    shape = reader.shape_of(name, device)
    if region := _region(handle, name, index):
        return reader.read(name, device, region)

    # On a GPU, an index out of range would ruin the whole process. So one element on the CPU stands
    # for the tensor, and a bad index raises torch's own error there.
    index = _on_the_cpu(index)
    _indexed(torch.empty((), dtype=torch.uint8, device="cpu").expand(shape), index)
    first, *rest = (index or (...,)) if isinstance(index, tuple) else (index,)
    if (rows := _rows(first, shape)) is not None:
        needed, places = torch.unique(rows, return_inverse=True)
        entry, units = reader.header.entries[name], shape[0]
        if isinstance(entry, EncodedEntry):  # A row then costs a whole frame.
            units = min(units, math.prod(shape) // entry.frame_values)
        if len(needed) <= _MOST_ROWS_SHARE * units:
            source = reader.read_rows(name, device, needed.tolist())
            return _owning(_indexed(source, (places, *rest)))
    return _owning(_indexed(handle.tensor(name), index))


def _on_the_cpu(index: Any) -> Any:
    if isinstance(index, tuple):
        return tuple(map(_on_the_cpu, index))
    return index.cpu() if isinstance(index, torch.Tensor) else index


def _region(handle: OpenFile, name: str, index: Any) -> Region | None:
    """The selected bytes. None if they form no grid, or if torch should refuse the index."""
    if isinstance(index, list) and not index:
        index = slice(0, 0)
    if any(isinstance(item, np.ndarray) for item in (index if type(index) is tuple else (index,))):
        return None  # Even one of rank 0 may be a mask to torch.
    try:
        return handle.reader.region_of(name, handle.device, index)
    except (IndexError, TypeError, ValueError):
        return None


def _rows(item: Any, shape: tuple[int, ...]) -> torch.Tensor | None:
    """The rows that an item lists, if it is such a list and all of them exist."""
    if isinstance(item, list) and all(type(row) is int and abs(row) < 1 << 62 for row in item):
        item = torch.tensor(item, dtype=torch.int64, device="cpu")
    if not (shape and isinstance(item, torch.Tensor) and item.dtype in (torch.int32, torch.int64)):
        return None
    if not item.numel() or not -shape[0] <= item.min() <= item.max() < shape[0]:
        return None
    return item.long() % shape[0]


def _indexed(tensor: torch.Tensor, index: Any) -> torch.Tensor:
    # Under `with torch.device(...)`, torch would put a list of indices on that device.
    with torch.device("cpu") if _has_list(index) else nullcontext():
        try:
            return tensor[index]
        except NotImplementedError:  # torch cannot gather every dtype, such as packed F4.
            return tensor.view(INTEGERS[tensor.itemsize])[index].view(tensor.dtype)


def _has_list(index: Any) -> bool:
    return any(isinstance(item, list) for item in (index if type(index) is tuple else (index,)))


def _owning(tensor: torch.Tensor) -> torch.Tensor:
    if not tensor.is_contiguous() or tensor.untyped_storage().nbytes() != tensor.nbytes:
        packed = tensor.view(INTEGERS[tensor.itemsize]).clone(memory_format=torch.contiguous_format)
        tensor = packed.view(tensor.dtype)
    device_of(tensor).synchronize()
    return tensor
