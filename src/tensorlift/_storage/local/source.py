"""Reading a local filesystem, and files that are already in memory."""

import errno
import os
import stat
from pathlib import Path
from typing import Self

from tensorlift._format.header import IN_MEMORY
from tensorlift._format.names import UNFINISHED_SUFFIXES
from tensorlift._os.files import open_for_reading
from tensorlift._pump import File
from tensorlift._storage.tree import Source, Tree
from tensorlift._text import printable, quoted
from tensorlift.errors import FormatError, TransferError


class LocalSource(Source):
    """Everything is read through one descriptor, so replacing the path cannot mix two files."""

    file: File
    remote = False

    def __init__(self, file: File, size: int, modified_ns: int | None) -> None:
        """`modified_ns` is None for a file in memory."""
        self.name, self.file, self.size, self.modified_ns = file.name, file, size, modified_ns

    @classmethod
    def from_path(cls, path: str) -> Self:
        try:
            descriptor = open_for_reading(path)
        except PermissionError as error:
            advice = "Give this user the right to read the file and to enter its folders"
            raise PermissionError(error.errno, f"{error.strerror}. {advice}", path) from None
        except FileNotFoundError as error:
            raise FileNotFoundError(
                error.errno, _why_absent(path) or error.strerror, path
            ) from None
        try:
            status = os.fstat(descriptor)
            if stat.S_ISDIR(status.st_mode):
                cause = (
                    "Is a folder, not a safetensors file. Pass a file in it, or use tensorlift.load"
                )
                raise IsADirectoryError(errno.EISDIR, cause, path)
            if not stat.S_ISREG(status.st_mode):
                raise FormatError(
                    f"{printable(path)}: this is a pipe or a device, not a regular file. "
                    "Read it, and pass its bytes."
                )
        except BaseException:
            os.close(descriptor)
            raise
        return cls(File.adopt(path, descriptor, status.st_size), status.st_size, status.st_mtime_ns)

    @classmethod
    def from_bytes(cls, content: bytes | bytearray | memoryview) -> Self:
        view = memoryview(content)
        file = File.in_memory(IN_MEMORY, view if view.c_contiguous else bytes(view))
        return cls(file, view.nbytes, None)

    def close(self) -> None:
        self.file.close()

    def read(self, offset: int, length: int) -> bytearray:
        self.file.read_header(offset, content := bytearray(length))
        return content

    def check_unchanged(self) -> None:
        if self.modified_ns is None:
            return
        status = os.fstat(self.file.fileno())
        if (status.st_size, status.st_mtime_ns) != (self.size, self.modified_ns):
            change = f"it had {self.size:,} bytes and has {status.st_size:,}"
            if status.st_size == self.size:
                change = "it has a new modification time"
            raise TransferError(
                f"{printable(self.name)}: the file changed after it was opened ({change}), so "
                "what was read cannot be trusted. Open it again when its writer has finished."
            )


def _why_absent(path: str) -> str | None:
    if os.path.islink(path):
        return (
            f"It is a broken link to {quoted(os.readlink(path))}. If a cache was pruned or copied "
            "without its blobs, download the file again"
        )
    for part in (path + suffix for suffix in UNFINISHED_SUFFIXES):
        if os.path.isfile(part):
            name = quoted(os.path.basename(part))
            return f"No such file, only the unfinished download {name}. Resume it"
    return None


class LocalTree(Tree):
    """Its keys are paths."""

    def name(self, key: str) -> str:
        return key

    def open(self, key: str) -> LocalSource:
        return LocalSource.from_path(key)

    def is_file(self, key: str) -> bool:
        return not os.path.isdir(key)

    def names(self, folder: str) -> list[str] | None:
        return os.listdir(folder or ".") if os.path.isdir(folder or ".") else None

    def folders(self, folder: str) -> list[str]:
        """The subfolders and links to folders, except links that lead back up in a circle."""
        with os.scandir(folder or ".") as entries:
            found = [it for it in entries if os.path.isdir(it)]
        path = Path(folder).absolute()
        above = {
            it for step in (path, *path.parents) for it in (step.resolve(), *step.resolve().parents)
        }
        return [it.name for it in found if not it.is_symlink() or Path(it).resolve() not in above]

    def inside(self, folder: str, name: str) -> str:
        return os.path.join(folder, name)

    def split(self, key: str) -> tuple[str, str]:
        return os.path.split(key)

    def exists(self, key: str) -> bool:
        return os.path.lexists(key)

    def still_holds(self, key: str, source: Source) -> bool:
        assert isinstance(source, LocalSource)
        try:
            return os.path.samestat(os.fstat(source.file.fileno()), os.stat(key))
        except FileNotFoundError:
            return False
