"""Writing to a caller's file object."""

import errno
import io
from collections.abc import Iterable
from typing import Any


def write_stream(file: Any, parts: Iterable[bytes]) -> None:
    """Front to back with no seek, so an unfinished file is too short to load."""
    for part in parts:
        while part:
            written = file.write(part)
            # A raw file may take a part of it, or nothing. Simple sinks return None for all.
            if written is None and not isinstance(file, io.RawIOBase):
                break
            if not written:
                raise BlockingIOError(errno.EAGAIN, "The file object accepts no more bytes")
            part = part[written:]
    if hasattr(file, "flush"):
        file.flush()
