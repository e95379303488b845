"""Predicting which tensor a caller who takes them one by one will want next."""

from collections.abc import Mapping

from tensorlift._format.entries import Entry

_LEAST_BYTES = 1 << 20  # Smaller tensors load too quickly to gain from reading ahead.


class Walk:
    """Follows a caller through the sorted names, or through the order of the data."""

    def __init__(self, entries: Mapping[str, Entry]) -> None:
        self._last: str | None = None
        self._orders = [_neighbours(names, entries) for names in (sorted(entries), list(entries))]

    def step(self, name: str) -> Entry | None:
        """The next large tensor, if `name` follows the previous one in either order."""
        last, self._last = self._last, name
        for order in self._orders:
            before, large_after = order[name]
            if before == last:
                return large_after
        return None


def _neighbours(
    names: list[str], entries: Mapping[str, Entry]
) -> dict[str, tuple[str | None, Entry | None]]:
    neighbours: dict[str, tuple[str | None, Entry | None]] = {}
    large_after = None
    for place, name in reversed(list(enumerate(names))):
        neighbours[name] = (names[place - 1] if place else None, large_after)
        if entries[name].nbytes >= _LEAST_BYTES:
            large_after = entries[name]
    return neighbours
