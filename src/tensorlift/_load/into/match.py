"""Pairing a checkpoint's tensors with a target's. Every mismatch is found before any write."""

import warnings
from collections.abc import Hashable
from typing import NamedTuple

from tensorlift._format.dtypes import CODES, DTYPES
from tensorlift._frameworks import TargetTensor, UnsupportedError
from tensorlift._frameworks.sources import Converted, Source
from tensorlift._load.into.blanks import plan_as_pretrained
from tensorlift._load.into.naming import Naming
from tensorlift._load.into.naming import Rename as Rename
from tensorlift._load.into.pairs import ConvertedPair, Pair
from tensorlift._load.into.stored import StoredTensors
from tensorlift._load.into.target import Target
from tensorlift._load.into.ties import Ties
from tensorlift._load.request import selected_region
from tensorlift._plan import boxes
from tensorlift._plan.regions import Region
from tensorlift._plan.spans import Spans
from tensorlift._text import listed, printable, quoted
from tensorlift.errors import MismatchError


class IncompatibleKeys(NamedTuple):
    """As `load_state_dict` returns them, in the target's names."""

    missing_keys: list[str]
    unexpected_keys: list[str]


class Matching:
    def __init__(
        self, target: Target, stored: StoredTensors, rename: Rename, can_create: bool
    ) -> None:
        """`can_create` says that tensors on the meta device have somewhere to go."""
        self._target, self._can_create = target, can_create
        self._shards, self._indices = stored.request.shards, stored.request.indices
        self.ties = Ties(target, stored)
        plan_as_pretrained(target)
        self._naming = naming = Naming(target, stored, rename)
        while self.ties.untie_differing(self._pair_all()):
            pass
        absent = [it for it in target.state if it not in naming.sources and it not in naming.failed]
        missing = self._fill_ties(absent)
        self.ignored = naming.ignored(missing)  # Absent, as the model expects them to be.
        self.keys = IncompatibleKeys(
            [name for name in missing if name not in self.ignored], naming.unexpected
        )

    @property
    def pairs(self) -> list[Pair | ConvertedPair]:
        """In the order of the target."""
        return list(self._pairs.values())

    def check(self, strict: bool) -> None:
        problems = [*self._naming.problems, *self._problems]
        doubts = [*self._naming.doubts, *self.ties.conflicts]
        location = printable(self._shards.name)
        if strict:
            problems += doubts
            kinds = ("Missing from the checkpoint", "Not in the target")
            for kind, names in zip(kinds, (self.keys[0], self._naming.strays()), strict=True):
                if names:
                    problems.append(f"{kind}: {', '.join(map(quoted, names))}.")
        if problems:
            start = f"{location}: it does not fit the target, which is unchanged."
            raise MismatchError("\n  ".join([start, *problems]))
        for doubt in doubts:
            warnings.warn(f"{location}: {doubt}", UserWarning, stacklevel=4)

    def _pair_all(self) -> list[Pair | ConvertedPair]:
        """Returns a pair for each name, also where several names have one place."""
        self._problems: list[str] = []
        self._pairs: dict[Hashable, Pair | ConvertedPair] = {}
        self._refused: set[str] = set()
        sources = self._naming.sources
        # Of several tensors for one place the last wins, as in `load_state_dict`.
        pairs = [self._pair(name, sources[name]) for name in self._target.state if name in sources]
        return [pair for pair in pairs if pair]

    def _pair(self, name: str, source: Source) -> Pair | ConvertedPair | None:
        pair: Pair | ConvertedPair
        try:
            tensor = self._target.describe(name)
            earlier = self._pairs.get(tensor.identity)
            names = [*(earlier.names if earlier else ()), name]
            if isinstance(source, Converted):
                _check_converted(source, tensor)
                pair = ConvertedPair(names, source, tensor)
            else:
                pair = Pair(names, source, self._region(source, tensor), tensor)
                code = self._shards.holding[source].header.entries[source].dtype
                _check_fits(code, pair.region, tensor)
            if tensor.device.kind == "meta" and not self._can_create:
                raise UnsupportedError("it is on the meta device; pass device= to create it")
        except (UnsupportedError, MismatchError) as error:
            cause = str(error).removesuffix(".")
            if isinstance(source, str):
                file = self._shards.holding[source].source.name
                cause = cause.removeprefix(f"{printable(file)}: ")
            self._problems.append(f"{quoted(name)}: {cause}.")
            self._refused.add(name)
            return None
        self._pairs.pop(tensor.identity, None)
        self._pairs[tensor.identity] = pair
        return pair

    def _fill_ties(self, names: list[str]) -> list[str]:
        """Returns those that no tie fills, be it the target's own or one that the file records."""
        recorded = self._recorded_ties() if names else {}
        # A view inside a tensor that has no gaps is filled with it.
        filled = (pair.tensor for pair in self._pairs.values())
        dense = Spans((it.device.name, it.span) for it in filled if it.dense)
        refused = {id(self._target.state[name]) for name in self._refused}
        missing = []
        for name in sorted(names, key=lambda name: name not in recorded):
            try:
                tensor = self._target.describe(name)
            except UnsupportedError:
                tensor = None
            if tensor and tensor.identity in self._pairs:
                self._pairs[tensor.identity].names.append(name)
            elif id(self._target.state[name]) in refused or (
                tensor and dense.covers(tensor.device.name, tensor.span)
            ):
                pass
            elif name in recorded and self._has_shape_of(tensor, recorded[name]):
                self._pair(name, recorded[name])
            elif name not in self._target.optional or (tensor and tensor.device.kind == "meta"):
                missing.append(name)
        return missing

    def _has_shape_of(self, tensor: TargetTensor | None, stored: str) -> bool:
        """`save_model` also records a part of a tensor as a tie, without saying which part."""
        if tensor is None:
            return False
        try:
            return self._region(stored, tensor).shape == tensor.shape
        except (UnsupportedError, MismatchError):
            return False

    def _region(self, stored: str, tensor: TargetTensor) -> Region:
        shard, device = self._shards.holding[stored], tensor.device
        region = selected_region(shard, stored, device, self._indices[stored])
        if tensor.part_of:
            shape, box = tensor.part_of
            _check_shape(region.shape, shape)
            if boxes.shape_of(region.box) != shape:
                raise UnsupportedError("for a DTensor, select= takes slices only")
            if not boxes.items_in(box):
                return Region(tensor.shape, 0, 0, 0, (), box)
            own = tuple(
                it[part.start : part.stop] for it, part in zip(region.box, box, strict=True)
            )
            return selected_region(shard, stored, device, boxes.index_of(own))
        if (region.shape, tensor.shape) == ((1,), ()):  # As old files store a scalar.
            return region._replace(shape=())
        return region

    def _recorded_ties(self) -> dict[str, str]:
        sources = self._naming.sources
        ties = {
            name: source
            for name, twin in self.ties.declared_twins()
            if isinstance(source := sources.get(twin), str)
            and len(self._indices) == len(self._shards.holding)
        }
        for header in (shard.header for shard in self._shards.files):
            for dropped, kept in (header.metadata or {}).items():
                if kept in self._indices and dropped not in self._shards.holding:
                    try:
                        ties[self._naming.in_target(dropped)] = kept
                    except LookupError:  # A function need only know the stored names.
                        continue
        return ties


def _check_converted(source: Converted, tensor: TargetTensor) -> None:
    wanted = tensor.part_of[0] if tensor.part_of else tensor.shape
    if source.shape != wanted and (source.shape, wanted) != ((1,), ()):
        inputs = list(dict.fromkeys(tile.stored for tile in source.tiles or ()))
        raise UnsupportedError(
            f"converting {listed(inputs) or 'the checkpoint'} gives shape {list(source.shape)}, "
            f"and the target has {list(wanted)}"
        )


def _check_shape(found: tuple[int, ...], wanted: tuple[int, ...]) -> None:
    if found != wanted:
        raise UnsupportedError(
            f"the checkpoint gives shape {list(found)}, and the target has {list(wanted)}"
        )


def _check_fits(code: str, region: Region, tensor: TargetTensor) -> None:
    _check_shape(region.shape, tensor.shape)
    wanted = CODES.get(tensor.dtype)
    loses_imaginary = code == "C64" and not tensor.dtype.startswith("complex")
    uncreatable = wanted is None and tensor.device.kind == "meta"
    if wanted != code and ("F4" in (code, wanted) or loses_imaginary or uncreatable):
        raise UnsupportedError(f"{DTYPES[code].name} cannot be cast to {tensor.dtype}")
