"""Splitting a load into batches, so that allocating one overlaps with copying the one before."""

from collections.abc import Iterator, Sequence

# Small at first, so that the link starts early. Each batch then buys time to allocate the next.
_FIRST_BYTES = 16 << 20
_MOST_BYTES = 1 << 30
MOST_TENSORS = 128


class Batcher:
    """One for a whole load, since batches go on growing from one shard to the next."""

    def __init__(self, most_bytes: float) -> None:
        """Only a batch of one tensor exceeds `most_bytes`."""
        self._most_bytes = min(most_bytes, _MOST_BYTES)
        self._target_bytes: float = _FIRST_BYTES

    def split(self, sizes: Sequence[int]) -> Iterator[slice]:
        start = filled = 0
        for stop, size in enumerate(sizes, 1):
            filled += size
            if (
                filled >= self._target_bytes
                or stop - start == MOST_TENSORS
                or stop == len(sizes)
                or filled + sizes[stop] > self._most_bytes
            ):
                yield slice(start, stop)
                self._target_bytes = max(self._target_bytes, 2 * filled)
                start, filled = stop, 0
