"""One version of one remote file, in the download folder.

NAME.part         The bytes that have arrived, each at its own offset.
NAME.journal      Which those are. Processes also lock parts of it, to share the work.
NAME.safetensors  The same file, renamed once it is whole.
NAME.seal         What the filesystem said of that file when it was last known to be sound.

1. A thread claims a missing range, and writes each piece of the answer and then its record. Others
   who want the range wait, and read it from the disk. Claims only save requests: two writers of one
   range write the same bytes.
2. Every read of an unsealed file is checked against the journal. What fails is fetched again.
3. Whoever finds all ranges there checks those that it has not seen written, renames, and seals.
4. A sealed file is read like any local one. Any write to it breaks the seal, and so does a restart
   of the machine, since a download does not wait for the disk. Step 3 is then taken again, and this
   time it syncs the file, which makes a seal that outlasts restarts.
"""

import os
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from tensorlift._os import files
from tensorlift._os.machine import boot_id
from tensorlift._pump import File, crc32c
from tensorlift._storage.downloads.journal import Journal, Range
from tensorlift._storage.local.source import LocalSource
from tensorlift._storage.remote.source import Fetch, RemoteSource
from tensorlift._storage.remote.threads import side_by_side

PART, JOURNAL, WHOLE, SEAL = SUFFIXES = (".part", ".journal", ".safetensors", ".seal")

# Places in the journal's locks. A claim on the file's bytes is at their offset past `_CLAIMS`.
IN_USE, _SEALING, _CLAIMS = range(3)

_POLL_SECONDS = 0.02
# A claim is ignored after so long without a new record: its process may have been stopped.
_PATIENCE_SECONDS = 30
_SAMPLES = 3
_SYNCED = "synced"


class DownloadedSource(LocalSource):
    """A whole file of the download folder, under the name and the version of its origin."""

    def __init__(self, origin: RemoteSource, descriptor: int, download: "Download") -> None:
        file = File.adopt(origin.name, descriptor, origin.size)
        super().__init__(file, origin.size, os.fstat(descriptor).st_mtime_ns)
        self.remote_version = origin.remote_version
        self._download: Download | None = download  # Which keeps the file from being removed.

    def suspect_damage(self) -> None:
        if download := self._download:
            download.discard()

    def close(self) -> None:
        super().close()
        self._download = None


