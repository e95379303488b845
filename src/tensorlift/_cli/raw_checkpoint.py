"""A checkpoint as plain bytes, for commands that must handle every dtype in bounded memory."""

import itertools
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import closing
from typing import Self, TypeAlias

import msgspec
import numpy as np
from numpy.typing import NDArray

from tensorlift._cli.output import Flags, advising, with_flags
from tensorlift._encodings import EncodedEntry
from tensorlift._encodings.delta import DeltaEntry
from tensorlift._encodings.delta.codec import DeltaCodec, WordView, add_hashes
from tensorlift._encodings.delta.record import TensorDelta
from tensorlift._encodings.packed.record import FRAME_START_BYTES, PACKING_KEY, looks_packed
from tensorlift._format.checksums import LIKELY_CAUSES
from tensorlift._format.dtypes import DTYPES, item_bytes
from tensorlift._format.entries import Entry
from tensorlift._format.header import Header
from tensorlift._frameworks import open_device
from tensorlift._load.checkpoint import Checkpoint
from tensorlift._load.plan import Planner
from tensorlift._load.reads import Read
from tensorlift._load.run import LoadRun
from tensorlift._load.verify import mismatch
from tensorlift._plan.regions import region_of
from tensorlift._pump import IO, crc32c, extend_checksum
from tensorlift._storage.chain import bases_of, link_of
from tensorlift._storage.repository import Member
from tensorlift._storage.resolve import resolve
from tensorlift._storage.shards import Shards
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


class RunningHash:
    """The hash that a delta would give a tensor, from its pieces in order."""

    def __init__(self, file: str, dtype: str) -> None:
        self._file, self._dtype, self._codec = file, dtype, DeltaCodec(IO())
        self.value = self.nbytes = 0

    def add(self, piece: Bytes) -> None:
        words = WordView.of_bytes(piece.ctypes.data, self._dtype, len(piece), self.nbytes)
        self.value = add_hashes([self.value, *self._codec.hash(self._file, [words])])
        self.nbytes += len(piece)


def _unrecorded_frames(shard: Shard) -> str | None:
    """The name of a tensor of flat bytes that looks packed."""
    source, header = shard
    flat = (
        (name, entry)
        for name, entry in header.entries.items()
        if entry.dtype == "U8" and len(entry.shape) == 1 and entry.nbytes >= FRAME_START_BYTES
        if not isinstance(entry, DeltaEntry)
    )
    for name, entry in itertools.islice(flat, _TENSORS_SAMPLED):
        start = source.read(header.data_start + entry.data_offsets[0], FRAME_START_BYTES)
        if looks_packed(start, entry.nbytes):
            return name
    return None


class RawCheckpoint:
    def __init__(
        self,
        source: CheckpointRef | Shards,
        variant: str | None = None,
        stem: str | None = None,
        parse: type[Header] = Header,
        flags: Flags = Flags(),  # noqa: B008
        base: str | None = None,
    ) -> None:
        """`base` is where a delta's base has moved. In a folder it is for the folder's own."""
        if isinstance(source, Shards):
            self._shards = source
        elif isinstance(source, Member):
            is_main = source.is_default and not source.folder.path
            self._shards = source.open(parse, base=base if is_main else None)
        else:
            location = source[0] if len(source) == 1 else source
            with advising(flags):
                self._shards = resolve(
                    location, variant, parse=parse, stem=stem, warn=False, base=base
                )
        self.name, self.shards = self._shards.name, self._shards.files
        self.index, self._flags = self._shards.index, flags
        self.link = link_of(self._shards)  # None unless it is a delta.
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

    def delta_of(self, name: str) -> TensorDelta | None:
        entry = self._shards.holding[name].header.entries[name]
        return entry.delta if isinstance(entry, DeltaEntry) else None

    def bases(self) -> list[Shards]:
        """The chain beneath a delta, which stays open until `close_bases`."""
        with advising(self._flags):
            return bases_of(self._shards)

    def close_bases(self) -> None:
        """The deltas of one history would otherwise each keep their own chain's files open."""
        if self.link:
            self.link.close()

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

        It compares no checksums, so that a command can report each damaged tensor and go on. But
        a delta's tensor raises before its last piece unless it has its hash.
        """
        planner = Planner(IO())
        for first in range(0, len(names), _TENSORS_PLANNED):
            window = names[first : first + _TENSORS_PLANNED]
            reads = [list(self._reads(name, planner, decode)) for name in window]
            pieces = list(itertools.chain(*reads))
            plan = planner.plan(pieces, verify=False, read_ahead=_READ_AHEAD_BYTES)
            with closing(LoadRun(plan)) as run:
                for name, of_one in zip(window, reads, strict=True):
                    taken = (it[1].view(np.uint8) for _ in of_one if (it := run.take()))
                    delta = self.delta_of(name) if decode else None
                    yield self._matching(delta, of_one, taken) if delta else taken

    def _matching(
        self, delta: TensorDelta, reads: Sequence[Read], pieces: Iterator[Bytes]
    ) -> Iterator[Bytes]:
        """A load checks only whole tensors, so the hashes of the pieces are added up here."""
        hashed = RunningHash(self.name, delta.dtype)
        for read, piece in zip(reads, pieces, strict=True):
            hashed.add(piece)
            if hashed.nbytes == delta.nbytes and hashed.value != delta.after:
                # With `verify`, a load of any piece raises if the fault lies with the base.
                LoadRun(Planner(IO()).plan([read], verify=True)).take_all()
                raise mismatch(read.shard.source.name, [read.name])
            yield piece

    def _reads(self, name: str, planner: Planner, decode: bool) -> Iterable[Read]:
        shard, host = self._shards.holding[name], open_device("numpy", None)
        entry, straight = shard.header.entries[name], planner.route(host).lands
        if decode and isinstance(entry, EncodedEntry | DeltaEntry):
            code = entry.dtype if DTYPES[entry.dtype].bits >= 8 else "U8"
            width = item_bytes(code)
            flat = msgspec.structs.replace(entry, dtype=code, shape=(entry.nbytes // width,))
            items = piece_bytes(entry.dtype) // width
            for at in range(0, flat.shape[0], items):
                region = region_of(flat.shape, width, slice(at, at + items))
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
