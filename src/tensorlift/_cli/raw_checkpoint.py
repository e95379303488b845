"""A checkpoint as plain bytes, for commands that must handle every dtype in bounded memory."""

import itertools
import math
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import closing
from typing import Self, TypeAlias

import msgspec
import numpy as np
from numpy.typing import NDArray

from tensorlift._cli.output import Flags, advising, with_flags
from tensorlift._encodings import EncodedEntry
from tensorlift._encodings.packed.record import FRAME_START_BYTES, PACKING_KEY, looks_packed
from tensorlift._format.checksums import LIKELY_CAUSES
from tensorlift._format.dtypes import DTYPES, item_bytes
from tensorlift._format.entries import Entry
from tensorlift._format.header import Header
from tensorlift._frameworks import open_device
from tensorlift._load.checkpoint import Checkpoint
from tensorlift._load.plan import Planner, Read
from tensorlift._load.run import LoadRun
from tensorlift._plan.regions import region_of
from tensorlift._pump import IO, crc32c, extend_checksum
from tensorlift._storage.repository import Member
from tensorlift._storage.resolve import resolve
from tensorlift._storage.tree import Shard
from tensorlift._text import printable, quoted
from tensorlift.errors import ChecksumError

Bytes: TypeAlias = NDArray[np.uint8]
# A location, the files of one checkpoint, or a checkpoint of a repository.
CheckpointRef: TypeAlias = Sequence[str] | Member

_PIECE_VALUES = 1 << 21
_READ_AHEAD_BYTES = 128 << 20
_TENSORS_SAMPLED = 8  # Of each file.
_TENSORS_PLANNED = 4096  # At a time. A plan takes a kilobyte for each, however small it is.


def piece_bytes(code: str) -> int:
    """The size of a piece. Each dtype's has as many values, so two tensors' pieces line up."""
    return _PIECE_VALUES * DTYPES[code].bits // 8


def _unrecorded_frames(shard: Shard) -> str | None:
    """The name of a tensor of flat bytes that looks packed."""
    source, header = shard
    flat = (
        (name, entry)
        for name, entry in header.entries.items()
        if entry.dtype == "U8" and len(entry.shape) == 1 and entry.nbytes >= FRAME_START_BYTES
    )
    for name, entry in itertools.islice(flat, _TENSORS_SAMPLED):
        start = source.read(header.data_start + entry.data_offsets[0], FRAME_START_BYTES)
        if looks_packed(start, entry.nbytes):
            return name
    return None


class RawCheckpoint:
    def __init__(
        self,
        source: CheckpointRef,
        variant: str | None = None,
        stem: str | None = None,
        parse: type[Header] = Header,
        flags: Flags = Flags(),  # noqa: B008
    ) -> None:
        if isinstance(source, Member):
            self._shards = source.open(parse)
        else:
            location = source[0] if len(source) == 1 else source
            with advising(flags):
                self._shards = resolve(location, variant, parse=parse, stem=stem, warn=False)
        self.name, self.shards = self._shards.name, self._shards.files
        self.index = self._shards.index
        self.warnings = [with_flags(it, flags) for it in self._shards.warnings]
        self.checkpoint = Checkpoint(self._shards, IO())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.checkpoint.close()

    def names_in(self, shard: Shard) -> list[str]:
        """The shard's tensors, except those that a load takes from another shard."""
        return [name for name in shard.header.entries if self._shards.holding[name] is shard]

    def check_records(self) -> None:
        self._shards.check_records()

    def checksums(self) -> dict[str, int]:
        """The stored checksums, by tensor. Raises for damaged records."""
        self.check_records()
        found: dict[str, int] = {}
        for shard in self.shards:
            if not (stored := shard.header.checksums):
                continue
            for name in self.names_in(shard):
                if (checksum := stored.of(name)) is None:
                    raise ChecksumError(
                        f"{printable(shard.source.name)}: it has no checksum for {quoted(name)}. "
                        f"{LIKELY_CAUSES}"
                    )
                found[name] = checksum
        return found

    def is_packed(self, name: str) -> bool:
        return isinstance(self._shards.holding[name].header.entries[name], EncodedEntry)

    def lost_packing(self) -> list[str]:
        """A sentence for each file that holds frames, but no record of them."""
        return [
            f"{printable(shard.source.name)}: this is probably a packed file whose metadata "
            f"another program replaced. {quoted(name)} holds packed weights, which load as "
            f"meaningless bytes without the key {PACKING_KEY}. Copy that key back from the "
            "original file, or get the file again."
            for shard in self.shards
            if (name := _unrecorded_frames(shard))
        ]

    def sum_as_stored(self, names: Sequence[str]) -> dict[str, int]:
        """An encoded tensor's checksum covers its frames, which `read` does not show."""
        sums = dict.fromkeys(names, 0)
        with closing(self.read(names, decode=False)) as read:
            for name, pieces in zip(names, read, strict=True):
                for piece in pieces:
                    sums[name] = extend_checksum(sums[name], crc32c(piece.data), len(piece))
        return sums

    def read(
        self, names: Sequence[str], decode: bool = True
    ) -> Generator[Iterator[Bytes], None, None]:
        """For each name, its bytes in pieces. Use those up before going on to the next.

        It compares no checksums, so that a command can report each damaged tensor and go on.
        """
        planner = Planner(IO())
        for first in range(0, len(names), _TENSORS_PLANNED):
            window = names[first : first + _TENSORS_PLANNED]
            reads = [list(self._reads(name, planner, decode)) for name in window]
            pieces = list(itertools.chain(*reads))
            plan = planner.plan(pieces, verify=False, read_ahead=_READ_AHEAD_BYTES)
            with closing(LoadRun(plan)) as run:
                for of_one in reads:
                    yield (taken[1].view(np.uint8) for _ in of_one if (taken := run.take()))

    def _reads(self, name: str, planner: Planner, decode: bool) -> Iterable[Read]:
        shard, host = self._shards.holding[name], open_device("numpy", None)
        entry, straight = shard.header.entries[name], planner.route(host).lands
        if decode and isinstance(entry, EncodedEntry):
            flat = msgspec.structs.replace(entry, shape=(math.prod(entry.shape),))
            for at in range(0, flat.shape[0], _PIECE_VALUES):
                region = region_of(
                    flat.shape, item_bytes(flat.dtype), slice(at, at + _PIECE_VALUES)
                )
                yield planner.read(shard, name, host, region, entry=flat)
            return
        (first, end), step = entry.data_offsets, piece_bytes(entry.dtype)
        for begin in range(first, end, step):
            nbytes = min(step, end - begin)
            piece = Entry("U8", (nbytes,), (begin, begin + nbytes))
            yield Read(
                shard=shard,
                name=name,
                entry=piece,
                nbytes=nbytes,
                result=piece,
                device=host,
                straight=straight,
            )
