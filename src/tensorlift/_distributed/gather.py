"""The ranks' supply: it brings a tensor's bytes, a little at a time, to the rank that asks."""

import copy
import itertools
import zlib
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import torch

from tensorlift._distributed.group import Ranks
from tensorlift._distributed.shard_map import ShardMap
from tensorlift._encodings.supply import Supply
from tensorlift._format.dtypes import item_bytes, item_shape
from tensorlift._format.layout import Spec
from tensorlift._frameworks.torch import bytes_over, torch_dtype
from tensorlift._plan import boxes
from tensorlift._plan.boxes import Box
from tensorlift._plan.sharing import ROUND_BYTES
from tensorlift._pump import IO
from tensorlift._pump.blocks import Block, NamedBlocks
from tensorlift._save.supply import CopiedTensor


class _BoxToGather(NamedTuple):
    name: str
    box: Box
    item_bytes: int


class GatheredTensors(Supply):
    team: Ranks

    def __init__(
        self, ranks: Ranks, shards: ShardMap, specs: Mapping[str, Spec], io: IO, location: str
    ) -> None:
        """`specs` may have other dtypes than the ranks' tensors, which are then cast."""
        super().__init__(specs, shards.held, io, location, ranks)
        self._holders, self._own = shards.holders, {it: shards.own[it] for it in shards.held}

    def read(self, names: Sequence[str]) -> NamedBlocks:
        asked = self.team.gather(list(names))
        # One rank may hold what all of the others want at once.
        most_bytes = max(8, ROUND_BYTES // max(1, sum(map(bool, asked))))
        queues = [self._rounds(theirs, most_bytes) for theirs in asked]
        for turn in itertools.zip_longest(*queues, fillvalue=()):
            for name, made in self._swap(turn):
                content = made.view(-1).cpu()
                yield name, Block(content, content.data_ptr(), content.nbytes, scratch=True)

    def over(self, copies: Mapping[str, memoryview]) -> Supply:
        other = copy.copy(self)
        other.team = self.team.for_background()
        other.held = {name: CopiedTensor(self.held[name].spec, it) for name, it in copies.items()}
        other._own = {name: it for name, it in self._own.items() if name not in self.held}
        for name, content in copies.items():
            values = bytes_over(content).view(torch_dtype(self.specs[name].dtype))
            other._own[name] = values.view(self._own[name].shape)
        return other

    def without_copies(self) -> Supply:
        other = copy.copy(self)
        # By the name, so that the ranks share the work, and each has the same parts at every save.
        other._holders = {
            name: {box: [it[zlib.crc32(name.encode()) % len(it)]] for box, it in holders.items()}
            for name, holders in self._holders.items()
        }
        own = [name for name in self.held if [self.team.rank] in other._holders[name].values()]
        other.held = {name: self.held[name] for name in own}
        other._own = {name: self._own[name] for name in own}
        return other

    def box_of(self, name: str) -> Box | None:
        holders = self._holders[name]
        box = next(box for box, ranks in holders.items() if self.team.rank in ranks)
        return box if len(holders) > 1 else None

    def own_bytes(self, name: str) -> int:
        return self.held[name].spec.nbytes if name in self.held else 0

    def replacing(
        self, contents: Mapping[str, bytearray], sizes: Mapping[str, Sequence[int]]
    ) -> Supply:
        other = copy.copy(self)
        other.specs = {**self.specs, **{name: Spec("U8", (sum(it),)) for name, it in sizes.items()}}
        other.held = {name: it for name, it in self.held.items() if name not in sizes}
        other._own = {name: self._own[name] for name in other.held}
        other._own |= {name: bytes_over(it) for name, it in contents.items() if it}
        other._holders = dict(self._holders)
        for name, of_ranks in sizes.items():
            edges = itertools.pairwise(itertools.accumulate(of_ranks, initial=0))
            other._holders[name] = {(range(a, b),): [n] for n, (a, b) in enumerate(edges) if a < b}
        return other

    def _rounds(self, names: Sequence[str], most_bytes: int) -> Iterator[list[_BoxToGather]]:
        wanted: list[_BoxToGather] = []
        filled = 0
        for name in names:
            spec = self.specs[name]
            size, box = item_bytes(spec.dtype), boxes.whole(item_shape(*spec) or ())
            for piece in boxes.pieces_of(box, most_bytes // size) if spec.nbytes else ():
                if filled + (nbytes := boxes.items_in(piece) * size) > most_bytes:
                    yield wanted
                    wanted, filled = [], 0
                wanted.append(_BoxToGather(name, piece, size))
                filled += nbytes
        if wanted:
            yield wanted

    def _swap(self, turn: Sequence[Sequence[_BoxToGather]]) -> list[tuple[str, torch.Tensor]]:
        """Takes what each rank wants in this round, and returns this rank's, as bytes."""
        ranks = self.team
        sending: list[list[torch.Tensor]] = [[] for _ in range(ranks.world)]
        coming: list[list[torch.Tensor]] = [[] for _ in range(ranks.world)]
        whole = []
        for asker, wanted in enumerate(turn):
            for name, box, size in wanted:
                if asker == ranks.rank:
                    shape = (*boxes.shape_of(box), size)
                    made = torch.empty(shape, dtype=torch.uint8, device=ranks.device)
                    whole.append((name, made))
                for held, candidates in self._holders[name].items():
                    if not boxes.items_in(part := boxes.clipped(held, box)):
                        continue
                    sender = asker if asker in candidates else candidates[asker % len(candidates)]
                    if sender == ranks.rank:
                        values = self._own[name][boxes.within(part, held)]
                        dtype = torch_dtype(self.specs[name].dtype)
                        sending[asker].append(values.resolve_conj().resolve_neg().to(dtype))
                    if asker == ranks.rank:
                        coming[sender].append(made[boxes.within(part, box)])
        received, at = ranks.swap(sending, [sum(map(torch.numel, it)) for it in coming]), 0
        for place in itertools.chain(*coming):
            place.copy_(received[at : (at := at + place.numel())].view(place.shape))
        return whole
