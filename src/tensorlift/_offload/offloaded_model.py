"""The changes that offloading makes to a model's modules, and undoing them."""

import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NoReturn

import torch
from torch.utils.weak import WeakIdKeyDictionary

from tensorlift._frameworks import torch as adapter
from tensorlift._frameworks.torch.moving import is_plain
from tensorlift._offload.stand_in import Lender, Resident, StandIn, parameter_for
from tensorlift._offload.weights import FUSED, Unit, empty_bytes, repoint

_MEMORY_ADVICE = (
    " This model is offloaded: to leave more room for activations, pass a smaller gpu_bytes to "
    "tensorlift.offload, or call resize() on its result."
)


class OffloadedModel:
    """Each call looks at the modules afresh, since adapters and buffers come and go."""

    def __init__(
        self,
        components: Mapping[str, torch.nn.Module],
        units: Sequence[Unit],
        gpu: adapter.TorchDevice,
    ) -> None:
        self._roots, self._gpu = list(components.values()), gpu
        self._device = empty_bytes(gpu, 0).device
        weights = (weight for unit in units for weight in unit.weights)
        self._weights = {id(it): weight for weight in weights for it in weight.originals}
        self._originals: Any = WeakIdKeyDictionary()
        self._hooks: list[Any] = []

    def add_hooks(self, begin_pass: Callable[[], None]) -> None:
        """No weight's copy depends on these, so a call that skips them is still right."""
        hooks = _PassHooks(begin_pass, self._device.type)
        for root in self._roots:
            # Calls such as `generate` and `decode` enter below the root.
            for module in (root, *(it for it in root.children() if it._modules)):
                if not isinstance(module, FUSED):  # A hook would turn their fast kernels off.
                    self._hooks.append(module.register_forward_pre_hook(hooks.before))
                    self._hooks.append(module.register_forward_hook(hooks.after, always_call=True))
        for module in self._modules():
            if module._parameters:
                self._hooks.append(module._register_state_dict_hook(_state_from_host))  # type: ignore[no-untyped-call]

    def remove_hooks(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()

    def swap_parameters(self, lender: Lender | None) -> None:
        """Makes each one match where its weight is now. With no lender, puts the originals back."""
        swapped: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}  # Ties stay ties.
        for members, name, held in self._members():
            if id(held) not in swapped:
                swapped[id(held)] = held, self._successor(held, lender)
            members[name] = swapped[id(held)][1]

    def fixed_bytes(self) -> list[int]:
        """The size of each buffer, and of each parameter that is in no unit. They never stream."""
        return [it.nbytes for it in self._fixed()]

    def move_fixed(self, device: adapter.TorchDevice) -> None:
        for tensor in self._fixed():
            if adapter.device_of(tensor) is not device:
                moved = device.empty_with_layout(torch.empty_like(tensor, device="meta"))
                repoint(tensor, moved.copy_(tensor))
        for module in self._modules():
            if isinstance(module, torch.nn.RNNBase):
                module.flatten_parameters()

    def _successor(self, held: torch.Tensor, lender: Lender | None) -> torch.Tensor:
        original: torch.Tensor = self._originals.get(held, held)
        if (weight := self._weights.get(id(original))) is None:
            return held
        # Not isinstance: to torch 2.4, a stand-in is an instance of every subclass of Parameter.
        if lender and type(held) is (StandIn if weight.on_gpu is None else Resident):
            return held
        successor = original
        if lender:
            successor = parameter_for(weight, lender, self._device)
            successor.__dict__.update(original.__dict__)
            self._originals[successor] = original
        if successor.requires_grad != held.requires_grad:
            with torch.inference_mode(successor.is_inference()):
                successor.requires_grad_(held.requires_grad)
        if type(held) is Resident:
            # Whoever still holds it must not hold the GPU's memory.
            repoint(held, weight.host_if_any)
        return successor

    def _fixed(self) -> list[torch.Tensor]:
        plain = {id(it): it for _, _, it in self._members() if is_plain(it)}
        return [it for key, it in plain.items() if key not in self._weights]

    def _modules(self) -> Iterator[torch.nn.Module]:
        return iter(dict.fromkeys(module for root in self._roots for module in root.modules()))

    def _members(self) -> list[tuple[Any, str, torch.Tensor]]:
        groups: list[Any] = [it for m in self._modules() for it in (m._parameters, m._buffers)]
        return [(it, name, held) for it in groups for name, held in it.items() if held is not None]


class _PassHooks:
    def __init__(self, begin_pass: Callable[[], None], device_type: str) -> None:
        self._begin_pass, self._device_type = begin_pass, device_type

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def before(self, *_: Any) -> None:
        self._begin_pass()
        if torch.is_autocast_enabled(self._device_type):
            # It would keep a cast copy of every weight. Leaving autocast undoes this.
            torch.set_autocast_cache_enabled(False)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def after(self, *_: Any) -> None:
        error = sys.exception()
        if isinstance(error, torch.cuda.OutOfMemoryError) and _MEMORY_ADVICE not in str(error):
            error.args = (f"{error}{_MEMORY_ADVICE}",)

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "cannot copy or pickle an offloaded model. Save its state_dict, or call remove() on "
            "its Offload first."
        )


def _state_from_host(module: Any, state: dict[str, Any], prefix: str, _: Any) -> None:
    """Whatever saves a state needs tensors with memory. `keep_vars` keeps the parameters."""
    for name, parameter in module._parameters.items():
        value = state.get(prefix + name)
        if isinstance(value, StandIn) and value is not parameter:
            state[prefix + name] = value._weight.host.detach()
