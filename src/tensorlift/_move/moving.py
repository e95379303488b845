"""What a move of torch tensors asks for, and moving a mapping of them."""

from collections.abc import Mapping, MutableMapping
from typing import Any, NamedTuple

import torch

from tensorlift._frameworks import torch as adapter
from tensorlift._frameworks.torch.plain import is_bytes
from tensorlift._move.mover import copy_many
from tensorlift._pump import IO


def modules_of(target: Any) -> list[torch.nn.Module]:
    """A module itself, or the components of a diffusers pipeline."""
    if isinstance(target, torch.nn.Module):
        return [target]
    components = getattr(target, "components", None)
    if not isinstance(components, Mapping) or not callable(getattr(target, "to", None)):
        raise TypeError(
            "move takes a module, a diffusers pipeline, a tensor or a mapping that can change, "
            f"not {type(target).__name__}"
        )
    return [part for part in components.values() if isinstance(part, torch.nn.Module)]


class MoveRequest(NamedTuple):
    device: torch.device
    dtype: torch.dtype | None = None
    non_blocking: bool = False


def request_of(verb: str, args: Any, kwargs: dict[str, Any]) -> MoveRequest | None:
    """What a tensor's `to`, `cuda` or `cpu` asks for, or None where that is no plain move."""
    if verb == "to" and len(args) <= 3 and kwargs.keys() <= {"device", "dtype", "non_blocking"}:
        try:
            device, dtype, non_blocking, _ = torch._C._nn._parse_to(*args, **kwargs)
        except (RuntimeError, TypeError):
            return None
        return None if device is None else MoveRequest(device, dtype, non_blocking)
    if kwargs or len(args) > (verb == "cuda"):
        return None
    named = args[0] if args and args[0] is not None else verb
    device = torch.device("cuda", named) if isinstance(named, int) else torch.device(named)
    return MoveRequest(device) if device.type == verb else None


def move_mapping(tensors: MutableMapping[Any, Any], device: Any, io: IO) -> None:
    """Tensors that are one view of one memory stay so. Other values are left alone."""
    found = {key: it for key, it in tensors.items() if isinstance(it, torch.Tensor)}
    views = {key: _view_of(it) for key, it in found.items()}
    originals = {views[key]: it for key, it in found.items()}
    grads = {id(it): it.grad for it in found.values() if it.is_leaf and it.grad is not None}
    sources = [*originals.values(), *grads.values()]
    copies = copy_many(sources, adapter.open_device(device), io)
    for it in sources:
        if id(it) not in copies:
            with torch.set_grad_enabled(not it.is_leaf):
                copies[id(it)] = it.to(device)

    made: dict[int, torch.Tensor] = {}
    for key, tensor in found.items():
        if id(tensor) not in made:
            grad = copies[id(grads[id(tensor)])] if id(tensor) in grads else None
            copy = copies[id(original := originals[views[key]])]
            made[id(tensor)] = tensor if copy is original else _moved(tensor, copy, grad)
        tensors[key] = made[id(tensor)]


def _view_of(tensor: torch.Tensor) -> object:
    if not is_bytes(tensor) or not tensor.numel() or not adapter.has_address(tensor):
        return id(tensor)
    layout = (tensor.dtype, tensor.shape, tensor.stride())
    return tensor.device, tensor.data_ptr(), layout


def _moved(tensor: torch.Tensor, copy: torch.Tensor, grad: torch.Tensor | None) -> torch.Tensor:
    if not tensor.is_leaf:
        return copy
    if not isinstance(tensor, torch.nn.Parameter):
        tensor = copy.detach().requires_grad_() if tensor.requires_grad else copy
    elif torch._has_compatible_shallow_copy_type(tensor, copy):
        tensor.data = copy
    else:
        tensor = torch.nn.Parameter(copy, tensor.requires_grad)
    if grad is not None:
        tensor.grad = grad
    return tensor
