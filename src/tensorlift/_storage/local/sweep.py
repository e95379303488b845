"""Removing what a save has made obsolete, or has left behind.

Before a save changes any name, its lock's note lists the old shards and the new ones. A sweep
removes those of them, and those of the save's hidden files, that no index names. That is right at
every point, so the same sweep ends a finished save, ends a failed one, and follows a killed one.
"""

import contextlib
import hashlib
import json
import os
import re
import shutil
from collections.abc import Iterable, Iterator

from tensorlift._format.names import HIDDEN_PREFIX, SUFFIX, single_of_index
from tensorlift._os.paths import folded
from tensorlift._storage.local.folder import REMOVED_SUFFIX, LocalFolder
from tensorlift._storage.local.lock import SaveLock
from tensorlift._storage.local.mount import PROBE_SUFFIX, Mount

LOCK_SUFFIX = ".lock"

_LOCK = re.compile(rf"({re.escape(HIDDEN_PREFIX)}[0-9a-f]{{16}})\.lock")
# Keeps many saves into one huge folder from each listing all of it.
_MOST_NAMES_SEARCHED = 4096


def hidden_prefix(single: str) -> str:
    """What a checkpoint's hidden files start with, from the name that it has as one file."""
    return f"{HIDDEN_PREFIX}{hashlib.sha256(os.fsencode(folded(single))).hexdigest()[:16]}"


def note_files(folder: LocalFolder, lock: SaveLock, files: Iterable[tuple[str, str]]) -> None:
    """`files` pairs each name that may become obsolete with the name that its file has now."""
    noted = [(name, _identity(folder, now)) for name, now in files]
    lock.add_note(json.dumps(noted).encode(), folder.durable)


def sweep(folder: LocalFolder, prefix: str, lock: SaveLock) -> None:
    present = set(folder.names())
    unwanted = {name for name in present if name.startswith(f"{prefix}-")}
    noted = {
        name
        for name, identity in _noted_files(lock.read_note())
        if name in present and name.endswith(SUFFIX) and _identity(folder, name) == identity
    }
    if not unwanted and not noted:
        return
    in_use: set[str] = set()
    for index in present:
        if single := single_of_index(index):
            files = folder.files_of_index(index)
            in_use |= files or set()
            # Beside an index that is damaged or incomplete, they may be all that is left.
            if hidden_prefix(single) == prefix and not (files and all(map(folder.status, files))):
                in_use |= noted
    in_use = set(map(folded, in_use))
    for name in (it for it in unwanted | noted if folded(it) not in in_use):
        try:
            folder.remove(name)
        except IsADirectoryError:  # The hidden folder of a first save.
            shutil.rmtree(folder.path(name))


def sweep_abandoned(folder: LocalFolder, own_prefix: str, mount: Mount) -> None:
    """Follows killed saves to other names in the folder, such as an earlier step's."""
    with contextlib.suppress(OSError):
        for name in folder.names(_MOST_NAMES_SEARCHED):
            if name.startswith(HIDDEN_PREFIX) and name.endswith((PROBE_SUFFIX, REMOVED_SUFFIX)):
                folder.discard([name])  # No lock covers it, and a running save does not miss it.
            elif (found := _LOCK.fullmatch(name)) and found[1] != own_prefix:
                lock = SaveLock(folder.path(name), mount.sequential)
                try:
                    if lock.acquire_if_abandoned():
                        sweep(folder, found[1], lock)
                        lock.release(keep_note=False)
                finally:
                    lock.forget()


def _identity(folder: LocalFolder, name: str) -> list[int] | None:
    """Tells a file from one that someone else has since put under its name."""
    status = folder.status(name)
    return None if status is None else [status.st_ino, status.st_size, status.st_mtime_ns]


def _noted_files(note: bytes) -> Iterator[tuple[str, object]]:
    for line in note.splitlines():
        # A kill can cut a line short, but only before its save has changed anything.
        with contextlib.suppress(ValueError, TypeError, RecursionError):
            yield from [(str(name), identity) for name, identity in json.loads(line)]
