"""From a delta to its base, and so on down to a checkpoint that is none.

A base is opened when it is first needed. So a model that holds the base already is updated from the
delta alone, however long the chain is.
"""

import errno
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple, TypeAlias

from tensorlift._encodings.delta import DeltaEntry
from tensorlift._encodings.delta.record import DELTA_KEY, MAX_CHAIN, Base
from tensorlift._format.header import LENGTH_BYTES, MAX_HEADER_BYTES, Header
from tensorlift._storage.shards import Shards
from tensorlift._storage.tree import Shard, Source
from tensorlift._text import printable
from tensorlift.errors import FormatError, SafetensorError, _os_error

# The digest of each delta that leads to a checkpoint, from the one that the caller opened.
Above: TypeAlias = tuple[str | None, ...]


class Opener(NamedTuple):
    """How to open what lies beneath a delta."""

    base: Callable[[Above], Shards]
    side_delta: Callable[[Shards, Above], Shards | None]  # Of a base that is a full step.


class Link:
    """The way from the files of one delta to their base. Threads may share it."""

    def __init__(self, delta: str, record: Base, above: Above, opener: Opener) -> None:
        """`delta` is for messages. `above` ends with its own digest."""
        self.delta, self.record, self.depth = delta, record, len(above)
        # A checkpoint with the delta's own values, which spares a reader the chain.
        self.full: Shards | None = None
        self.proven: set[str] = set()  # The base's tensors that were seen to have the right hash.
        self._above, self._opener = above, opener
        self._lock = threading.RLock()
        self._base: Shards | None = None
        self._side_deltas: list[Shards | None] = []

    @property
    def base(self) -> Shards:
        with self._lock:
            self._base = self._base or self._open_base()
            return self._base

    @property
    def base_is_the_same(self) -> bool:
        """Whether the base's seal shows it to be the very one that the delta was made from."""
        digests = self.record.digests
        return bool(digests) and all(seal_of(it.header) == digests for it in self.base.files)

    def earlier(self) -> Shards | None:
        """The delta that leads to the base: the base itself, or the side delta of a full step.

        It serves only to spare reading, so where it cannot be opened there is none.
        """
        with self._lock, suppress(OSError, SafetensorError):
            if any(isinstance(it, DeltaShard) for it in self.base.files):
                return self.base
            if not self._side_deltas:
                self._side_deltas.append(self._opener.side_delta(self.base, self._above))
            return self._side_deltas[0]
        return None

    def release(self) -> list[Shards]:
        """What it has opened, for the caller to close."""
        with self._lock:
            opened = [it for it in (self._base, *self._side_deltas) if it]
            self._base, self._side_deltas = None, []
            return opened

    def close(self) -> None:
        """Closes the chain beneath the delta, which is opened again if it is needed."""
        for opened in self.release():
            opened.close()

    def _open_base(self) -> Shards:
        if self._above[-1] in self._above[:-1]:
            raise FormatError(f"{printable(self.delta)}: this delta is its own base.")
        if self.depth > MAX_CHAIN:
            raise FormatError(
                f"{printable(self.delta)}: the chain that leads here has more than {MAX_CHAIN} "
                "deltas, which is the limit."
            )
        try:
            base = self._opener.base(self._above)
        except (FileNotFoundError, NotADirectoryError) as error:
            cause = (
                f"The base of the delta {printable(self.delta)} is missing. Put it back, or say "
                "where it is with base="
            )
            raise _os_error(errno.ENOENT, cause, error.filename or self.record.name) from error
        try:
            base.check_records()
        except BaseException:
            base.close()
            raise
        return base


class DeltaShard(Shard):
    link: Link
    # A copy in memory of some tensors' stored bytes, with the data offsets of each in that.
    ahead: tuple[Shard, dict[str, tuple[int, int]]] | None = None

    def beneath(self) -> list[Shard]:
        ahead, self.ahead = [self.ahead[0]] if self.ahead else [], None
        return ahead + [shard for opened in self.link.release() for shard in opened.files]

    def stored_at(self, name: str) -> tuple[Shard, tuple[int, int]]:
        """The file to read a tensor's stored bytes from, and their data offsets."""
        if self.ahead and name in self.ahead[1]:
            return self.ahead[0], self.ahead[1][name]
        return self, self.header.entries[name].data_offsets

    def delta_entry(self, name: str) -> DeltaEntry:
        entry = self.header.entries[name]
        assert isinstance(entry, DeltaEntry)
        return entry


def linked(source: Source, header: Header, link: Link) -> DeltaShard:
    shard = DeltaShard(source, header)
    shard.link = link
    return shard


def base_named_by(header: Header) -> Base | None:
    first = next(iter(header.entries.values()), None)
    return first.base if isinstance(first, DeltaEntry) else None


def looks_like_delta(source: Source) -> bool:
    """A quick look that parses nothing."""
    length = int.from_bytes(source.read(0, min(source.size, LENGTH_BYTES)), "little")
    sound = 0 < length <= min(MAX_HEADER_BYTES, source.size - LENGTH_BYTES)
    return sound and f'"{DELTA_KEY}"'.encode() in source.read(LENGTH_BYTES, length)


def seal_of(header: Header) -> tuple[str, ...] | None:
    """The digests that identify the save which wrote this file."""
    seal = header.checksums.seal if header.checksums else None
    return seal.digests if seal else None


def link_of(shards: Shards) -> Link | None:
    """None for a checkpoint that is no delta."""
    return next((it.link for it in shards.files if isinstance(it, DeltaShard)), None)


def bases_of(shards: Shards) -> list[Shards]:
    """Opens the whole chain beneath a checkpoint, from its own base on."""
    bases = [shards]
    while link := link_of(bases[-1]):
        bases.append(link.base)
    return bases[1:]
