"""Pairing a checkpoint's tensors with a target's. Every mismatch is found before any write."""

from collections.abc import Callable, Hashable, Mapping
from typing import NamedTuple, TypeAlias

from tensorlift._format.dtypes import CODES, DTYPES
from tensorlift._frameworks import TargetTensor, UnsupportedError
from tensorlift._load.into.target import Target
from tensorlift._load.request import Request, selected_region
from tensorlift._plan import boxes
from tensorlift._plan.regions import Region
from tensorlift._plan.spans import Spans
from tensorlift._text import printable, quoted
from tensorlift.errors import MismatchError

Rename: TypeAlias = Mapping[str, str | None] | Callable[[str], str | None] | None


class IncompatibleKeys(NamedTuple):
    """As `load_state_dict` returns them, in the target's names."""

    missing_keys: list[str]
    unexpected_keys: list[str]


class Pair(NamedTuple):
    names: list[str]  # In the target. More than one where they are tied.
    stored: str  # In the file.
    region: Region
    tensor: TargetTensor


class Matching:
    def __init__(self, target: Target, request: Request, rename: Rename, can_create: bool) -> None:
        """`can_create` says that tensors on the meta device have somewhere to go."""
        self._target, self._shards, self._indices = target, request.shards, request.indices
        self._rename, self._can_create = _as_function(rename), can_create
        self._problems: list[str] = []
        self._pairs: dict[Hashable, Pair] = {}
        self._refused: set[str] = set()
        sources = self._sources()
        # Of several tensors for one place the last wins, as in `load_state_dict`.
        for name in target.state:
            if name in sources:
                self._pair(name, sources[name])
        missing = self._fill_ties([name for name in target.state if name not in sources])
        self.keys = IncompatibleKeys(
            missing, [name for name in sources if name not in target.state]
        )

    @property
    def pairs(self) -> list[Pair]:
        """In the order of the target."""
        return list(self._pairs.values())

    def check(self, strict: bool) -> None:
        problems = list(self._problems)
        if strict:
            kinds = ("Missing from the checkpoint", "Not in the target")
            for kind, names in zip(kinds, self.keys, strict=True):
                if names:
                    problems.append(f"{kind}: {', '.join(map(quoted, names))}.")
        if problems:
            start = (
                f"{printable(self._shards.name)}: it does not fit the target, which is unchanged."
            )
            raise MismatchError("\n  ".join([start, *problems]))

    def _sources(self) -> dict[str, str]:
        sources: dict[str, str] = {}
        for stored in self._indices:
            name = self._rename(stored)
            if name is not None and not isinstance(name, str):
                raise TypeError(f"rename= must give a str or None, not {type(name).__name__}")
            if name is not None and (first := sources.setdefault(name, stored)) != stored:
                both = f"{quoted(first)} and {quoted(stored)}"
                self._problems.append(f"{quoted(name)}: both {both} are renamed to it.")
        return sources

    def _pair(self, name: str, stored: str) -> None:
        shard = self._shards.holding[stored]
        try:
            tensor = self._target.describe(name)
            region = self._region(stored, tensor)
            _check_fits(shard.header.entries[stored].dtype, region, tensor)
            if tensor.device.kind == "meta" and not self._can_create:
                raise UnsupportedError("it is on the meta device; pass device= to create it")
        except (UnsupportedError, MismatchError) as error:
            cause = str(error).removeprefix(f"{printable(shard.source.name)}: ").removesuffix(".")
            self._problems.append(f"{quoted(name)}: {cause}.")
            self._refused.add(name)
            return
        earlier = self._pairs.pop(tensor.identity, None)
        names = [*(earlier.names if earlier else ()), name]
        self._pairs[tensor.identity] = Pair(names, stored, region, tensor)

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
        ties = {}
        for header in (shard.header for shard in self._shards.files):
            for dropped, kept in (header.metadata or {}).items():
                if kept in self._indices and dropped not in self._shards.holding:
                    try:
                        ties[self._rename(dropped) or ""] = kept
                    except LookupError:  # A function need only know the stored names.
                        continue
        return ties


def _as_function(rename: Rename) -> Callable[[str], str | None]:
    if rename is None or isinstance(rename, Mapping):
        table = rename or {}
        return lambda name: table.get(name, name)
    if not callable(rename):
        raise TypeError(f"rename= takes a mapping or a function, not {type(rename).__name__}")
    return rename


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
