"""`Keeper`: what puts a remote file on this machine's disk while it loads."""

import warnings
from collections.abc import Callable, Iterator

from tensorlift._storage.local.source import LocalSource
from tensorlift._text import printable

# A load of this share of a file counts as a load of all of it. Libraries skip a few tensors.
NEARLY_ALL = 3 / 4
SPARE_BYTES = 1 << 30  # Of a disk, for everything else.

_warned_of: dict[str, OSError] = {}


class Keeper:
    """This one keeps nothing. The download folder and the Hub's cache each have their own."""

    def expect(self, nbytes: int) -> None:
        """As `Source.expect`."""

    def whole_file(self) -> LocalSource | None:
        """The file on the disk, if it is there or the load should wait for that."""
        return None

    def fetch(self, begin: int, end: int) -> Iterator[bytes] | None:
        """None leaves the range to the server."""
        return None

    def remaining(self) -> list[Callable[[], object]]:
        """What is left to do for the whole file to be on the disk. They may run side by side."""
        return []

    def check_unchanged(self) -> None:
        """For the file that `whole_file` gave."""

    def suspect_damage(self) -> None:
        """As `Source.suspect_damage`."""

    def close(self) -> None:
        """Its source is closed."""


def warn_of_streaming(folder: str, error: OSError) -> None:
    """Once for each folder, however many threads meet its fault."""
    if _warned_of.setdefault(folder, error) is error:
        _warned_of[folder] = OSError()  # The error's traceback would keep files open.
        warnings.warn(
            f"{printable(folder)}: downloads cannot be kept here, and are only streamed: "
            f"{printable(error.strerror or type(error).__name__)}.",
            UserWarning,
            stacklevel=1,
        )
