"""Saving to a local path: writing the files, and choosing how they are committed.

A half-written file never loads: its first eight bytes are written last, or, on a mount that takes
only sequential writes, it is too short. The commit is that of `replacement.py`, `new_folder.py` or
`in_place.py`.
"""

import contextlib
import errno
import io
import os
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from tensorlift._format.layout import Layout
from tensorlift._format.names import Naming
from tensorlift._os.files import sync_file, write_all
from tensorlift._os.signals import deferring_signals
from tensorlift._pump import File
from tensorlift._storage.local.folder import LocalFolder
from tensorlift._storage.local.in_place import InPlace
from tensorlift._storage.local.mount import probe_mount
from tensorlift._storage.local.new_folder import NewFolder, wait_for_first_saves
from tensorlift._storage.local.replacement import Replacement
from tensorlift._storage.local.source import LocalTree
from tensorlift._storage.local.staging import LocalSave, Staging
from tensorlift._storage.local.sweep import hidden_prefix
from tensorlift._storage.sink import Destination, SequentialFile, Sink
from tensorlift.errors import SafetensorError, _system_error

_SAME_FOLDER = "Every rank must see the same folder"


class LocalDestination(Destination):
    def __init__(self, path: str, naming: Naming | None) -> None:
        self.name, self.naming = path, naming
        self.tree, self.key = LocalTree(), path

    def is_folder(self) -> bool:
        return os.path.isdir(self.key)

    def open(self, files: int, durable: bool) -> Sink:
        with saving(self.name):
            return LocalSink(_choose_staging(self._describe(files, durable)))

    def join(self, ticket: Any, durable: bool) -> Sink:
        return _FolderSink(self.name, _Ticket(*ticket), durable)

    def _describe(self, files: int, durable: bool) -> LocalSave:
        if self.naming:
            folder, single = LocalFolder(self.name, durable), self.naming.single
            names, existing = self.naming.shards(files), folder.nearest_existing()
        else:
            path, single = os.path.split(self.name)
            names, folder = [single], LocalFolder(path, durable)
            existing = folder
        mount = probe_mount(existing, f"{hidden_prefix(single)}-{os.urandom(4).hex()}")
        return LocalSave(self.name, folder, self.naming, single, names, mount)


def _choose_staging(save: LocalSave) -> Staging:
    if not save.mount.renames:
        return InPlace(save)
    if not save.naming:
        return Replacement(save)
    wait_for_first_saves(save)
    missing = save.folder.missing()
    if any(os.path.basename(path) == os.pardir for path in missing):
        save.folder.make()  # Such a path leads nowhere until its folders exist.
    elif missing:
        return NewFolder(save, LocalFolder(os.path.dirname(missing[-1]), save.folder.durable))
    return Replacement(save)


class _Ticket(NamedTuple):
    """Where the files of a save are written."""

    folder: str
    names: Sequence[str]
    modes: Sequence[int | None]
    sequential: bool


class _FolderSink(Sink):
    """Removes its own files on failure, since the save may have been cleared up before them."""

    def __init__(self, location: str, ticket: _Ticket, durable: bool) -> None:
        self._location, self._ticket = location, ticket
        self._folder, self.seekable = LocalFolder(ticket.folder, durable), not ticket.sequential
        self._files: list[File] = []
        self._to_remove: list[str] = []

    def create(self, number: int, size: int) -> File:
        self._files.append(file := File.adopt(self._location, self._create(number), size))
        file.reserve()
        return file

    def begin(self, number: int, size: int, idle: object = None) -> SequentialFile:
        return _MountedFile(self._create(number), self._location, self._folder.durable)

    def flush(self) -> None:
        with saving(self._location):
            for file in self._files:
                self._folder.settle(file.fileno())
                file.close()  # A network filesystem shows the bytes to others from then on.

    def keep(self) -> None:
        self._to_remove.clear()

    def close(self) -> None:
        for file in self._files:
            file.close()
        self._folder.discard(self._to_remove)

    def _create(self, number: int) -> int:
        if not os.path.isdir(self._ticket.folder):
            raise _system_error(errno.ENOENT, "saving", self._location, _SAME_FOLDER)
        with saving(self._location):
            descriptor = self._folder.create(self._ticket.names[number], self._ticket.modes[number])
        self._to_remove.append(self._ticket.names[number])
        return descriptor


class LocalSink(_FolderSink):
    """Holds the location's lock from its start until `close`, and clears up for all ranks."""

    _open = False

    def __init__(self, staging: Staging) -> None:
        self._staging, save = staging, staging.save
        ticket = _Ticket(staging.folder.path(""), staging.names, [], save.mount.sequential)
        super().__init__(save.location, ticket, save.folder.durable)
        self.staged, self._open = save.mount.renames, True
        try:
            staging.begin()
        except BaseException:
            self.close()
            raise
        self._ticket = ticket._replace(modes=staging.modes)

    def ticket(self) -> Any:
        return self._ticket

    def check_arrived(self, layouts: Sequence[Layout]) -> None:
        if not all(map(self._folder.status, self._ticket.names)):
            raise _system_error(errno.ENOENT, "saving", self._location, _SAME_FOLDER)

    def hand_over(self) -> None:
        self._staging.lock.hand_over()

    def keep_between_calls(self) -> None:
        self._staging.lock.lasting = True

    def commit(self, layouts: Sequence[Layout]) -> None:
        save = self._staging.save
        save.layouts = layouts
        with saving(self._location):
            self._staging.check_staged()
            # A folder's commit has several steps, so Ctrl-C waits for the last.
            with deferring_signals() if save.naming else contextlib.nullcontext():
                try:
                    self._staging.commit()
                finally:
                    self.close()

    def close(self) -> None:
        if not self.staged:  # A save that has taken over uses the same names.
            self.keep()
        try:
            super().close()
        finally:
            self._staging.close()
            self._open = False
            self._staging.save.folder.unmake_if_empty()

    def __del__(self) -> None:
        if self._open and self._staging.lock.held:
            self.close()


class _MountedFile:
    """A `SequentialFile` on a mount that takes no other. It is never touched after its sync."""

    def __init__(self, descriptor: int, location: str, durable: bool) -> None:
        self._file, self._location, self._durable = io.FileIO(descriptor, "w"), location, durable

    def feed(self, part: bytes) -> None:
        with saving(self._location):
            write_all(self._file.fileno(), memoryview(part))

    def finish(self) -> None:
        with saving(self._location):
            if self._durable:
                sync_file(self._file.fileno())
            self._file.close()  # This is when a bucket's mount uploads it, or fails to.

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._file.close()


@contextlib.contextmanager
def saving(location: str) -> Iterator[None]:
    """The system's errors then name this location. They would name a hidden file, or none."""
    try:
        yield
    except OSError as error:
        if isinstance(error, SafetensorError) or error.errno is None:
            raise
        raise _system_error(error.errno, "saving", location, error.strerror) from None
