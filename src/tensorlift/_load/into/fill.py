"""The reads that fill a target."""

import operator
from collections.abc import Iterator, Sequence
from typing import Any

from msgspec.structs import replace

from tensorlift._format.dtypes import CODES
from tensorlift._frameworks import Tensor
from tensorlift._load.into.blanks import allocate_like
from tensorlift._load.into.damage import tell_of_damage
from tensorlift._load.into.match import Matching
from tensorlift._load.into.origins import ConvertedPair, Pair
from tensorlift._load.into.target import Target
from tensorlift._load.plan import Planner
from tensorlift._load.reads import Into, Read
from tensorlift._load.request import Request, selected_region
from tensorlift._load.run import Run
from tensorlift._plan.boxes import index_of
from tensorlift._plan.tiles import narrowed
from tensorlift._storage.shards import Shards


class Filling:
    def __init__(
        self, target: Target, matching: Matching, request: Request, planner: Planner
    ) -> None:
        self._target, self._matching, self._request = target, matching, request
        self._created: dict[str, Tensor] = {}
        self._to_compute: dict[Any, list[ConvertedPair]] = {}  # By the call that computes them.
        self._in_parts: list[str] = []  # Names that no single read completes.
        on_meta = [it.names[0] for it in matching.pairs if it.tensor.device.kind == "meta"]
        request.devices.check_covers(on_meta)
        pairs: list[Pair] = []
        for pair in matching.pairs:
            if isinstance(pair, Pair):
                pairs.append(pair)
            else:
                pairs += self._tiles(pair)
        # Each read with its names in the target, wave after wave and in the order of the data.
        self.reads = {
            _read(pair, number, request, planner): pair.names
            for number, wave in enumerate(_waves(pairs))
            for pair in _in_data_order(wave, request.shards)
        }

    def finish(self, run: Run) -> None:
        """Takes the run of `reads`."""
        target, reads = self._target, self.reads
        target.mark_changed([read.into.tensor for read in reads if read.into])
        try:
            tensors = run.take_all()
            for pairs in self._to_compute.values():
                self._compute(pairs)
        except BaseException as error:
            damaged = [*self._in_parts, *(name for read in run.unreliable for name in reads[read])]
            damaged = [name for name in damaged if name not in self._created]
            in_place = any(it.tensor.device.kind != "meta" for it in self._matching.pairs)
            in_place |= self._matching.has_written
            tell_of_damage(error, target.sharing_memory(damaged), in_place)
            self._created.clear()
            raise
        created = ((read, it) for read, it in zip(reads, tensors, strict=True) if not read.into)
        target.install(self._created | {name: it for read, it in created for name in reads[read]})
        self._matching.ties.forget_broken()

    def _tiles(self, pair: ConvertedPair) -> Iterator[Pair]:
        """The stored tensors that make up a converted one, each with its view of that."""
        from tensorlift._load.into.torch.targets import describe_target, view_for

        tensor, tiles = pair.tensor, pair.source.tiles
        if tensor.device.kind == "meta":
            tensor = replace(describe_target(self._create(pair)), part_of=tensor.part_of)
            if tensor.device.kind == "meta":
                return
        if tiles is None:
            self._to_compute.setdefault(pair.source.compute, []).append(
                replace(pair, tensor=tensor)
            )
            return
        self._in_parts += pair.names
        for dim, own in enumerate(tensor.part_of[1] if tensor.part_of else ()):
            tiles = narrowed(tiles, dim, own)
        for tile in tiles:
            shard = self._request.shards.holding[tile.stored]
            region = selected_region(shard, tile.stored, tensor.device, index_of(tile.source))
            yield Pair(
                pair.names, tile.stored, region, describe_target(view_for(tensor.value, tile))
            )

    def _create(self, pair: ConvertedPair) -> Tensor:
        name, request = pair.names[0], self._request
        tensor = allocate_like(pair.tensor.value, name, request.devices[name], request.shards.name)
        self._created |= dict.fromkeys(pair.names, tensor)
        return tensor

    def _compute(self, pairs: Sequence[ConvertedPair]) -> None:
        """One conversion's tensors are in host memory at a time."""
        from tensorlift._load.into.torch.targets import write

        results = pairs[0].source.compute()
        self._target.mark_changed(pair.tensor.value for pair in pairs)
        for pair in pairs:
            write(pair.tensor, results[pair.source.key])


def _read(pair: Pair, wave: int, request: Request, planner: Planner) -> Read:
    shard, device = request.shards.holding[pair.source], pair.tensor.device
    if pair.region is None and pair.tensor.contiguous and device.kind != "meta":
        whole = Into(pair.tensor.value, pair.tensor.span.start, wave)
        return planner.read(shard, pair.source, device, into=whole)
    stored, wanted = shard.header.entries[pair.source].dtype, CODES.get(pair.tensor.dtype)
    cast = None if wanted == stored else wanted
    if device.kind == "meta":
        device, into = request.devices[pair.names[0]], None
    elif pair.tensor.contiguous and (
        wanted == stored or planner.casts_in_place(device, stored, wanted)
    ):
        into = Into(pair.tensor.value, pair.tensor.span.start, wave)
    else:
        cast, into = None, Into(pair.tensor.value, None, wave)  # The framework's copy casts.
    return planner.read(shard, pair.source, device, pair.region, cast=cast, into=into)


def _in_data_order(pairs: list[Pair], shards: Shards) -> list[Pair]:
    if len(pairs) < len(shards.holding) // 4:
        return sorted(pairs, key=lambda pair: shards.position(pair.source))
    ranks = dict(zip(shards.holding, range(len(shards.holding)), strict=True))
    return sorted(pairs, key=lambda pair: ranks[pair.source])


def _waves(pairs: list[Pair]) -> list[list[Pair]]:
    """Tensors that may share bytes are filled one after the other, in the target's order."""
    spans = [pair.tensor.span for pair in pairs]
    firsts, ends = sorted([it.start for it in spans]), sorted([it.stop for it in spans])
    if all(map(operator.le, ends, firsts[1:])):
        return [pairs]
    clusters: list[list[int]] = []
    reach = ("", 0)
    starts = [(pair.tensor.device.name, pair.tensor.span.start) for pair in pairs]
    for number in sorted(range(len(pairs)), key=starts.__getitem__):
        if starts[number] >= reach:
            clusters.append([])
        clusters[-1].append(number)
        reach = max(reach, (starts[number][0], pairs[number].tensor.span.stop))
    waves: list[list[Pair]] = [[] for _ in range(max(map(len, clusters), default=0))]
    for cluster in clusters:
        for wave, number in zip(waves, sorted(cluster), strict=False):
            wave.append(pairs[number])
    return waves
