"""Reading, writing, syncing and mapping open files on macOS, by its fcntl(2) and pread(2)."""

import ctypes
import errno
import fcntl
import os
import struct
import sys
from collections.abc import Sequence
from typing import Any

from tensorlift._os.plain.disk import gather, scatter
from tensorlift._os.plain.disk import temporary_file as temporary_file
from tensorlift._os.posix.libc import last_error, libc, map_copy_on_write
from tensorlift._os.refusals import NO_ROOM, NOT_SUPPORTED

assert sys.platform == "darwin"

IGNORES_CASE = True

_F_PREALLOCATE, _F_ALLOCATEALL, _F_PEOFPOSMODE = 42, 4, 3
_FSTORE = struct.Struct("Iiqqq")  # Flags, what the offset counts from, offset, length, result.
_MAXPATHLEN = 1024

libc.pread.argtypes = [ctypes.c_int, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int64]
libc.pread.restype = ctypes.c_ssize_t


def read_at(descriptor: int, nbytes: int, offset: int) -> bytes:
    return os.pread(descriptor, nbytes, offset)


def read_into_many(descriptor: int, targets: Sequence[memoryview], offset: int) -> int:
    """A Python that was built for a macOS before 11 has no `preadv`, even on a later one."""
    return scatter(_read, descriptor, targets, offset)


def write_from_many(descriptor: int, sources: Sequence[memoryview], offset: int) -> int:
    return gather(os.pwrite, descriptor, sources, offset)


def sync(descriptor: int) -> None:
    """`fsync` leaves the bytes in the drive's cache, but is all that some filesystems have."""
    try:
        fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
    except OSError as error:
        if error.errno not in (errno.ENOTTY, *NOT_SUPPORTED):
            raise
        os.fsync(descriptor)


def reserve(descriptor: int, size: int) -> None:
    """Takes a file's space now, where the filesystem can."""
    request = _FSTORE.pack(_F_ALLOCATEALL, _F_PEOFPOSMODE, 0, size, 0)
    try:
        fcntl.fcntl(descriptor, _F_PREALLOCATE, request)
    except OSError as error:
        if error.errno in NO_ROOM:
            raise


def map_privately(descriptor: int, size: int) -> Any:
    return map_copy_on_write(descriptor, size, 0)


def path_of_descriptor(descriptor: int) -> str:
    """The file's present name. A file that is opened through /dev/fd would share our position."""
    path = fcntl.fcntl(descriptor, fcntl.F_GETPATH, bytes(_MAXPATHLEN))
    return os.fsdecode(path.partition(b"\0")[0])


def real_path(path: str) -> str:
    """`realpath`, with a folder's name in the case that it has on the disk."""
    path = os.path.realpath(path)
    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
    except OSError:
        above, name = os.path.split(path)
        return os.path.join(real_path(above), name) if name else path
    try:
        return path_of_descriptor(descriptor)
    finally:
        os.close(descriptor)


def _read(descriptor: int, target: memoryview, offset: int) -> int:
    """`os.pread` would make new bytes, and so a second copy."""
    buffer = (ctypes.c_char * len(target)).from_buffer(target)
    while (nbytes := int(libc.pread(descriptor, buffer, len(target), offset))) < 0:
        if ctypes.get_errno() != errno.EINTR:
            raise last_error()
    return nbytes