class Download:
    """A process has one for each file, since locks do not tell its threads apart.

    Its descriptors close with its last reference, which an abandoned request may hold.
    """

    def __init__(self, path: str, size: int, give_up: Callable[[str, OSError], None]) -> None:
        """`path` lacks the suffix. `give_up` is told of the first write that fails."""
        self._path, self.size, self._give_up = path, size, give_up
        self.writable = True
        self._suspect = False  # Stands in for removing the seal, on a read-only disk.
        try:
            self._data = self._open(PART, 0)
        except FileNotFoundError:
            self._data = self._open(WHOLE, 0)
        self._locks = self._open(JOURNAL, os.O_APPEND | os.O_CREAT)
        files.lock_range(self._locks, IN_USE, 1, shared=True)
        self.journal = Journal(self._locks, self._open(JOURNAL, os.O_APPEND), size)
        self._lock, self._sealing = threading.Lock(), threading.Lock()
        self._claims: set[tuple[int, int]] = set()
        self._when_idle = (0, 0)

    def is_current(self) -> bool:
        """False once someone has removed its files."""
        return self._is_at(PART) or self._is_at(WHOLE)

    @property
    def is_complete(self) -> bool:
        return self.journal.held_bytes == self.size

    def fetch(self, begin: int, end: int, from_server: Fetch) -> Iterator[bytes]:
        """The bytes of a range: from the disk where it has them, and else by way of the disk."""
        news, deadline = -1, 0.0
        while begin < end:
            self.journal.refresh()
            if news != self.journal.read_bytes:
                news, deadline = self.journal.read_bytes, time.monotonic() + _PATIENCE_SECONDS
            while begin < end and isinstance(held := self.journal.at(begin), Range):
                if content := self._read(held):
                    yield content[begin - held.begin : end - held.begin]
                    begin = held.end
            for gap in [*self.journal.gaps(begin, end)][:1]:
                with self._claiming(*gap) as ours:
                    if gap[0] == begin and (ours or time.monotonic() > deadline):
                        yield from self._writing(begin, from_server(*gap))
                        begin = gap[1]
            if begin < end and news == self.journal.read_bytes:
                time.sleep(_POLL_SECONDS)
        self.seal_if_complete()

    def take_start(self, start: bytes) -> None:
        """The header, which has crossed the network already."""
        for _ in self.fetch(0, len(start), lambda begin, end: iter([start[begin:end]])):
            pass

    def _write(self, offset: int, content: bytes) -> None:
        """Never raises: a load goes on without its download."""
        end = offset + len(content)
        try:
            # Another process may have taken over. A late write would disturb the file's readers.
            self.journal.refresh()
            if self.writable and any(self.journal.gaps(offset, end)):
                files.write_at(self._data, memoryview(content), offset)
                self.journal.add(Range(offset, end, crc32c(content)))
        except OSError as error:
            self.writable = False
            self._give_up(self._path, error)

    def open_whole(self, origin: RemoteSource) -> DownloadedSource | None:
        """None unless the file is whole and sound."""
        if self._is_sealed() and not all(map(self._read, self.journal.sample(_SAMPLES))):
            self._break_seal()
            return None
        if not self._is_sealed():
            self.journal.refresh()
            self.seal_if_complete()
        with suppress(OSError):
            source = DownloadedSource(origin, files.open_for_reading(self._path + WHOLE), self)
            if self._is_at(WHOLE) and self._is_sealed():
                return source
            source.close()
        return None

    def seal_if_complete(self) -> None:
        """Leaves that to another thread or process that is already at it."""
        if not (self.is_complete and self.writable and self._sealing.acquire(blocking=False)):
            return
        try:
            with suppress(OSError), self._locking(_SEALING, 1) as ours:
                if ours and not self._is_sealed():
                    self._check_and_seal()
        finally:
            self._sealing.release()

    def discard(self) -> None:
        """For damage that the journal may not show, since the bytes can have arrived that way."""
        self._break_seal()
        for suffix in filter(self._is_at, (PART, WHOLE)):
            with suppress(OSError):
                os.unlink(self._path + suffix)

    def _break_seal(self) -> None:
        self._suspect = True
        self.journal.trusted.clear()
        with suppress(OSError):
            os.unlink(self._path + SEAL)

    def _check_and_seal(self) -> None:
        if was_whole := self._is_at(WHOLE):
            self.journal.trusted.clear()
        elif not self._is_at(PART):
            return
        unseen = [it for it in self.journal.ranges() if it not in self.journal.trusted]
        if not all(side_by_side(lambda it: bool(self._read(it)), unseen)):
            if was_whole:
                files.rename(self._path + WHOLE, self._path + PART)
            return
        if os.fstat(self._data).st_size != self.size:
            os.ftruncate(self._data, self.size)
        if synced := was_whole or not boot_id():
            files.sync_file(self._data)
        if not was_whole:
            # In the past, so that a write shows even within one tick of the filesystem's clock.
            os.utime(self._path + PART, (time.time(), time.time() - 10))
            files.rename(self._path + PART, self._path + WHOLE)
        with open(self._path + SEAL, "w", opener=open_privately) as seal:
            seal.write(self._seal(_SYNCED if synced else boot_id()))
        self._suspect = False

    def _seal(self, valid_in: str) -> str:
        now = os.fstat(self._data)
        return f"{now.st_ino} {now.st_size} {now.st_mtime_ns} {now.st_ctime_ns} {valid_in}\n"

    def _is_sealed(self) -> bool:
        with suppress(OSError, ValueError):
            seal = Path(self._path + SEAL).read_text()
            return not self._suspect and seal in map(self._seal, (_SYNCED, boot_id()))
        return False

    def _read(self, held: Range) -> bytes | None:
        """None where it is damaged, and from then on it counts as missing."""
        with suppress(OSError):
            content = files.read_at(self._data, held.end - held.begin, held.begin)
            if len(content) == held.end - held.begin and crc32c(content) == held.checksum:
                self.journal.trusted.add(held)
                return content
        self.journal.trusted.clear()  # Whatever did this may have damaged more.
        self.journal.forget(held)
        return None

    def _writing(self, offset: int, pieces: Iterator[bytes]) -> Iterator[bytes]:
        for piece in pieces:
            self._write(offset, piece)
            offset += len(piece)
            yield piece
        self.journal.refresh()

    @contextmanager
    def _claiming(self, begin: int, end: int) -> Iterator[bool]:
        """Whether the range is this thread's to fetch."""
        if not self.writable:
            yield True
            return
        with self._lock:
            if free := all(end <= first or last <= begin for first, last in self._claims):
                if not self._claims:
                    self._notice_foreign_writes()
                self._claims.add((begin, end))
        if not free:
            yield False
            return
        try:
            with self._locking(_CLAIMS + begin, end - begin) as ours:
                if ours:
                    self.journal.refresh()  # Its last holder may just have finished.
                yield ours and [*self.journal.gaps(begin, end)] == [(begin, end)]
        finally:
            with self._lock:
                self._claims.remove((begin, end))
                if not self._claims:
                    self._when_idle = os.fstat(self._data).st_mtime_ns, self.journal.read_bytes

    def _notice_foreign_writes(self) -> None:
        """Between two loads of one open checkpoint. A download's own writes come with records."""
        modified, news = self._when_idle
        if news == self.journal.read_bytes and modified != os.fstat(self._data).st_mtime_ns:
            self.journal.trusted.clear()

    @contextmanager
    def _locking(self, place: int, length: int) -> Iterator[bool]:
        locked = files.lock_range(self._locks, place, length)
        try:
            yield locked
        finally:
            if locked:
                files.unlock_range(self._locks, place, length)

    def _is_at(self, suffix: str) -> bool:
        with suppress(OSError):
            return os.fstat(self._data).st_ino == os.stat(self._path + suffix).st_ino
        return False

    def _open(self, suffix: str, flags: int) -> int:
        path = self._path + suffix
        try:
            if flags:
                descriptor = open_privately(path, os.O_RDWR | flags)
            else:  # As a lock file, since Windows lets that be renamed while it is open.
                descriptor = files.open_lock_file(path, create=False, writable=True)
        except OSError:  # A read-only disk still gives what it has.
            descriptor, self.writable = files.open_for_reading(path), False
        weakref.finalize(self, os.close, descriptor).atexit = False
        return descriptor


def open_privately(path: str, flags: int) -> int:
    return os.open(path, flags | getattr(os, "O_BINARY", 0), 0o600)
