"""Saving to a local path: writing the files, and choosing how they are committed.

A half-written file never loads: its first eight bytes are written last, or, on a mount that takes
only sequential writes, it is too short. The commit is that of `replacement.py`, `new_folder.py` or
`in_place.py`.
"""

import contextlib
import os
from collections.abc import Iterator, Sequence

from tensorlift._format.layout import Layout
from tensorlift._format.names import Naming
from tensorlift._os.files import create_file, sync_file, write_all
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
from tensorlift._storage.sink import Content, Destination, Sink
from tensorlift.errors import SafetensorError, _system_error


class LocalDestination(Destination):
    def __init__(self, path: str, naming: Naming | None) -> None:
        self.name, self.naming = path, naming
        self.tree, self.key = LocalTree(), path

    def open(self, layouts: Sequence[Layout], durable: bool) -> "LocalSink":
        with saving(self.name):
            return LocalSink(_choose_staging(self._describe(layouts, durable)))

    def _describe(self, layouts: Sequence[Layout], durable: bool) -> LocalSave:
        if self.naming:
            folder, single = Folder(self.name, durable), self.naming.single
            names, existing = self.naming.shards(len(layouts)), folder.nearest_existing()
        else:
            path, single = os.path.split(self.name)
            names, folder = [single], Folder(path, durable)
            existing = folder
        mount = probe_mount(existing, f"{hidden_prefix(single)}-{os.urandom(4).hex()}")
        by_name = dict(zip(names, layouts, strict=True))
        return LocalSave(self.name, folder, self.naming, single, by_name, mount)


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


class LocalSink(Sink):
    """Holds the location's lock from its start until `close`. Without `commit`, nothing changes."""

    _open = False

    def __init__(self, staging: Staging) -> None:
        self._staging, self._save = staging, staging.save
        self._unwritten: Content | None = None
        self.sequential = self._save.mount.sequential  # Then its files are not made beforehand.
        self.files: list[File] = []
        self._open = True
        try:
            staging.begin()
            if not self.sequential:
                self._create_files()
        except BaseException:
            self.close()
            raise

    @property
    def paths(self) -> list[tuple[str, int | None]]:
        """Of its files, each with its mode, for other processes that write them."""
        staging = self._staging
        return list(zip(map(staging.folder.path, staging.names), staging.modes, strict=True))

    def hand_over(self) -> None:
        self._staging.lock.hand_over()

    def keep_between_calls(self) -> None:
        self._staging.lock.lasting = True

    def write(self, content: Content) -> None:
        if not self.sequential:
            content.write_into(self.files)
        elif self._save.mount.renames:
            self._write_sequentially(content)
        else:
            self._unwritten = content  # Under their final names, writing them is the commit.

    def commit(self) -> None:
        if self._unwritten:
            self._write_sequentially(self._unwritten)
        with saving(self._save.location):
            for file in self.files:
                self._staging.folder.settle(file.fileno())
                file.close()
            self._staging.check_staged()
            # A folder's commit has several steps, so Ctrl-C waits for the last.
            with deferring_signals() if self._save.naming else contextlib.nullcontext():
                try:
                    self._staging.commit()
                finally:
                    self.close()

    def close(self) -> None:
        self._unwritten = None
        try:
            for file in self.files:
                file.close()
        finally:
            self._staging.close()
            self._open = False
            self._save.folder.unmake_if_empty()

    def __del__(self) -> None:
        if self._open and self._staging.lock.held:
            self.close()

    def _create_files(self) -> None:
        for (path, mode), layout in zip(self.paths, self._save.layouts.values(), strict=True):
            file = File.adopt(self._save.location, create_file(path, mode), layout.size)
            self.files.append(file)
            file.reserve()

    def _write_sequentially(self, content: Content) -> None:
        location, durable = self._save.location, self._save.folder.durable
        for number, (path, mode) in enumerate(self.paths):
            with contextlib.closing(SequentialFile(path, mode, location, durable)) as file:
                for part in content.parts(number):
                    file.feed(part)
                file.finish()


class SequentialFile:
    """A new file that is written from front to back, and never touched after its sync."""

    def __init__(self, path: str, mode: int | None, location: str, durable: bool) -> None:
        self._location, self._durable = location, durable
        with saving(location):
            self._descriptor = create_file(path, mode)

    def feed(self, part: bytes | memoryview) -> None:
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
