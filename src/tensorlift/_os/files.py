"""Opening, locking and syncing files."""

import contextlib
import errno
import fcntl
import os

_NO_LOCKS = (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP)
# A folder that we may not read, or a filesystem that does not sync folders.
_NO_FOLDER_SYNC = (errno.EACCES, errno.EINVAL, errno.EOPNOTSUPP)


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


def write_at(descriptor: int, content: memoryview, offset: int) -> None:
    while content:
        written = os.pwrite(descriptor, content, offset)
        content, offset = content[written:], offset + written


def set_mode(descriptor: int, mode: int) -> None:
    with contextlib.suppress(OSError):  # Not every filesystem has modes.
        os.fchmod(descriptor, mode)


def sync_file(descriptor: int) -> None:
    os.fsync(descriptor)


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


def open_lock_file(path: str, *, create: bool) -> int:
    """Follows no link. With `create`, the file must not exist yet."""
    flags = os.O_RDWR | os.O_NOFOLLOW | os.O_NONBLOCK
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
