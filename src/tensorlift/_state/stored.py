"""What stands in a parsed tree for each value that the tree's text alone cannot make."""

from typing import Any

import msgspec

from tensorlift._format.entries import Entry


class Deferred(msgspec.Struct, gc=False):
    """A value that is yet to be made. It has no hash, so a tree with it as a key is refused."""


class StoredDense(Deferred):
    """A tensor or an array."""

    name: str  # In the files. Tied tensors have the same.
    own_name: str
    entry: Entry
    device: str | None  # Where it was saved from. None for a NumPy array.


class StoredSparse(Deferred):
    layout: str
    shape: tuple[int, ...]
    coalesced: bool
    parts: list[StoredDense]


class StoredSubclass(Deferred):
    description: str
    parts: dict[str, Any]
    of_a_shard: bool = False  # Whether it is one rank's part of a DTensor.


class StoredGenerator(Deferred):
    state: StoredDense
    device: str


class StoredMember(Deferred):
    """A member of an enum of strings."""

    value: str
    kind: str


class OfOtherRanks(Deferred):
    """A value that each rank saved for itself, where the ranks are now not the same ones."""

    values: dict[int, Any]
