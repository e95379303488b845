"""Running the schedule: each operation gets its weights from the arena, while later ones copy.

Four rules keep a kernel from reading wrong bytes:

1. A copy starts behind all work that the caller has queued, which includes every kernel that
   reads what its part of the arena held before.
2. The caller waits for a unit's copy before it uses the unit.
3. The caller also waits for a copy that turned out to be needless. By the first rule, two copies
   into the same memory then never overlap, whichever way each takes.
4. A unit whose host memory is lent may change at any time. It is copied for each use, never ahead,
   and the caller's thread waits for that copy.
"""

import sys
import threading
import weakref
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from tensorlift._frameworks import Tensor
from tensorlift._frameworks.torch import TorchGpu
from tensorlift._frameworks.torch.ring import is_capturing
from tensorlift._offload.home import plain_mode
from tensorlift._offload.schedule import Arena
from tensorlift._offload.sources import Arrival, HostCopy, Link, Unpinned
from tensorlift._offload.weights import Unit, Weight, empty_bytes

PARKED = "this model is parked, with no weights on the GPU. Call resize() on its Offload first."


@dataclass
class _UnitOnGpu:
    pieces: dict[Weight, Tensor]
    versions: dict[Weight, int]  # Of the host copies, when they were sent.
    arrival: Arrival | None

    def wait(self) -> None:
        if self.arrival:
            self.arrival()
            self.arrival = None


class Streamer:
    """The `Lender` of one model's stand-ins. It holds no module, and so goes with the model."""

    def __init__(self, units: Sequence[Unit], on_demand: Collection[int], gpu: TorchGpu) -> None:
        self._units, self._on_demand, self._gpu = units, on_demand, gpu
        self._sizes = [unit.nbytes for unit in units]
        self._weights = [weight for unit in units for weight in unit.weights]
        self.sources: dict[Unit, HostCopy] = {unit: Unpinned(unit) for unit in units}
        self.lock = threading.RLock()
        self.refusal: str | None = PARKED  # Why no pass can run now.
        self._memory: Tensor = None
        self._arena = Arena(self._sizes, 0, on_demand)
        self._slots: dict[int, _UnitOnGpu] = {}
        self.link = Link(gpu, sum(self._sizes))

    @property
    def arena_bytes(self) -> int:
        return 0 if self._memory is None else len(self._memory)

    def start(self, arena_bytes: int) -> None:
        self._memory = empty_bytes(self._gpu, arena_bytes)
        self._arena = Arena(self._sizes, arena_bytes, self._on_demand)
        self.refusal = None

    def stop(self) -> None:
        """Frees the arena, once nothing on the GPU uses it or any weight."""
        self.refusal = PARKED
        self._empty_arena()
        self._memory = None

    def begin_pass(self) -> None:
        with self.lock:
            self._check()
            # Someone may have written through a parameter that they took before `offload`.
            for weight in self._weights:
                weight.catch_up()

    def share(self, weight: Weight, layout: Tensor) -> Tensor:
        with self.lock:
            if not weight.is_resident:
                self._empty_arena()  # Copies that are queued must not see the caller's writes.
            return weight.lend(layout)

    def evict_when_returned(self, weight: Weight) -> None:
        """Evicts a weight as soon as the last view of it is dropped."""
        streamer, late = weakref.ref(self), weakref.ref(weight)

        def evict() -> None:
            if (it := streamer()) and (weight := late()):
                it._evict_unless_busy(weight)

        weight.home.when_returned(evict)

    def _evict_unless_busy(self, weight: Weight) -> None:
        """A finalizer may run in the middle of anything. What it leaves, the next `resize` does."""
        if self.lock._is_owned() or not self.lock.acquire(blocking=False):  # type: ignore[attr-defined]
            return
        try:
            if weight.is_resident and not is_capturing(self._gpu.calls):
                self._empty_arena()
                with plain_mode():
                    weight.evict()
        finally:
            self.lock.release()

    @contextmanager
    def lend(self, weights: Sequence[Weight]) -> Iterator[list[Tensor]]:
        with self.lock:
            self._check()
            try:
                slots = self._fetch([it for it in weights if not it.is_resident])
            except BaseException:
                self._empty_arena()
                raise
            try:
                yield [
                    it.home.memory if it.is_resident else slots[it.unit].pieces[it]
                    for it in weights
                ]
            except BaseException:
                self._empty_arena()  # The operation may have written into half of a weight.
                raise

    def _check(self) -> None:
        if self.refusal:
            raise RuntimeError(self.refusal)
        if is_capturing(self._gpu.calls):
            raise RuntimeError(
                "cannot capture an offloaded model in a CUDA graph, since its weights move."
            )

    def _fetch(self, weights: Sequence[Weight]) -> dict[int, _UnitOnGpu]:
        self.link.stream.follow_caller()
        if any(self._is_stale(weight) for weight in weights):
            self._empty_arena()
        needed = list(dict.fromkeys(weight.unit for weight in weights))
        dropped, added = self._arena.advance(needed)
        for unit in dropped:
            if slot := self._slots.pop(unit, None):
                slot.wait()
        for unit in added:
            if not self._is_lent(unit):
                self._slots[unit] = self._send(unit, self._memory[self._arena.offsets[unit] :])
        slots = {unit: self._slots.get(unit) or self._send_for_one_use(unit) for unit in needed}
        for slot in slots.values():
            slot.wait()
        return slots

    def _is_lent(self, number: int) -> bool:
        return any(weight.is_lent_on_host for weight in self._units[number].weights)

    def _is_stale(self, weight: Weight) -> bool:
        slot = self._slots.get(weight.unit)
        return slot is not None and slot.versions[weight] != weight.host_version

    def _send(self, number: int, memory: Tensor) -> _UnitOnGpu:
        unit = self._units[number]
        pieces = unit.pieces(memory)
        return _UnitOnGpu(
            pieces=dict(zip(unit.weights, pieces, strict=True)),
            versions={weight: weight.host_version for weight in unit.weights},
            arrival=self.sources[unit].send(self.link, pieces),
        )

    def _send_for_one_use(self, number: int) -> _UnitOnGpu:
        """For a unit that is lent, or for which an operation's other units leave no room."""
        if number in self._arena.offsets:
            memory = self._memory[self._arena.offsets[number] :]
        else:
            with plain_mode():
                memory = empty_bytes(self._gpu, self._sizes[number])
        slot = self._send(number, memory)
        slot.wait()
        if self._is_lent(number):
            self._gpu.synchronize()
        return slot

    def _empty_arena(self) -> None:
        self._arena.offsets.clear()
        self._slots.clear()
        self.link.stop()

    def __del__(self) -> None:
        """The arena and the pinned memory must outlast the copies that run ahead."""
        if self._slots and not sys.is_finalizing():
            self.link.stop()
