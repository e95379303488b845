"""`Loan`: real tensors in a module, in place of its stand-ins, for as long as it is open.

A streamed unit is copied from the arena into a storage of its own. That is emptied afterwards and
filled again for the next use, so autograd may keep a view of it, and hold no memory. While anything
else keeps a view, the storage stays. So no view ever shows the bytes of another weight.
"""

import sys
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple, TypeAlias
from weakref import WeakSet

import torch

from tensorlift._frameworks.torch import bytes_of
from tensorlift._offload.home import (
    as_plain,
    layout_of,
    plain_mode,
    references_to,
    repoint,
    tensor_over,
)
from tensorlift._offload.members import Place, places_of
from tensorlift._offload.parameters import real_tensor_for
from tensorlift._offload.scopes import Reason, Scope
from tensorlift._offload.stand_in import StandIn
from tensorlift._offload.streamer import Streamer
from tensorlift._offload.weights import Weight

Routed: TypeAlias = Sequence[int] | None  # The experts that a call needs. None is all weights.

_COMPARED_AT_ONCE = 32 << 20  # The comparison takes as many bytes.


class _Copy:
    def __init__(self, nbytes: int, device: torch.device) -> None:
        with plain_mode():
            self.bytes = torch.empty(nbytes, dtype=torch.uint8, device=device)
        self.storage, self._nbytes = self.bytes.untyped_storage(), nbytes

    def allocate(self) -> None:
        if not self.storage.nbytes():
            self.storage.resize_(self._nbytes)

    def free(self) -> None:
        self.storage.resize_(0)

    def count_tensors(self) -> int:
        """Of those that lie in it. `bytes` and `storage` are two more users."""
        return int(torch._C._storage_Use_Count(self.storage._cdata)) - 2


class _Real(NamedTuple):
    tensor: torch.Tensor
    stand_in: StandIn
    state: object  # Of the tensor, when it was made.

    def count_holders(self) -> int:
        """Of this very tensor. Python also counts this tuple and the argument."""
        return references_to(self.tensor) + sys.getrefcount(self.tensor) - 2


class Room:
    """The part of the budget that loans share. One keeps its bytes until another needs it."""

    def __init__(self) -> None:
        self._filled: list[Loan] = []
        self.awaited: WeakSet[object] = WeakSet()  # The steps of a backward pass that are to come.

    def take(self, loan: "Loan") -> None:
        self._filled = [it for it in self._filled if it is not loan and not it.empty()] + [loan]


