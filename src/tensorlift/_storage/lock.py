"""One save at a time to a checkpoint, among threads and among processes."""

import contextlib
import errno
import fcntl
import functools
import io
import os
import stat
import threading
import time
import weakref
from pathlib import Path

from tensorlift._text import printable
from tensorlift.errors import SafetensorError

_NO_LOCKS = (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP)
_SURELY_DEAD_SECONDS = 24 * 3600

_locks: weakref.WeakKeyDictionary["SaveLock", None] = weakref.WeakKeyDictionary()


def _live_locks() -> list["SaveLock"]:
    references = _locks.keyrefs()  # A copy, since other threads add to it.
    return [lock for reference in references if (lock := reference()) and lock._file]


def _close_in_child() -> None:
    """Or a forked worker that outlives a killed parent would keep the lock."""
    for lock in _live_locks():
        lock.forget()


os.register_at_fork(after_in_child=_close_in_child)


class SaveLock:
    """A lock file that its holder removes. A note in it reaches the next holder after a kill.

    The lock is `flock` on an open file, so it also ends with this object and with the process.
    """

    def __init__(self, path: str) -> None:
        self.inherited = False  # Whether the file was there before.
        self.lasting = False  # Whether it is held between calls, as a Writer's is.
        self._path = path
        self._thread: threading.Thread | None = threading.current_thread()
        self._file: io.FileIO | None = None
        self._locked = False
        _locks[self] = None

    @property
    def held(self) -> bool:
        return self._locked

    def acquire(self, location: str) -> None:
        while not self.held:
            self._open(create=True)
            self._end_own_earlier_hold(location)
            try:
                self._lock(fcntl.LOCK_EX)
            except OSError as error:
                # Some network filesystems have no locks. A lone save is still safe there.
                if error.errno not in _NO_LOCKS:
                    raise
                self._locked = True
        self.add_note(b"", durable=False)

    def acquire_if_abandoned(self) -> bool:
        """For another location's lock. Never waits."""
        with contextlib.suppress(OSError):
            self._open(create=False)
            age = time.time() - os.fstat(self._descriptor).st_mtime
            # Some filesystems keep locks apart for each machine, so only our own kernel's count.
            if self.read_note().endswith(_kernel()) or age > _SURELY_DEAD_SECONDS:
                self._lock(fcntl.LOCK_EX | fcntl.LOCK_NB)
                return self.held
        self.forget()
        return False

    def hand_over(self) -> None:
        """Another thread will release it, so this one may wait for it."""
        self._thread = None

    def read_note(self) -> bytes:
        return os.pread(self._descriptor, os.fstat(self._descriptor).st_size, 0)

    def add_note(self, note: bytes, durable: bool) -> None:
        """Each note ends with the name of this kernel."""
        with open(self._descriptor, "ab", closefd=False) as file:
            file.write(b"\n".join([b"", note, _kernel()]))
        if durable:
            os.fsync(self._descriptor)

    def release(self, *, keep_note: bool) -> None:
        try:
            if self.held and not keep_note:
                with contextlib.suppress(OSError):
                    os.unlink(self._path)
        finally:
            self.forget()

    def forget(self) -> None:
        file, self._file, self._locked = self._file, None, False
        if file:
            file.close()

    @property
    def _descriptor(self) -> int:
        if self._file is None:
            raise OSError(errno.ECANCELED, "A later save in this thread took over")
        return self._file.fileno()

    def _open(self, create: bool) -> None:
        flags = os.O_RDWR | os.O_NOFOLLOW | os.O_NONBLOCK
        while True:
            if create:
                with contextlib.suppress(FileExistsError):
                    self._file = io.FileIO(
                        os.open(self._path, flags | os.O_CREAT | os.O_EXCL, 0o600), "r+"
                    )
                    self._share_like_folder()
                    return
            try:
                self._file = io.FileIO(os.open(self._path, flags), "r+")
                self.inherited = True
                return
            except FileNotFoundError:
                if not create:
                    raise
            except PermissionError:
                raise PermissionError(errno.EACCES, f"Another user holds {self._path!r}") from None

    def _share_like_folder(self) -> None:
        """Whoever may replace the checkpoint must be able to wait for its lock."""
        with contextlib.suppress(OSError):
            mode = os.stat(os.path.dirname(self._path)).st_mode
            os.fchmod(self._descriptor, 0o644 | (0 if mode & stat.S_ISVTX else mode & 0o022))

    def _end_own_earlier_hold(self, location: str) -> None:
        """A thread would wait for itself for ever."""
        for other in _live_locks():
            if other is self or other._thread is not self._thread:
                continue
            if os.path.sameopenfile(other._descriptor, self._descriptor):
                if other.lasting:
                    raise SafetensorError(
                        f"{printable(location)}: this thread has a Writer open on it."
                    )
                # That save was interrupted: by Ctrl-C in its clean-up, or by a handler that saves.
                other.forget()

    def _lock(self, operation: int) -> None:
        fcntl.flock(self._descriptor, operation)
        # The previous holder removes the file, and a lock on a removed file guards nothing.
        with contextlib.suppress(FileNotFoundError):
            if os.path.samestat(os.fstat(self._descriptor), os.lstat(self._path)):
                self._locked = True
                return
        self.forget()


@functools.cache
def _kernel() -> bytes:
    try:
        return b"kernel " + Path("/proc/sys/kernel/random/boot_id").read_bytes().strip()
    except OSError:
        return b"process " + os.urandom(8).hex().encode()
