"""The plan of a save: the layout of each file. Every refusal comes before anything is written."""

import math
from collections.abc import Collection, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

from tensorlift._encodings import PACKED, RECORD_KEYS, Encoding
from tensorlift._encodings.delta.record import MARK_KEY, SIDE_KEY
from tensorlift._encodings.supply import Supply, Team
from tensorlift._format.casting import kept_in_cast
from tensorlift._format.checksums import CHECKSUM_KEYS
from tensorlift._format.dtypes import CASTABLE
from tensorlift._format.entries import METADATA_KEY
from tensorlift._format.layout import Layout, Spec
from tensorlift._format.state import STATE_KEY, tensors_of_tree
from tensorlift._frameworks import Outgoing, UnsupportedError, borrow, cast_code
from tensorlift._plan.shards import split_into_shards
from tensorlift._storage.sink import Destination
from tensorlift._text import listed, printable, quoted

DEFAULT_SHARD_BYTES = 5 * 10**9

_KEYS_OF_A_FILE = CHECKSUM_KEYS | RECORD_KEYS | {MARK_KEY, SIDE_KEY}


class SavePlan(NamedTuple):
    destination: Destination
    layouts: Sequence[Layout]  # One for each file.
    durable: bool
    encoding: Encoding | None = None
    max_shard_bytes: float = math.inf

    @property
    def checksums(self) -> bool:
        return self.layouts[0].checksums

    @property
    def nbytes(self) -> int:
        """Of the tensors."""
        return sum(layout.data_bytes for layout in self.layouts)

    def encoded(self, plain: Supply) -> Supply:
        return self.encoding.encode(plain) if self.encoding else plain

    def cut_for(self, supply: Supply) -> "SavePlan":
        """With no more shards than the stored bytes need, where the supply knows those already."""
        if len(self.layouts) == 1 or (sizes := supply.stored_sizes()) is None:
            return self
        metadata = self.layouts[0].metadata
        layouts = _lay_out(supply.specs, sizes, metadata, self.checksums, self.max_shard_bytes)
        return self._replace(layouts=layouts)

    def files_of(self, team: Team) -> dict[int, Layout]:
        """Those that this rank writes, by their numbers."""
        return dict(list(enumerate(self.layouts))[team.rank :: team.world])


class SaveCast(NamedTuple):
    """A save's `dtype=`."""

    code: str | None
    among: Collection[str] | None = None  # The only names that may change. None stands for all.

    @classmethod
    def of(cls, dtype: object) -> "SaveCast":
        return dtype if isinstance(dtype, SaveCast) else cls(cast_code(dtype))

    def apply(
        self, specs: Mapping[str, Spec], held: Mapping[str, Outgoing], ties: Mapping[str, str]
    ) -> dict[str, Spec]:
        """Casts what this process holds of the stored tensors, and returns their new specs."""
        result = dict(specs)
        if code := self.code:
            wanted = set(specs) if self.among is None else {ties.get(it, it) for it in self.among}
            for name in wanted - kept_in_cast(specs, code):
                if specs[name].dtype in CASTABLE and specs[name].dtype != code:
                    result[name] = Spec(code, specs[name].shape)
                    if name in held:
                        held[name].cast_to(code)
        return result


def check_names(names: Collection[object], location: str) -> None:
    for name in names:
        _check_text(name, "a tensor's name", location)
    if METADATA_KEY in names:
        raise ValueError(f"{printable(location)}: a tensor cannot be named {METADATA_KEY}")


def copy_metadata(metadata: Mapping[str, str] | None, location: str) -> dict[str, str] | None:
    """Without checksums and encodings, which describe the file that they came from."""
    if metadata is None:
        return None
    if not isinstance(metadata, Mapping):
        raise TypeError(f"metadata= takes a mapping of strings, not {type(metadata).__name__}")
    for key, value in metadata.items():
        _check_text(key, "a metadata key", location)
        _check_text(value, f"the metadata value of {quoted(key)}", location)
    return {key: value for key, value in metadata.items() if key not in _KEYS_OF_A_FILE}


def _check_text(text: object, role: str, location: str) -> None:
    if not isinstance(text, str):
        raise TypeError(f"{printable(location)}: {role} must be a str, not {type(text).__name__}")
    try:
        text.encode()
    except UnicodeEncodeError:
        raise ValueError(f"{printable(location)}: {role} is not Unicode: {quoted(text)}") from None


