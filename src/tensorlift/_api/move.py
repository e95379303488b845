"""`move`."""

import itertools
import math
import sys
import traceback
from collections.abc import Iterable, MutableMapping, Sequence
from contextlib import AbstractContextManager, closing
from functools import partial
from typing import Any, TypeVar

from tensorlift._api.devices import device_for, pump_reaches
from tensorlift._api.memory import MemoryCopies, Row
from tensorlift._frameworks import Tensor, is_instance
from tensorlift._plan.batches import Batcher
from tensorlift._pump import IO
from tensorlift._pump.settings import checked_io

_Target = TypeVar("_Target")


def move(target: _Target, device: object, *, io: IO | None = None) -> _Target:
    """A fast `.to(device)` between the CPU and a GPU. Returns the target, as `Module.to` does.

    Args:
        target: A module, a diffusers pipeline or a mapping of tensors, which changes in place. For
            a lone tensor the moved one is returned.
        device: Whatever `torch.device` takes.
        io: Tuning. The defaults are the fast settings.
    """
    from tensorlift._frameworks import torch_moving

    io = checked_io(io)
    opened = device_for(f"<{type(target).__name__}>", "torch", device)
    name = opened.name
    if is_instance(target, "torch", "Tensor"):
        tensor: Tensor = target
        recorded = tensor.requires_grad and sys.modules["torch"].is_grad_enabled()
        copies = {} if recorded else _copy_many(io, [tensor], opened)
        moved: _Target = copies[id(tensor)] if copies else tensor.to(name)
        return moved
    if isinstance(target, MutableMapping) and not hasattr(target, "components"):
        torch_moving.move_mapping(target, name, partial(_copy_many, io))
    else:
        with bulk_moves(torch_moving.modules_of(target), io):
            target.to(name)  # type: ignore[attr-defined]
    return target


def bulk_moves(
    modules: Iterable[Any], io: IO, group_bytes: float = math.inf
) -> AbstractContextManager[object]:
    """Inside it, this thread's `to`, `cuda` and `cpu` on these modules go through the ring."""
    from tensorlift._frameworks.torch_moving import BulkMoves

    return BulkMoves(modules, partial(_copy_many, io), group_bytes)


def _copy_many(io: IO, tensors: Sequence[Tensor], device: Any) -> dict[int, Tensor]:
    from tensorlift._frameworks import torch as adapter
    from tensorlift._frameworks.torch_moving import is_bytes

    outward = device.kind == "host"
    by_gpu: dict[int, tuple[Any, list[Tensor]]] = {}
    for tensor in filter(is_bytes, tensors):
        home = adapter.device_of(tensor)
        gpu = home if outward else device
        if {home.kind, device.kind} == {"host", "cuda"} and pump_reaches(gpu.ordinal, io):
            by_gpu.setdefault(gpu.ordinal, (gpu, []))[1].append(tensor)
    total = sum(tensor.nbytes for _, group in by_gpu.values() for tensor in group)
    if not by_gpu:
        return {}

    copies: dict[int, Tensor] = {}
    try:
        with closing(MemoryCopies(io, total, outward)) as job:
            batcher = Batcher(total)
            for gpu, group in by_gpu.values():
                for part in batcher.split([tensor.nbytes for tensor in group]):
                    copies.update((id(it), device.empty_with_layout(it)) for it in group[part])
                    _queue(job, [(it, copies[id(it)]) for it in group[part]], gpu, outward)
            job.wait()
    except BaseException as error:
        # A traceback keeps its frames' variables, and with them the memory.
        copies.clear()
        traceback.clear_frames(error.__traceback__)
        raise
    return copies


def _queue(job: MemoryCopies, pairs: list[tuple[Tensor, Tensor]], gpu: Any, outward: bool) -> None:
    sides = [pair[::-1] if outward else pair for pair in pairs if pair[0].nbytes]
    if rows := [Row(_addresses(host), _addresses(on_gpu)) for host, on_gpu in sides]:
        job.queue(rows, [tensor.detach() for tensor in itertools.chain(*sides)], gpu)


def _addresses(tensor: Tensor) -> range:
    return range(tensor.data_ptr(), tensor.data_ptr() + tensor.nbytes)
