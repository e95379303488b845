"""The changes that offloading makes to a model's modules, and undoing them."""

import weakref
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from tensorlift._frameworks import torch as adapter
from tensorlift._frameworks.torch.plain import is_plain
from tensorlift._offload.calls import LentCall
from tensorlift._offload.fixed import FixedTensors
from tensorlift._offload.home import as_plain
from tensorlift._offload.hooks import add_pass_hooks, add_state_hooks
from tensorlift._offload.loan import Loan, Room
from tensorlift._offload.members import (
    Place,
    attached_to,
    inner_of,
    is_wrapper,
    members_of,
    modules_of,
    places_of,
    rebuilt,
)
from tensorlift._offload.parameters import resident_for, stand_in_for
from tensorlift._offload.scopes import Reason, Scope
from tensorlift._offload.stand_in import Resident, StandIn
from tensorlift._offload.streamer import Streamer
from tensorlift._offload.weights import Unit, Weight, empty_bytes


class OffloadedModel:
    """Each call looks at the modules afresh, since adapters and buffers come and go.

    The model's hooks keep this alive, so it holds the modules weakly, and goes with them.
    """

    def __init__(
        self,
        components: Mapping[str, torch.nn.Module],
        units: Sequence[Unit],
        gpu: adapter.TorchDevice,
        streamer: Streamer,
    ) -> None:
        self.components = weakref.WeakValueDictionary(components)
        self._gpu, self._streamer, self._fixed = gpu, streamer, FixedTensors()
        self.device = empty_bytes(gpu, 0).device
        weights = (weight for unit in units for weight in unit.weights)
        self._weights = {id(it): weight for weight in weights for it in weight.originals}
        self._originals: Any = WeakIdKeyDictionary()
        # Each wrapper of ours with the model's own, by id. `Module.to` refuses a weakly held one.
        self._wrappers: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}
        self._state_hooks: list[Any] = []
        self._pass_hooks: list[Any] = []
        self._calls: list[LentCall] = []
        self._room = Room()
        # One that is taken out of the model must still get its parameters back.
        self._first_modules = [weakref.ref(it) for _, it in modules_of(components)]

    def weight_of(self, held: torch.Tensor) -> Weight | None:
        if isinstance(held, StandIn):
            return held._weight if held._lender is self._streamer else None
        return self._weights.get(id(self._originals.get(held, held)))

    def hook(self, begin_pass: Callable[[torch.nn.Module], None], scopes: Sequence[Scope]) -> None:
        blocks = (it for it in scopes if it.reason is Reason.COMPILED)
        compiled: set[Any] = {module() for it in blocks for module in it.modules}
        _remove(self._pass_hooks)
        self._pass_hooks += add_pass_hooks(self.components, begin_pass, self.device.type, compiled)
        if not self._state_hooks:
            self._state_hooks += add_state_hooks(self.components, self._fixed)

    def remove_hooks(self) -> None:
        _remove(self._pass_hooks)
        _remove(self._state_hooks)

    def begin_loans(self, scopes: Sequence[Scope], resident: Collection[Weight]) -> None:
        streamer = self._streamer
        for scope in scopes:
            loan = Loan(scope, resident, streamer, self.device)
            self._calls.append(LentCall(loan, self._room, streamer.lock))

    def end_loans(self) -> None:
        _remove(self._calls)
        self._room = Room()

    @property
    def awaits_backward(self) -> bool:
        """Whether ending the loans would make a backward pass fail."""
        return bool(self._room.awaited)

    def swap_parameters(self, resident: Collection[Weight]) -> None:
        """Gives the model a `Resident` for each of these, and a `StandIn` for each other weight."""
        self._swap(resident)

    def restore_parameters(self) -> None:
        self._swap(None)

    def fixed_bytes(self) -> list[int]:
        """The size of each tensor that is in no unit, such as a buffer. They never stream."""
        return [it.nbytes for it in self._fixed_tensors().values()]

    def park_fixed(self) -> None:
        self._fixed.park(self._fixed_tensors())
        self._move_gradients()

    def place_fixed(self) -> None:
        self._fixed.place(self._fixed_tensors(), self._gpu, self._flatten_recurrent)
        self._move_gradients()

    def bring_fixed_back(self) -> None:
        self._fixed.place(self._fixed_tensors(), adapter.open_device("cpu"))
        self._move_gradients()

    def release_changed(self) -> None:
        """A resident parameter that `set_` or the like has changed counts as a new one."""
        for _, _, held in self._members():
            if (
                type(held) is Resident
                and held in self._originals
                and held.become_plain_if_changed()
            ):
                del self._originals[held]

    def _flatten_recurrent(self) -> None:
        for _, module in modules_of(self.components):
            if isinstance(module, torch.nn.RNNBase):
                module.flatten_parameters()

    def _swap(self, resident: Collection[Weight] | None) -> None:
        swapped: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}  # Ties stay ties.
        for members, name, held in self._members():
            if id(held) not in swapped:
                find = self._next_wrapper if is_wrapper(held) else self._successor
                swapped[id(held)] = held, find(held, resident)
            members[name] = swapped[id(held)][1]

    def _successor(self, held: torch.Tensor, resident: Collection[Weight] | None) -> torch.Tensor:
        original: torch.Tensor = self._originals.get(held, held)
        if (weight := self._weights.get(id(original))) is None:
            # The model may have made a parameter or a buffer of a view of a weight.
            is_view = type(held) is StandIn and held._lender is self._streamer
            return held.as_plain_member() if is_view and resident is None else held  # type: ignore[attr-defined]
        successor = original
        if resident is not None:
            is_resident = weight in resident and type(original) is torch.nn.Parameter
            # Not isinstance: to torch 2.4, a stand-in is an instance of any kind of Parameter.
            if issubclass(type(held), Resident if is_resident else StandIn):
                return held
            if is_resident:
                successor = resident_for(original, weight)
            else:
                successor = stand_in_for(original, weight, self._streamer, self.device)
            self._originals[successor] = original
        if successor.requires_grad != held.requires_grad:
            with torch.inference_mode(successor.is_inference()):
                successor.requires_grad_(held.requires_grad)
        return successor

    def _next_wrapper(
        self, held: torch.Tensor, resident: Collection[Weight] | None
    ) -> torch.Tensor:
        if resident is None and id(held) in self._wrappers:
            return self._wrappers[id(held)][1]
        if resident is None:  # One that was made on the GPU, of tensors that are back by now.
            return held if held.is_cpu else rebuilt(held, partial(self._successor, resident=None))
        if not any(id(it) in self._weights for _, _, it in inner_of(held)):
            return held
        made = rebuilt(held, partial(self._successor, resident=()))
        self._wrappers[id(made)] = made, held
        return made

    def _fixed_tensors(self) -> dict[str, torch.Tensor]:
        found: dict[int, tuple[str, torch.Tensor]] = {}
        for path, module in modules_of(self.components):
            for number, (_, name, it) in enumerate(places_of(module)):
                is_fixed = not (getattr(it, "is_offloaded", False) or id(it) in self._weights)
                if is_fixed and is_plain(as_plain(it)):
                    is_member = name in module._parameters or name in module._buffers
                    name = name if is_member else f"{name} ({number})"
                    found.setdefault(id(it), (f"{path}.{name}".lstrip("."), it))
        return dict(found.values())

    def _move_gradients(self) -> None:
        for tensor in self._fixed_tensors().values():
            if tensor.is_leaf and tensor.grad is not None:
                tensor.grad = tensor.grad.to(tensor.device)

    def _members(self) -> list[Place]:
        first = (it for reference in self._first_modules if (it := reference()) is not None)
        modules = dict.fromkeys([*(it for _, it in modules_of(self.components)), *first])
        return [it for module in modules for it in (*members_of(module), *attached_to(module))]


def _remove(handles: list[Any]) -> None:
    while handles:
        handles.pop().remove()