def refusal(location: str, name: str, error: Exception) -> Exception:
    kind = TypeError if isinstance(error, TypeError) else ValueError
    return kind(f"{printable(location)}: cannot save tensor {quoted(name)}: {error}.")


def borrow_tensor(name: str, value: Any, location: str) -> Outgoing:
    try:
        return borrow(value)
    except (UnsupportedError, TypeError) as error:
        raise refusal(location, name, error) from None


def find_ties(
    tensors: Mapping[str, Outgoing], twins: Collection[str], metadata: Mapping[str, str]
) -> dict[str, str]:
    """From each name that need not be stored to the name that is, which is rarely a twin."""
    kept: dict[Hashable, str] = {}
    ties = {}
    # A mapping names no twins. A class without the head looks only for the embedding's name.
    for name in sorted(tensors, key=lambda name: (name in twins, "lm_head." in name, name)):
        if not tensors[name].spec.nbytes:
            continue
        first = kept.setdefault(tensors[name].identity, name)
        # Where the record's key has another use, the tensor is stored in full and nothing is lost.
        if (
            first != name
            and name not in (*_KEYS_OF_A_FILE, "format")
            and metadata.get(name, first) == first
        ):
            ties[name] = first
    return ties


def plan_save(
    specs: Mapping[str, Spec],
    metadata: Mapping[str, str] | None,
    destination: Destination,
    *,
    for_torch: bool,
    max_shard_bytes: int,
    checksums: bool | None,
    durable: bool,
    pack: bool = False,
    delta: bool = False,
) -> SavePlan:
    """Its layouts are those of plain tensors, until the save has encoded them."""
    if not isinstance(max_shard_bytes, int | float) or not max_shard_bytes >= 1:
        raise ValueError(f"max_shard_bytes must be a positive number, not {max_shard_bytes!r}")
    if delta and (pack or not (checksums is None or checksums)):
        cause = "cannot be packed" if pack else "always has checksums"
        way_out = "pack=" if pack else "checksums="
        raise ValueError(
            f"{printable(destination.name)}: a delta {cause}. Leave out {way_out} or base=."
        )
    encoding = PACKED if pack else None
    if checksums is None:  # Plain weights stay as safetensors would write them.
        checksums = delta or encoding is not None or STATE_KEY in (metadata or {})
    ties = _recorded_ties(specs, metadata or {})
    _check_state_is_whole({*specs, *ties}, metadata or {}, destination.name)
    if destination.naming and for_torch:
        metadata = {"format": "pt", **(metadata or {})}
    limit = max_shard_bytes if destination.naming else math.inf
    sizes = {name: it.nbytes for name, it in specs.items()}
    layouts = _lay_out(specs, sizes, metadata, bool(checksums), limit)
    return SavePlan(destination, layouts, durable, encoding, limit)


def _lay_out(
    specs: Mapping[str, Spec],
    sizes: Mapping[str, int],
    metadata: Mapping[str, str] | None,
    checksums: bool,
    max_shard_bytes: float,
) -> list[Layout]:
    shards, ties = split_into_shards(sizes, max_shard_bytes), _recorded_ties(specs, metadata or {})
    files = [{name: specs[name] for name in shard} for shard in shards]
    return [Layout(it, metadata, checksums, len(files), ties) for it in files]


def _check_state_is_whole(saved: Collection[str], metadata: Mapping[str, str], where: str) -> None:
    """Metadata that was carried over may describe tensors that have since been left out."""
    if lost := [name for name in tensors_of_tree(metadata.get(STATE_KEY, "")) if name not in saved]:
        raise ValueError(
            f"{printable(where)}: the metadata describes a training state with {listed(lost)}, "
            "which would be missing, so the state would not load. Edit it with load_state and "
            f"save_state, or leave out the key {STATE_KEY} to save plain weights."
        )


def _recorded_ties(stored: Collection[str], metadata: Mapping[str, str]) -> list[str]:
    """The keys that a load takes for ties, whether this save or an earlier one found them."""
    ties = (key for key, kept in metadata.items() if kept in stored and key not in stored)
    return sorted(key for key in ties if key != "format")
