"""Experts on the GPU. Each is copied when a router chooses it, and stays while there is room.

The streamer's four rules hold here too. Every copy is waited for before any slot is next given out.
"""

import itertools
from collections import OrderedDict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple, TypeAlias

from tensorlift._frameworks import Tensor
from tensorlift._offload.sources import Arrival, HostCopy, Link
from tensorlift._offload.weights import Unit, Weight, empty_bytes
from tensorlift._plan.batches import gpu_aligned

_Expert: TypeAlias = tuple[int, int]  # A unit, and one of the experts in it.


class CacheLayout(NamedTuple):
    experts: dict[int, int]  # The units that it serves, and how many experts each holds.
    slot_bytes: int
    slots: int


def expert_bytes(unit: Unit, count: int) -> int:
    return sum(gpu_aligned(weight.nbytes // count) for weight in unit.weights)


class Slots:
    """Which expert has which slot.

    The least recently used one gives way, unless it ran in this pass or the last. Then the newest
    does, or a long prompt would push out each expert just before the next prompt needs it.
    """

    def __init__(self, count: int) -> None:
        self.of: dict[_Expert, int] = {}  # In the order of arrival.
        self._free = list(range(count))
        self._last_pass: OrderedDict[_Expert, int] = OrderedDict()  # The least recent first.
        self._pass, self._was_used = 0, False

    def begin_pass(self) -> None:
        self._pass, self._was_used = self._pass + self._was_used, False

    def take(self, wanted: Sequence[_Expert]) -> list[_Expert]:
        """Gives slots to as many as fit. Returns those that had none."""
        self._was_used, staying, added = True, set(wanted), []
        for expert in staying & self.of.keys():
            self._last_pass[expert] = self._pass
            self._last_pass.move_to_end(expert)
        for expert in itertools.filterfalse(self.of.__contains__, wanted):
            if not self._free:
                oldest, when = next(iter(self._last_pass.items()))
                newest = (it for it in reversed(self.of) if it not in staying)
                if (leaving := oldest if when < self._pass - 1 else next(newest, None)) is None:
                    break
                self.forget(leaving)
            self.of[expert], self._last_pass[expert] = self._free.pop(), self._pass
            added.append(expert)
        return added

    def forget(self, expert: _Expert) -> None:
        self._free.append(self.of.pop(expert))
        del self._last_pass[expert]


class ExpertCache:
    def __init__(
        self,
        layout: CacheLayout,
        units: Sequence[Unit],
        sources: Mapping[Unit, HostCopy],
        link: Link,
    ) -> None:
        self.layout, self._units, self._sources, self._link = layout, units, sources, link
        self._memory = empty_bytes(link.gpu, layout.slots * layout.slot_bytes)
        self._fused = [unit for unit, count in sorted(layout.experts.items()) if count > 1]
        self.clear()

    def clear(self) -> None:
        """The link must be stopped before the next use."""
        self.slots = Slots(self.layout.slots)
        self._versions: dict[int, list[int]] = {}  # Of each unit's host copies.
        self.arrivals: list[Arrival] = []

    def whole_units(self, numbers: Sequence[int]) -> dict[int, Tensor]:
        """The bytes of as many of these as fit, where each is one expert."""
        present = self._fetch([(number, 0) for number in numbers])
        return {number: self._whole(number) for number, _ in present}

    def copy_out(self, number: int, experts: Sequence[int], target: Tensor) -> None:
        """Puts these experts in their places in a fused unit's memory, as many at a time as fit."""
        wanted = [(number, it) for it in experts]
        places = {weight: weight.part_of(target) for weight in self._units[number].weights}
        while wanted:
            present = self._fetch(wanted)
            for expert in present:
                for weight, piece in self._pieces(expert):
                    places[weight][_rows(expert, piece)].copy_(piece)
            wanted = sorted(set(wanted).difference(present))

    def copy_ahead(self, number: int, step: int) -> None:
        """Starts on all experts of the fused unit that is so many steps from this one."""
        if 0 <= (at := self._fused.index(number) + step) < len(self._fused):
            following = self._fused[at]
            if not self._units[following].is_lent_on_host:
                self._send([(following, it) for it in range(self.layout.experts[following])])

    def _fetch(self, wanted: Sequence[_Expert]) -> list[_Expert]:
        self._send(wanted)
        self._wait()
        if any(self._units[number].is_lent_on_host for number in {it for it, _ in wanted}):
            self._link.gpu.synchronize()
        return [it for it in wanted if it in self.slots.of]

    def _send(self, wanted: Sequence[_Expert]) -> None:
        self._wait()
        for number in {it for it, _ in wanted}:
            self._drop_if_changed(number)
        for number, added in itertools.groupby(self.slots.take(wanted), lambda it: it[0]):
            source = self._sources[self._units[number]]
            if number in self._fused:
                pieces = [(expert, *it) for expert in added for it in self._pieces(expert)]
                pairs = [(it, weight.host[_rows(expert, it)]) for expert, weight, it in pieces]
                self.arrivals.append(source.copy(self._link, pairs))
            else:
                self.arrivals.append(source.fill(self._link, self._whole(number)))

    def _drop_if_changed(self, number: int) -> None:
        unit = self._units[number]
        versions = [] if unit.is_lent_on_host else unit.host_versions
        if not versions or versions != self._versions.get(number):
            for at in range(self.layout.experts[number]):
                if (number, at) in self.slots.of:
                    self.slots.forget((number, at))
        self._versions[number] = versions

    def _wait(self) -> None:
        while self.arrivals:
            self.arrivals.pop(0)()

    def _whole(self, number: int) -> Tensor:
        start = self.slots.of[number, 0] * self.layout.slot_bytes
        return self._memory[start : start + self._units[number].nbytes]

    def _pieces(self, expert: _Expert) -> Iterator[tuple[Weight, Tensor]]:
        start = self.slots.of[expert] * self.layout.slot_bytes
        for weight in self._units[expert[0]].weights:
            nbytes = weight.nbytes // self.layout.experts[expert[0]]
            yield weight, self._memory[start : start + nbytes]
            start += gpu_aligned(nbytes)


def _rows(expert: _Expert, piece: Tensor) -> slice:
    nbytes = piece.numel()
    return slice(expert[1] * nbytes, (expert[1] + 1) * nbytes)
