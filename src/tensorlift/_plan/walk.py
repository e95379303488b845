"""Predicting what a caller who takes tensors one by one will want next."""

from collections.abc import Mapping

from tensorlift._format.entries import Entry
from tensorlift._plan.regions import Region

_LEAST_BYTES = 1 << 20  # Smaller tensors load too quickly to gain from reading ahead.
_NO_DIGITS = str.maketrans("", "", "0123456789")


class Walk:
    """Follows a caller through the sorted names, or through the order of the data."""

    def __init__(self, entries: Mapping[str, Entry]) -> None:
        self._entries = entries
        self._last: str | None = None
        self._orders = [_neighbours(names, entries) for names in (sorted(entries), list(entries))]
        self._regions: dict[object, Region | None] = {}

    def step(self, name: str, region: Region | None) -> tuple[str, Region | None] | None:
        """The next large tensor and its part, if `name` follows the last one in either order."""
        last, self._last = self._last, name
        if region or self._regions:
            self._regions[self._role(name)] = region
        for order in self._orders:
            before, following = order[name]
            if before == last or (last is not None and order[last][1] == name):
                break
        else:
            return None
        if following is None:
            return None
        if not self._regions:
            return following, None
        # Callers cut a tensor as they cut its counterpart in the layer before.
        role = self._role(following)
        return (following, self._regions[role]) if role in self._regions else None

    def _role(self, name: str) -> object:
        entry = self._entries[name]
        return name.translate(_NO_DIGITS), entry.dtype, entry.shape


def _neighbours(
    names: list[str], entries: Mapping[str, Entry]
) -> dict[str, tuple[str | None, str | None]]:
    """For each name, the one before it and the next large tensor's."""
    neighbours: dict[str, tuple[str | None, str | None]] = {}
    large_after = None
    for place, name in reversed(list(enumerate(names))):
        neighbours[name] = (names[place - 1] if place else None, large_after)
        if entries[name].nbytes >= _LEAST_BYTES:
            large_after = name
    return neighbours
