"""The download folder: which it is, and making room in it.

The files are in a subfolder for each user, which nobody else can enter. Its lock is held while a
download is opened, made or removed, and a download that any process has open is never removed.
"""

import errno
import os
import re
import shutil
import threading
import time
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple, Self

from tensorlift._os import files
from tensorlift._os.paths import real_path
from tensorlift._pump import IO
from tensorlift._storage.downloads.download import (
    IN_USE,
    JOURNAL,
    PART,
    SUFFIXES,
    WHOLE,
    Download,
    open_privately,
)
from tensorlift._storage.remote.keeper import SPARE_BYTES, warn_of_streaming
from tensorlift._text import byte_count, quoted

_NAME = re.compile(r"([0-9a-f]{32}-([0-9]+))\.[a-z]+")  # A key, the file's size, and a suffix.
_PATIENCE_SECONDS = 30
_POLL_SECONDS = 0.002

_lock = threading.Lock()
_open: weakref.WeakValueDictionary[str, Download] = weakref.WeakValueDictionary()


class _KeptFile(NamedTuple):
    used_ns: int
    path: str
    size: int  # Once it is whole.
    on_disk: int
    in_use: bool


class DownloadFolder:
    def __init__(self, given: str | os.PathLike[str], limit_bytes: int | None) -> None:
        self._given, self._limit_bytes = os.path.expanduser(os.fsdecode(given)), limit_bytes
        self._path = os.path.join(real_path(self._given), f"tensorlift-{files.user_id()}")

    @classmethod
    def at(cls, given: str | os.PathLike[str], io: IO) -> Self:
        limit = io.download_limit_bytes
        text = os.environ.get("TENSORLIFT_DOWNLOAD_LIMIT")
        if limit is None and text and not (limit := byte_count(text)):
            raise ValueError(
                f"TENSORLIFT_DOWNLOAD_LIMIT takes a size such as 200GB, not {quoted(text)}"
            )
        return cls(given, limit)

    def find(self, key: str, size: int) -> Download | None:
        """A download that has been begun."""
        path = os.path.join(self._path, f"{key}-{size}")
        with suppress(OSError):
            if _exists(path):
                with self._locked():
                    return self._opened(path, size)
        return None

    def begin(self, key: str, size: int, *, may_remove: bool) -> Download | None:
        """The same, or a new one. None where that cannot be, with a warning if `may_remove`."""
        path = os.path.join(self._path, f"{key}-{size}")
        try:
            os.makedirs(self._path, 0o700, exist_ok=True)
            with self._locked():
                if not os.path.exists(path + WHOLE):
                    self._make_room(path, size, may_remove)
                if not _exists(path):
                    _remove(path)  # Records that have lost their data.
                    os.close(files.create_file(path + PART, 0o600))
                download = self._opened(path, size)
        except OSError as error:
            if may_remove or error.errno != errno.ENOSPC:
                warn_of_streaming(self._given, error)
            return None
        if not download.writable:
            warn_of_streaming(self._given, OSError(errno.EROFS, "It cannot be written to"))
        return download

    def _opened(self, path: str, size: int) -> Download:
        download = _open.get(path)
        if not (download and download.is_current()):
            download = _open[path] = Download(path, size, self._give_up)
        with suppress(OSError):
            now = time.time_ns()  # Finer than the filesystem's own clock.
            os.utime(path + JOURNAL, ns=(now, now))
        return download

    def _give_up(self, path: str, error: OSError) -> None:
        """The disk is probably full, so the unfinished file goes."""
        with suppress(OSError), self._locked():
            if os.path.exists(path + PART):
                _remove(path)
        warn_of_streaming(self._given, error)

    def _make_room(self, path: str, size: int, may_remove: bool) -> None:
        """Removes the least recently used, and nothing unless that is enough."""
        entries = sorted(self._entries())
        others = [it for it in entries if it.path != path]
        disk = shutil.disk_usage(self._path)
        limit = self._limit_bytes or disk.total // 2
        over_limit = size + sum(it.size if it.in_use else it.on_disk for it in others) - limit
        coming = size - sum(it.on_disk for it in entries if it.path == path)
        coming += sum(it.size - it.on_disk for it in others if it.in_use)
        over_disk = coming + min(SPARE_BYTES, disk.total // 20) - disk.free
        needed, going = max(over_limit, over_disk), []
        for entry in others:
            if needed > 0 and may_remove and not entry.in_use:
                going.append(entry)
                needed -= entry.on_disk
        if needed > 0:
            cause = f"They would exceed its limit of {limit:,} bytes"
            raise OSError(errno.ENOSPC, cause if over_limit > over_disk else "Its disk is too full")
        for entry in going:
            _remove(entry.path)

    def _entries(self) -> Iterator[_KeptFile]:
        found = filter(None, map(_NAME.fullmatch, os.listdir(self._path)))
        for name, size in {it[1]: int(it[2]) for it in found}.items():
            path = os.path.join(self._path, name)
            on_disk = used_ns = 0
            for suffix in (PART, WHOLE):
                with suppress(FileNotFoundError):
                    status = os.stat(path + suffix)
                    on_disk = min(size, 512 * getattr(status, "st_blocks", size))
            with suppress(FileNotFoundError):
                used_ns = os.stat(path + JOURNAL).st_mtime_ns
            yield _KeptFile(used_ns, path, size, on_disk, _is_in_use(path))

    @contextmanager
    def _locked(self) -> Iterator[None]:
        if not files.is_own_folder(self._path):
            raise PermissionError(errno.EACCES, f"{quoted(self._path)} is open to another user")
        with _lock:
            try:
                descriptor = open_privately(
                    os.path.join(self._path, "lock"), os.O_RDWR | os.O_CREAT
                )
            except OSError:  # Then nothing can be made or removed here either.
                descriptor = None
            try:
                deadline = time.monotonic() + _PATIENCE_SECONDS
                while descriptor is not None and not files.lock_range(descriptor, 0, 1):
                    if time.monotonic() > deadline:
                        raise OSError(errno.EBUSY, "Another process keeps it locked")
                    time.sleep(_POLL_SECONDS)
                yield
            finally:
                if descriptor is not None:
                    os.close(descriptor)


def _exists(path: str) -> bool:
    # In this order, since the one is renamed to the other.
    return os.path.exists(path + PART) or os.path.exists(path + WHOLE)


def _is_in_use(path: str) -> bool:
    if path in _open:  # Closing a second descriptor would end this process's own locks.
        return True
    with suppress(FileNotFoundError), open(path + JOURNAL, "r+b") as journal:
        return not files.lock_range(journal.fileno(), IN_USE, 1)
    return False


def _remove(path: str) -> None:
    for suffix in SUFFIXES:
        with suppress(FileNotFoundError):
            os.unlink(path + suffix)
