"""`move`."""

import itertools
from collections.abc import Iterable, MutableMapping, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, TypeVar

from tensorlift._api.devices import device_for, pump_reaches
from tensorlift._frameworks import Tensor, is_instance
from tensorlift._plan.batches import Batcher
from tensorlift._pump import IO, Access, Failure, File, Job, Stop
from tensorlift._pump.settings import checked_io, choose_settings, choose_write_settings
from tensorlift._storage.failures import explain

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
    name = device_for(f"<{type(target).__name__}>", "torch", device).name
    if is_instance(target, "torch", "Tensor"):
        return move({"": target}, name, io=io)[""]
    if isinstance(target, MutableMapping) and not hasattr(target, "components"):
        torch_moving.move_mapping(target, name, partial(_copy_many, io))
    else:
        with bulk_moves(torch_moving.modules_of(target), io):
            target.to(name)  # type: ignore[attr-defined]
    return target


def bulk_moves(modules: Iterable[Any], io: IO) -> AbstractContextManager[object]:
    """Inside it, this thread's `to`, `cuda` and `cpu` on these modules go through the ring."""
    from tensorlift._frameworks.torch_moving import BulkMoves

    return BulkMoves(modules, partial(_copy_many, io))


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
    if outward:
        settings = choose_write_settings(io, total, files=None, gpu=True)
    else:
        settings = choose_settings(io, total, gpu=True, from_disk=False)

    copies: dict[int, Tensor] = {}
    try:
        job = Job(settings)
        try:
            batcher = Batcher(total)
            for gpu, group in by_gpu.values():
                for part in batcher.split([tensor.nbytes for tensor in group]):
                    copies.update((id(it), device.empty_with_layout(it)) for it in group[part])
                    _queue(job, [(it, copies[id(it)]) for it in group[part]], gpu, outward)
            job.wait()
        finally:
            job.close()
    except BaseException as error:
        copies.clear()  # A traceback keeps its frames' variables, and with them the memory.
        if isinstance(error, Failure):
            raise explain(
                Stop(*error.args), "<memory>", "move", f"tensors to {device.name}"
            ) from None
        raise
    return copies


def _queue(job: Job, pairs: list[tuple[Tensor, Tensor]], gpu: Any, outward: bool) -> None:
    """To the pump, the stretch of addresses that holds the host's tensors is a file in memory."""
    sides = [pair[::-1] if outward else pair for pair in pairs if pair[0].nbytes]
    rows = [(host.data_ptr(), host.nbytes, other.data_ptr()) for host, other in sides]
    if not rows:
        return
    base, end = min(rows)[0], max(start + size for start, size, _ in rows)
    table = [n for start, size, address in rows for n in (start - base, size, address, size)]
    owners = [tensor.detach() for tensor in itertools.chain(*sides)]
    access = Access.WRITE if outward else Access.BUFFERED
    job.add(File.at_address(base, end - base), table, access, owners, gpu.ordinal, gpu.stream())
