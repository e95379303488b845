"""Laying out a new file, byte for byte as safetensors does."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import msgspec

from tensorlift._format.checksums import (
    CHECKSUM_KEY,
    DIGEST_DIGITS,
    SEAL_KEY,
    digest_of,
    encode_checksums,
    encode_seal,
)
from tensorlift._format.dtypes import DTYPES
from tensorlift._format.entries import METADATA_KEY, Entry
from tensorlift._format.header import LENGTH_BYTES, MAX_HEADER_BYTES
from tensorlift.errors import FormatError

_WRITE_ORDER = {code: place for place, code in enumerate(DTYPES)}


class Spec(NamedTuple):
    """A tensor as a header describes it."""

    dtype: str
    shape: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * DTYPES[self.dtype].bits // 8

    @property
    def stored_nbytes(self) -> int:
        return self.nbytes


def in_write_order(specs: Mapping[str, Spec]) -> list[str]:
    return sorted(specs, key=lambda name: (_WRITE_ORDER[specs[name].dtype], name))


class Layout:
    def __init__(
        self,
        specs: Mapping[str, Spec],
        metadata: Mapping[str, str] | None,
        checksums: bool,
        files: int = 1,
        ties: Sequence[str] = (),
    ) -> None:
        """For the seal, `files` counts those of the save, and `ties` are the keys of its ties."""
        self.metadata, self.checksums = metadata, checksums
        self._files, self._ties = files, ties
        self.entries: dict[str, Entry] = {}  # In the order of the data.
        size = 0
        for name in in_write_order(specs):
            spec = specs[name]
            self.entries[name] = Entry(spec.dtype, spec.shape, (size, size := size + spec.nbytes))
        self.data_start = len(self.header({}, ["0" * DIGEST_DIGITS] * files))
        self.data_bytes, self.size = size, self.data_start + size
        if (length := self.data_start - LENGTH_BYTES) > MAX_HEADER_BYTES:
            raise FormatError(
                f"Error while serializing: header too large: it would take {length:,} bytes, and "
                f"the limit is {MAX_HEADER_BYTES:,}. Use less metadata, or more shards."
            )

    def storing(self, stored: Mapping[str, Spec], records: Mapping[str, str]) -> "Layout":
        """The same file, with some tensors stored in another form, which `records` describe."""
        specs = {name: Spec(it.dtype, it.shape) for name, it in self.entries.items()}
        metadata = {**(self.metadata or {}), **records}
        return Layout({**specs, **stored}, metadata, self.checksums, self._files, self._ties)

    def digest(self, checksums: Mapping[str, int]) -> str:
        """What the seal will hold for this file."""
        return digest_of(self.entries, self._metadata_with(checksums), self._ties)

    def header(self, checksums: Mapping[str, int], digests: Sequence[str]) -> bytes:
        """All that comes before the data. The arguments count only if the file keeps checksums."""
        metadata = self.metadata
        if self.checksums:
            metadata = self._metadata_with(checksums) | {SEAL_KEY: encode_seal(digests, self._ties)}
        first = {} if metadata is None else {METADATA_KEY: dict(sorted(metadata.items()))}
        # The hook takes subclasses of str, such as torch.__version__.
        text = msgspec.json.encode({**first, **self.entries}, enc_hook=str.__str__)
        text += b" " * (-len(text) % 8)
        return len(text).to_bytes(LENGTH_BYTES, "little") + text

    def _metadata_with(self, checksums: Mapping[str, int]) -> dict[str, str]:
        own = {name: checksums.get(name, 0) for name in self.entries}  # 0 is that of no bytes.
        return {**(self.metadata or {}), CHECKSUM_KEY: encode_checksums(own)}
