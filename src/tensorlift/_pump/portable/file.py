"""`Handle`, which has the methods of the native module's `File`."""

from typing import Any, Self

from tensorlift._os import libc
from tensorlift._pump.compiled import Failure
from tensorlift._pump.portable.content import FileContent, InMemory, OnDisk
from tensorlift._pump.portable.memory import address_of
from tensorlift._pump.portable.pattern import Grid
from tensorlift._pump.table import Pattern

_WARMING_BYTES = 4 << 20


class Handle:
    def __init__(self, content: FileContent) -> None:
        self._content: FileContent | None = content

    @classmethod
    def adopt(cls, descriptor: int, size: int) -> Self:
        return cls(OnDisk(descriptor, size))

    @classmethod
    def in_memory(cls, content: Any, begin: int) -> Self:
        view = memoryview(content)
        return cls(InMemory(address_of(view), view.nbytes, begin, view))

    @classmethod
    def at_address(cls, address: int, size: int) -> Self:
        return cls(InMemory(address, size, 0, None))

    @property
    def content(self) -> FileContent:
        if (content := self._content) is None:
            raise ValueError("the file is closed")
        return content

    def fileno(self) -> int:
        return self.content.descriptor

    def reserve(self) -> None:
        try:
            libc.reserve(self.fileno(), self.content.size)
        except OSError as error:
            raise Failure("system", "fallocate", error.errno, 0, 0) from None

    def read_into(self, offset: int, target: Any, pattern: Pattern) -> None:
        try:
            return _read(self.content, offset, memoryview(target), pattern)
        except Failure as failure:
            facts = failure.args
        raise Failure(*facts)  # The first one's traceback would keep the file open.

    def map_privately(self) -> Any:
        import numpy as np

        try:
            return np.frombuffer(libc.map_privately(self.fileno(), self.content.size), np.uint8)
        except OSError as error:
            raise Failure("system", "mmap", error.errno, 0, 0) from None

    def cached_share(self) -> float | None:
        return 1.0 if self.fileno() < 0 else None

    def read_into_cache(self, offset: int, length: int) -> None:
        unused = memoryview(bytearray(min(length, _WARMING_BYTES)))
        for at in range(0, length, _WARMING_BYTES):
            self.read_into(offset + at, unused[: length - at], ())

    def can_bypass_cache(self) -> bool:
        return False

    def close(self) -> None:
        self._content = None


def _read(content: FileContent, offset: int, target: memoryview, pattern: Pattern) -> None:
    if target.readonly:
        raise BufferError("the target of a read is not writable")
    grid = Grid(pattern) if pattern else None
    if grid:
        grid.check(content, offset, target.nbytes)
    else:
        content.check_range(offset, target.nbytes)
    if target.nbytes and grid:
        grid.gather(content, offset, grid.first, address_of(target), target.nbytes)
    elif target.nbytes:
        content.copy(offset, [(address_of(target), target.nbytes)])
