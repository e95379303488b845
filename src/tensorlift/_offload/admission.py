"""What comes before offloading: refusing a model, finishing it, and finding its adapter."""

import importlib
from collections.abc import Mapping
from typing import Any

import torch

from tensorlift._frameworks import torch as adapter
from tensorlift._frameworks.torch.plain import PLAIN_TYPES, is_bytes, is_plain, is_subclass
from tensorlift._offload.home import as_plain, layout_of, plain_mode, repoint
from tensorlift._offload.members import (
    has_subclass,
    inner_of,
    is_quantised,
    members_of,
    modules_of,
    places_of,
)
from tensorlift._offload.scopes import is_patched
from tensorlift._text import quoted

_MOVES = ("to", "cuda", "_apply")
# An adapter is at most this share of a model in which only quantised weights are frozen.
_SMALL_SHARE = 1 / 16


def check_movable(components: Mapping[str, torch.nn.Module]) -> None:
    for path, module in modules_of(components):
        hooks = getattr(getattr(module, "_diffusers_hook", None), "hooks", ())
        if hasattr(module, "_hf_hook") or "group_offloading" in hooks:
            raise ValueError(
                "cannot offload a model that accelerate or diffusers already places or "
                "offloads. Load it on the CPU, and enable no other offloading."
            )
        for members, name, tensor in members_of(module):
            if problem := _tensor_problem(tensor, members is module._parameters):
                raise ValueError(f"cannot offload tensor {_name(path, name)}: {problem}")
        if problem := _module_problem(module):
            raise ValueError(f"cannot offload module {_name(path, '')}: {problem}")


def is_unfinished(components: Mapping[str, torch.nn.Module]) -> bool:
    """Whether the model's library would still replace its weights, on a GPU or in a first pass."""
    return any(_is_compressed(it) or _quantises(it) for _, it in modules_of(components))


def finish(components: Mapping[str, torch.nn.Module], gpu: adapter.TorchGpu) -> None:
    """Has the library do that now, with one module on the GPU at a time."""
    with plain_mode():
        for _, module in modules_of(components):
            if _is_compressed(module):
                _decompress(module)
            if _quantises(module):
                try:
                    module._apply(lambda it: it.to(gpu.torch_device), recurse=False)  # type: ignore[no-untyped-call]
                finally:
                    _bring_back(module)


def adapter_of(components: Mapping[str, torch.nn.Module]) -> list[torch.Tensor]:
    """The parameters that are being trained.

    Every parameter needs a gradient until someone freezes it. So that counts only in a component
    that is mostly frozen, and not by its quantisation alone.
    """
    found: list[torch.Tensor] = []
    for root in components.values():
        trained = [it for it in root.parameters() if it.requires_grad and is_plain(it)]
        plain = (it for it in root.modules() if not (is_quantised(it) or is_patched(it)))
        by_hand = any(not it.requires_grad for m in plain for it in m.parameters(recurse=False))
        total = sum(it.nbytes for module in root.modules() for _, _, it in places_of(module))
        if sum(it.nbytes for it in trained) <= total * (0.5 if by_hand else _SMALL_SHARE):
            found += trained
    return found


def _name(path: str, name: str) -> str:
    return quoted(f"{path}.{name}".strip("."))


def _tensor_problem(tensor: torch.Tensor, is_parameter: bool) -> str | None:
    inner = inner_of(tensor) if is_subclass(tensor) and is_parameter else []
    if any(holder.get(name) is not it for holder, name, it in inner):
        return f"this {type(tensor).__name__} does not keep its inner tensors in attributes."
    if inner:
        return next(filter(None, (_tensor_problem(it, False) for _, _, it in inner)), None)
    if getattr(tensor, "is_offloaded", False):
        return "it is already offloaded. Call resize() or remove() on that Offload."
    if tensor.is_meta or torch.nn.parameter.is_lazy(tensor):
        return (
            "it is on the meta device or not made yet, and holds no data. Load the weights first."
        )
    if not (is_plain(tensor) or (is_parameter and _holds_its_bytes(tensor))):
        return (
            f"this {type(tensor).__name__} is sparse, sharded, quantised for the CPU, or a "
            "subclass that does not say where its bytes are."
        )
    if (device := adapter.device_of(tensor)).kind != "host":
        return f"it is on {device.name}. Move the model to the CPU first."
    return None


def _holds_its_bytes(tensor: torch.Tensor) -> bool:
    if type(tensor) in PLAIN_TYPES or not issubclass(type(tensor), torch.nn.Parameter):
        return False
    if torch._C._dispatch_keys(tensor).has(torch._C.DispatchKey.Python):
        return False
    return is_bytes(as_plain(tensor))


def _module_problem(module: torch.nn.Module) -> str | None:
    kind = type(module)
    if "_packed_params" in dir(module) and kind.__module__.startswith("torch.ao."):
        return f"torch's quantised {kind.__name__} runs only on the CPU."
    moves_itself = any(getattr(kind, it) is not getattr(torch.nn.Module, it) for it in _MOVES)
    if moves_itself and not module._modules and is_quantised(module) and not has_subclass(module):
        return f"this quantised {kind.__name__} moves its tensors in a way of its own."
    return None


def _is_compressed(module: torch.nn.Module) -> bool:
    is_placed = type(module._parameters).__module__.startswith("compressed_tensors.")
    return is_placed or "ct_decompress_hook" in vars(module)


def _decompress(module: Any) -> None:
    """A first pass would unpack every weight at once, and tie each to the device that it is on."""
    if hook := vars(module).get("ct_decompress_hook"):
        module._forward_pre_hooks[hook.id](module, ())
    importlib.import_module("compressed_tensors.offload").remove_dispatch(module)


def _quantises(module: torch.nn.Module) -> bool:
    return any(
        _holds_its_bytes(it)
        and type(it).to is not torch.Tensor.to
        and it.is_floating_point()
        and it.itemsize > 1
        for it in module.parameters(recurse=False)
    )


def _bring_back(module: torch.nn.Module) -> None:
    """The library's own move would leave its scales on the GPU."""
    copies: dict[object, torch.Tensor] = {}
    for tensor, plain in [(it, as_plain(it)) for _, _, it in places_of(module)]:
        view = plain.data_ptr(), layout_of(plain)
        if view not in copies:
            copies[view] = plain.cpu()
        repoint(tensor, copies[view].untyped_storage(), copies[view])
