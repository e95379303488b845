"""What every local save has: a lock, and the names that its files bear until the commit."""

import contextlib
import errno
import os
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

from tensorlift._format.index import encode_index
from tensorlift._format.layout import Layout
from tensorlift._format.names import SUFFIX, Naming
from tensorlift._storage.local.folder import LocalFolder
from tensorlift._storage.local.lock import SaveLock
from tensorlift._storage.local.mount import Mount
from tensorlift._storage.local.sweep import LOCK_SUFFIX, hidden_prefix, sweep, sweep_abandoned


@dataclass
class LocalSave:
    location: str  # For messages.
    folder: LocalFolder
    naming: Naming | None  # None where the save is one file.
    single: str  # What the checkpoint is called as one file.
    final_names: Sequence[str]
    mount: Mount
    layouts: Sequence[Layout] = ()  # Of the files as they were written. Known at the commit.

    @property
    def index(self) -> str | None:
        """The index's name, or None where the save writes none."""
        return self.naming.index if self.naming and len(self.final_names) > 1 else None

    def encoded_index(self, names: Sequence[str]) -> bytes:
        layouts = zip(names, self.layouts, strict=True)
        return encode_index({name: layout.entries for name, layout in layouts})


class Staging(ABC):
    """Hidden names in `folder`. Saves with the same `key` take turns. A subclass commits them."""

    def __init__(self, save: LocalSave, folder: LocalFolder, key: str) -> None:
        self.save, self.folder = save, folder
        self.prefix = hidden_prefix(key)
        self.token = f"{self.prefix}-{os.urandom(4).hex()}"
        self.lock = SaveLock(folder.path(self.prefix + LOCK_SUFFIX), save.mount.sequential)
        self.names = [f"{self.token}-{n + 1:05}{SUFFIX}" for n in range(len(save.final_names))]
        self.modes: list[int | None] = [None] * len(self.names)

    def begin(self) -> None:
        """Waits for its turn, and clears up after killed saves."""
        sweep_abandoned(self.folder, self.prefix, self.save.mount)
        self.lock.acquire(self.save.location)
        if self.lock.inherited:
            sweep(self.folder, self.prefix, self.lock)

    @abstractmethod
    def commit(self) -> None:
        """Makes the written files the checkpoint that readers find."""

    def check_staged(self) -> None:
        """Where locks do not work, another save may have taken the files for leftovers."""
        if not self.lock.held or not all(map(self.folder.status, self.names)):
            raise OSError(errno.ECANCELED, "Another save to the same place took over")

    def close(self) -> None:
        cleared = False
        try:
            # The save's outcome stands either way, and the next save sweeps again.
            with contextlib.suppress(OSError):
                if self.lock.held:
                    self._clear_up()
                cleared = True
        finally:
            self.lock.release(keep_note=not cleared)

    def _clear_up(self) -> None:
        for name in self.names:
            self.folder.remove(name)
