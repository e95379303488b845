"""Dividing a budget between resident units, the arena, the room for a loan, and cached experts."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from tensorlift._offload.cache import CacheLayout, expert_bytes
from tensorlift._offload.schedule import least_budget, place
from tensorlift._offload.scopes import Reason, Scope
from tensorlift._offload.weights import Unit

# The components of a pipeline that run at every step, where the others run once.
_DENOISERS = ("transformer", "unet", "controlnet", "prior")
_LEAST_SLOTS = 8  # Where there is room, since fewer would copy a token's experts one by one.


class Plan(NamedTuple):
    resident: Collection[int]
    scopes: list[Scope]
    arena_bytes: int = 0
    cache: CacheLayout = CacheLayout({}, 0, 0)


class _Way:
    """One way to run a model. A slower one takes less room."""

    def __init__(self, units: Sequence[Unit], scopes: list[Scope], experts: dict[int, int]) -> None:
        """`experts` has the units that go through the cache, and the experts in each."""
        self._units, self._scopes, self._experts = units, scopes, experts
        sizes = (expert_bytes(units[number], count) for number, count in experts.items())
        self._slot_bytes = max(sizes, default=0)
        self._others = [number for number in range(len(units)) if number not in experts]
        largest = least_budget([self._slot_bytes, *(units[it].nbytes for it in self._others)])
        self.least_bytes = self._room(()) + self._slot_bytes + largest

    def plan(self, budget: int) -> Plan:
        units, slot_bytes = self._units, self._slot_bytes
        sizes = [units[it].nbytes for it in self._others]
        priorities = [_priority(units[it]) for it in self._others]
        for number, count in self._experts.items():
            sizes += [slot_bytes] * count
            priorities += [_priority(units[number]) | 1] * count
        slots = min((_LEAST_SLOTS - 1) * slot_bytes, budget - self.least_bytes) + slot_bytes
        by_block = any(it.reason is Reason.COMPILED for it in self._scopes)
        room = 0
        while True:  # What streams decides the room, and the room what streams.
            chosen, arena_bytes = place(sizes, priorities, budget - room - slots, room * by_block)
            resident = {number for at, number in enumerate(self._others) if at in chosen}
            if (needed := self._room(resident)) <= room:
                break
            room = needed
        if len(resident) == len(self._others):
            arena_bytes = 0
        spare = budget - room - arena_bytes - sum(units[it].nbytes for it in resident)
        count = slot_bytes and min(spare // slot_bytes, sum(self._experts.values()))
        cache = CacheLayout(self._experts, slot_bytes, count)
        return Plan(resident, _in_use(self._scopes, resident), arena_bytes, cache)

    def _room(self, resident: Collection[int]) -> int:
        loans = (_streamed(it, resident) for it in self._scopes)
        return max((sum(self._units[it].nbytes for it in loan) for loan in loans), default=0)


def least_bytes(units: Sequence[Unit], scopes: list[Scope]) -> int:
    return min(sum(it.nbytes for it in units), *(it.least_bytes for it in _ways(units, scopes)))


def plan_for(units: Sequence[Unit], scopes: list[Scope], budget: int) -> Plan:
    """For a budget of at least `least_bytes`."""
    if sum(it.nbytes for it in units) <= budget:
        resident = range(len(units))
        return Plan(resident, _in_use(_outermost(scopes), resident))
    return next(it for it in _ways(units, scopes) if it.least_bytes <= budget).plan(budget)


def is_expert(unit: Unit) -> bool:
    """Whether it is one of many that a router chooses from. Those are copied only when called."""
    return "experts" in unit.path.split(".")[:-1]


def _ways(units: Sequence[Unit], scopes: list[Scope]) -> Iterator[_Way]:
    """The fastest first."""
    needed = [it for it in scopes if it.is_needed]
    eager = [it for it in scopes if it.reason is not Reason.COMPILED]
    for chosen in (_outermost(scopes), eager, needed):
        yield _Way(units, chosen, _cached(units, chosen))
    yield _Way(units, needed, {})


def _outermost(scopes: list[Scope]) -> list[Scope]:
    """A block comes before the modules in it."""
    covered: set[object] = set()
    chosen: list[Scope] = []
    for scope in scopes:
        if scope.modules[0] not in covered:
            chosen.append(scope)
            covered.update(scope.modules)
        elif not scope.is_only_for_streaming:
            chosen[-1] = replace(chosen[-1], covers_needed=True)
    return chosen


def _in_use(scopes: list[Scope], resident: Collection[int]) -> list[Scope]:
    """If one compiled block streams, all get the same kind of tensor, and so share their code."""
    blocks = [it for it in scopes if it.reason is Reason.COMPILED]
    lends_blocks = any(it.covers_needed or _streamed(it, resident) for it in blocks)
    return [
        it
        for it in scopes
        if (lends_blocks and it.reason is Reason.COMPILED)
        or _streamed(it, resident)
        or not it.is_only_for_streaming
    ]


def _cached(units: Sequence[Unit], scopes: list[Scope]) -> dict[int, int]:
    fused = {it.weights[0].unit: it.experts for it in scopes if it.experts}
    single = {number: unit.nbytes for number, unit in enumerate(units) if is_expert(unit)}
    # An expert's adapter would waste most of a slot.
    half = max(single.values(), default=0) // 2
    return {number: 1 for number, nbytes in single.items() if nbytes > half} | fused


def _streamed(scope: Scope, resident: Collection[int]) -> set[int]:
    return {it.unit for it in scope.weights if it.unit not in resident}


def _priority(unit: Unit) -> int:
    """Weights that run more often gain more from staying on the GPU."""
    runs_once = bool(unit.component) and not unit.component.startswith(_DENOISERS)
    return 2 * runs_once + is_expert(unit)
