"""One save at a time to a checkpoint, among threads and among processes."""

import contextlib
import errno
import functools
import io
import os
import stat
import threading
import time
import weakref

from tensorlift._os import files
from tensorlift._os.machine import kernel_id
from tensorlift._os.process import after_fork
from tensorlift._storage.local.folder import LocalFolder
from tensorlift._text import printable
from tensorlift.errors import SafetensorError

_SURELY_DEAD_SECONDS = 24 * 3600

_locks: weakref.WeakKeyDictionary["SaveLock", None] = weakref.WeakKeyDictionary()


def _live_locks() -> list["SaveLock"]:
    references = _locks.keyrefs()  # A copy, since other threads add to it.
    return [lock for reference in references if (lock := reference()) and lock._file]


def _close_in_child() -> None:
    """Or a forked worker that outlives a killed parent would keep the lock."""
    for lock in _live_locks():
        lock.forget()


after_fork(_close_in_child)


class SaveLock:
    """A lock file that its holder removes. A note in it reaches the next holder after a kill.

    The lock is on an open file, so it also ends with this object and with the process.
    """

    def __init__(self, path: str, write_once: bool) -> None:
        """With `write_once` the file cannot grow, so notes last only as long as this object."""
        self.inherited = False  # Whether the file was there before.
        self.lasting = False  # Whether it is held between calls, as a Writer's is.
        self._path = path
        self._unwritten_notes = b"" if write_once else None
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
            if files.lock(self._descriptor, wait=True):
                self._hold_if_current()
            else:  # Some network filesystems have no locks. A lone save is still safe there.
                self._locked = True
        self.add_note(b"", durable=False)

    def acquire_if_abandoned(self) -> bool:
        """Takes another location's lock if nobody holds it. Never waits."""
        with contextlib.suppress(OSError):
            self._open(create=False)
            age = time.time() - os.fstat(self._descriptor).st_mtime
            # Some filesystems keep locks apart for each machine, so only our own kernel's count.
            trusted = self.read_note().endswith(_kernel()) or age > _SURELY_DEAD_SECONDS
            if trusted and files.lock(self._descriptor, wait=False):
                self._hold_if_current()
                return self.held
        self.forget()
        return False

    def hand_over(self) -> None:
        """Another thread will release it, so this one may wait for it."""
        self._thread = None

    def read_note(self) -> bytes:
        written = files.read_at(self._descriptor, os.fstat(self._descriptor).st_size, 0)
        return written + (self._unwritten_notes or b"")

    def add_note(self, note: bytes, durable: bool) -> None:
        """Each note ends with the name of this kernel."""
        note = b"\n".join([b"", note, _kernel()])
        if self._unwritten_notes is not None:
            self._unwritten_notes += note
            return
        with open(self._descriptor, "ab", closefd=False) as file:
            file.write(note)
        if durable:
            files.sync_file(self._descriptor)

    def release(self, *, keep_note: bool) -> None:
        try:
            if self.held and not keep_note:
                folder, name = os.path.split(self._path)
                with contextlib.suppress(OSError):
                    LocalFolder(folder, durable=False).remove(name)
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
        writable = self._unwritten_notes is None
        while True:
            made = False
            with contextlib.suppress(FileExistsError):
                if create and writable:
                    self._file = self._open_file(create=True, writable=True)
                    return self._share_like_folder()
                if create:
                    with open(files.create_file(self._path, None), "wb") as file:
                        file.write(_kernel())
                    made = True
            try:
                self._file = self._open_file(create=False, writable=writable)
                self.inherited = not made
                return None
            except FileNotFoundError:
                if not create:
                    raise
            except PermissionError:
                raise PermissionError(errno.EACCES, f"Another user holds {self._path!r}") from None

    def _open_file(self, *, create: bool, writable: bool) -> io.FileIO:
        descriptor = files.open_lock_file(self._path, create=create, writable=writable)
        return io.FileIO(descriptor, "r+" if writable else "r")

    def _share_like_folder(self) -> None:
        """Whoever may replace the checkpoint must be able to wait for its lock."""
        with contextlib.suppress(OSError):
            mode = os.stat(os.path.dirname(self._path)).st_mode
            files.set_mode(self._descriptor, 0o644 | (0 if mode & stat.S_ISVTX else mode & 0o022))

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

    def _hold_if_current(self) -> None:
        # The previous holder removes the file, and a lock on a removed file guards nothing.
        with contextlib.suppress(FileNotFoundError):
            if os.path.samestat(os.fstat(self._descriptor), os.lstat(self._path)):
                self._locked = True
                return
        self.forget()


@functools.cache
def _kernel() -> bytes:
    return (f"kernel {kernel_id()}" if kernel_id() else f"process {os.urandom(8).hex()}").encode()
