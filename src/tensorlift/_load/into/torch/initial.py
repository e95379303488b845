"""The values that a module's own initialisation gives to some of its tensors on the meta device."""

from collections.abc import Callable, Collection, Iterable
from typing import Any

import torch


def values_by_reset(
    root: torch.nn.Module, wanted: Collection[torch.Tensor]
) -> dict[int, torch.Tensor]:
    """The values that `reset_parameters` gives, which is how torch and FSDP initialise."""
    modules = (it for it in root.modules() if hasattr(type(it), "reset_parameters"))
    return initial_values(((it, it.reset_parameters) for it in modules), wanted)


def initial_values(
    initialisers: Iterable[tuple[torch.nn.Module, Any]], wanted: Collection[torch.Tensor]
) -> dict[int, torch.Tensor]:
    """Host tensors, by id. Each module comes with the call that initialises it."""
    left, made = set(map(id, wanted)), dict[int, torch.Tensor]()
    for module, initialise in initialisers:
        if not left:
            break
        if not left.isdisjoint(map(id, (*module.parameters(), *module.buffers()))):
            with torch.inference_mode(False):  # Inference tensors would count no writes.
                made |= _initialised(module, initialise, left)
            left -= made.keys()
    return made


def _initialised(
    module: torch.nn.Module, initialise: Callable[[], object], wanted: set[int]
) -> dict[int, torch.Tensor]:
    """Initialises stand-ins, since that would also overwrite the weights beside those wanted."""
    places: list[tuple[Any, str, torch.Tensor]] = [
        (members, name, tensor)
        for part in module.modules()
        for members in (part._parameters, part._buffers)
        for name, tensor in members.items()
        if tensor is not None
    ]
    blanks = [
        torch.zeros(it.shape, dtype=it.dtype, device="cpu" if id(it) in wanted else "meta")
        for _, _, it in places
    ]
    try:
        for (slot, name, _), blank in zip(places, blanks, strict=True):
            slot[name] = blank
        with torch.no_grad(), torch.device("cpu"), _OnlyRealInputs():
            initialise()
        return {
            id(tensor): slot[name].detach()
            for (slot, name, tensor), blank in zip(places, blanks, strict=True)
            if id(tensor) in wanted and (blank._version or slot[name] is not blank)
            if not slot[name].is_meta
        }
    except (AttributeError, RuntimeError, TypeError):  # It needed the values of other tensors.
        return {}
    finally:
        for slot, name, tensor in places:
            slot[name] = tensor


class _OnlyRealInputs(torch.overrides.TorchFunctionMode):
    """torch lets a few calls, such as `add_` and `mm`, make a real tensor of one without values."""

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        kinds = {it.is_meta for it in args if isinstance(it, torch.Tensor)}
        if len(kinds) > 1 and isinstance(result, torch.Tensor) and not result.is_meta:
            raise RuntimeError("it needs the values of a tensor on the meta device")
        return result
