"""The file operations that a save is made of, within one folder."""

import contextlib
import errno
import itertools
import os
import shutil
import stat
from collections.abc import Iterable
from pathlib import PurePath

from tensorlift._format.names import HIDDEN_PREFIX
from tensorlift._os import files, paths
from tensorlift._storage.local.source import LocalTree
from tensorlift.errors import FormatError

REMOVED_SUFFIX = ".removed"

_NO_HARD_LINKS = (errno.EPERM, errno.EACCES, errno.EMLINK, errno.EXDEV, *files.NOT_SUPPORTED)


class LocalFolder:
    def __init__(self, path: str, durable: bool) -> None:
        # Absolute, since a background save outlasts a change of the working folder.
        self._path = paths.absolute(path)
        self.durable = durable
        self._made: list[str] = []

    def path(self, name: str) -> str:
        return os.path.join(self._path, name)

    def names(self, most: int | None = None) -> list[str]:
        with os.scandir(self._path) as entries:
            return [entry.name for entry in itertools.islice(entries, most)]

    def real_path(self) -> str:
        return paths.real_path(self._path)

    def missing(self) -> list[str]:
        """The folders that `make` would make, from this one upwards."""
        path, missing = str(PurePath(self._path)), []
        while True:
            try:
                os.lstat(path)
                break
            except FileNotFoundError:
                if path == os.path.dirname(path):  # A drive or a share that is not there.
                    raise
                missing.append(path)
                path = os.path.dirname(path)
        if not os.path.isdir(path):
            cause = "Not a directory (only a name that ends in .safetensors is saved as one file)"
            raise NotADirectoryError(errno.ENOTDIR, cause)
        return missing

    def nearest_existing(self) -> "LocalFolder":
        missing = self.missing()
        return LocalFolder(os.path.dirname(missing[-1]), self.durable) if missing else self

    def make(self) -> None:
        self._made = self.missing()
        os.makedirs(self._path, exist_ok=True)
        for made in self._made:
            self._sync_folder(os.path.dirname(made))

    def unmake_if_empty(self) -> None:
        with contextlib.suppress(OSError):
            for made in self._made:
                os.rmdir(made)

    def status(self, name: str) -> os.stat_result | None:
        try:
            return os.lstat(self.path(name))
        except FileNotFoundError:
            return None

    def mode_to_keep(self, name: str) -> int | None:
        """Raises for anything that a save must not replace."""
        status = self.status(name)
        if status is None or stat.S_ISLNK(status.st_mode):
            return None
        if stat.S_ISDIR(status.st_mode):
            raise IsADirectoryError(errno.EISDIR, f"{name!r} is a folder")
        if not stat.S_ISREG(status.st_mode):
            cause = f"{name!r} is a special file (to write into one, pass it as an open file)"
            raise FileExistsError(errno.EEXIST, cause)
        return status.st_mode & 0o777

    def create(self, name: str, mode: int | None) -> int:
        return files.create_file(self.path(name), mode)

    def settle(self, descriptor: int) -> None:
        """Raises any write error that is still to come."""
        if self.durable:
            files.sync_file(descriptor)
        os.close(os.dup(descriptor))  # Network filesystems report them on close.

    def write(self, name: str, content: bytes, mode: int | None) -> None:
        with open(self.create(name, mode), "wb") as file:
            file.write(content)
            file.flush()
            self.settle(file.fileno())

    def duplicate(self, name: str, copy: str) -> None:
        try:
            os.link(self.path(name), self.path(copy))
        except OSError as error:
            if error.errno not in _NO_HARD_LINKS:
                raise
            with (
                open(self.path(name), "rb") as source,
                open(self.create(copy, self.mode_to_keep(name)), "wb") as target,
            ):
                shutil.copyfileobj(source, target, 4 << 20)
                target.flush()
                self.settle(target.fileno())

    def rename(self, name: str, to: str) -> None:
        files.replace(self.path(name), self.path(to))

    def displace(self, name: str, to: str) -> None:
        """`rename` to a name that no reader looks for now. A file in use is then no obstacle."""
        files.displace(self.path(name), self.path(to), self._aside())

    def check_removable(self, names: Iterable[str]) -> None:
        for name in names:
            files.check_removable(self.path(name))

    def remove(self, name: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            files.remove(self.path(name), self._aside())

    def discard(self, names: Iterable[str]) -> None:
        """Removes what it can. Some mounts allow no removal at all."""
        for name in names:
            with contextlib.suppress(OSError):
                os.unlink(self.path(name))

    def sync(self) -> None:
        """Makes the changes of names so far reach the disk before any later one."""
        self._sync_folder(self._path)

    def files_of_index(self, name: str) -> set[str] | None:
        """The index's files: none where there is no such index, and None where it is damaged."""
        try:
            return set(map(os.path.normpath, LocalTree().files_of_index(self.path(name))))
        except (FileNotFoundError, IsADirectoryError):
            return set()
        except FormatError:
            return None

    def _aside(self) -> str:
        """Where Windows keeps a removed file for as long as it is open."""
        return self.path(f"{HIDDEN_PREFIX}{os.urandom(8).hex()}{REMOVED_SUFFIX}")

    def _sync_folder(self, path: str) -> None:
        if self.durable:
            files.sync_folder(path)
