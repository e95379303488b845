"""Finding the part of a DTensor that this rank holds."""

import sys
from typing import Any

import torch

from tensorlift._frameworks.device import UnsupportedError
from tensorlift._plan.boxes import Box, items_in, shape_of

_BEFORE_2_5 = torch.__version__ < "2.5"  # torch compares this as a version.
_MODULE = "torch.distributed._tensor" if _BEFORE_2_5 else "torch.distributed.tensor"
_FSDP2 = ("torch.distributed.fsdp._fully_shard.", "torch.distributed._composable.fsdp.")


def is_sharded(value: Any) -> bool:
    module = sys.modules.get(_MODULE)
    return module is not None and isinstance(value, module.DTensor)


def local_tensor(value: Any) -> Any:
    """A DTensor's tensor on this rank. Anything else stays as it is."""
    return value._local_tensor if is_sharded(value) else value


def is_of_sharding(hook: Any) -> bool:
    """Whether it is one of FSDP2's hooks, which keep its books and change no value."""
    module = getattr(getattr(hook, "hook", hook), "__module__", None) or ""
    return module.startswith(_FSDP2)


def sharded_like(model: Any, local: torch.Tensor) -> torch.Tensor:
    """A DTensor that is laid out as `model` and has this part. If that is none, the part itself."""
    if not is_sharded(model):
        return local
    # `from_local` would move the part to the mesh's device, although FSDP may keep it on the CPU.
    made: torch.Tensor = sys.modules[_MODULE].DTensor(local, model._spec, requires_grad=False)
    return made


def local_part(tensor: Any) -> tuple[torch.Tensor, Box]:
    """This rank's tensor, and where that lies in the whole."""
    local: torch.Tensor = tensor._local_tensor
    mesh = tensor.device_mesh
    if (coordinate := mesh.get_coordinate()) is None:
        return local, (range(0),) * max(1, tensor.dim())
    if _BEFORE_2_5 and _is_cut_twice(tensor):
        # Its placements do not say which cut came first, and FSDP2 makes them in reverse.
        raise UnsupportedError("a DTensor that is sharded twice in one dimension needs torch 2.5")
    # Each placement cuts the indices as it would cut the tensor.
    indices = {dim: torch.arange(size, device="cpu") for dim, size in enumerate(tensor.shape)}
    for axis, placement in enumerate(tensor.placements):
        if placement.is_partial():
            raise UnsupportedError("it is a partial DTensor; redistribute it first")
        if not placement.is_replicate():
            dim = placement.dim % tensor.dim()
            spread = indices[dim].view(*[1] * dim, -1, *[1] * (tensor.dim() - dim - 1))
            parts, _ = placement._split_tensor(spread, mesh.size(axis), with_padding=False)
            indices[dim] = parts[coordinate[axis]].reshape(-1)
    box = tuple(
        range(int(it[0]), int(it[-1]) + 1) if len(it) else range(0) for it in indices.values()
    )
    if shape_of(box) != tuple(local.shape) and (items_in(box) or local.numel()):
        raise UnsupportedError("its local part is not one block of the whole")
    return local, box


def _is_cut_twice(tensor: Any) -> bool:
    axes = zip(tensor.placements, tensor.device_mesh.shape, strict=True)
    dims = [placement.dim for placement, ranks in axes if placement.is_shard() and ranks > 1]
    return len(set(dims)) < len(dims)
