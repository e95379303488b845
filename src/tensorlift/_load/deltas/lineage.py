"""For one tensor of a delta, the files that lead to its values."""

from collections.abc import Container
from typing import NamedTuple, TypeAlias

from tensorlift._encodings import EncodedEntry
from tensorlift._encodings.delta.record import TensorDelta
from tensorlift._format.entries import Entry
from tensorlift._storage.chain import DeltaShard, Link
from tensorlift._storage.shards import Shards
from tensorlift._storage.tree import Shard
from tensorlift._text import printable, quoted
from tensorlift.errors import ChecksumError

# What identifies a tensor's values: their hash, or the seal of a checkpoint that holds them.
Version: TypeAlias = int | tuple[str, ...]

# A follower may have missed a few steps around a full one. A new model holds none of them, and
# should not open every header of the history to learn that.
_MOST_STEPS_PAST_FULL = 8


class Origin(NamedTuple):
    """Where a tensor is stored whole."""

    shard: Shard
    offsets: tuple[int, int]
    encoded: EncodedEntry | None
    hash: int
    link: Link | None  # That leads to it. None where it is stored in the delta itself.

    @property
    def name(self) -> str:
        return self.shard.source.name


class Lineage(NamedTuple):
    origin: Origin | None  # None where the tensor's memory holds the values to start from.
    deltas: list[DeltaShard]  # Those that change it from there on, the oldest first.

    @property
    def files(self) -> set[Shard]:
        return {*self.deltas, *([self.origin.shard] if self.origin else [])}


def from_origin(shard: DeltaShard, name: str, use_side: bool = True) -> Lineage:
    """Opens the chain as far as the tensor's last whole copy.

    A side delta's copy of a tensor comes before the full step's, since it may have been fetched.
    """
    deltas: list[DeltaShard] = []
    while True:
        delta, link = shard.delta_entry(name).delta, shard.link
        if link.full and not (use_side and delta.before is None):
            origin = _origin(_holder(link.full, link, name, delta), name, delta.after, None)
            break
        if delta.before is None:
            origin = _origin(shard, name, delta.after, None)
            break
        if delta.blocks:
            deltas.append(shard)
        below = _holder(link.base, link, name, delta)
        if not isinstance(below, DeltaShard):
            origin = _origin(below, name, delta.before, link)
            break
        if below.delta_entry(name).delta.after != delta.before:
            raise replaced(link, below.source.name, name)
        shard = below
    return Lineage(origin, deltas[::-1])


def from_held(shard: DeltaShard, name: str, held: Container[Version]) -> Lineage | None:
    """None unless the chain has a held version, and the missed deltas are under its size."""
    deltas: list[DeltaShard] = []
    newest = entry = shard.delta_entry(name)
    delta, deepest, missed_bytes = entry.delta, None, 0
    while delta.after not in held:
        link = shard.link
        if link.full and deepest is None:
            deepest = link.depth + _MOST_STEPS_PAST_FULL
        if delta.before is None or (deepest and link.depth > deepest):
            return None
        if delta.blocks:
            deltas.append(shard)
        if delta.before in held or link.record.digests in held:
            break
        earlier = link.earlier()
        below = earlier.holding.get(name) if earlier else None
        if not isinstance(below, DeltaShard):
            return None
        shard, entry = below, below.delta_entry(name)
        if entry.delta.after != delta.before or not _are_alike(entry, delta):
            return None
        if (missed_bytes := missed_bytes + entry.stored_nbytes) > newest.nbytes:
            return None
        delta = entry.delta
    return Lineage(None, deltas[::-1])


def replaced(link: Link, base: str, name: str) -> ChecksumError:
    return ChecksumError(
        f"{printable(link.delta)}: its base, {printable(base)}, does not hold the {quoted(name)} "
        "that this delta was made from. The base has been replaced, or is damaged."
    )


def _holder(base: Shards, link: Link, name: str, delta: TensorDelta) -> Shard:
    shard = base.holding.get(name)
    if not shard or not _are_alike(shard.header.entries[name], delta):
        raise replaced(link, base.name, name)
    return shard


def _are_alike(entry: Entry, delta: TensorDelta) -> bool:
    return (entry.dtype, entry.shape) == (delta.dtype, delta.shape)


def _origin(shard: Shard, name: str, expected: int, link: Link | None) -> Origin:
    entry = shard.header.entries[name]
    offsets = entry.data_offsets
    if isinstance(shard, DeltaShard):
        shard, offsets = shard.stored_at(name)
    return Origin(
        shard, offsets, entry if isinstance(entry, EncodedEntry) else None, expected, link
    )
