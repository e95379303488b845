"""A file's header, checked against the file's size."""

import itertools
import math
import operator
from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import NoReturn, TypeAlias

from tensorlift._format.checksums import CHECKSUM_KEYS, Checksums
from tensorlift._format.dtypes import DTYPES
from tensorlift._format.entries import U64_END, Entry, InvalidJSONError, Metadata, decode_entries
from tensorlift._format.lookalikes import SNIFF_BYTES, recognise
from tensorlift._text import printable, quoted
from tensorlift.errors import FormatError

IN_MEMORY = "<bytes>"  # The name of a file that has no path.
LENGTH_BYTES = 8
MAX_HEADER_BYTES = 100_000_000

_CUT_SHORT = "The file looks cut short; download or copy it again."
_DAMAGED = "The header is damaged, or the program that wrote it has a fault."

_RecordReader: TypeAlias = Callable[
    [Metadata, Mapping[str, Entry]], tuple[Metadata | None, dict[str, Entry]]
]


class InvalidRecordError(Exception):
    """A record of ours does not describe the file. It takes the kind of fault and its cause."""


class Header:
    """Holding one proves that its tensors tile the file's data exactly.

    Errors open with safetensors' words, because programs match on them.
    """

    def __init__(self, name: str, size: int, read: Callable[[int, int], bytearray]) -> None:
        """`read(offset, length)` gives bytes of the file, which `name` stands for in errors."""
        self._name = name
        text = self._read_text(size, read)
        try:
            metadata, entries = decode_entries(text)
        except InvalidJSONError as error:
            self._refuse("invalid JSON in header", f"{printable(str(error))}. {_DAMAGED}")
        self._metadata = metadata
        self._entries = MappingProxyType(_in_data_order(entries))
        self._check_coverage(self._check_layout(), size)
        self.checksums: Checksums | None = None
        if metadata and not CHECKSUM_KEYS.isdisjoint(metadata):
            self.checksums = Checksums(name, self._entries, metadata)

    def apply_record(self, key: str, read_record: _RecordReader) -> None:
        """Lets the record under a key, if there is one, say what the stored tensors really are."""
        if self._metadata and key in self._metadata:
            try:
                self._metadata, entries = read_record(self._metadata, self._entries)
            except InvalidRecordError as error:
                self._refuse(*error.args)
            self._entries = MappingProxyType(entries)

    @property
    def data_start(self) -> int:
        return self._data_start

    @property
    def metadata(self) -> dict[str, str] | None:
        return None if self._metadata is None else dict(self._metadata)

    @property
    def entries(self) -> Mapping[str, Entry]:
        """Each tensor's entry, in the order of the data."""
        return self._entries

    def _refuse(self, kind: str, cause: str) -> NoReturn:
        doing = "deserializing" if self._name == IN_MEMORY else "deserializing header"
        raise FormatError(
            f"Error while {doing}: {kind}: {printable(self._name)}: {cause}"
        ) from None

    def _read_text(self, size: int, read: Callable[[int, int], bytearray]) -> str:
        start = bytes(read(0, min(size, SNIFF_BYTES)))
        if size < LENGTH_BYTES:
            cause = f"the file has only {size} bytes. {_CUT_SHORT}"
            self._refuse("header too small", recognise(start) or cause)
        length = int.from_bytes(start[:LENGTH_BYTES], "little")
        self._data_start = LENGTH_BYTES + length
        if length > MAX_HEADER_BYTES:
            cause = (
                f"its first bytes give a header of {length:,} bytes, and the limit is "
                f"{MAX_HEADER_BYTES:,}. It is probably not a safetensors file."
            )
            self._refuse("header too large", recognise(start) or cause)
        if self._data_start > size:
            cause = (
                f"the header ends at byte {self._data_start:,} but the file has {size:,} bytes. "
                f"{_CUT_SHORT}"
            )
            self._refuse("invalid header length", recognise(start) or cause)
        if length == 0:
            self._refuse("invalid JSON in header", recognise(start) or "the header is empty.")
        try:
            return read(LENGTH_BYTES, length).decode()
        except UnicodeDecodeError as error:
            cause = f"byte {LENGTH_BYTES + error.start:,} is not UTF-8. {_DAMAGED}"
            self._refuse("invalid UTF-8 in header", cause)

    def _check_layout(self) -> int:
        """Returns the size of the data."""
        position = 0
        sizes: dict[tuple[str, tuple[int, ...]], int] = {}  # Models repeat a few shapes many times.
        for name, entry in self._entries.items():
            begin, end = entry.data_offsets
            if begin != position or end < begin:
                self._refuse(
                    f"invalid offset for tensor `{quoted(name)[1:-1]}`",
                    f"it spans bytes {begin:,} to {end:,} of the data, but the tensors before it "
                    f"end at {position:,}. {_DAMAGED}",
                )
            layout = (entry.dtype, entry.shape)
            needed = sizes.get(layout)
            if needed is None:
                needed = sizes[layout] = self._bytes_needed(name, entry)
            if end - begin != needed:
                self._refuse(
                    "invalid shape, data type, or offset for tensor",
                    f"{_describe(name, entry)} needs {needed:,} bytes but has {end - begin:,}. "
                    f"{_DAMAGED}",
                )
            position = end
        return position

    def _bytes_needed(self, name: str, entry: Entry) -> int:
        bits = DTYPES[entry.dtype].bits
        # safetensors multiplies from the left in 64 bits, so a later 0 does not undo an overflow.
        leading = math.prod(itertools.takewhile(bool, entry.shape))
        total = 0 if 0 in entry.shape else leading * bits
        if max(leading, total) >= U64_END:
            self._refuse(
                "overflow computing buffer size from shape and/or element type",
                f"the size of {_describe(name, entry)} does not fit in 64 bits. {_DAMAGED}",
            )
        if total % 8:
            self._refuse(
                "The slice is slicing for subbytes dtypes, and the slice does not end up at a "
                "byte boundary, this is invalid.",
                f"{_describe(name, entry)} does not fill whole bytes. {_DAMAGED}",
            )
        return total // 8

    def _check_coverage(self, data_bytes: int, size: int) -> None:
        expected = self._data_start + data_bytes
        if size == expected:
            return
        if size < expected:
            cause = f"its header describes {expected:,} bytes but it has {size:,}. {_CUT_SHORT}"
        else:
            cause = (
                f"{size - expected:,} extra bytes follow the last tensor. If they are of no use, "
                f"`tensorlift convert --repair` drops all after the first {expected:,}."
            )
        self._refuse("incomplete metadata, file not fully covered", cause)


class HeaderForRepair(Header):
    """Allows bytes after the last tensor."""

    def _check_coverage(self, data_bytes: int, size: int) -> None:
        self.extra_bytes = max(0, size - self.data_start - data_bytes)
        super()._check_coverage(data_bytes, size - self.extra_bytes)


def _in_data_order(entries: dict[str, Entry]) -> dict[str, Entry]:
    offsets = [entry.data_offsets for entry in entries.values()]
    if all(map(operator.le, offsets, offsets[1:])):
        return entries
    return dict(sorted(entries.items(), key=lambda item: item[1].data_offsets))


def _describe(name: str, entry: Entry) -> str:
    shape = ", ".join(map(str, entry.shape[:16])) + (", ..." if len(entry.shape) > 16 else "")
    return f"tensor {quoted(name)} ({entry.dtype} of shape [{shape}])"
