"""From a save's arguments to its files' layouts. Every refusal comes before anything is written."""

import os
from collections.abc import Collection, Hashable, Mapping
from typing import Any, NamedTuple, Protocol, TypeAlias

from tensorlift._format.checksums import CHECKSUM_KEY
from tensorlift._format.entries import METADATA_KEY
from tensorlift._format.folder import SUFFIX, Naming
from tensorlift._format.layout import Layout, Spec
from tensorlift._frameworks import Outgoing, UnsupportedError, borrow
from tensorlift._plan.shards import split_into_shards
from tensorlift._storage.remote import is_url
from tensorlift._storage.remote.sink import Bucket
from tensorlift._storage.shards import Path, local_path
from tensorlift._storage.sink import Place
from tensorlift._text import printable, quoted


class Writable(Protocol):
    def write(self, content: bytes, /) -> object: ...


Destination: TypeAlias = Path | Writable


class Target(NamedTuple):
    name: str  # For messages.
    place: Place | None  # For a local path.
    bucket: Bucket | None = None  # With neither, it is a file object.

    @property
    def is_folder(self) -> bool:
        where = self.place or self.bucket
        return where is not None and where.naming is not None


def find_target(location: Destination, stem: str, variant: str | None, store: Any) -> Target:
    if is_url(location) or store is not None:
        if not isinstance(location, str | os.PathLike):
            raise TypeError("with store=, a save goes to a key")
        bucket = Bucket.at(os.fsdecode(location), store, stem, variant)
        target = Target(bucket.tree.name(bucket.key), None, bucket)
        if target.is_folder:
            return target
    elif isinstance(location, str | os.PathLike):
        path = local_path(location)
        if not path:
            raise ValueError("cannot save to '': it is not a path")
        if not path.endswith(SUFFIX):
            return Target(path, Place(path, Naming.checked(stem, variant)))
        target = Target(path, Place(path, None))
    elif callable(getattr(location, "write", None)):
        name = getattr(location, "name", None)
        target = Target(name if isinstance(name, str) else f"<{type(location).__name__}>", None)
    else:
        kind = type(location).__name__
        raise TypeError(f"a save goes to a path or a writable file object, not {kind}")
    if (stem, variant) != ("model", None):
        raise ValueError(f"stem= and variant= name files in a folder, not {quoted(target.name)}")
    return target


def check_names(names: Collection[object], target: Target) -> None:
    for name in names:
        _check_text(name, "a tensor's name", target)
    if METADATA_KEY in names:
        raise ValueError(f"{printable(target.name)}: a tensor cannot be named {METADATA_KEY}")


def copy_metadata(metadata: Mapping[str, str] | None, target: Target) -> dict[str, str] | None:
    """Without checksums, which describe the file that they came from."""
    if metadata is None:
        return None
    if not isinstance(metadata, Mapping):
        raise TypeError(f"metadata= takes a mapping of strings, not {type(metadata).__name__}")
    for key, value in metadata.items():
        _check_text(key, "a metadata key", target)
        _check_text(value, f"the metadata value of {quoted(key)}", target)
    return {key: value for key, value in metadata.items() if key != CHECKSUM_KEY}


def _check_text(text: object, role: str, target: Target) -> None:
    if not isinstance(text, str):
        raise TypeError(
            f"{printable(target.name)}: {role} must be a str, not {type(text).__name__}"
        )
    try:
        text.encode()
    except UnicodeEncodeError:
        raise ValueError(
            f"{printable(target.name)}: {role} is not Unicode: {quoted(text)}"
        ) from None


def refusal(target: Target, name: str, error: Exception) -> Exception:
    kind = TypeError if isinstance(error, TypeError) else ValueError
    return kind(f"{printable(target.name)}: cannot save tensor {quoted(name)}: {error}.")


def borrow_tensor(name: str, value: Any, target: Target) -> Outgoing:
    try:
        return borrow(value)
    except (UnsupportedError, TypeError) as error:
        raise refusal(target, name, error) from None


def find_ties(
    tensors: Mapping[str, Outgoing], twins: Collection[str], metadata: Mapping[str, str]
) -> dict[str, str]:
    """From each name that need not be stored to the name that is, which is rarely a twin."""
    kept: dict[Hashable, str] = {}
    ties = {}
    for name in sorted(tensors, key=lambda name: (name in twins, name)):
        if not tensors[name].spec.nbytes:
            continue
        first = kept.setdefault(tensors[name].identity, name)
        # Where the record's key has another use, the tensor is stored in full and nothing is lost.
        if (
            first != name
            and name not in (CHECKSUM_KEY, "format")
            and metadata.get(name, first) == first
        ):
            ties[name] = first
    return ties


def lay_out(
    specs: Mapping[str, Spec],
    metadata: Mapping[str, str] | None,
    target: Target,
    *,
    for_torch: bool,
    max_shard_bytes: int,
    checksums: bool,
) -> list[Layout]:
    if not isinstance(max_shard_bytes, int | float) or not max_shard_bytes >= 1:
        raise ValueError(f"max_shard_bytes must be a positive number, not {max_shard_bytes!r}")
    if not target.is_folder:
        return [Layout(specs, metadata, checksums)]
    if for_torch:
        metadata = {"format": "pt", **(metadata or {})}
    shards = split_into_shards({name: spec.nbytes for name, spec in specs.items()}, max_shard_bytes)
    return [Layout({name: specs[name] for name in shard}, metadata, checksums) for shard in shards]
