"""`Loan`: real tensors in a module, in place of its stand-ins, for as long as it is open.

A streamed weight is copied from the arena into a storage of its own. That is emptied afterwards and
filled again for the next use, so autograd may keep a view of it, and hold no memory. While anything
else keeps a view, the storage stays. So no view ever shows the bytes of another weight.
"""

import math
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple, TypeAlias

import torch

from tensorlift._frameworks.torch import bytes_of
from tensorlift._offload.home import as_plain, plain_mode, repoint, tensor_over
from tensorlift._offload.members import Place, places_of
from tensorlift._offload.scopes import Reason, Scope
from tensorlift._offload.stand_in import StandIn, real_tensor_for
from tensorlift._offload.streamer import Streamer
from tensorlift._offload.weights import Weight

Routed: TypeAlias = Sequence[int] | None  # The experts that a call needs. None is all weights.

_COMPARED_AT_ONCE = 32 << 20  # The comparison takes as many bytes.


class _Copy:
    def __init__(self, weight: Weight, device: torch.device) -> None:
        with plain_mode():
            self.bytes = torch.empty(weight.nbytes, dtype=torch.uint8, device=device)
        self.storage, self._nbytes = self.bytes.untyped_storage(), weight.nbytes

    def allocate(self) -> None:
        if not self.storage.nbytes():
            self.storage.resize_(self._nbytes)

    def free(self) -> None:
        self.storage.resize_(0)


class _Real(NamedTuple):
    tensor: torch.Tensor
    stand_in: StandIn
    state: object  # Of the tensor, when it was made.


class Room:
    """The part of the budget that loans share. One keeps its bytes until another needs it."""

    def __init__(self) -> None:
        self._filled: list[Loan] = []

    def take(self, loan: "Loan") -> None:
        self._filled = [it for it in self._filled if it is not loan and not it.empty()] + [loan]


class Loan:
    """The caller holds the streamer's lock."""

    def __init__(
        self, scope: Scope, resident: Collection[Weight], streamer: Streamer, device: torch.device
    ) -> None:
        self.scope, self.has_ended = scope, False
        self._streamer, self._device, self._weights = streamer, device, set(scope.weights)
        self._streamed: dict[int, list[Weight]] = {}
        for weight in scope.weights:
            if weight not in resident:
                self._streamed.setdefault(weight.unit, []).append(weight)
        self.is_routed = bool(scope.experts) and scope.weights[0].unit in streamer.cached_units
        self._copies: dict[Weight, _Copy] = {}
        self._reals: dict[int, _Real] = {}  # By the ids of both of its tensors.
        self._depth = 0
        self._filled_for: object = None
        self.most_users = math.inf  # With more, someone has a view that may be used at any time.
        # torch counts only its own writes. A kernel that repacks weights does so on its first call.
        self._compares = not self.is_routed and scope.reason is not Reason.COMPILED

    def open(self, routed: Routed, room: Room) -> None:
        """Call `close` once for each call of this, also if it raises."""
        self._depth += 1
        # In one backward pass, a recomputation and the gradient can share a copy.
        backward = torch._C._current_graph_task_id()
        is_fresh = self._depth > 1 or backward != -1
        if self._streamed and not (is_fresh and self._filled_for == (backward, routed)):
            room.take(self)
            self._filled_for = None
            self._fill(routed)
            self._filled_for = backward, routed
        if self._depth == 1:
            with torch._C.DisableTorchFunction():
                for holder, name, held in self._places():
                    if isinstance(held, StandIn) and held._weight in self._weights:
                        holder[name] = self._real_for(held)

    def close(self) -> None:
        self._depth -= 1
        if not (self._depth or self.has_ended):
            self._take_back()

    def end(self) -> None:
        self._take_back()
        self.has_ended, self._depth = True, 0
        self._reals.clear()
        self.empty()

    def empty(self) -> bool:
        """Frees its memory, unless that is in use."""
        if self._depth or (self.most_users < math.inf and self.count_users() > self.most_users):
            return False
        self._filled_for, self.most_users = None, math.inf
        for copy in self._copies.values():
            copy.free()
        return True

    def count_users(self) -> int:
        """Of the tensors that lie in its memory, less its own."""
        counts = (torch._C._storage_Use_Count(it.storage._cdata) for it in self._copies.values())
        own = sum(it.stand_in._weight in self._copies for it in self._reals.values()) // 2
        return sum(counts) - own

    def holds(self, tensor: torch.Tensor) -> bool:
        """Whether a tensor lies in memory that will be emptied."""
        if tensor.layout is not torch.strided:
            return False
        storage = torch._C._storage_id(tensor)  # type: ignore[attr-defined]
        return any(storage == it.storage._cdata for it in self._copies.values())

    def _places(self) -> list[Place]:
        modules = (reference() for reference in self.scope.modules)
        return [it for module in modules if module is not None for it in places_of(module)]

    def _fill(self, routed: Routed) -> None:
        copies = self._copies
        for unit, weights in self._streamed.items():
            for weight in weights:
                if weight not in copies:
                    copies[weight] = _Copy(weight, self._device)
                copies[weight].allocate()
            if self.is_routed:
                with self._streamer.lend_experts(unit, routed) as parts:
                    for weight, rows, part in parts:
                        copies[weight].bytes[rows].copy_(part)
            else:
                with self._streamer.lend(weights) as memories:
                    for weight, memory in zip(weights, memories, strict=True):
                        copies[weight].bytes.copy_(memory)

    def _memory_of(self, weight: Weight) -> torch.Tensor:
        return copy.bytes if (copy := self._copies.get(weight)) else weight.home.memory

    def _real_for(self, stand_in: StandIn) -> torch.Tensor:
        if (real := self._reals.get(id(stand_in))) is None:
            storage = self._memory_of(stand_in._weight).untyped_storage()
            with plain_mode():
                tensor = real_tensor_for(stand_in, tensor_over(storage, stand_in._layout))
            real = _Real(tensor, stand_in, _state_of(tensor))
            self._reals[id(stand_in)] = self._reals[id(tensor)] = real
        if real.tensor.requires_grad != stand_in.requires_grad:
            real.tensor.requires_grad_(stand_in.requires_grad)
        return real.tensor

    def _take_back(self) -> None:
        changed: dict[int, _Real] = {}
        with torch._C.DisableTorchFunction():
            for holder, name, held in self._places():
                real = self._reals.get(id(held))
                if real is None or real.tensor is not held:
                    self._leave(held)
                elif _state_of(held) == real.state and not self._compares:
                    holder[name] = real.stand_in
                elif _layout_of(held) == _layout_of(real.stand_in._layout):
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
        if is_same and weight not in self._copies:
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


def _layout_of(tensor: torch.Tensor) -> object:
    return tensor.dtype, tensor.shape, tensor.stride()


def _state_of(tensor: Any) -> object:
    """Changes when torch writes into the tensor, or it is given other memory."""
    version = None if tensor.is_inference() else tensor._version
    return version, torch._C._storage_id(tensor), tensor.storage_offset(), _layout_of(tensor)  # type: ignore[attr-defined]
