"""Which units stay on the GPU, and when and where the others are copied. Pure arithmetic.

A unit is a number here. It stands for weights that are copied together, usually one module's own.
"""

import itertools
from collections.abc import Collection, Sequence
from typing import NamedTuple, TypeAlias

# Beside its largest unit, the arena has room for so many typical ones.
_UNITS_AHEAD = 3
# Compared with a typical unit, an outlier is so many times larger and a tiny one so many smaller.
_OUTLIER, _TINY = 2, 64
_ON_DEMAND = -1  # In an order, any unit that is never copied ahead.

_Recent: TypeAlias = tuple[int | None, int | None]  # The last two units, the earlier one first.


class Placement(NamedTuple):
    resident: frozenset[int]
    arena_bytes: int


def least_budget(sizes: Sequence[int]) -> int:
    return max(sizes, default=0)


def place(
    sizes: Sequence[int], priorities: Sequence[int], budget: int, ahead: int = 0
) -> Placement:
    """Divides at least `least_budget` bytes between resident units and an arena for the others.

    Units of a lower priority number become resident first. Among equals, the resident ones are
    spread evenly, so that their compute hides the copies of those between them. The arena can hold
    at least `ahead` bytes beside the unit in use, where the budget allows.
    """
    units = range(len(sizes))
    if sum(sizes) <= budget:
        return Placement(frozenset(units), 0)
    largest_first = sorted(units, key=lambda unit: -sizes[unit])
    typical = _size_of_middle_byte(sorted(sizes))
    ahead = max(ahead, _UNITS_AHEAD * typical)

    # An embedding that streams needs an arena of its own size, so it may as well stay.
    outliers = taken = 0
    for count, (unit, following) in enumerate(itertools.pairwise(largest_first), 1):
        if sizes[unit] <= _OUTLIER * typical:
            break
        taken += sizes[unit]
        if taken + sizes[following] + ahead <= budget:
            outliers = count
    resident = set(largest_first[:outliers])
    room = budget - sum(sizes[unit] for unit in resident)
    arena_bytes = min(room, sizes[largest_first[outliers]] + ahead)
    room -= arena_bytes

    # A tiny unit costs more in calls than in bytes.
    tiers = [[unit for unit in units if sizes[unit] * _TINY <= typical]]
    tiers += [[unit for unit in units if priorities[unit] == it] for it in sorted(set(priorities))]
    for tier in tiers:
        chosen = _spread([unit for unit in tier if unit not in resident], sizes, room)
        resident |= chosen
        room -= sum(sizes[unit] for unit in chosen)
    return Placement(frozenset(resident), arena_bytes)


def _size_of_middle_byte(ascending: Sequence[int]) -> int:
    total = sum(ascending)
    ends = zip(ascending, itertools.accumulate(ascending), strict=True)
    return next(size for size, end in ends if 2 * end >= total)


def _spread(units: Sequence[int], sizes: Sequence[int], room: int) -> set[int]:
    """Units at even distances, and then any others, until no more fit into `room`."""
    share = room / max(1, sum(sizes[unit] for unit in units))
    chosen, owed = set(), 0.0
    for unit in units:
        owed += share * sizes[unit]
        if sizes[unit] <= min(2 * owed, room):
            chosen.add(unit)
            owed -= sizes[unit]
            room -= sizes[unit]
    for unit in units:
        if unit not in chosen and sizes[unit] <= room:
            chosen.add(unit)
            room -= sizes[unit]
    return chosen


class Order:
    """Learns which unit follows which. It knows no passes, so it predicts across their ends."""

    def __init__(self, on_demand: Collection[int]) -> None:
        self._on_demand = on_demand
        self._last_seen: dict[_Recent, int] = {}
        self._in_doubt: set[_Recent] = set()  # Followed by different units the last two times.
        self.recent: _Recent = (None, None)

    def record(self, unit: int) -> None:
        unit = _ON_DEMAND if unit in self._on_demand else unit
        last = self.recent[1]
        if unit == last:
            return
        # Two units tell apart the places of one that runs twice. One serves after a surprise.
        for context in {self.recent, (None, last)}:
            if self._last_seen.get(context, unit) == unit:
                self._in_doubt.discard(context)
            else:
                self._in_doubt.add(context)
            self._last_seen[context] = unit
        self.recent = (last, unit)

    def after(self, recent: _Recent) -> int | None:
        context = recent if recent in self._last_seen else (None, recent[1])
        unit = self._last_seen.get(context)
        return None if context in self._in_doubt or _ON_DEMAND in (recent[1], unit) else unit


class RingChange(NamedTuple):
    dropped: list[int]  # Units whose place in the arena is free again,
    added: list[int]  # and those to copy now, in this order.


class Arena:
    """The place of each unit in a circular buffer: first those in use, then those expected next."""

    def __init__(self, sizes: Sequence[int], capacity: int, on_demand: Collection[int]) -> None:
        self._sizes, self._capacity = sizes, capacity
        self._order = Order(on_demand)
        self._newest: _Recent = (None, None)
        self.offsets: dict[int, int] = {}  # Oldest first.

    def advance(self, needed: Sequence[int]) -> RingChange:
        """Makes room for the units of one operation. Those that do not fit get no offset."""
        for unit in needed:
            self._order.record(unit)
        expected = all(unit in self.offsets for unit in needed)
        dropped = list(
            itertools.takewhile(lambda it: not (expected and it in needed), self.offsets)
        )
        for unit in dropped:
            del self.offsets[unit]
        added = []
        if not expected:
            added = [unit for unit in needed if self._add(unit)]
            self._newest = self._order.recent
        while (ahead := self._order.after(self._newest)) is not None and self._add(ahead):
            added.append(ahead)
            self._newest = (self._newest[1], ahead)
        return RingChange(dropped, added)

    def _add(self, unit: int) -> bool:
        if unit in self.offsets:
            return False
        gaps = [(0, self._capacity)]
        if self.offsets:
            oldest = next(iter(self.offsets.values()))
            newest, start = next(reversed(self.offsets.items()))
            end = start + self._sizes[newest]
            gaps = [(end, oldest)] if start < oldest else [(end, self._capacity), (0, oldest)]
        for begin, limit in gaps:
            if begin + self._sizes[unit] <= limit:
                self.offsets[unit] = begin
                return True
        return False
