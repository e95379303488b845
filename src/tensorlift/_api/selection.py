"""The arguments that say what to load and where to: `select`, `dtype` and `device`."""

from collections.abc import Collection, Iterable, Mapping
from typing import Any, TypeAlias

from tensorlift._api.devices import PLACING_ERRORS, cannot_place, device_for
from tensorlift._format.dtypes import CODES
from tensorlift._format.entries import Entry
from tensorlift._format.packing import item_bytes
from tensorlift._frameworks import FRAMEWORKS, Device, name_of_dtype
from tensorlift._plan.parts import Part, index_of
from tensorlift._plan.regions import Region, region_of
from tensorlift._storage.shards import Shard
from tensorlift._text import listed, printable, quoted
from tensorlift.errors import MismatchError, _both

Select: TypeAlias = Iterable[str] | Mapping[str, Any] | None

# Narrower floats are quantised weights, which mean nothing without their scales.
CASTABLE = frozenset({"F16", "BF16", "F32", "F64"})


def indices_of(select: Select, names: Collection[str], location: str) -> dict[str, Any]:
    """From each selected name to its index, in the caller's order."""
    if select is None:
        return dict.fromkeys(names, ...)
    if isinstance(select, Mapping):
        indices = dict(select)
    else:
        indices = dict.fromkeys([select] if isinstance(select, str) else select, ...)
    if not all(isinstance(name, str) for name in indices):
        raise TypeError("select= takes the names of tensors, as strings")
    if unknown := [name for name in indices if name not in names]:
        raise MismatchError(f"{printable(location)}: it has no tensor {listed(unknown)}.")
    return indices


def estimated_bytes(entry: Entry, index: Any) -> int:
    """A quick estimate of what an index selects, which is 0 for one that takes working out."""
    if isinstance(index, Part):
        return entry.nbytes // index.of
    return entry.nbytes if index is ... else 0


def selected_region(shard: Shard, name: str, device: Device, index: Any) -> Region:
    entry = shard.header.entries[name]
    try:
        shape = device.shape_of(entry)
    except PLACING_ERRORS as error:
        raise cannot_place(shard.source.name, name, device, error) from error
    try:
        plain = index_of(index, shape) if isinstance(index, Part) else index
        return region_of(shape, item_bytes(entry.dtype), plain)
    except (IndexError, TypeError, ValueError) as error:
        kind: type = type(error)
        raise _both(MismatchError, kind)(
            f"{printable(shard.source.name)}: cannot select from tensor {quoted(name)}: {error}."
        ) from None


def cast_code(dtype: object) -> str | None:
    if dtype is None:
        return None
    name = name_of_dtype(dtype)
    code = CODES.get(name, name)
    if code not in CASTABLE and not (code.startswith("F8") and code in CODES.values()):
        raise ValueError(f"dtype= takes a floating type of 8 to 64 bits, not {dtype!r}")
    return code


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
