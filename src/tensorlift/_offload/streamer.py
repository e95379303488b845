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

import torch

from tensorlift._frameworks import Tensor
from tensorlift._frameworks.torch import TorchGpu
from tensorlift._frameworks.torch.ring import is_capturing
from tensorlift._offload.cache import CacheLayout, ExpertCache
from tensorlift._offload.home import plain_mode
from tensorlift._offload.schedule import Arena
from tensorlift._offload.sources import Arrival, HostCopy, Link, Unpinned
from tensorlift._offload.weights import Unit, Weight, empty_bytes

PARKED = "this model is parked, with no weights on the GPU. Call resize() on its Offload first."
# A step of training uses a unit in each phase. To the arena each use is a unit of its own, so that
# each has its place in the order.
_FORWARD, _RECOMPUTING, _BACKWARD = _PHASES = range(3)
_FEW_ROWS = 1 / 8  # Up to this share of a table, the CPU picks rows faster than the link moves all.


@dataclass
class _UnitOnGpu:
    memory: Tensor
    versions: list[int]  # Of the host copies, when they were sent.
    arrival: Arrival | None

    def wait(self) -> None:
        if self.arrival:
            self.arrival()
            self.arrival = None


class Streamer:
    """The `Lender` of one model's stand-ins. It holds no module, and so goes with the model."""

    def __init__(self, units: Sequence[Unit], on_demand: Collection[int], gpu: TorchGpu) -> None:
        self.units, self._gpu = units, gpu
        self._sizes = [unit.nbytes for unit in units] * len(_PHASES)
        self._on_demand = {it + phase * len(units) for it in on_demand for phase in _PHASES}
        self._weights = [weight for unit in units for weight in unit.weights]
        self.sources: dict[Unit, HostCopy] = {unit: Unpinned(unit) for unit in units}
        self.lock = threading.RLock()
        self.refusal: str | None = PARKED  # Why no pass can run now.
        self._slots: dict[int, _UnitOnGpu] = {}
        self.link = Link(gpu, sum(unit.nbytes for unit in units))
        self._allocate(0, CacheLayout({}, 0, 0))

    @property
    def held_bytes(self) -> int:
        return len(self._memory) + self._cache.layout.slots * self._cache.layout.slot_bytes

    @property
    def cached_units(self) -> Collection[int]:
        return self._cache.layout.experts

    def start(self, arena_bytes: int, cache: CacheLayout) -> None:
        self._allocate(arena_bytes, cache)
        self.refusal = None

    def stop(self) -> None:
        """Frees the arena and the cache, once nothing on the GPU uses them or any weight."""
        self.refusal = PARKED
        self._empty_arena()
        self._allocate(0, CacheLayout({}, 0, 0))

    def _allocate(self, arena_bytes: int, cache: CacheLayout) -> None:
        self._memory = empty_bytes(self._gpu, arena_bytes)
        self._arena = Arena(self._sizes, arena_bytes, self._on_demand)
        self._cache = ExpertCache(cache, self.units, self.sources, self.link)

    def begin_pass(self) -> None:
        with self.lock:
            self._check()
            self._cache.slots.begin_pass()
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
                units = self._fetch(dict.fromkeys(it.unit for it in weights if not it.is_resident))
                yield [
                    it.home.memory if it.is_resident else it.part_of(units[it.unit])
                    for it in weights
                ]
            except BaseException:
                self._empty_arena()  # The operation may have written into half of a weight.
                raise

    def copy_out(self, number: int, target: Tensor, experts: Sequence[int] | None) -> None:
        """Copies a unit to other memory on the GPU. The caller holds the lock.

        Of a fused unit, only these `experts` are copied. None means all, here and in the next.
        """
        unit, count = self.units[number], self._cache.layout.experts.get(number, 1)
        self._check()
        try:
            if any(it.is_resident for it in unit.weights):  # Somebody holds a view of one.
                with self.lend(unit.weights) as memories:
                    for piece, memory in zip(unit.pieces(target), memories, strict=True):
                        piece.copy_(memory)
            elif count == 1:
                target.copy_(self._fetch([number])[number])
            else:
                self.link.stream.follow_caller()
                self._cache.copy_out(number, range(count) if experts is None else experts, target)
                if experts is None:
                    self._cache.copy_ahead(number, 1 if _phase() == _FORWARD else -1)
        except BaseException:
            self._empty_arena()
            raise

    def rows(self, weight: Weight, numbers: Tensor) -> Tensor | None:
        with self.lock:
            self._check()
            is_few = numbers.numel() <= _FEW_ROWS * len(weight.layout)
            if weight.is_resident or not (is_few and weight.is_plain_on_host):
                return None
            table = weight.host.view(weight.layout.dtype)
            table = table.as_strided(weight.layout.shape, weight.layout.stride())
            return torch.embedding(table, numbers.cpu()).to(numbers.device)

    def _check(self) -> None:
        if self.refusal:
            raise RuntimeError(self.refusal)
        if is_capturing(self._gpu.calls):
            raise RuntimeError(
                "cannot capture an offloaded model in a CUDA graph, since its weights move."
            )

    def _fetch(self, numbers: Collection[int]) -> dict[int, Tensor]:
        """The bytes of each of these units."""
        if not numbers:
            return {}
        self.link.stream.follow_caller()
        first = _phase() * len(self.units)
        if any(self._is_stale(first + it) for it in numbers):
            self._empty_arena()
        cached = [it for it in numbers if self._cache.layout.experts.get(it) == 1]
        found = self._cache.whole_units(cached) if cached else {}
        if needed := [it for it in numbers if it not in found]:
            found.update(zip(needed, self._advance([first + it for it in needed]), strict=True))
        return found

    def _advance(self, needed: Sequence[int]) -> list[Tensor]:
        dropped, added = self._arena.advance(needed)
        for use in dropped:
            if slot := self._slots.pop(use, None):
                slot.wait()
        for use in added:
            if not self._unit_of(use).is_lent_on_host:
                self._slots[use] = self._send(use, self._place_of(use))
        slots = [self._slots.get(use) or self._send_for_one_use(use) for use in needed]
        for slot in slots:
            slot.wait()
        return [slot.memory for slot in slots]

    def _place_of(self, use: int) -> Tensor:
        start = self._arena.offsets[use]
        return self._memory[start : start + self._sizes[use]]

    def _unit_of(self, use: int) -> Unit:
        return self.units[use % len(self.units)]

    def _is_stale(self, use: int) -> bool:
        slot = self._slots.get(use)
        return slot is not None and slot.versions != self._unit_of(use).host_versions

    def _send(self, use: int, memory: Tensor) -> _UnitOnGpu:
        unit = self._unit_of(use)
        return _UnitOnGpu(memory, unit.host_versions, self.sources[unit].fill(self.link, memory))

    def _send_for_one_use(self, use: int) -> _UnitOnGpu:
        """For a unit that is lent, or for which an operation's other units leave no room."""
        if use in self._arena.offsets:
            memory = self._place_of(use)
        else:
            with plain_mode():
                memory = empty_bytes(self._gpu, self._sizes[use])
        slot = self._send(use, memory)
        slot.wait()
        if self._unit_of(use).is_lent_on_host:
            self._gpu.synchronize()
        return slot

    def _empty_arena(self) -> None:
        self._arena.offsets.clear()
        self._slots.clear()
        self._cache.clear()
        self.link.stop()

    def __del__(self) -> None:
        """The arena and the pinned memory must outlast the copies that run ahead."""
        if (self._slots or self._cache.arrivals) and not sys.is_finalizing():
            self.link.stop()


def _phase() -> int:
    if torch._C._current_graph_task_id() == -1:
        return _FORWARD
    return _RECOMPUTING if torch.is_grad_enabled() else _BACKWARD
