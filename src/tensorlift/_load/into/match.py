"""Pairing a checkpoint's tensors with a target's. Every mismatch is found before any write."""

import warnings
from collections.abc import Hashable
from functools import cache
from typing import TYPE_CHECKING, NamedTuple

from tensorlift._format.dtypes import CODES, DTYPES
from tensorlift._frameworks import Device, TargetTensor, UnsupportedError, open_device
from tensorlift._load.into.blanks import kept_elsewhere, plan_as_pretrained
from tensorlift._load.into.naming import NameMapping
from tensorlift._load.into.naming import Rename as Rename
from tensorlift._load.into.origins import ConvertedPair, ConvertedTensor, Origin, Pair
from tensorlift._load.into.stored import StoredTensors
from tensorlift._load.into.target import Target
from tensorlift._load.into.ties import Ties
from tensorlift._load.into.unsaved import computed, give, refusal, unsaved
from tensorlift._load.request import selected_region
from tensorlift._plan import boxes
from tensorlift._plan.regions import Region
from tensorlift._plan.spans import Spans
from tensorlift._text import listed, printable, quoted
from tensorlift.errors import MismatchError

if TYPE_CHECKING:
    from tensorlift._load.into.hooked import Hooks


class IncompatibleKeys(NamedTuple):
    """The missing and the unexpected names of the target, as `load_state_dict` returns them."""

    missing_keys: list[str]
    unexpected_keys: list[str]


