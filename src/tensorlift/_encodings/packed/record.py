"""The record of a file's packed tensors. docs/packing.md fixes this format for good."""

import math
import struct
from collections.abc import Mapping, Sequence
from typing import Annotated

import msgspec

from tensorlift._encodings.records import decode_record
from tensorlift._format.entries import MAX_RANK, Entry, Metadata
from tensorlift._format.header import InvalidRecordError
from tensorlift._text import quoted

PACKING_KEY = "tensorlift.packed"
VERSION = 1
WIDTHS = {"BF16": 2, "F32": 4}  # The dtypes that can be packed, and the bytes of a value.
FRAME_VALUES = 1 << 18
FRAME_START_BYTES = 8 + 4 * 256  # The table and the counts of a whole frame.

_INVALID = "invalid packing"
_BLOCK_VALUES = 1024
_ALIGNMENT = 16
_MOST_SHARE = 0.95
_RECORD_BYTES = 64  # No less than what the record's key and padding add to a header.

_Positive = Annotated[int, msgspec.Meta(ge=1, le=(1 << 63) - 1)]


class Packed(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """One tensor of the record: its real dtype and shape, and the bytes of each of its frames."""

    dtype: str
    shape: Annotated[tuple[_Positive, ...], msgspec.Meta(max_length=MAX_RANK)]
    frames: Sequence[_Positive]


class _Record(msgspec.Struct, forbid_unknown_fields=True, omit_defaults=True):
    version: int
    tensors: dict[str, Packed]
    empty_metadata: bool = False  # Whether the plain file has `{}` for metadata, and not none.


def may_shrink(dtype: str, shape: Sequence[int]) -> bool:
    values = math.prod(shape)
    return dtype in WIDTHS and _least_bytes(values, WIDTHS[dtype]) < values * WIDTHS[dtype]


def worth_packing(name: str, packed: Packed) -> bool:
    """Whether it shrinks by 5%, its share of the header included."""
    in_header = len(msgspec.json.encode(encode_record({name: packed}, True)))
    real = math.prod(packed.shape) * WIDTHS[packed.dtype]
    return sum(packed.frames) + in_header + _RECORD_BYTES <= _MOST_SHARE * real


def encode_record(tensors: Mapping[str, Packed], empty_metadata: bool) -> str:
    record = _Record(VERSION, dict(sorted(tensors.items())), empty_metadata)
    return msgspec.json.encode(record, enc_hook=str.__str__).decode()


def read_record(
    metadata: Metadata, entries: Mapping[str, Entry]
) -> tuple[Metadata | None, dict[str, Packed]]:
    """The rest of the metadata, and the record's tensors, checked against the stored ones."""
    record = decode_record(
        metadata[PACKING_KEY], _Record, VERSION, title=_INVALID, file_is="packed", damaged=_damaged
    )
    for name, packed in record.tensors.items():
        _check(name, packed, entries.get(name))
    rest = {key: value for key, value in metadata.items() if key != PACKING_KEY}
    return (rest if rest or record.empty_metadata else None), record.tensors


def looks_packed(start: bytes | bytearray, nbytes: int) -> bool:
    """Whether so many flat bytes, of which these are the first, begin with a frame of ours."""
    if len(start) < FRAME_START_BYTES or start[0] or len(set(start[1:8])) < 7:
        return False
    before = 0
    for blocks, (escapes,) in enumerate(struct.iter_unpack("<I", start[8:FRAME_START_BYTES]), 1):
        if not 0 <= escapes - before <= _BLOCK_VALUES:
            return False
        values, before = blocks * _BLOCK_VALUES, escapes
        sizes = [_least_bytes(values, it) + _rounded(escapes, _ALIGNMENT) for it in WIDTHS.values()]
        if nbytes in sizes:
            return True
    return nbytes > min(sizes) and nbytes % _ALIGNMENT == 0  # More frames follow.


def _check(name: str, packed: Packed, stored: Entry | None) -> None:
    frames, values = packed.frames, math.prod(packed.shape)
    if stored is None or stored.dtype != "U8" or len(stored.shape) != 1:
        raise _damaged(f"it names {quoted(name)}, which the file does not hold as flat U8")
    if packed.dtype not in WIDTHS:
        raise _damaged(f"it gives {quoted(name)} the dtype {quoted(packed.dtype)}")
    if len(frames) != -(-values // FRAME_VALUES) or sum(frames) != stored.nbytes:
        raise _damaged(f"the frames of {quoted(name)} do not match its shape or its size")
    in_last = values - (len(frames) - 1) * FRAME_VALUES
    for sizes, count in ((frames[:-1], FRAME_VALUES), (frames[-1:], in_last)):
        least = _least_bytes(count, WIDTHS[packed.dtype])
        possible = range(least, least + _rounded(count, _BLOCK_VALUES) + 1, _ALIGNMENT)
        if not all(map(possible.__contains__, set(sizes))):
            raise _damaged(f"a frame of {quoted(name)} has an impossible size")


def _least_bytes(values: int, width: int) -> int:
    """Of a frame without escapes. A block keeps 3 bits in place of each value's exponent."""
    blocks = -(-values // _BLOCK_VALUES)
    return _rounded(8 + 4 * blocks, _ALIGNMENT) + blocks * _BLOCK_VALUES * (8 * width - 5) // 8


def _rounded(number: int, step: int) -> int:
    return -(-number // step) * step


def _damaged(cause: str) -> InvalidRecordError:
    return InvalidRecordError(
        _INVALID,
        f"its record of packed tensors, {PACKING_KEY}, is not valid: {cause}. The file is damaged, "
        "or was edited by a program that does not know packing.",
    )
