"""The exceptions that tensorlift raises."""

import functools
import os
from typing import Any, cast

__all__ = ["ChecksumError", "FormatError", "MismatchError", "SafetensorError", "TransferError"]


class SafetensorError(Exception):
    """The base of every error that tensorlift defines. Using a closed checkpoint raises it."""


class FormatError(SafetensorError):
    """A file or an index is invalid or cut short, or a folder has no checkpoint to choose."""


class ChecksumError(SafetensorError):
    """A checksum is wrong, shards are of different saves, or `verify=True` finds no checksum."""


class MismatchError(SafetensorError):
    """A name, a slice or a dtype is not available, or a tensor does not fit its destination."""


class TransferError(SafetensorError):
    """A file changed after it was opened, a copy failed, or a device is absent or full.

    One that stands for another error is an instance of that type too, so
    `except torch.OutOfMemoryError` and `except OSError` work.
    """


@functools.cache
def _both(ours: type, theirs: type) -> type[Exception]:
    """A class that either `except` catches, for errors that callers know by another type."""
    bases = (theirs,) if issubclass(theirs, ours) else (ours, theirs)

    def reduce(self: Exception) -> tuple[Any, ...]:
        # pickle finds classes by name, and this one has none of its own.
        _, arguments, *state = cast(Any, theirs).__reduce__(self)
        return (_rebuild, (ours, theirs, arguments), *state)

    members = {"__reduce__": reduce, "__module__": __name__}
    return type(theirs.__name__, bases, members)


def _rebuild(ours: type, theirs: type, arguments: Any) -> Exception:
    return _both(ours, theirs)(*arguments)


def _os_error(number: int, cause: str, path: str) -> Exception:
    """A TransferError that is also the OSError subclass of its errno."""
    subclass: type = type(OSError(number, ""))
    return _both(TransferError, subclass)(number, cause, path)


def _system_error(number: int, doing: str, path: str, cause: str | None = None) -> Exception:
    return _os_error(number, f"{cause or os.strerror(number)} while {doing}", path)