class Loan:
    """The caller holds the streamer's lock."""

    def __init__(
        self, scope: Scope, resident: Collection[Weight], streamer: Streamer, device: torch.device
    ) -> None:
        self.scope, self.has_ended = scope, False
        self._streamer, self._device, self._weights = streamer, device, set(scope.weights)
        self._streamed = list(dict.fromkeys(it.unit for it in scope.weights if it not in resident))
        self.is_routed = bool(scope.experts) and scope.weights[0].unit in streamer.cached_units
        self._copies: dict[int, _Copy] = {}
        self._reals: dict[int, _Real] = {}  # By the ids of both of its tensors.
        # Where the reals went last time, which saves searching a module that has not changed.
        self._swaps: list[tuple[Any, str, _Real]] = []
        self._swapped_in: list[int] = []
        self._depth = self._depth_in_module = 0
        self._filled_for: object = None
        self.has_escaped = False  # Whether someone took a view that may be used at any time.
        # torch counts only its own writes. A kernel that repacks weights does so on its first call.
        self._compares = not self.is_routed and scope.reason is not Reason.COMPILED

    def open(self, routed: Routed, room: Room, in_module: bool = True) -> None:
        """Call `close` once for each call of this, also if it raises."""
        self._depth += 1
        self._depth_in_module += in_module
        # In one backward pass, a recomputation and the gradient can share a copy.
        backward = torch._C._current_graph_task_id()
        is_fresh = self._depth > 1 or backward != -1
        if self._streamed and not (is_fresh and self._filled_for == (backward, routed)):
            room.take(self)
            if self._depth == 1:  # torch's allocator guards only the stream that asked for memory.
                self._free_unless_viewed()
            self._filled_for = None
            self._fill(routed)
            self._filled_for = backward, routed
        if in_module and self._depth_in_module == 1:
            with torch._C.DisableTorchFunction():
                self._put_in()

    def close(self, in_module: bool = True) -> None:
        self._depth -= 1
        self._depth_in_module -= in_module
        if in_module and not (self._depth_in_module or self.has_ended):
            self._take_back()

    def end(self) -> None:
        self._take_back()
        self.has_ended, self._depth = True, 0
        self.empty()
        self._reals, self._swaps = {}, []

    def empty(self) -> bool:
        """Frees its memory, unless that is in use."""
        return not self._depth and self._free_unless_viewed()

    def _free_unless_viewed(self) -> bool:
        if self.has_escaped and self.count_users():
            return False
        self._filled_for, self.has_escaped = None, False
        for copy in self._copies.values():
            copy.free()
        return True

    def count_users(self) -> int:
        """Of the views of its memory, and of whatever holds one of its own tensors there."""
        count = sum(it.count_tensors() for it in self._copies.values())
        for key, real in self._reals.items():
            if key == id(real.stand_in) and real.stand_in._weight.unit in self._copies:
                count += real.count_holders() - 1
        return count

    def holds(self, tensor: torch.Tensor) -> bool:
        """Whether a tensor lies in memory that will be emptied."""
        if tensor.layout is not torch.strided:
            return False
        storage = torch._C._storage_id(tensor)  # type: ignore[attr-defined]
        return any(storage == it.storage._cdata for it in self._copies.values())

    def _modules(self) -> list[torch.nn.Module]:
        return [module for it in self.scope.modules if (module := it()) is not None]

    def _places(self) -> list[Place]:
        return [it for module in self._modules() for it in places_of(module)]

    def _fill(self, routed: Routed) -> None:
        for number in self._streamed:
            if number not in self._copies:
                self._copies[number] = _Copy(self._streamer.units[number].nbytes, self._device)
            self._copies[number].allocate()
            self._streamer.copy_out(number, self._copies[number].bytes, routed)

    def _put_in(self) -> None:
        # A wrapper gets another dictionary when it is moved, even to where it is.
        members = (it for module in self._modules() for it in module._parameters.values())
        holders = [id(vars(it)) for it in members if it is not None]
        if holders != self._swapped_in or not all(
            holder.get(name) is real.stand_in for holder, name, real in self._swaps
        ):
            self._swaps = [
                (holder, name, self._real_for(held))
                for holder, name, held in self._places()
                if isinstance(held, StandIn) and held._weight in self._weights
            ]
            self._swapped_in = holders
        for holder, name, (tensor, stand_in, _) in self._swaps:
            if tensor.requires_grad != stand_in.requires_grad:
                tensor.requires_grad_(stand_in.requires_grad)
            holder[name] = tensor

    def _real_for(self, stand_in: StandIn) -> _Real:
        if (real := self._reals.get(id(stand_in))) is None:
            weight = stand_in._weight
            copy = self._copies.get(weight.unit)
            with plain_mode():
                view = stand_in._over(weight.part_of(copy.bytes) if copy else weight.home.memory)
                tensor = real_tensor_for(stand_in, tensor_over(view.untyped_storage(), view))
            real = _Real(tensor, stand_in, _state_of(tensor))
            self._reals[id(stand_in)] = self._reals[id(tensor)] = real
        return real

    def _take_back(self) -> None:
        with torch._C.DisableTorchFunction():
            if self._compares or not all(
                holder.get(name) is real.tensor and _state_of(real.tensor) == real.state
                for holder, name, real in self._swaps
            ):
                self._take_back_changed()
            else:
                for holder, name, real in self._swaps:
                    holder[name] = real.stand_in

    def _take_back_changed(self) -> None:
        changed: dict[int, _Real] = {}
        self._swaps, self._swapped_in = [], []
        for holder, name, held in self._places():
            real = self._reals.get(id(held))
            if real is None or real.tensor is not held:
                self._leave(held)
            elif layout_of(held) == layout_of(real.stand_in._layout):
                changed[id(held)] = real
                holder[name] = real.stand_in
            else:  # A new weight, such as a bias that was cast for good.
                self._leave(held)
                self._forget(real)
        for real in changed.values():
            self._keep_write(real)
        if changed and self.scope.reason in (Reason.QUANTISED, Reason.CAST):
            self._compares = False

    def _leave(self, tensor: torch.Tensor) -> None:
        """What the module has made itself stays on the GPU, and needs memory of its own."""
        if self._copies and not isinstance(tensor, StandIn) and self.holds(tensor):
            with plain_mode():
                own = as_plain(tensor).clone()
            repoint(tensor, own.untyped_storage(), own)

    def _forget(self, real: _Real) -> None:
        self._reals.pop(id(real.tensor), None)
        self._reals.pop(id(real.stand_in), None)

    def _keep_write(self, real: _Real) -> None:
        """Casting for a call and back, as diffusers does, gives new memory with the same bytes."""
        weight, is_same = real.stand_in._weight, _state_of(real.tensor) == real.state
        if not is_same:
            self._forget(real)
        if is_same and not (self._compares and weight.unit in self._copies):
            return
        if self.is_routed:
            raise RuntimeError("offloaded experts cannot change their own weights in a call")
        with plain_mode(), self._streamer.lend([weight]) as [memory]:
            now, before = as_plain(real.tensor), real.stand_in._over(memory)
            pieces = (torch.split(bytes_of(it), _COMPARED_AT_ONCE) for it in (now, before))
            if not all(map(torch.equal, *pieces)):
                before.copy_(now)
                if not weight.is_resident:
                    weight.write_back(memory)


def _state_of(tensor: Any) -> object:
    """Changes when torch writes into the tensor, or it is given other memory."""
    version = None if tensor.is_inference() else tensor._version
    return version, torch._C._storage_id(tensor), tensor.storage_offset(), layout_of(tensor)  # type: ignore[attr-defined]
