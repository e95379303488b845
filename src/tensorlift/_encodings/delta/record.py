"""The record of a delta's file. docs/delta-format.md fixes this format for good."""

import functools
import itertools
import math
import re
from collections.abc import Mapping, Sequence
from typing import Annotated, Literal, NamedTuple

import msgspec

from tensorlift._encodings.packed.record import PACKING_KEY
from tensorlift._encodings.records import decode_record
from tensorlift._format.checksums import CHECKSUM_KEYS
from tensorlift._format.dtypes import DTYPES
from tensorlift._format.entries import MAX_RANK, Entry, Metadata
from tensorlift._format.header import InvalidRecordError
from tensorlift._format.layout import Spec
from tensorlift._os.paths import is_ordinary
from tensorlift._text import quoted

DELTA_KEY = "tensorlift.delta"
VERSION = 1
# A full step of a history may keep a side delta, in a file with this ending after that of its one
# file. Both then hold the same random text under this key.
SIDE_KEY, SIDE_ENDING = "tensorlift.side", ".delta"
# A random text in each step of a history with deltas, which stays when the step is flattened.
MARK_KEY = "tensorlift.mark"
MAX_CHAIN = 256  # Deltas on top of a checkpoint that is none. A reader keeps their files open.

# Under `PACKING_KEY`. Releases from before deltas ignore `DELTA_KEY`, but refuse a newer packing.
_GUARD = '{"version":2}'
_INVALID = "invalid delta"
_MOST_BITS = 1 << 63
_LEAST_BLOCK_BYTES = 15
_MOST_U32 = (1 << 32) - 1
# Windows drops the dots and spaces at the end of a name, so any name of only those may mean "..".
_NAME = re.compile(r"(?![. ]*\Z)[^/\\\x00-\x1f\ud800-\udfff]{1,255}")

_Count = Annotated[int, msgspec.Meta(ge=0, le=(1 << 63) - 1)]
_Digits = Annotated[str, msgspec.Meta(pattern=r"^[0-9a-f]{16}\Z")]


class ChangeBlock(
    msgspec.Struct, frozen=True, array_like=True, forbid_unknown_fields=True, gc=False
):
    """Changes that decode by themselves. A chain has too many for the garbage collector."""

    first: _Count  # They lie among `words` words from this index on.
    words: Annotated[int, msgspec.Meta(ge=1, le=_MOST_U32)]
    nbytes: Annotated[int, msgspec.Meta(ge=_LEAST_BLOCK_BYTES, le=_MOST_U32)]
    checksum: Annotated[int, msgspec.Meta(ge=0, le=_MOST_U32)]


