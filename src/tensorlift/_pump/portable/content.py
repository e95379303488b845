"""A file's bytes, behind a descriptor or in memory, and copies between them and addresses."""

import ctypes
import errno
import os
import sys
from collections.abc import Sequence
from functools import partial
from operator import attrgetter
from typing import Any, TypeAlias

from tensorlift._os import files
from tensorlift._pump.compiled import Failure
from tensorlift._pump.failures import misuse
from tensorlift._pump.portable.memory import view_at

HostRange: TypeAlias = tuple[int, int]  # An address in host memory, and a length that is not 0.


class FileContent:
    """A job holds this, so a descriptor's number is never reused while a thread still reads it."""

    descriptor = -1
    writable = True

    def __init__(self, begin: int, size: int) -> None:
        self.begin, self.size = begin, size

    def check_range(self, offset: int, nbytes: int) -> None:
        if offset < self.begin or offset + nbytes > self.size:
            raise misuse("a copy reaches past the end of its file")

    def copy(self, offset: int, places: Sequence[HostRange], writing: bool = False) -> None:
        """Between one stretch of the file and these places in order. It copies all, or raises."""
        raise NotImplementedError


class OnDisk(FileContent):
    def __init__(self, descriptor: int, size: int) -> None:
        """Takes over the descriptor."""
        super().__init__(0, size)
        self.descriptor = descriptor
        self._close = partial(os.close, descriptor)

    # This runs no Python code, in which a Ctrl-C would be swallowed and the file left open.
    __del__ = property(attrgetter("_close"))

    def copy(self, offset: int, places: Sequence[HostRange], writing: bool = False) -> None:
        call, name = (files.write_from_many, "write") if writing else (files.read_into_many, "read")
        views, first = [view_at(*place) for place in places], 0
        end = offset + sum(map(len, views))
        while offset < end:
            try:
                moved = call(self.descriptor, views[first : first + files.MOST_BUFFERS], offset)
            except OSError as error:
                raise Failure("system", name, error.errno, 0, offset) from None
            if not moved:
                raise Failure("system" if writing else "end_of_file", name, errno.EIO, 0, offset)
            offset += moved
            if offset == end:
                return
            while moved >= len(views[first]):
                moved -= len(views[first])
                first += 1
            if moved:
                views[first] = views[first][moved:]


class InMemory(FileContent):
    def __init__(self, address: int, nbytes: int, begin: int, held: memoryview | None) -> None:
        """The memory has the file's bytes from `begin` on. `held` keeps it from being freed."""
        super().__init__(begin, begin + nbytes)
        self._origin, self._held = address - begin, held
        self.writable = held is None or not held.readonly

    def copy(self, offset: int, places: Sequence[HostRange], writing: bool = False) -> None:
        inside = self._origin + offset
        for address, nbytes in places:
            target, source = (inside, address) if writing else (address, inside)
            ctypes.memmove(target, source, nbytes)  # Unlike a slice's copy, it lets threads run.
            inside += nbytes


class BehindNativeHandle(FileContent):
    """For reads of a file that the native module opened. It checks the ranges itself."""

    writable = False

    def __init__(self, handle: Any) -> None:
        super().__init__(0, sys.maxsize)
        self._handle = handle

    def copy(self, offset: int, places: Sequence[HostRange], writing: bool = False) -> None:
        for address, nbytes in places:
            self._handle.read_into(offset, view_at(address, nbytes), ())
            offset += nbytes
