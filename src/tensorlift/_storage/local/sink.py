"""Saving to a local path: writing the files, and choosing how they are committed.

A half-written file never loads: its first eight bytes are written last, or, on a mount that takes
only sequential writes, it is too short. The commit is that of `replacement.py`, `new_folder.py` or
`in_place.py`.
"""

import contextlib
import errno
import os
from collections.abc import Iterator, Sequence
from typing import Any

from tensorlift._format.layout import Layout
from tensorlift._format.names import Naming
from tensorlift._os.files import sync_file, write_all
from tensorlift._os.signals import deferring_signals
from tensorlift._pump import File
from tensorlift._storage.local.folder import Folder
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
        path, names, modes, sequential = ticket
        return _JoinedSink(self.name, Folder(path, durable), names, modes, sequential)

    def _describe(self, files: int, durable: bool) -> LocalSave:
        if self.naming:
            folder, single = Folder(self.name, durable), self.naming.single
            names, existing = self.naming.shards(files), folder.nearest_existing()
        else:
            path, single = os.path.split(self.name)
            names, folder = [single], Folder(path, durable)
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
        return NewFolder(save, Folder(os.path.dirname(missing[-1]), save.folder.durable))
    return Replacement(save)


class _FolderSink(Sink):
    """Writes files under these names, with these modes."""

    def __init__(
        self,
        location: str,
        folder: Folder,
        names: Sequence[str],
        modes: Sequence[int | None],
        sequential: bool,
    ) -> None:
        self._location, self._folder, self._names, self._modes = location, folder, names, modes
        self.seekable = not sequential
        self._files: list[File] = []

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

    def close(self) -> None:
        for file in self._files:
            file.close()

    def _create(self, number: int) -> int:
        with saving(self._location):
            return self._folder.create(self._names[number], self._modes[number])


class LocalSink(_FolderSink):
    """Holds the location's lock from its start until `close`, and clears up for all ranks."""

    _open = False

    def __init__(self, staging: Staging) -> None:
        self._staging, save = staging, staging.save
        super().__init__(save.location, staging.folder, staging.names, [], save.mount.sequential)
        self.staged, self._open = save.mount.renames, True
        try:
            staging.begin()
        except BaseException:
            self.close()
            raise
        self._modes = staging.modes

    def ticket(self) -> Any:
        return self._folder.path(""), self._names, self._modes, not self.seekable

    def check_arrived(self, layouts: Sequence[Layout]) -> None:
        if not all(map(self._folder.status, self._names)):
            raise _system_error(errno.ENOENT, "saving", self._location, _SAME_FOLDER)

    def hand_over(self) -> None:
        self._staging.lock.hand_over()

    def keep_between_calls(self) -> None:
        self._staging.lock.lasting = True

    def commit(self, layouts: Sequence[Layout]) -> None:
        save = self._staging.save
        save.layouts = layouts
        with saving(self._location):
            self._staging.check_staged(self._names)
            # A folder's commit has several steps, so Ctrl-C waits for the last.
            with deferring_signals() if save.naming else contextlib.nullcontext():
                try:
                    self._staging.commit()
                finally:
                    self.close()

    def close(self) -> None:
        try:
            super().close()
        finally:
            self._staging.close()
            self._open = False
            self._staging.save.folder.unmake_if_empty()

    def __del__(self) -> None:
        if self._open and self._staging.lock.held:
            self.close()

    def _create(self, number: int) -> int:
        with saving(self._location):
            self._staging.check_staged([])  # Without the lock, nobody would clear the file away.
        return super()._create(number)


class _JoinedSink(_FolderSink):
    """Removes its own files, since the save may have failed and been cleared up before them."""

    _created: Sequence[str] = ()

    def keep(self) -> None:
        self._created = ()

    def close(self) -> None:
        super().close()
        self._folder.discard(self._created)
        self._created = ()

    def _create(self, number: int) -> int:
        if not os.path.isdir(self._folder.path("")):
            raise _system_error(errno.ENOENT, "saving", self._location, _SAME_FOLDER)
        self._created = [*self._created, self._names[number]]
        return super()._create(number)


class _MountedFile:
    """A `SequentialFile` on a mount that takes no other. It is never touched after its sync."""

    def __init__(self, descriptor: int, location: str, durable: bool) -> None:
        self._descriptor, self._location, self._durable = descriptor, location, durable

    def feed(self, part: bytes) -> None:
        with saving(self._location):
            write_all(self._descriptor, memoryview(part))

    def finish(self) -> None:
        with saving(self._location):
            if self._durable:
                sync_file(self._descriptor)
            self._close()  # This is when a bucket's mount uploads it, or fails to.

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._close()

    def _close(self) -> None:
        descriptor, self._descriptor = self._descriptor, -1
        if descriptor >= 0:
            os.close(descriptor)


@contextlib.contextmanager
def saving(location: str) -> Iterator[None]:
    """The system's errors then name this location. They would name a hidden file, or none."""
    try:
        yield
    except OSError as error:
        if isinstance(error, SafetensorError) or error.errno is None:
            raise
        raise _system_error(error.errno, "saving", location, error.strerror) from None