class Base(msgspec.Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """The checkpoint that a delta changes."""

    beside: Literal["file", "folder"]  # The delta's own file, or the folder that holds that.
    name: str
    stem: str | None = None  # Where `name` is a folder.
    variant: str | None = None
    digests: tuple[_Digits, ...] = ()  # Of its seal, if it has one.

    def __post_init__(self) -> None:
        for name in (self.name, self.stem, self.variant):
            if name is not None and not (_NAME.fullmatch(name) and is_ordinary(name)):
                raise ValueError(f"a base cannot have the name {quoted(name)}")
        if self.stem is None and self.variant is not None:
            raise ValueError("a base with a variant needs a stem")


class TensorDelta(msgspec.Struct, frozen=True, gc=False):
    """A tensor of a delta, with its real dtype and shape, and the hashes of its values."""

    dtype: str
    shape: tuple[int, ...]
    after: int
    before: int | None = None  # None where it is stored whole.
    blocks: Sequence[ChangeBlock] = ()  # In the order of their bytes.

    @property
    def state(self) -> Literal["whole", "changed", "unchanged"]:
        return "whole" if self.before is None else "changed" if self.blocks else "unchanged"

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * DTYPES[self.dtype].bits // 8

    @property
    def stored(self) -> Spec:
        """Its entry. The rank is never the real one, so a program that checks shapes refuses it."""
        nbytes = self.nbytes if self.before is None else sum([it.nbytes for it in self.blocks])
        return Spec("U8", (nbytes, 1) if len(self.shape) < 2 else (nbytes,))

    def blocks_between(self, first: int, end: int) -> list[tuple[int, ChangeBlock]]:
        """Those that may change a word from `first` up to `end`, each after its offset."""
        offsets = itertools.accumulate([it.nbytes for it in self.blocks], initial=0)
        return [
            (offset, it)
            for offset, it in zip(offsets, self.blocks, strict=False)
            if max(it.first, first) < min(it.first + it.words, end)
        ]


class DeltaRecord(NamedTuple):
    base: Base
    tensors: dict[str, TensorDelta]


class _Tensor(msgspec.Struct, gc=False, forbid_unknown_fields=True, omit_defaults=True):
    dtype: str
    shape: Annotated[tuple[_Count, ...], msgspec.Meta(max_length=MAX_RANK)]
    after: _Digits
    before: _Digits | None = None
    blocks: tuple[ChangeBlock, ...] = ()


class _StoredRecord(msgspec.Struct, forbid_unknown_fields=True):
    version: int
    base: Base
    tensors: dict[str, _Tensor]


def word_bytes(dtype: str) -> int:
    return min(4, max(1, DTYPES[dtype].bits // 8))


def encode_record(base: Base, tensors: Mapping[str, TensorDelta]) -> Metadata:
    """What a file with these tensors adds to its metadata. No hash changes its length."""
    described = {
        name: _Tensor(
            it.dtype,
            it.shape,
            f"{it.after:016x}",
            None if it.before is None else f"{it.before:016x}",
            tuple(it.blocks),
        )
        for name, it in sorted(tensors.items())
    }
    text = msgspec.json.encode(_StoredRecord(VERSION, base, described), enc_hook=str.__str__)
    return {DELTA_KEY: text.decode(), PACKING_KEY: _GUARD}


def read_record(metadata: Metadata, entries: Mapping[str, Entry]) -> tuple[Metadata, DeltaRecord]:
    """The rest of the metadata, and the record, from what the file stores. This precedes packing's.

    Raises `InvalidRecordError`.
    """
    record = decode_record(
        metadata[DELTA_KEY],
        _StoredRecord,
        VERSION,
        title=_INVALID,
        file_is="a delta",
        damaged=_damaged,
    )
    if metadata.get(PACKING_KEY) != _GUARD:
        raise _damaged(f"{PACKING_KEY} is not what a delta has")
    if not metadata.keys() >= CHECKSUM_KEYS:
        raise _damaged("the file has lost its checksums")
    if odd := record.tensors.keys() ^ entries.keys():
        raise _damaged(f"{quoted(min(odd))} is not both in it and in the file")
    tensors = {name: _checked(name, record.tensors[name], it) for name, it in entries.items()}
    rest = {key: value for key, value in metadata.items() if key not in (DELTA_KEY, PACKING_KEY)}
    return rest, DeltaRecord(record.base, tensors)


def _checked(name: str, it: _Tensor, entry: Entry) -> TensorDelta:
    if it.dtype not in DTYPES:
        raise _damaged(f"it gives {quoted(name)} the dtype {quoted(it.dtype)}")
    words = _words_of(it.dtype, it.shape)
    if words is None:
        raise _damaged(f"it gives {quoted(name)} an impossible shape")
    before = None if it.before is None else int(it.before, 16)
    tensor = TensorDelta(it.dtype, it.shape, int(it.after, 16), before, it.blocks)
    for block in it.blocks:
        if before is None or block.first + block.words > words:
            raise _damaged(f"the blocks of {quoted(name)} do not fit it")
    if not it.blocks and before not in (None, tensor.after):
        raise _damaged(f"{quoted(name)} has a new hash, but no changes")
    if tensor.stored != (entry.dtype, entry.shape):
        raise _damaged(f"the file does not hold {quoted(name)} as it says")
    return tensor


@functools.lru_cache(maxsize=256)  # Models repeat a few shapes many times.
def _words_of(dtype: str, shape: tuple[int, ...]) -> int | None:
    bits = math.prod(shape) * DTYPES[dtype].bits
    if bits % 8 or math.prod(filter(None, shape)) * DTYPES[dtype].bits >= _MOST_BITS:
        return None
    return bits // 8 // word_bytes(dtype)


def _damaged(cause: str) -> InvalidRecordError:
    return InvalidRecordError(
        _INVALID,
        f"its record of changes, {DELTA_KEY}, is not valid: {cause}. The file is damaged, or was "
        "edited by a program that does not know deltas.",
    )
