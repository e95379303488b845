"""Finding out what a filesystem allows. Many that stand for a bucket write only front to back."""

import contextlib
import errno
import os
from typing import NamedTuple

from tensorlift._os.files import NOT_SUPPORTED, rename, write_at
from tensorlift._storage.local.folder import LocalFolder

PROBE_SUFFIX = ".probe"

_BEYOND_A_PAGE = 64 << 10  # The kernel may merge the writes within one.


class Mount(NamedTuple):
    sequential: bool  # A file is written once, from front to back. Always so without `renames`.
    renames: bool


def probe_mount(folder: LocalFolder, start: str) -> Mount:
    """Tries it on a file of its own, since a refused write can spoil the whole file."""
    written, empty, renamed = (f"{start}-{number}{PROBE_SUFFIX}" for number in range(3))
    try:
        if _writes_anywhere(folder, written) and _renames(folder, written, renamed):
            folder.discard([renamed])
            return Mount(sequential=False, renames=True)
        os.close(folder.create(empty, None))
        mount = Mount(sequential=True, renames=_renames(folder, empty, renamed))
    except BaseException:
        folder.discard([written, empty, renamed])
        raise
    folder.discard([written, empty, renamed])
    return mount


def _writes_anywhere(folder: LocalFolder, name: str) -> bool:
    descriptor = folder.create(name, None)
    try:
        try:
            for offset in (_BEYOND_A_PAGE, 0):
                write_at(descriptor, memoryview(b"\0"), offset)
        finally:
            os.close(descriptor)  # Some mounts refuse only now.
    except OSError as error:
        # Mounts differ in their errno. If it is a real fault, the save meets it again.
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise
        return False
    return True


def _renames(folder: LocalFolder, name: str, to: str) -> bool:
    try:
        with contextlib.suppress(FileNotFoundError):  # Another save has swept it.
            rename(folder.path(name), folder.path(to))
    except OSError as error:
        if error.errno not in (*NOT_SUPPORTED, errno.EPERM, errno.EXDEV):
            raise
        return False
    return True
