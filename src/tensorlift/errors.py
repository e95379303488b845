"""The exceptions that tensorlift raises."""

import functools
import os
from typing import Any, cast

__all__ = ["ChecksumError", "FormatError", "MismatchError", "SafetensorError", "TransferError"]


class SafetensorError(Exception):
    """The base of every error that tensorlift defines."""


class FormatError(SafetensorError):
    """A file, an index or a folder is not a valid checkpoint."""


class ChecksumError(SafetensorError):
    """A tensor's checksum is wrong or absent."""


class MismatchError(SafetensorError):
    """The checkpoint does not hold what the call asks for."""


class TransferError(SafetensorError):
    """Bytes could not be moved between a file and a device."""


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
