"""A header's JSON, read as strictly as safetensors reads it."""

import json
import math
import re
from collections.abc import Iterable
from typing import Annotated, Any, NoReturn

import msgspec

from tensorlift._format.dtypes import DTYPES
from tensorlift._text import quoted

METADATA_KEY = "__metadata__"
MAX_RANK = 1024
MAX_NESTING = 127
U64_END = 1 << 64

_FIELDS = ("dtype", "shape", "data_offsets")
_WHITESPACE = " \t\r\n"
_METADATA_FIRST = f'{{"{METADATA_KEY}":'
_SURROGATE = re.compile("[\ud800-\udfff]")

_Count = Annotated[int, msgspec.Meta(ge=0, le=(1 << 63) - 1)]


class Entry(msgspec.Struct, frozen=True, gc=False, forbid_unknown_fields=True):
    """One tensor of a header. Its offsets count from the start of the data."""

    dtype: str
    shape: tuple[_Count, ...]
    data_offsets: tuple[_Count, _Count]

    @property
    def nbytes(self) -> int:
        return self.data_offsets[1] - self.data_offsets[0]

    @property
    def stored_nbytes(self) -> int:
        """Differs from `nbytes` for an `EncodedEntry`."""
        return self.data_offsets[1] - self.data_offsets[0]


Metadata = dict[str, str]


class InvalidJSONError(Exception):
    """The text is not JSON, or not the JSON of a header."""


def decode_entries(text: str) -> tuple[Metadata | None, dict[str, Entry]]:
    """The metadata and the entries, with their types checked but not their layout."""
    text = text.strip(_WHITESPACE)
    _refuse_long_lists(text)
    try:
        return _decode_compact(text) or _decode_any(text)
    except RecursionError:
        raise InvalidJSONError(f"it nests more than {MAX_NESTING} levels deep") from None
    except ValueError as error:
        raise InvalidJSONError(str(error)) from None


_LONG_LIST = re.compile(rf'"shape"\s*+:\s*+\[(?:[^,\]"]*+,){{{MAX_RANK}}}')


def _refuse_long_lists(text: str) -> None:
    """Runs before decoding, since a decoded list takes many times the memory of its text."""
    found = _LONG_LIST.search(text)
    if found and text[found.start() - 1] != "\\":
        raise InvalidJSONError(f"a shape has more than {MAX_RANK} dimensions")


_compact_decoder = msgspec.json.Decoder(dict[str, Entry])


def _decode_compact(text: str) -> tuple[Metadata | None, dict[str, Entry]] | None:
    """The fast route, for headers as safetensors writes them. None for all others."""
    metadata = None
    if text.startswith(_METADATA_FIRST + "{"):
        value, end = _strict_decoder.raw_decode(text, len(_METADATA_FIRST))
        if text[end : end + 2] != ',"':
            return None
        metadata, text = _metadata(value), "{" + text[end + 1 :]
    encoded = text.encode()
    try:
        entries = _compact_decoder.decode(encoded)
    except msgspec.DecodeError:
        return None
    # msgspec lets repeated fields and -0 pass. Text that it writes back unchanged has neither.
    if METADATA_KEY in entries or msgspec.json.encode(entries) != encoded:
        return None
    if not {entry.dtype for entry in entries.values()} <= DTYPES.keys():
        return None
    return metadata, entries


def _finite(digits: str) -> float:
    number = float(digits)
    if math.isinf(number):
        raise InvalidJSONError("a number is out of range")
    return number


def _integer(digits: str) -> int | float:
    # safetensors takes -0 and overlong integers for floats, which no count may be.
    return _finite(digits) if digits == "-0" or len(digits) > 20 else int(digits)


def _refuse_constant(word: str) -> NoReturn:
    raise InvalidJSONError(f"{word} is not JSON")


# An object becomes a tuple of its pairs, so that repeated keys stay visible. An array is a list.
_strict_decoder = json.JSONDecoder(
    object_pairs_hook=tuple,
    parse_int=_integer,
    parse_float=_finite,
    parse_constant=_refuse_constant,
)


def _decode_any(text: str) -> tuple[Metadata | None, dict[str, Entry]]:
    pairs = _strict_decoder.decode(text)
    if not isinstance(pairs, tuple):
        raise InvalidJSONError("it is not an object")
    metadata = [value for name, value in pairs if name == METADATA_KEY]
    if len(metadata) > 1:
        raise InvalidJSONError(f"it has {METADATA_KEY} twice")
    _check_text(name for name, _ in pairs)
    entries = {name: _entry(name, value) for name, value in pairs if name != METADATA_KEY}
    return (_metadata(metadata[0]) if metadata else None), entries


def _check_text(strings: Iterable[str]) -> None:
    if any(not string.isascii() and _SURROGATE.search(string) for string in strings):
        raise InvalidJSONError("a string holds half of a surrogate pair")


def _metadata(pairs: Any) -> Metadata | None:
    if pairs is None:
        return None
    if not isinstance(pairs, tuple):
        raise InvalidJSONError(f"{METADATA_KEY} is not an object")
    for key, value in pairs:
        if not isinstance(value, str):
            raise InvalidJSONError(f"the metadata value of {quoted(key)} is not a string")
        _check_text((key, value))
    return dict(pairs)


def _entry(name: str, pairs: Any) -> Entry:
    def refuse(problem: str) -> NoReturn:
        raise InvalidJSONError(f"tensor {quoted(name)} {problem}")

    if not isinstance(pairs, tuple):
        refuse("is not described by an object")
    fields: dict[str, Any] = {}
    for key, value in pairs:
        if key not in _FIELDS:
            _check_ignored([key, value], depth=2)
        elif key in fields:
            refuse(f"has `{key}` twice")
        else:
            fields[key] = value
    if len(fields) < len(_FIELDS):
        refuse(f"has no `{next(key for key in _FIELDS if key not in fields)}`")

    dtype, shape, offsets = fields["dtype"], fields["shape"], fields["data_offsets"]
    if not isinstance(dtype, str):
        refuse("has a dtype that is not a string")
    if dtype not in DTYPES:
        refuse(f"has the unknown dtype {quoted(dtype)}")
    if not _are_counts(shape):
        refuse("has a shape that is not a list of whole numbers from 0 to 2^64 - 1")
    if len(shape) > MAX_RANK:
        refuse(f"has more than {MAX_RANK} dimensions")
    if not _are_counts(offsets) or len(offsets) != 2:
        refuse("has data_offsets that are not two whole numbers from 0 to 2^64 - 1")
    return Entry(dtype, tuple(shape), (offsets[0], offsets[1]))


def _are_counts(value: Any) -> bool:
    return isinstance(value, list) and all(type(n) is int and 0 <= n < U64_END for n in value)


def _check_ignored(value: Any, depth: int) -> None:
    """An unknown field means nothing, but safetensors still parses it."""
    if isinstance(value, str):
        _check_text((value,))
    elif isinstance(value, list | tuple):
        if depth > MAX_NESTING:
            raise RecursionError
        members = value if isinstance(value, list) else (part for pair in value for part in pair)
        for member in members:
            _check_ignored(member, depth + 1)
