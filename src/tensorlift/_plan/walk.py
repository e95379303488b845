"""Predicting what a caller who takes tensors one by one will want next."""

from collections.abc import Iterator, Mapping

from tensorlift._format.entries import Entry
from tensorlift._plan.regions import Region

_LEAST_BYTES = 1 << 20  # Smaller tensors load too quickly to gain from reading ahead singly.
_MOST_SKIPPED = 8
_HORIZON = 1024
_MOST_HABITS = 512
_NO_DIGITS = str.maketrans("", "", "0123456789")

# Callers cut a tensor as they cut its counterpart in the layer before, which may be in another
# shard. So this is shared, from a name without its digits to the part that was last asked for.
_habits: dict[object, Region | None] = {}


class Walk:
    """Follows a caller through the sorted names, or through the order of the data."""

    def __init__(self, entries: Mapping[str, Entry]) -> None:
        self._entries = entries
        self._orders = [
            (names, {name: place for place, name in enumerate(names)})
            for names in (sorted(entries), list(entries))
        ]
        self._last: str | None = None
        self._names: list[str] = []  # Of the order that the caller follows, if there is one.
        self._place = 0
        self._whole_only = True
        self.streak = 0  # The steps in a row that kept both the order and a habit.

    def step(self, name: str, region: Region | None) -> None:
        last, self._last = self._last, name
        self._whole_only &= region is None
        self._names = []
        for names, places in self._orders:
            skipped = places[name] - 1 - (-1 if last is None else places[last])
            if 0 <= skipped <= (0 if last is None or self._whole_only else _MOST_SKIPPED):
                self._names, self._place = names, places[name]
                break
        role = self._role(name)
        self.streak = self.streak + 1 if self._names and _habits.get(role, ...) == region else 0
        if len(_habits) >= _MOST_HABITS:
            _habits.clear()
        _habits[role] = region

    def next_large(self) -> tuple[str, Region | None] | None:
        """The next tensor that is worth reading ahead alone, and its part."""
        for name in self._following():
            if self._entries[name].nbytes >= _LEAST_BYTES:
                region = None if self._whole_only else _habits.get(self._role(name), ...)
                return None if region is ... else (name, region)
        return None

    def habitual(self) -> Iterator[tuple[str, Region | None]]:
        """The coming tensors whose counterparts were asked for, each with its part."""
        for name in self._following():
            if (region := _habits.get(self._role(name), ...)) is not ...:
                yield name, region

    def _following(self) -> Iterator[str]:
        names, start = self._names, self._place + 1
        return map(names.__getitem__, range(start, min(len(names), start + _HORIZON)))

    def _role(self, name: str) -> object:
        entry = self._entries[name]
        return name.translate(_NO_DIGITS), entry.dtype, entry.shape
