"""Which modules get real tensors for the length of their call, and why."""

import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any
from weakref import ref

import torch

from tensorlift._offload.members import has_subclass, is_quantised, modules_of, places_of
from tensorlift._offload.weights import Weight

# Their modules use only torch's operations, which stand-ins serve with no further copy.
_ONLY_TORCH = ("torch.", "transformers.models.", "transformers.pytorch_utils", "diffusers.models.")
_AUTOCAST = (torch.nn.Linear, torch.nn.modules.conv._ConvNd)
COMPILED_CALL = "_compiled_call_impl"  # Where `Module.compile` puts its result.


class Reason(Enum):
    QUANTISED = auto()  # Its kernels need addresses, or the very class of its weights.
    PATCHED = auto()  # A library has replaced its `forward`, and may assign to a weight's `data`.
    UNKNOWN = auto()  # Its kernels may be anyone's.
    CAST = auto()  # Autocast copies its weights, and autograd must not hold the copies.
    EXPERTS = auto()  # A call needs only a part of its weights.
    COMPILED = auto()  # Stand-ins would break its graph.


@dataclass(eq=False)
class Scope:
    reason: Reason
    modules: list[ref[torch.nn.Module]]  # The one that is called, and any others that it covers.
    weights: list[Weight]
    experts: int = 0  # How many the weights hold, where a call names those that it needs.
    attribute: str = "forward"  # Of the first module: what is called.
    covers_needed: bool = False  # Whether a module in it needs a loan even while it is resident.

    @property
    def is_needed(self) -> bool:
        """Whether stand-ins may fail there. Otherwise they are only slower."""
        return self.reason in (Reason.QUANTISED, Reason.PATCHED, Reason.UNKNOWN)

    @property
    def is_only_for_streaming(self) -> bool:
        return self.reason in (Reason.UNKNOWN, Reason.EXPERTS, Reason.COMPILED)


def find_scopes(
    components: Mapping[str, torch.nn.Module],
    weight_of: Callable[[torch.Tensor], Weight | None],
    autocast: torch.dtype | None,
) -> Iterator[Scope]:
    """`autocast` is its dtype, where the model is trained under it."""

    def weights_of(modules: Iterable[torch.nn.Module]) -> list[Weight]:
        found = (weight_of(it) for module in modules for _, _, it in places_of(module))
        return list(dict.fromkeys(filter(None, found)))

    for _, module in modules_of(components):
        attribute = compiled_attribute(module)
        if attribute and module not in components.values():
            covered = list(module.modules())
            yield Scope(Reason.COMPILED, list(map(ref, covered)), weights_of(covered), 0, attribute)
        if weights := weights_of([module]):
            experts = _count_experts(module, weights)
            if reason := _reason(module, experts, autocast):
                yield Scope(reason, [ref(module)], weights, experts)


def compiled_attribute(module: torch.nn.Module) -> str | None:
    for name in (COMPILED_CALL, "forward"):
        if hasattr(_own_call(module, name), "_torchdynamo_orig_callable"):
            return name
    return None


def is_patched(module: torch.nn.Module) -> bool:
    call = _own_call(module, "forward")
    return call is not None and getattr(call, "__func__", None) is not type(module).forward


def _own_call(module: torch.nn.Module, name: str) -> Any:
    """What someone has set on the module itself, below any wrapper of ours."""
    call = vars(module).get(name)
    return getattr(call, "replaced", call)


def _reason(module: torch.nn.Module, experts: int, autocast: torch.dtype | None) -> Reason | None:
    patched = is_patched(module)
    unknown = not str(type(module).forward.__module__).startswith(_ONLY_TORCH)
    if has_subclass(module) or ((patched or unknown) and is_quantised(module)):
        return Reason.QUANTISED
    if experts:
        return Reason.EXPERTS
    if any(True for child in module.children() for _ in child.parameters()):
        return None
    if patched or unknown:
        return Reason.PATCHED if patched else Reason.UNKNOWN
    if autocast and isinstance(module, _AUTOCAST) and module.weight.dtype != autocast:
        return Reason.CAST
    return None


def _count_experts(module: torch.nn.Module, weights: list[Weight]) -> int:
    """transformers' fused experts read only the rows that their second argument names."""
    count = getattr(module, "num_experts", None)
    if not isinstance(count, int) or len({it.unit for it in weights}) > 1:
        return 0
    if not all(it.layout.shape[:1] == (count,) and it.layout.is_contiguous() for it in weights):
        return 0
    follows_interface = hasattr(module, "has_gate") and hasattr(module, "is_transposed")
    names = list(inspect.signature(type(module).forward).parameters)
    return count if follows_interface or names[2:3] == ["top_k_index"] else 0
