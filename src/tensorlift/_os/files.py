"""Opening, locking and syncing files."""

import contextlib
import errno
import fcntl
import os
from collections.abc import Sequence

_KERNEL_ENOTSUPP = 524  # It has no name outside the kernel, but Lustre and NFS let it through.
NOT_SUPPORTED = (errno.ENOSYS, errno.EOPNOTSUPP, errno.EINVAL, _KERNEL_ENOTSUPP)
MOST_BUFFERS = 1024  # Of one read or write.
_NO_LOCKS = (errno.ENOLCK, *NOT_SUPPORTED)
# A folder that we may not read, or a filesystem that does not sync folders.
_NO_FOLDER_SYNC = (errno.EACCES, *NOT_SUPPORTED)


def open_for_reading(path: str) -> int:
    """Returns a descriptor at once, also for a FIFO, where a plain open waits for a writer."""
    descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY)
    os.set_blocking(descriptor, True)
    return descriptor


def path_of_descriptor(descriptor: int) -> str:
    """A path to the very file that is open, whatever has since happened to its name."""
    return f"/proc/self/fd/{descriptor}"


def read_at(descriptor: int, nbytes: int, offset: int) -> bytes:
    return os.pread(descriptor, nbytes, offset)


def read_into(descriptor: int, target: memoryview, offset: int) -> int:
    return os.preadv(descriptor, [target], offset)


def read_into_many(descriptor: int, targets: Sequence[memoryview], offset: int) -> int:
    """Returns how many bytes it read, which may be fewer than fit. 0 is the end of the file."""
    return os.preadv(descriptor, targets, offset)


def write_from_many(descriptor: int, sources: Sequence[memoryview], offset: int) -> int:
    """Returns how many bytes it wrote, which may be fewer than all."""
    return os.pwritev(descriptor, sources, offset)


def write_at(descriptor: int, content: memoryview, offset: int) -> None:
    while content:
        written = os.pwrite(descriptor, content, offset)
        content, offset = content[written:], offset + written


def write_all(descriptor: int, content: memoryview) -> None:
    while content:
        content = content[os.write(descriptor, content) :]


def create_file(path: str, mode: int | None) -> int:
    """A new file's descriptor, for writing. With no mode the kernel applies the umask."""
    descriptor = os.open(
        path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666 if mode is None else mode
    )
    if mode is not None:
        set_mode(descriptor, mode)
    return descriptor


def set_mode(descriptor: int, mode: int) -> None:
    with contextlib.suppress(OSError):  # Not every filesystem has modes.
        os.fchmod(descriptor, mode)


def sync_file(descriptor: int) -> None:
    """Makes a file's content durable, where the filesystem can."""
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in NOT_SUPPORTED:
            raise


def sync_folder(path: str) -> None:
    """Makes the changes of names in a folder durable, where the filesystem can."""
    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
    except OSError as error:
        if error.errno not in _NO_FOLDER_SYNC:
            raise


def open_lock_file(path: str, *, create: bool, writable: bool) -> int:
    """Follows no link. With `create`, the file must not exist yet."""
    flags = (os.O_RDWR if writable else os.O_RDONLY) | os.O_NOFOLLOW | os.O_NONBLOCK
    return os.open(path, flags | (os.O_CREAT | os.O_EXCL if create else 0), 0o600)


def lock(descriptor: int, *, wait: bool) -> bool:
    """Takes a lock that ends with the open file. False where the filesystem has no locks."""
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
    except OSError as error:
        if error.errno not in _NO_LOCKS:
            raise
        return False
    return True
