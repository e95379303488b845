"""The changes that offloading makes to a model's modules, and undoing them."""

import sys
import weakref
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NoReturn, cast

import torch
from torch.utils.weak import WeakIdKeyDictionary

from tensorlift._frameworks import torch as adapter
from tensorlift._frameworks.torch.plain import is_plain
from tensorlift._offload.fixed import FixedTensors
from tensorlift._offload.stand_in import Lender, Resident, StandIn, parameter_for
from tensorlift._offload.weights import FUSED, Unit, Weight, empty_bytes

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
        lender: Lender,
    ) -> None:
        self._roots, self._gpu, self._lender = dict(components), gpu, lender
        self._fixed = FixedTensors()
        self._device = empty_bytes(gpu, 0).device
        weights = (weight for unit in units for weight in unit.weights)
        self._weights = {id(it): weight for weight in weights for it in weight.originals}
        self._originals: Any = WeakIdKeyDictionary()
        self._hooks: list[Any] = []
        # One that is taken out of the model must still get its parameters back.
        self._first_modules = [weakref.ref(it) for it in self._modules()]

    def add_hooks(self, begin_pass: Callable[[], None]) -> None:
        """No weight's copy depends on these, so a call that skips them is still right."""
        hooks = _PassHooks(begin_pass, self._device.type)
        for root in self._roots.values():
            # Calls such as `generate` and `decode` enter below the root.
            for module in (root, *(it for it in root.children() if it._modules)):
                if not isinstance(module, FUSED):  # A hook would turn their fast kernels off.
                    self._hooks.append(module.register_forward_pre_hook(hooks.before))
                    self._hooks.append(module.register_forward_hook(hooks.after, always_call=True))
        roots = self._roots.values()
        for module in self._modules():
            if module._parameters or module._buffers or module in roots:
                state = partial(_make_state_follow, self._fixed, module in roots)
                self._hooks.append(module._register_state_dict_hook(state))  # type: ignore[no-untyped-call]

    def remove_hooks(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()

    def swap_parameters(self, resident: Collection[Weight]) -> None:
        """Gives the model a `Resident` for each of these, and a `StandIn` for each other weight."""
        self._swap(resident)

    def restore_parameters(self) -> None:
        self._swap(None)

    def fixed_bytes(self) -> list[int]:
        """The size of each buffer, and of each parameter that is in no unit. They never stream."""
        return [it.nbytes for it in self._fixed_tensors().values()]

    def park_fixed(self) -> None:
        self._fixed.park(self._fixed_tensors())

    def place_fixed(self) -> None:
        self._fixed.place(self._fixed_tensors(), self._gpu, self._flatten_recurrent)

    def bring_fixed_back(self) -> None:
        self._fixed.place(self._fixed_tensors(), adapter.open_device("cpu"))

    def _flatten_recurrent(self) -> None:
        for module in self._modules():
            if isinstance(module, torch.nn.RNNBase):
                module.flatten_parameters()

    def _swap(self, resident: Collection[Weight] | None) -> None:
        swapped: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}  # Ties stay ties.
        for members, name, held in self._members():
            if id(held) not in swapped:
                swapped[id(held)] = held, self._successor(held, resident)
            members[name] = swapped[id(held)][1]

    def _successor(self, held: torch.Tensor, resident: Collection[Weight] | None) -> torch.Tensor:
        original: torch.Tensor = self._originals.get(held, held)
        if (weight := self._weights.get(id(original))) is None:
            # The model may have made a parameter or a buffer of a view of a weight.
            is_view = type(held) is StandIn and held._lender is self._lender
            return cast(StandIn, held).as_plain_member() if is_view and resident is None else held
        successor = original
        if resident is not None:
            kind = Resident if weight in resident else StandIn
            # Not isinstance: to torch 2.4, a stand-in is an instance of any kind of Parameter.
            if type(held) is kind:
                return held
            successor = parameter_for(weight, kind, self._lender, self._device)
            successor.__dict__.update(original.__dict__)
            self._originals[successor] = original
        if successor.requires_grad != held.requires_grad:
            with torch.inference_mode(successor.is_inference()):
                successor.requires_grad_(held.requires_grad)
        return successor

    def release_changed(self) -> None:
        """A resident parameter that `set_` or the like has changed counts as a new one."""
        for _, _, held in self._members():
            if (
                type(held) is Resident
                and held in self._originals
                and held.become_plain_if_changed()
            ):
                del self._originals[held]

    def _fixed_tensors(self) -> dict[str, torch.Tensor]:
        named = (
            pair
            for name, root in self._roots.items()
            for pair in (*root.named_parameters(name), *root.named_buffers(name))
        )
        plain = {id(it): (name, it) for name, it in named if is_plain(it)}
        return dict(pair for key, pair in plain.items() if key not in self._weights)

    def _modules(self) -> Iterator[torch.nn.Module]:
        roots = self._roots.values()
        return iter(dict.fromkeys(module for root in roots for module in root.modules()))

    def _members(self) -> list[tuple[Any, str, torch.Tensor]]:
        first = (it for reference in self._first_modules if (it := reference()) is not None)
        modules = dict.fromkeys([*self._modules(), *first])
        groups: list[Any] = [it for m in modules for it in (m._parameters, m._buffers)]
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


def _make_state_follow(
    fixed: FixedTensors, is_root: bool, module: Any, state: dict[str, Any], prefix: str, _: Any
) -> None:
    """Whatever saves a state needs tensors with memory. `keep_vars` keeps the parameters."""
    # A root also serves the modules that have been added since, and have no hook.
    options = {"recurse": is_root, "remove_duplicate": False}
    for name, member in (*module.named_parameters(**options), *module.named_buffers(**options)):
        value = state.get(prefix + name)
        if value is member:
            continue
        if isinstance(value, StandIn):
            state[prefix + name] = value.with_memory()
        elif is_plain(value) and is_plain(member):
            fixed.follow(value)
