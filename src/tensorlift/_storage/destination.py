"""From a save's `location` to its `Destination`: a local path, a bucket or a file object."""

import errno
import io
import os
from collections.abc import Sequence
from typing import Any, Protocol, TypeAlias

from tensorlift._format.layout import Layout
from tensorlift._format.names import SHORT_SUFFIX, SUFFIX, Naming
from tensorlift._storage.local.sink import LocalDestination
from tensorlift._storage.remote.sink import BucketDestination
from tensorlift._storage.resolve import Path, is_url, local_path
from tensorlift._storage.sink import Destination, SequentialFile, Sink
from tensorlift._text import quoted


class Writable(Protocol):
    def write(self, content: bytes, /) -> object: ...


SaveLocation: TypeAlias = Path | Writable


def find_destination(
    location: SaveLocation, stem: str, variant: str | None, store: Any
) -> Destination:
    if isinstance(location, Destination):  # An integration has made its own choice.
        return location
    found: Destination
    if is_url(location) or store is not None:
        if not isinstance(location, str | os.PathLike):
            raise TypeError("with store=, a save goes to a key")
        found = BucketDestination(os.fsdecode(location), store, stem, variant)
    elif isinstance(location, str | os.PathLike):
        if not (path := local_path(location)):
            raise ValueError("cannot save to '': it is not a path")
        naming = None if path.endswith(SUFFIX) else Naming.checked(stem, variant)
        found = LocalDestination(path, naming)
    elif callable(getattr(location, "write", None)):
        found = FileObject(location)
    else:
        kind = type(location).__name__
        raise TypeError(f"a save goes to a path or a writable file object, not {kind}")
    # A folder that already bears the short suffix stays a folder.
    short = found.naming and found.key.endswith(SHORT_SUFFIX) and not str(location).endswith("/")
    if short and not found.is_folder():
        found.naming = None
    if not found.naming and (stem, variant) != ("model", None):
        raise ValueError(f"stem= and variant= name files in a folder, not {quoted(found.name)}")
    return found


class FileObject(Destination, Sink):
    """A caller's file object. It is written with no seek, so an unfinished file is too short."""

    force = True

    def __init__(self, file: Any) -> None:
        name = getattr(file, "name", None)
        self.name = name if isinstance(name, str) else f"<{type(file).__name__}>"
        self.file = file

    def open(self, files: int, durable: bool) -> Sink:
        return self

    def begin(self, number: int, size: int, idle: object = None) -> SequentialFile:
        return self

    def feed(self, part: bytes) -> None:
        while part:
            written = self.file.write(part)
            # A raw file may take a part of it, or nothing. Simple sinks return None for all.
            if written is None and not isinstance(self.file, io.RawIOBase):
                break
            if not written:
                raise BlockingIOError(errno.EAGAIN, "The file object accepts no more bytes")
            part = part[written:]

    def finish(self) -> None:
        if hasattr(self.file, "flush"):
            self.file.flush()

    def commit(self, layouts: Sequence[Layout]) -> None:
        """Its last byte was the commit."""

    def close(self) -> None:
        """The file object stays the caller's to close."""
