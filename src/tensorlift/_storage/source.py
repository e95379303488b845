"""One open file, on a filesystem or in memory."""

import errno
import os
import stat
from dataclasses import dataclass, replace
from typing import Self

from tensorlift._format.header import IN_MEMORY
from tensorlift._pump import Failure, File, Stop
from tensorlift._storage.failures import explain
from tensorlift._text import printable
from tensorlift.errors import FormatError, TransferError


@dataclass(frozen=True)
class Source:
    """Everything is read through one descriptor, so replacing the path cannot mix two files."""

    name: str
    size: int
    file: File
    modified_ns: int | None = None  # None in memory.

    @classmethod
    def from_path(cls, path: str) -> Self:
        # Without O_NONBLOCK, opening a FIFO would wait for a writer.
        try:
            descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY)
        except PermissionError as error:
            advice = "Give this user the right to read the file and to enter its folders"
            raise PermissionError(error.errno, f"{error.strerror}. {advice}", path) from None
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
            os.set_blocking(descriptor, True)
        except BaseException:
            os.close(descriptor)
            raise
        return cls(path, status.st_size, File.adopt(descriptor, status.st_size), status.st_mtime_ns)

    @classmethod
    def from_bytes(cls, content: bytes | bytearray | memoryview) -> Self:
        view = memoryview(content)
        return cls(
            IN_MEMORY, view.nbytes, File.in_memory(view if view.c_contiguous else bytes(view))
        )

    may_change = False  # In a way that `version` shows.

    @property
    def version(self) -> str:
        return str(self.size)

    def share(self) -> Self:
        """A second handle, which stays open when this one is closed."""
        return replace(self, file=self.file.share())

    def close(self) -> None:
        self.file.close()

    def read(self, offset: int, length: int) -> bytearray:
        content = bytearray(length)
        try:
            self.file.read_into(offset, content, ())
        except Failure as failure:
            raise explain(Stop(*failure.args), self.name, "load", "its header") from None
        return content

    def check_unchanged(self) -> None:
        """Bytes read from a file that was written to meanwhile may be of two versions."""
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
