"""The checksums that a file may keep in its metadata. docs/saving.md fixes this format for good.

One key holds a CRC32C of each tensor's data. Another, the seal, holds a digest of each file of the
save, which covers that file's entries and our own records.
"""

import hashlib
import json
import re
from collections.abc import Mapping, Sequence
from functools import cached_property

import msgspec

from tensorlift._format.entries import Entry
from tensorlift._text import printable, quoted
from tensorlift.errors import ChecksumError

CHECKSUM_KEY = "tensorlift.crc32c"
SEAL_KEY = "tensorlift.seal"
CHECKSUM_KEYS = frozenset({CHECKSUM_KEY, SEAL_KEY})
DIGEST_DIGITS = 16
WAY_OUT = "If the weights are right, `tensorlift convert --no-checksums` drops the checksums."
LIKELY_CAUSES = (
    "The file is damaged, or was edited by a program that kept the old checksums in its metadata. "
    + WAY_OUT
)

_VERSION = 1
OWN_PREFIX = "tensorlift."  # Of the metadata keys that hold our own records.
_DIGITS = re.compile("[0-9a-f]{8}")
_SEAL_START = f'{{"version":{_VERSION},"digests":["'


class Versioned(msgspec.Struct):
    """Decodes only the version of one of our records, whose other fields depend on it."""

    version: int


class Seal(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """What shows that files belong to one save. It is the same in each of them."""

    version: int
    digests: tuple[str, ...]  # Of each file.
    ties: tuple[str, ...]  # The metadata keys that record a tie.


def encode_checksums(checksums: Mapping[str, int]) -> str:
    """Its length depends on the names alone, so the data's place is known before its sums are."""
    digits = {name: f"{checksums[name]:08x}" for name in sorted(checksums)}
    return json.dumps(digits, ensure_ascii=False, separators=(",", ":"))


def encode_seal(digests: Sequence[str], ties: Sequence[str]) -> str:
    return _compact_json(Seal(_VERSION, tuple(digests), tuple(ties))).decode()


def digest_of(
    entries: Mapping[str, Entry], metadata: Mapping[str, str], ties: Sequence[str]
) -> str:
    """Leaves out the offsets and other programs' metadata, which a tool may rewrite."""
    tensors = [(name, entries[name].dtype, entries[name].shape) for name in sorted(entries)]
    keys = {key for key in metadata if key.startswith(OWN_PREFIX) and key != SEAL_KEY}
    records = [(key, metadata.get(key)) for key in sorted(keys.union(ties))]
    return hashlib.sha256(_compact_json([tensors, records])).hexdigest()[:DIGEST_DIGITS]


def _compact_json(value: object) -> bytes:
    return msgspec.json.encode(value, enc_hook=str.__str__)  # The hook takes subclasses of str.


class Checksums:
    """The checksums that one file keeps. Each part is parsed when it is first needed."""

    def __init__(
        self, file: str, entries: Mapping[str, Entry], metadata: Mapping[str, str]
    ) -> None:
        """The entries and the metadata are as stored, also where the file is encoded."""
        self._file, self._entries, self._metadata = file, entries, metadata

    def check_header(self) -> None:
        """Raises unless the entries and records are those that were sealed."""
        if self.seal and self.digest not in self.seal.digests:
            raise self._error("its header does not match its checksum")

    def of(self, name: str) -> int | None:
        digits = self._table.get(name)
        if digits is None:
            return None
        if not (isinstance(digits, str) and _DIGITS.fullmatch(digits)):
            raise self._error(f"it has no valid checksum for {quoted(name)}")
        return int(digits, 16)

    @cached_property
    def digest(self) -> str | None:
        return digest_of(self._entries, self._metadata, self.seal.ties) if self.seal else None

    @cached_property
    def seal(self) -> Seal | None:
        """None in a file from before there were seals."""
        if (text := self._metadata.get(SEAL_KEY)) is None:
            if any(value.startswith(_SEAL_START) for value in self._metadata.values()):
                raise self._error(f"the key {SEAL_KEY} of its checksums is damaged")
            return None
        try:
            version = msgspec.json.decode(text, type=Versioned).version
            if version == _VERSION:
                return msgspec.json.decode(text, type=Seal)
        except (msgspec.DecodeError, RecursionError):
            version = 0
        if version > _VERSION:
            raise ChecksumError(
                f"{printable(self._file)}: its checksums have version {version}, so they are "
                f"damaged or need a newer tensorlift. {WAY_OUT}"
            )
        raise self._error(f"its checksums, {SEAL_KEY}, are damaged")

    @cached_property
    def _table(self) -> Mapping[str, object]:
        try:
            return msgspec.json.decode(self._metadata.get(CHECKSUM_KEY, ""), type=dict[str, object])
        except (msgspec.DecodeError, RecursionError):
            raise self._error(f"its checksums, {CHECKSUM_KEY}, are damaged") from None

    def _error(self, finding: str) -> ChecksumError:
        return ChecksumError(f"{printable(self._file)}: {finding}. {LIKELY_CAUSES}")
