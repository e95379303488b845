"""Laying out a new file, byte for byte as safetensors does."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import msgspec

from tensorlift._format.checksums import CHECKSUM_KEY, encode_checksums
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


class Layout:
    def __init__(
        self, specs: Mapping[str, Spec], metadata: Mapping[str, str] | None, checksums: bool
    ) -> None:
        self._metadata = metadata
        self._checksums = checksums
        self.entries: dict[str, Entry] = {}  # In the order of the data.
        size = 0
        for name in sorted(specs, key=lambda name: (_WRITE_ORDER[specs[name].dtype], name)):
            spec = specs[name]
            self.entries[name] = Entry(spec.dtype, spec.shape, (size, size := size + spec.nbytes))
        self.data_start = len(self.header(dict.fromkeys(specs, 0)))
        self.size = self.data_start + size
        if (length := self.data_start - LENGTH_BYTES) > MAX_HEADER_BYTES:
            raise FormatError(
                f"Error while serializing: header too large: it would take {length:,} bytes, and "
                f"the limit is {MAX_HEADER_BYTES:,}. Use less metadata, or more shards."
            )

    def header(self, checksums: Mapping[str, int]) -> bytes:
        """All that comes before the data. `checksums` is read only if the file keeps them."""
        metadata = self._metadata
        if self._checksums:
            own = {name: checksums[name] for name in self.entries}
            metadata = {**(metadata or {}), CHECKSUM_KEY: encode_checksums(own)}
        first = {} if metadata is None else {METADATA_KEY: dict(sorted(metadata.items()))}
        # The hook takes subclasses of str, such as torch.__version__.
        text = msgspec.json.encode({**first, **self.entries}, enc_hook=str.__str__)
        text += b" " * (-len(text) % 8)
        return len(text).to_bytes(LENGTH_BYTES, "little") + text
