"""Where a module keeps its tensors. A quantised weight may consist of several.

A wrapper, as in torchao, names its inner tensors. A subclass of `Parameter`, as in bitsandbytes,
holds its bytes itself, and has its scales attached: in attributes, or in helper objects.
"""

import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeAlias

import torch

from tensorlift._frameworks.torch.plain import PLAIN_TYPES

# A dictionary, a key, and the tensor that it has there.
Place: TypeAlias = tuple[Any, str, torch.Tensor]

_HELPER_DEPTH = 3


def modules_of(components: Mapping[str, torch.nn.Module]) -> Iterator[tuple[str, torch.nn.Module]]:
    """Each module once, with its path."""
    seen: set[torch.nn.Module] = set()
    for name, root in components.items():
        yield from root.named_modules(seen, name)


def own_type(tensor: torch.Tensor) -> type:
    """The class that the model gave it, also while it is offloaded."""
    return getattr(type(tensor), "stands_for", type(tensor))


def is_wrapper(tensor: torch.Tensor) -> bool:
    return hasattr(type(tensor), "__tensor_flatten__")


def members_of(module: torch.nn.Module) -> list[Place]:
    groups = (module._parameters, module._buffers)
    return [(it, name, held) for it in groups for name, held in it.items() if held is not None]


def inner_of(tensor: Any) -> list[Place]:
    """The plain tensors of a wrapper, at any depth."""
    found: list[Place] = []
    for name in tensor.__tensor_flatten__()[0] if is_wrapper(tensor) else ():
        inner = getattr(tensor, name)
        found += inner_of(inner) if is_wrapper(inner) else [(vars(tensor), name, inner)]
    return found


def attached_to(module: torch.nn.Module) -> list[Place]:
    """What a module with a subclass of `Parameter` holds beside its members."""
    holders = [vars(it) for it in module._parameters.values() if _has_attachments(type(it))]  # type: ignore[arg-type]
    if not holders:
        return []
    holders.append(vars(module))
    found, seen = [], set()
    for _ in range(_HELPER_DEPTH):
        helpers = []
        for holder in holders:
            for name, value in holder.items():
                if (role := _role(value.__class__)) is torch.Tensor:
                    found.append((holder, name, value))
                elif role and id(value) not in seen:
                    seen.add(id(value))
                    helpers.append(vars(value))
        holders = helpers
    return found


def places_of(module: torch.nn.Module) -> list[Place]:
    """Every tensor of its own that has bytes, or stands in for some."""
    found = []
    for place in members_of(module):
        found += inner_of(place[2]) or [place]
    return found + attached_to(module)


def rebuilt(wrapper: Any, change: Callable[[torch.Tensor], torch.Tensor]) -> torch.Tensor:
    """A wrapper of other inner tensors. It takes their device, which an existing one cannot."""
    names, context = wrapper.__tensor_flatten__()
    before = {name: getattr(wrapper, name) for name in names}
    inner = {
        name: rebuilt(it, change) if is_wrapper(it) else change(it) for name, it in before.items()
    }
    made: torch.Tensor = type(wrapper).__tensor_unflatten__(
        inner, context, wrapper.shape, wrapper.stride()
    )
    vars(made).update(vars(wrapper) | vars(made))
    return made.requires_grad_(wrapper.requires_grad)


def has_subclass(module: torch.nn.Module) -> bool:
    return any(own_type(it) not in PLAIN_TYPES for it in module.parameters(recurse=False))


def is_quantised(module: torch.nn.Module) -> bool:
    """Whether it stores a weight in another form than it computes with."""
    dtypes = (it.dtype for it in module.parameters(recurse=False))
    return has_subclass(module) or any(
        it.itemsize == 1 or not (it.is_floating_point or it.is_complex) for it in dtypes
    )


@functools.cache
def _has_attachments(kind: Any) -> bool:
    kind = getattr(kind, "stands_for", kind)
    return kind is not torch.nn.Parameter and issubclass(kind, torch.nn.Parameter)


@functools.cache
def _role(kind: type) -> type | None:
    """`torch.Tensor` for a tensor, and `object` for a helper that may hold some."""
    if issubclass(kind, torch.Tensor):
        return torch.Tensor
    is_code = any("__call__" in vars(it) for it in kind.__mro__)
    return object if kind.__dictoffset__ and not (is_code or issubclass(kind, dict)) else None
