"""The checksums that a file may keep in its metadata. docs/saving.md fixes this format for good."""

import json
import re
from collections.abc import Collection, Mapping

from tensorlift._text import listed, printable
from tensorlift.errors import ChecksumError

CHECKSUM_KEY = "tensorlift.crc32c"

_DIGITS = re.compile("[0-9a-f]{8}")


def encode_checksums(checksums: Mapping[str, int]) -> str:
    """Its length depends on the names alone, so the data's place is known before its sums are."""
    digits = {name: f"{checksums[name]:08x}" for name in sorted(checksums)}
    return json.dumps(digits, ensure_ascii=False, separators=(",", ":"))


def stored_checksums(
    file: str, metadata: Mapping[str, str] | None, names: Collection[str]
) -> list[int]:
    """The checksum of each name. Raises where one is absent."""
    text = (metadata or {}).get(CHECKSUM_KEY)
    if text is None:
        raise ChecksumError(
            f"{printable(file)}: it has no checksums. Save it with checksums=True, or load it "
            "without verify=True."
        )
    try:
        stored = json.loads(text)
    except (ValueError, RecursionError):
        stored = None
    if not isinstance(stored, dict):
        raise ChecksumError(f"{printable(file)}: its checksums, {CHECKSUM_KEY}, are damaged.")
    absent = [
        n for n in names if not (isinstance(d := stored.get(n), str) and _DIGITS.fullmatch(d))
    ]
    if absent:
        raise ChecksumError(f"{printable(file)}: it has no valid checksum for {listed(absent)}.")
    return [int(stored[name], 16) for name in names]
