"""Which rank reads which bytes, and in which round it passes them on. Every rank works it out."""

import heapq
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from tensorlift._plan.boxes import Box, bounds_of, clipped, index_of, items_in, pieces_of
from tensorlift._plan.fetches import PATTERN_GAP_BYTES
from tensorlift._plan.regions import region_of

ROUND_BYTES = 64 << 20  # What a rank sends, and what it receives, in one exchange.


class SharedTensor(NamedTuple):
    name: str
    shape: tuple[int, ...]
    item_bytes: int
    ranks: Mapping[Box, Sequence[int]]  # From each part that is wanted to those who want it.


class SharedPiece(NamedTuple):
    name: str
    box: Box
    reader: int
    # Each part with the ranks that get it. A rank other than the reader lists only its own parts.
    parts: list[tuple[Box, Sequence[int]]]


class Sharing:
    def __init__(self, wanted: Iterable[SharedTensor], rank: int, world: int) -> None:
        self.alone: dict[str, list[Box]] = {}  # What only this rank needs, and reads for itself.
        self._rank = rank
        self.rounds: list[list[SharedPiece]] = []
        self._loads = [(0, reader) for reader in range(world)]
        self._in_this_turn = 0
        self._received = ROUND_BYTES
        self._sent: dict[int, int] = {}
        for tensor in wanted:
            for stretch in _stretches(tensor):
                ranks = {it for _, ranks in stretch for it in ranks}
                if ranks == {rank}:
                    self.alone.setdefault(tensor.name, []).extend(box for box, _ in stretch)
                elif len(ranks) > 1:
                    self._share(tensor, stretch)

    def _share(self, tensor: SharedTensor, stretch: list[tuple[Box, Sequence[int]]]) -> None:
        bounds = bounds_of([box for box, _ in stretch])
        # A piece is also read ahead whole, so it is never more than a share of a round.
        most_items = max(1, ROUND_BYTES // len(self._loads) // tensor.item_bytes)
        copies = [len(ranks) for _, ranks in stretch]
        most_copies = max(copies) if _disjoint([box for box, _ in stretch]) else sum(copies)
        own = [(box, [self._rank]) for box, ranks in stretch if self._rank in ranks]
        for box in pieces_of(bounds, most_items):
            if not any(items_in(clipped(it, box)) for it, _ in stretch):
                continue
            nbytes = items_in(box) * tensor.item_bytes
            reader, sent = self._reader_of(nbytes), nbytes * most_copies
            relevant = stretch if reader == self._rank else own
            parts = [(part, to) for it, to in relevant if items_in(part := clipped(it, box))]
            if max(self._received + nbytes, self._sent.get(reader, 0) + sent) > ROUND_BYTES:
                self.rounds.append([])
                self._received, self._sent = 0, {}
            self._received += nbytes
            self._sent[reader] = self._sent.get(reader, 0) + sent
            self.rounds[-1].append(SharedPiece(tensor.name, box, reader, parts))

    def _reader_of(self, nbytes: int) -> int:
        """The least loaded rank. Small neighbours stay with one, so that they share a request."""
        load, reader = self._loads[0]
        self._in_this_turn += nbytes
        if self._in_this_turn >= ROUND_BYTES // len(self._loads) // 2:
            heapq.heapreplace(self._loads, (load + self._in_this_turn, reader))
            self._in_this_turn = 0
        return reader


def _stretches(tensor: SharedTensor) -> Iterator[list[tuple[Box, Sequence[int]]]]:
    """Sets of parts that one read should serve. Columns are such a set: they share their rows."""
    parts = [(box, ranks) for box, ranks in tensor.ranks.items() if items_in(box)]
    if len(parts) <= 1 or _lie_apart(tensor, [box for box, _ in parts]):
        yield from ([part] for part in parts)
        return
    edges = sorted({edge for box, _ in parts for edge in (box[0][0], box[0][-1] + 1)})
    rest = tuple(map(range, tensor.shape[1:]))
    for first, end in itertools.pairwise(edges):
        rows = (range(first, end), *rest)
        yield [(part, ranks) for box, ranks in parts if items_in(part := clipped(box, rows))]


def _lie_apart(tensor: SharedTensor, boxes: list[Box]) -> bool:
    """Whether they are disjoint, and so far apart that no read of one passes through another."""
    for box in boxes:
        region = region_of(tensor.shape, tensor.item_bytes, index_of(box))
        if region.levels and region.levels[-1] - region.run <= PATTERN_GAP_BYTES:
            return False
    return _disjoint(boxes)


def _disjoint(boxes: list[Box]) -> bool:
    """Whether one dimension separates them all."""
    return len(boxes) == 1 or any(
        all(a[-1] < b[0] for a, b in itertools.pairwise(sorted(along, key=lambda it: it[0])))
        for along in zip(*boxes, strict=True)
    )