class Matching:
    def __init__(
        self, target: Target, stored: StoredTensors, rename: Rename, strict: bool, can_create: bool
    ) -> None:
        """`can_create` says that tensors on the meta device have somewhere to go."""
        self._target, self._strict, self._can_create = target, strict, can_create
        self._shards, self._indices = stored.request.shards, stored.request.indices
        self._devices = stored.request.devices
        self._hooks: Hooks | None = None
        self._ignored: list[str] = []  # Absent, as the model expects them to be.
        self.ties = Ties(target, stored)
        if target.module is not None:
            self._prepare_module(stored)
        self._naming = naming = NameMapping(target, stored, rename, self._hooks)
        if self._hooks and self._hooks.have_run:
            plan_as_pretrained(target)
        while self.ties.untie_differing(self._pair_all()):
            pass
        settled = naming.failed | naming.loaded
        absent = [it for it in target.state if it not in naming.sources and it not in settled]
        if adapter := naming.adapter:
            absent = [name for name in absent if name in adapter.required]
        missing = self._fill_ties(absent) + (adapter.missing if adapter else [])
        self._ignored = [] if adapter else naming.ignored(missing)
        self._missing = [name for name in missing if name not in self._ignored]
        if self._hooks:  # They may ask for entries that are no tensors of the module.
            self._missing += [it for it in self._hooks.missing if it not in target.names.real]
        if self._ignored:
            self._compute_unsaved()

    @property
    def pairs(self) -> list[Pair | ConvertedPair]:
        """What fills each tensor, in the order of the target."""
        return list(self._pairs.values())

    @property
    def has_written(self) -> bool:
        """Whether modules have already filled tensors for themselves."""
        return bool(self._naming.loaded)

    def check(self) -> None:
        """Raises for a mismatch, before the load. What a post hook may mend waits for `finish`."""
        hooks = self._hooks
        names = [self._missing, self._naming.strays(self._naming.unexpected), self._left_on_meta()]
        if hooks:
            names = [[name for name in it if not hooks.may_mend(name)] for it in names]
        problems = [*self._naming.problems, *(hooks.problems if hooks else ()), *self._problems]
        fate = (
            "only its load hooks may have changed" if hooks and hooks.have_run else "is unchanged"
        )
        self._judge(fate, problems, [*self.ties.conflicts, *refusal(names[2])], names[0], names[1])

    def finish(self) -> IncompatibleKeys:
        """Runs the post hooks after the load, and returns the names that are left over."""
        keys, hooks = IncompatibleKeys(self._missing, self._naming.unexpected), self._hooks
        if adapter := self._naming.adapter:
            adapter.finish()
        if hooks and hooks.run_late:
            hooks.after_the_load(*keys)
            doubts = refusal(list(filter(hooks.may_mend, self._left_on_meta())))
            strays = self._naming.strays(keys.unexpected_keys)
            fate = "was loaded all the same, since its post hooks come after the load"
            self._judge(fate, hooks.problems, doubts, keys.missing_keys, strays)
        return keys

    def _judge(
        self,
        fate: str,
        problems: list[str],
        doubts: list[str],
        missing: list[str],
        strays: list[str],
    ) -> None:
        """Raises for `problems`, and in a strict load also for the other three lists."""
        location = printable(self._shards.name)
        if self._strict:
            problems = [*problems, *doubts]
            kinds = ("Missing from the checkpoint", "Not in the target")
            for kind, names in zip(kinds, (missing, strays), strict=True):
                if names:
                    problems.append(f"{kind}: {', '.join(map(quoted, names))}.")
        if problems:
            start = f"{location}: it does not fit the target, which {fate}."
            raise MismatchError("\n  ".join([start, *problems]))
        for doubt in doubts:
            warnings.warn(f"{location}: {doubt}", UserWarning, stacklevel=5)

    def _prepare_module(self, stored: StoredTensors) -> None:
        from tensorlift._load.into.hooked import Hooks

        target = self._target
        self._judge("is unchanged", kept_elsewhere(target), [], [], [])
        self._compute_unsaved()  # First, since a hook may use them.
        plan_as_pretrained(target)
        self._hooks = Hooks(target, stored, self._strict, self._place if self._can_create else None)

    def _compute_unsaved(self) -> None:
        if self._can_create:
            left = unsaved(self._target, self._place, self._ignored)
            give(self._target, left, computed(self._target, left), self._place)

    def _left_on_meta(self) -> list[str]:
        if not (self._can_create and self._target.module is not None):
            return []
        return list(unsaved(self._target, self._place, self._ignored))

    def _place(self, name: str) -> Device:
        """A device map need not cover what the file does not hold."""
        try:
            self._devices.check_covers([name])
        except MismatchError:
            return open_device("torch", "cpu")
        return self._devices[name]

    def _pair_all(self) -> list[Pair | ConvertedPair]:
        """Returns a pair for each name, also where several names have one place."""
        self._problems: list[str] = []
        self._pairs: dict[Hashable, Pair | ConvertedPair] = {}
        self._refused: set[str] = set()
        sources = self._naming.sources
        # Of several tensors for one place the last wins, as in `load_state_dict`.
        pairs = [self._pair(name, sources[name]) for name in self._target.state if name in sources]
        return [pair for pair in pairs if pair]

    def _pair(self, name: str, source: Origin) -> Pair | ConvertedPair | None:
        pair: Pair | ConvertedPair
        try:
            tensor = self._target.describe(name)
            if isinstance(source, str):
                pair = Pair((name,), source, self._checked_region(source, tensor), tensor)
            else:
                _check_converted(source, tensor)
                pair = ConvertedPair((name,), source, tensor)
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
        if self._pairs.setdefault(tensor.identity, pair) is not pair:
            pair.names = (*self._pairs.pop(tensor.identity).names, name)
            self._pairs[tensor.identity] = pair
        return pair

    def _checked_region(self, stored: str, tensor: TargetTensor) -> Region | None:
        entry = self._shards.holding[stored].header.entries[stored]
        as_stored = entry.shape == tensor.shape and entry.dtype == CODES.get(tensor.dtype) != "F4"
        if as_stored and self._indices[stored] is ... and not tensor.part_of:
            return None
        region = self._region(stored, tensor)
        _check_fits(entry.dtype, region, tensor)
        return region

    def _fill_ties(self, names: list[str]) -> list[str]:
        """Returns those that no tie fills, be it the target's own or one that the file records."""
        if not names:
            return []
        recorded = self._recorded_ties()
        # A view inside a tensor that has no gaps is filled with it.
        filled = [pair.tensor for pair in self._pairs.values()]
        dense = cache(lambda: Spans((it.device.name, it.span) for it in filled if it.dense))
        refused = {id(self._target.state[name]) for name in self._refused}
        missing = []
        for name in sorted(names, key=lambda name: name not in recorded):
            try:
                tensor = self._target.describe(name)
            except UnsupportedError:
                tensor = None
            if tensor and tensor.identity in self._pairs:
                self._pairs[tensor.identity].names += (name,)
            elif id(self._target.state[name]) in refused or (
                tensor and dense().covers(tensor.device.name, tensor.span)
            ):
                pass
            elif name in recorded and self._has_shape_of(tensor, recorded[name]):
                self._pair(name, recorded[name])
            elif name not in self._target.optional:
                missing.append(name)
            elif tensor and tensor.device.kind == "meta":  # A counter, which starts at 0.
                zero = {name: tensor.value.new_zeros(tensor.shape, device="cpu")}
                self._pair(name, ConvertedTensor(tensor.shape, zero.copy, name))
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
        return ties | self._naming.recorded_ties()


def _check_converted(source: ConvertedTensor, tensor: TargetTensor) -> None:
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
