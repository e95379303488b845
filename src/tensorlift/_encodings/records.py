"""Decoding the record that an encoding keeps in a file's metadata."""

from collections.abc import Callable
from typing import TypeVar

import msgspec

from tensorlift._format.checksums import Versioned
from tensorlift._format.header import InvalidRecordError
from tensorlift._text import printable

_Record = TypeVar("_Record")


def decode_record(
    text: str,
    kind: type[_Record],
    version: int,
    *,
    title: str,
    file_is: str,
    damaged: Callable[[str], InvalidRecordError],
) -> _Record:
    """The version is read first, since a newer record may have any other fields."""
    try:
        found = msgspec.json.decode(text, type=Versioned).version
        if found > version:
            raise InvalidRecordError(
                title,
                f"it is {file_is} in version {found} of the format, and this tensorlift reads "
                f"version {version}. Upgrade tensorlift.",
            )
        record = msgspec.json.decode(text, type=kind)
    except (msgspec.DecodeError, RecursionError) as error:
        raise damaged(printable(str(error)[:200])) from None
    if found != version:
        raise damaged(f"there is no version {found}")
    return record
