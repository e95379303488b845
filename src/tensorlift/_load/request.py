"""What a load asks for, and where to: the arguments `select`, `dtype` and `device`, checked."""

import warnings
import weakref
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, TypeAlias

from tensorlift._format.casting import kept_in_cast
from tensorlift._format.dtypes import CASTABLE, item_bytes
from tensorlift._format.entries import Entry
from tensorlift._frameworks import (
    FRAMEWORKS,
    PLACING_ERRORS,
    Device,
    cannot_place,
    cast_code,
    device_for,
)
from tensorlift._load.plan import Planner
from tensorlift._load.reads import Read
from tensorlift._plan.regions import Part, Region, index_of_part, region_of
from tensorlift._storage.shards import Shards
from tensorlift._storage.tree import Shard
from tensorlift._text import listed, printable, quoted
from tensorlift.errors import MismatchError, _both

Select: TypeAlias = Iterable[str] | Mapping[str, Any] | None

# Kept while a checkpoint is open, since a program may load its tensors one call at a time.
_uncast: weakref.WeakKeyDictionary[Shards, dict[str, set[str]]] = weakref.WeakKeyDictionary()


class Request:
    def __init__(self, shards: Shards, select: Select, device: object, framework: str) -> None:
        self.shards = shards
        self.devices = DeviceMap(device, framework, shards.name)
        self.indices = _indices_of(select, shards)  # Of each selected name, in the caller's order.
        self._everything = select is None

    def names_in_data_order(self) -> list[str]:
        if self._everything:
            return list(self.indices)
        return sorted(self.indices, key=self.shards.position)

    def estimated_bytes(self) -> int:
        """The bytes of whole tensors and of `Part`s. A tensor with any other index counts as 0."""
        if self._everything:
            return sum(source.size - header.data_start for source, header in self.shards.files)
        entries = (self.shards.holding[name].header.entries[name] for name in self.indices)
        return sum(map(_estimated_bytes, entries, self.indices.values()))

    def reads(self, planner: Planner, names: Iterable[str], dtype: object) -> list[Read]:
        """One read into a new tensor for each name."""
        code = cast_code(dtype)
        self.devices.check_covers(self.indices)
        kept = _kept_from(code, self.shards) if code else ()
        reads = []
        for name in names:
            shard, device, index = self.shards.holding[name], self.devices[name], self.indices[name]
            region = None if index is ... else selected_region(shard, name, device, index)
            stored = code and shard.header.entries[name].dtype
            cast = code if stored in CASTABLE and stored != code and name not in kept else None
            reads.append(planner.read(shard, name, device, region, cast=cast))
        warn_of_narrowing(reads, self.devices.used)
        return reads


class DeviceMap:
    """One device, or one for each prefix of the names, where the longest prefix wins."""

    def __init__(self, device: object, framework: str, location: str) -> None:
        if framework not in FRAMEWORKS:
            raise ValueError(f"framework must be one of {FRAMEWORKS}, not {framework!r}")
        self._framework, self._location = framework, location
        self._given = dict(device) if isinstance(device, Mapping) else {"": device}
        if not all(isinstance(prefix, str) for prefix in self._given):
            raise TypeError("the keys of a device map are prefixes of names, as strings")
        self._by_prefix: dict[str, Device] = {}
        self._only = self._open("") if self._given.keys() == {""} else None

    @property
    def used(self) -> Collection[Device]:
        return set(self._by_prefix.values())

    def check_covers(self, names: Iterable[str]) -> None:
        if self._only:
            return
        if left_out := [name for name in names if self._prefix(name) is None]:
            raise MismatchError(
                f"{printable(self._location)}: the device map has no place for "
                f'{listed(left_out)}. The key "" stands for all other names.'
            )

    def __getitem__(self, name: str) -> Device:
        if self._only:
            return self._only
        prefix = self._prefix(name) or ""
        return self._by_prefix.get(prefix) or self._open(prefix)

    def _prefix(self, name: str) -> str | None:
        while name and name not in self._given:
            name = name.rpartition(".")[0]
        return name if name in self._given else None

    def _open(self, prefix: str) -> Device:
        if isinstance(given := self._given[prefix], str) and given == "disk":
            raise ValueError(
                f'the device map puts {quoted(prefix)} on "disk". Leave those tensors out with '
                'select=, or put them on "meta".'
            )
        device = device_for(self._location, self._framework, given)
        return self._by_prefix.setdefault(prefix, device)


def shape_on(device: Device, shard: Shard, name: str) -> tuple[int, ...]:
    """The shape that the device's framework gives a tensor."""
    try:
        return device.shape_of(shard.header.entries[name])
    except PLACING_ERRORS as error:
        raise cannot_place(shard.source.name, name, device, error) from error


def selected_region(shard: Shard, name: str, device: Device, index: Any) -> Region:
    shape = shape_on(device, shard, name)
    try:
        plain = index_of_part(index, shape) if isinstance(index, Part) else index
        return region_of(shape, item_bytes(shard.header.entries[name].dtype), plain)
    except (IndexError, TypeError, ValueError) as error:
        kind: type = type(error)
        raise _both(MismatchError, kind)(
            f"{printable(shard.source.name)}: cannot select from tensor {quoted(name)}: {error}."
        ) from None


def warn_of_narrowing(reads: Sequence[Read], devices: Iterable[Device]) -> None:
    narrowed = {code for device in devices for code in device.narrowed()}
    if narrowed and (affected := [read for read in reads if read.result.dtype in narrowed]):
        warnings.warn(
            f"{printable(affected[0].shard.source.name)}: JAX's 64-bit types are off, so the "
            f"values of {listed([read.name for read in affected])} are cut to 32 bits, and may "
            'change. Call jax.config.update("jax_enable_x64", True) to keep them.',
            UserWarning,
            stacklevel=2,
        )


def _indices_of(select: Select, shards: Shards) -> dict[str, Any]:
    if select is None:
        return dict.fromkeys(shards.holding, ...)
    if isinstance(select, Mapping):
        indices = dict(select)
    else:
        indices = dict.fromkeys([select] if isinstance(select, str) else select, ...)
    if not all(isinstance(name, str) for name in indices):
        raise TypeError("select= takes the names of tensors, as strings")
    if unknown := [name for name in indices if name not in shards.holding]:
        raise MismatchError(f"{printable(shards.name)}: it has no tensor {listed(unknown)}.")
    return indices


def _estimated_bytes(entry: Entry, index: Any) -> int:
    if isinstance(index, Part):
        return entry.nbytes // index.of
    return entry.nbytes if index is ... else 0


def _kept_from(code: str, shards: Shards) -> set[str]:
    if code not in (kept := _uncast.setdefault(shards, {})):
        entries = {name: shard.header.entries[name] for name, shard in shards.holding.items()}
        kept[code] = kept_in_cast(entries, code)
    return kept[code]
