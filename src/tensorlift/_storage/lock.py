"""One save at a time to a checkpoint, among threads and among processes."""

import contextlib
import errno
import fcntl
import os
import threading

from tensorlift._text import printable
from tensorlift.errors import SafetensorError

_Key = tuple[int, int, str]

# POSIX locks are used because a forked child does not inherit them. They do not keep the threads
# of one process apart, which this table does.
_holders: dict[_Key, threading.Thread | None] = {}
_released = threading.Condition()


def _forget_parents_locks() -> None:
    global _released
    _holders.clear()
    _released = threading.Condition()


os.register_at_fork(after_in_child=_forget_parents_locks)


class SaveLock:
    """A lock file that its holder removes. A note in it reaches the next holder after a kill."""

    def __init__(self, path: str, location: str) -> None:
        """Waits for the lock."""
        self._path = path
        folder = os.stat(os.path.dirname(path))
        self._key = (folder.st_dev, folder.st_ino, os.path.basename(path))
        with _released:
            if _holders.get(self._key) is threading.current_thread():
                raise SafetensorError(
                    f"{printable(location)}: this thread has a Writer open on it."
                )
            _released.wait_for(lambda: self._key not in _holders)
            _holders[self._key] = threading.current_thread()
        try:
            self._descriptor, self.inherited = _lock_file(path)
        except BaseException:
            self._leave_table()
            raise

    def hand_over(self) -> None:
        """Another thread will release it, so this one may wait for it."""
        _holders[self._key] = None

    def read_note(self) -> bytes:
        return os.pread(self._descriptor, os.fstat(self._descriptor).st_size, 0)

    def add_note(self, note: bytes, durable: bool) -> None:
        with open(self._descriptor, "ab", closefd=False) as file:
            file.write(note)
        if durable:
            os.fsync(self._descriptor)

    def release(self, *, keep_note: bool) -> None:
        try:
            if not keep_note:
                with contextlib.suppress(OSError):
                    os.unlink(self._path)
            os.close(self._descriptor)
        finally:
            self._leave_table()

    def _leave_table(self) -> None:
        with _released:
            del _holders[self._key]
            _released.notify_all()


def _lock_file(path: str) -> tuple[int, bool]:
    """The descriptor, and whether the file was there before."""
    flags = os.O_RDWR | os.O_NOFOLLOW | os.O_NONBLOCK
    while True:
        try:
            descriptor, inherited = os.open(path, flags | os.O_CREAT | os.O_EXCL, 0o666), False
        except FileExistsError:
            try:
                descriptor, inherited = os.open(path, flags), True
            except FileNotFoundError:
                continue
        try:
            _wait_for_lock(descriptor)
            # The previous holder removes the file, and a lock on a removed file guards nothing.
            with contextlib.suppress(FileNotFoundError):
                if os.path.samestat(os.fstat(descriptor), os.lstat(path)):
                    return descriptor, inherited
        except BaseException:
            os.close(descriptor)
            raise
        os.close(descriptor)


def _wait_for_lock(descriptor: int) -> None:
    try:
        fcntl.lockf(descriptor, fcntl.LOCK_EX)
    except OSError as error:
        # Some network filesystems have no locks. A lone save is still safe there.
        if error.errno not in (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP):
            raise
