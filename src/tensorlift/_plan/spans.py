"""Finding out whether tensors share memory, from their ranges of addresses."""

import bisect
import itertools
from collections.abc import Iterable


class Spans:
    def __init__(self, spans: Iterable[tuple[str, range]]) -> None:
        ordered = sorted((device, span.start, span.stop) for device, span in spans if span)
        self._starts = [(device, start) for device, start, _ in ordered]
        self._reaches = list(itertools.accumulate(((it, end) for it, _, end in ordered), max))

    def covers(self, device: str, span: range) -> bool:
        """Whether one of them holds all of this span."""
        return bool(span) and self._reach(device, span.start) >= (device, span.stop)

    def overlaps(self, device: str, span: range) -> bool:
        return bool(span) and self._reach(device, span.stop - 1) > (device, span.start)

    def _reach(self, device: str, address: int) -> tuple[str, int]:
        """The furthest end of those that start at or before an address."""
        place = bisect.bisect(self._starts, (device, address))
        return self._reaches[place - 1] if place else ("", 0)
