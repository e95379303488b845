"""Local files that stand for remote ones, for libraries that find their weights by path.

A placeholder holds only its file's header. Whoever reads headers by hand gets the right one, and
any other reader finds the file cut short. Only this process's own table makes a file a placeholder,
so no file that was downloaded can send a load to a URL.
"""

import os
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeAlias

from tensorlift._storage.tree import Shard

Opener: TypeAlias = Callable[[], Shard]

_openers: dict[str, Opener] = {}


def add_placeholder(path: str, opener: Opener) -> None:
    _openers[os.path.abspath(path)] = opener


def remove_placeholder(path: str) -> None:
    _openers.pop(os.path.abspath(path), None)


def opener_of(path: Any) -> Opener | None:
    """None for anything but the path of a placeholder."""
    if _openers and isinstance(path, str | os.PathLike):
        with suppress(OSError):  # The working folder may be gone.
            return _openers.get(os.path.abspath(path))
    return None


def is_placeholder(path: Any) -> bool:
    return opener_of(path) is not None
