"""A conversion into a new local folder, which appears whole or not at all.

1. Take a save's lock in the nearest folder that exists, and sweep up after a killed conversion.
2. Write everything into a hidden folder there.
3. Rename that folder (commit).
"""

import errno
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from tensorlift._os.files import rename
from tensorlift._storage.local.folder import LocalFolder
from tensorlift._storage.local.lock import SaveLock
from tensorlift._storage.local.mount import Mount, probe_mount
from tensorlift._storage.local.sink import saving
from tensorlift._storage.local.sweep import LOCK_SUFFIX, hidden_prefix, sweep, sweep_abandoned


def swept_mount_of(path: str) -> Mount:
    """What the filesystem allows. Also removes what killed saves and conversions left there."""
    with saving(path):
        existing = LocalFolder(path, durable=False).nearest_existing()
        mount = probe_mount(existing, f"{hidden_prefix(path)}-{os.urandom(4).hex()}")
        sweep_abandoned(existing, "", mount)
        return mount


@contextmanager
def building(path: str, mount: Mount) -> Iterator[str | None]:
    """Gives the folder to write to. None where `path` exists, or folders cannot be renamed."""
    missing = LocalFolder(path, durable=False).missing()
    if not missing or not mount.renames or os.pardir in map(os.path.basename, missing):
        yield None
        return
    above = LocalFolder(os.path.dirname(missing[-1]), durable=True)
    prefix = hidden_prefix(os.path.basename(missing[-1]))
    hidden = above.path(f"{prefix}-{os.urandom(4).hex()}")
    lock = SaveLock(above.path(prefix + LOCK_SUFFIX), mount.sequential)
    try:
        with saving(path):
            lock.acquire(path)
            sweep(above, prefix, lock)
            can_commit = not os.path.lexists(missing[-1]) and _make_movable(hidden)
        if not can_commit:
            yield None
            return
        inside = os.path.normpath(os.path.join(hidden, os.path.relpath(missing[0], missing[-1])))
        with _named_as(inside, path):
            yield inside
        with saving(path):
            _commit(hidden, missing, above)
    finally:
        for left in (hidden, f"{hidden}-new"):
            shutil.rmtree(left, ignore_errors=True)
        lock.release(keep_note=os.path.lexists(hidden))


def _make_movable(hidden: str) -> bool:
    """Makes the hidden folder by a rename. False on a mount that renames no folders."""
    os.mkdir(first := f"{hidden}-new")
    with suppress(OSError):
        rename(first, hidden)
    return os.path.isdir(hidden)


def _commit(hidden: str, missing: list[str], above: LocalFolder) -> None:
    """Renames the topmost folder that is still missing. Others may have been made meanwhile."""
    for path in reversed(missing):
        if not os.path.lexists(path):
            rename(os.path.normpath(os.path.join(hidden, os.path.relpath(path, missing[-1]))), path)
            return LocalFolder(os.path.dirname(path), above.durable).sync()
    raise FileExistsError(errno.EEXIST, "Another program has made this folder")


@contextmanager
def _named_as(hidden: str, path: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if isinstance(error.filename, str):
            error.filename = error.filename.replace(hidden, path.rstrip(os.sep))
        raise
