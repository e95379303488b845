"""Replacing a local checkpoint whole or not at all.

New files are written under hidden names, and their first eight bytes last, so a half-written one
never loads. Then one rename or one removal is the commit:

One file      Rename it into place (commit). In a folder, then remove the old index.
Shards        1. If the live index names none of the new shards' names, rename them into place.
                 Otherwise publish an index of the hidden names (commit), and then give each shard
                 its usual name as well.
              2. Publish the index of the usual names (commit, if step 1 was not).
              3. Remove an old single file. That wins over an index, so this is then the commit.

A sweep (see `sweep.py`) then removes what is obsolete.
"""

import contextlib
import errno
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from tensorlift._format.index import encode_index
from tensorlift._format.layout import Layout
from tensorlift._format.names import SUFFIX, Naming
from tensorlift._pump import File
from tensorlift._storage.local.folder import Folder
from tensorlift._storage.local.lock import SaveLock
from tensorlift._storage.local.sweep import (
    LOCK_SUFFIX,
    hidden_prefix,
    note_files,
    sweep,
    sweep_abandoned,
)
from tensorlift._storage.sink import Content, Destination, Sink
from tensorlift.errors import SafetensorError, _system_error


class LocalDestination(Destination):
    def __init__(self, path: str, naming: Naming | None) -> None:
        self.name, self.naming = path, naming

    def open(self, layouts: Sequence[Layout], durable: bool) -> "LocalSink":
        return LocalSink(self, layouts, durable)


class _Staged(NamedTuple):
    hidden: str
    name: str
    layout: Layout
    file: File


class LocalSink(Sink):
    """Holds the location's lock from its start until `close`. Without `commit`, nothing changes."""

    _open = False

    def __init__(
        self, destination: LocalDestination, layouts: Sequence[Layout], durable: bool
    ) -> None:
        self._location, self._naming = destination.name, destination.naming
        if self._naming:
            path, self._single = self._location, self._naming.single
            names = self._naming.shards(len(layouts))
        else:
            path, self._single = os.path.split(self._location)
            names = [self._single]
        self._prefix = hidden_prefix(self._single)
        self._token = f"{self._prefix}-{os.urandom(4).hex()}"
        self._staged: list[_Staged] = []
        self._old_shards: set[str] = set()
        with self._errors():
            self._folder = Folder(path, durable)
            self._lock = SaveLock(self._folder.path(self._prefix + LOCK_SUFFIX))
            self._open = True
            try:
                self._begin(dict(zip(names, layouts, strict=True)))
            except BaseException:
                self.close()
                raise

    @property
    def paths(self) -> list[str]:
        """Of its files, for other processes that write them."""
        return [self._folder.path(staged.hidden) for staged in self._staged]

    def hand_over(self) -> None:
        self._lock.hand_over()

    def keep_between_calls(self) -> None:
        self._lock.lasting = True

    def write(self, content: Content) -> None:
        content.write_into(self.files)

    def commit(self) -> None:
        with self._errors():
            for staged in self._staged:
                self._folder.settle(staged.file.fileno())
            self._check_staged()
            if self._naming:
                files = [(name, name) for name in sorted(self._old_shards)]
                files += [(staged.name, staged.hidden) for staged in self._staged]
                note_files(self._folder, self._lock, [f for f in files if f[0] != self._single])
            if self._naming and len(self._staged) > 1:
                self._commit_shards(self._naming.index)
            else:
                self._commit_file(self._naming.index if self._naming else None)

    def close(self) -> None:
        swept = False
        try:
            for staged in self._staged:
                staged.file.close()
            # The save's outcome stands either way, and the next save sweeps again.
            with contextlib.suppress(OSError):
                if self._lock.held and self._naming:
                    sweep(self._folder, self._prefix, self._lock)
                elif self._lock.held:
                    self._folder.remove(self._hidden_name(1))
                swept = True
        finally:
            self._lock.release(keep_note=not swept)
            self._open = False
            self._folder.unmake_if_empty()

    def __del__(self) -> None:
        if self._open and self._lock.held:
            self.close()

    def _begin(self, layouts: Mapping[str, Layout]) -> None:
        if self._naming:
            self._folder.make()
        sweep_abandoned(self._folder, self._prefix)
        self._lock.acquire(self._location)
        if self._naming or self._lock.inherited:
            sweep(self._folder, self._prefix, self._lock)

        others = []
        if self._naming:
            self._old_shards = self._folder.files_of_index(self._naming.index) or set()
            others = [self._single, *sorted(self._old_shards), self._naming.index]
        modes = {name: self._folder.mode_to_keep(name) for name in [*layouts, *others]}
        # A file with a new name is as private as the checkpoint that it replaces.
        usual = next((mode for mode in modes.values() if mode is not None), None)
        self._modes = {name: usual if mode is None else mode for name, mode in modes.items()}

        for number, (name, layout) in enumerate(layouts.items(), 1):
            hidden = self._hidden_name(number)
            file = File.adopt(
                self._location, self._folder.create(hidden, self._modes[name]), layout.size
            )
            self._staged.append(_Staged(hidden, name, layout, file))
            file.reserve()
        self.files = [staged.file for staged in self._staged]

    def _hidden_name(self, number: int) -> str:
        return f"{self._token}-{number:05}{SUFFIX}"

    def _commit_file(self, index: str | None) -> None:
        if index and self._single in self._old_shards:
            # It must not come to describe the new file.
            self._folder.remove(index)
            self._folder.sync()
        self._folder.rename(self._staged[0].hidden, self._single)
        self._folder.sync()
        if index:
            self._folder.remove(index)
            self._folder.sync()

    def _commit_shards(self, index: str) -> None:
        in_the_way = any(staged.name in self._old_shards for staged in self._staged)
        if in_the_way:
            self._publish_index(index, [staged.hidden for staged in self._staged])
        for hidden, name, *_ in self._staged:
            if in_the_way:
                self._folder.duplicate(hidden, hidden := f"{hidden}.copy")
            self._folder.rename(hidden, name)
        self._publish_index(index, [staged.name for staged in self._staged])
        self._folder.remove(self._single)
        self._folder.sync()

    def _publish_index(self, index: str, names: list[str]) -> None:
        shards = {name: s.layout.entries for name, s in zip(names, self._staged, strict=True)}
        hidden = f"{self._token}.index"
        self._folder.write(hidden, encode_index(shards), self._modes[index])
        self._folder.sync()
        self._folder.rename(hidden, index)
        self._folder.sync()

    def _check_staged(self) -> None:
        """Where locks do not work, another save may have taken them for leftovers."""
        for staged in self._staged:
            if not self._lock.held or self._folder.status(staged.hidden) is None:
                raise OSError(errno.ECANCELED, "Another save to the same place took over")

    @contextlib.contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if isinstance(error, SafetensorError) or error.errno is None:
                raise
            raise _system_error(error.errno, "saving", self._location, error.strerror) from None
