"""Opening, locking, renaming and removing files, which a file that is open never hinders."""

import contextlib
import errno
import fcntl
import os
import stat

from tensorlift._os.refusals import NOT_SUPPORTED

_NO_LOCKS = (errno.ENOLCK, *NOT_SUPPORTED)


def absolute(path: str) -> str:
    """Keeps each "..", since a link may stand before it."""
    return path if os.path.isabs(path) else os.path.join(os.getcwd(), path)


def is_ordinary(name: str) -> bool:
    """Whether no part of a relative path has a special meaning that only this system gives it."""
    return True


def open_for_reading(path: str) -> int:
    """Returns a descriptor at once, also for a FIFO, where a plain open waits for a writer."""
    descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY)
    os.set_blocking(descriptor, True)
    return descriptor


def open_folder(path: str) -> int:
    return os.open(path, os.O_RDONLY | os.O_DIRECTORY)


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


def open_files_limit() -> str:
    """How many files a process may have open, in words."""
    return f"{os.sysconf('SC_OPEN_MAX'):,} in all. Raise that with `ulimit -n`"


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


def lock_range(descriptor: int, begin: int, length: int, *, shared: bool = False) -> bool:
    """Never waits. False where another process has part of it, and True where there are no locks.

    It does not keep out this process's other threads, and ends when they close the same file.
    """
    try:
        kind = fcntl.LOCK_SH if shared else fcntl.LOCK_EX
        fcntl.lockf(descriptor, kind | fcntl.LOCK_NB, length, begin)
    except OSError as error:
        if error.errno not in (errno.EACCES, errno.EAGAIN, *_NO_LOCKS):
            raise
        return error.errno in _NO_LOCKS
    return True


def unlock_range(descriptor: int, begin: int, length: int) -> None:
    with contextlib.suppress(OSError):
        fcntl.lockf(descriptor, fcntl.LOCK_UN, length, begin)


def user_id() -> str:
    return str(os.geteuid())


def is_own_folder(path: str) -> bool:
    """Whether it is no link, and no other user can put files into it."""
    status = os.lstat(path)
    is_own = stat.S_ISDIR(status.st_mode) and status.st_uid == os.geteuid()
    return is_own and not status.st_mode & stat.S_IWOTH


def rename(source: str, target: str) -> None:
    """Renames to a name that is free."""
    os.rename(source, target)


def replace(source: str, target: str) -> None:
    """Renames over a file in one step, so that the name never stands for no file."""
    os.replace(source, target)


def displace(source: str, target: str, aside: str) -> None:
    """`replace` for a name that may be absent for a moment. `aside` is as in `remove`."""
    os.replace(source, target)


def remove(path: str, aside: str) -> None:
    """Frees a file's name at once. `aside` is a free name, which only Windows needs for that."""
    try:
        os.unlink(path)
    except PermissionError:  # POSIX's answer for a folder, and that of macOS.
        if os.path.isdir(path) and not os.path.islink(path):
            raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), path) from None
        raise


def check_removable(path: str) -> None:
    """Raises where some program's hold on a file would make `remove` fail. None can here."""
