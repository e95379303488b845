"""The plan of a save: the layout of each file. Every refusal comes before anything is written."""

from collections.abc import Collection, Hashable, Mapping, Sequence
from contextlib import ExitStack, closing
from typing import Any, NamedTuple

from tensorlift._encodings import RECORD_KEYS
from tensorlift._format.checksums import CHECKSUM_KEYS
from tensorlift._format.entries import METADATA_KEY
from tensorlift._format.layout import Layout, Spec
from tensorlift._format.state import STATE_KEY, tensors_of_tree
from tensorlift._frameworks import Outgoing, UnsupportedError, borrow
from tensorlift._plan.shards import split_into_shards
from tensorlift._pump import IO
from tensorlift._save.older_weights import warn_of_older_weights
from tensorlift._save.replacing import check_replaceable
from tensorlift._storage.sink import Destination, Sink
from tensorlift._text import listed, printable, quoted

DEFAULT_SHARD_BYTES = 5 * 10**9

_KEYS_OF_A_FILE = CHECKSUM_KEYS | RECORD_KEYS


class SavePlan(NamedTuple):
    destination: Destination
    layouts: Sequence[Layout]  # One for each file.
    io: IO
    checksums: bool
    durable: bool

    @property
    def nbytes(self) -> int:
        """Of the tensors."""
        return sum(layout.size - layout.data_start for layout in self.layouts)

    def open_sink(self) -> Sink:
        warn_of_older_weights(self.destination, self.layouts)
        with ExitStack() as opened:
            sink = opened.enter_context(closing(self.destination.open(self.layouts, self.durable)))
            check_replaceable(self.destination, self.layouts)
            opened.pop_all()
        return sink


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


def keeps_checksums(asked: bool | None, metadata: Mapping[str, str] | None) -> bool:
    """By default a training state does. Plain weights stay as safetensors would write them."""
    return STATE_KEY in (metadata or {}) if asked is None else bool(asked)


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


def lay_out(
    specs: Mapping[str, Spec],
    metadata: Mapping[str, str] | None,
    destination: Destination,
    *,
    for_torch: bool,
    max_shard_bytes: int,
    checksums: bool,
) -> list[Layout]:
    if not isinstance(max_shard_bytes, int | float) or not max_shard_bytes >= 1:
        raise ValueError(f"max_shard_bytes must be a positive number, not {max_shard_bytes!r}")
    ties = _recorded_ties(specs, metadata or {})
    _check_state_is_whole({*specs, *ties}, metadata or {}, destination.name)
    if not destination.naming:
        return [Layout(specs, metadata, checksums, ties=ties)]
    if for_torch:
        metadata = {"format": "pt", **(metadata or {})}
    shards = split_into_shards({name: spec.nbytes for name, spec in specs.items()}, max_shard_bytes)
    return [
        Layout({name: specs[name] for name in shard}, metadata, checksums, len(shards), ties)
        for shard in shards
    ]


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
