"""Bringing each file's bytes, in order and a little at a time, to the rank that writes it."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import torch

from tensorlift._distributed.group import Ranks
from tensorlift._format.dtypes import item_bytes
from tensorlift._format.layout import Layout
from tensorlift._frameworks import torch as adapter
from tensorlift._plan import boxes
from tensorlift._plan.boxes import Box
from tensorlift._plan.sharing import ROUND_BYTES

Holders = Mapping[str, Mapping[Box, Sequence[int]]]


class Stretch(NamedTuple):
    file: int
    name: str
    box: Box
    item_bytes: int


def writer_of(file: int, world: int) -> int:
    return file % world


def gathered(
    ranks: Ranks,
    layouts: Sequence[Layout],
    holders: Holders,
    own: Mapping[str, tuple[torch.Tensor, Box]],
) -> Iterator[tuple[int, str, torch.Tensor]]:
    """This rank's files, as their numbers with a tensor's name and its next bytes, on the CPU.

    Every rank must run it to the end, also one that has no file.
    """
    queues = [_rounds(layouts, writer, ranks.world) for writer in range(ranks.world)]
    for turn in itertools.zip_longest(*queues, fillvalue=()):
        sending: list[list[torch.Tensor]] = [[] for _ in range(ranks.world)]
        coming: list[list[tuple[torch.Tensor, int]]] = [[] for _ in range(ranks.world)]
        whole = []
        for writer, stretches in enumerate(turn):
            for file, name, box, size in stretches:
                if writer == ranks.rank:
                    made = torch.empty(
                        *boxes.shape_of(box), size, dtype=torch.uint8, device=ranks.device
                    )
                    whole.append((file, name, made))
                for held, candidates in holders[name].items():
                    if not boxes.items_in(part := boxes.clipped(held, box)):
                        continue
                    sender = (
                        writer if writer in candidates else candidates[writer % len(candidates)]
                    )
                    if sender == ranks.rank:
                        values = own[name][0][boxes.within(part, held)]
                        sending[writer].append(values.resolve_conj().resolve_neg())
                    if writer == ranks.rank:
                        place = made[boxes.within(part, box)]
                        coming[sender].append((place, place.numel()))
        received, at = ranks.swap(sending, [sum(n for _, n in it) for it in coming]), 0
        for place, nbytes in itertools.chain(*coming):
            place.copy_(received[at : (at := at + nbytes)].view(place.shape))
        yield from ((file, name, made.view(-1).cpu()) for file, name, made in whole)


def _rounds(layouts: Sequence[Layout], writer: int, world: int) -> Iterator[list[Stretch]]:
    # One rank may hold what all of the writers want at once.
    most_bytes = max(8, ROUND_BYTES // min(world, len(layouts)))
    stretches: list[Stretch] = []
    filled = 0
    for file in (it for it in range(len(layouts)) if writer_of(it, world) == writer):
        for name, entry in layouts[file].entries.items():
            size, box = item_bytes(entry.dtype), boxes.whole(adapter.torch_shape(entry))
            for piece in boxes.pieces_of(box, most_bytes // size) if entry.nbytes else ():
                if filled + (nbytes := boxes.items_in(piece) * size) > most_bytes:
                    yield stretches
                    stretches, filled = [], 0
                stretches.append(Stretch(file, name, piece, size))
                filled += nbytes
    if stretches:
        yield stretches
