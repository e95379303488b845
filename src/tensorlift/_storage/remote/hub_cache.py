"""Filling the Hub's own cache through huggingface_hub, so that every other library finds the files.

A load of nearly all of a shard waits for its download, and then reads it from the disk. Its other
shards download meanwhile. The library's locks make other processes wait for the same download.
"""

import errno
import os
import shutil
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from pathlib import Path

from tensorlift._os.files import sync_file
from tensorlift._storage.local.source import LocalSource
from tensorlift._storage.remote.hub_requests import RefusedError
from tensorlift._storage.remote.keeper import NEARLY_ALL, SPARE_BYTES, Keeper, warn_of_streaming
from tensorlift._storage.remote.source import RemoteSource
from tensorlift._storage.remote.threads import Requests

_FILES_AT_ONCE = 8  # As in the library's own `snapshot_download`.


class CachedSource(LocalSource):
    """A file that the cache has already. A crash may have left it cut short."""

    open_origin: Callable[[], RemoteSource] | None = None  # None where the Hub cannot be asked.

    def other_copy(self) -> RemoteSource | None:
        return self.open_origin() if self.open_origin else None


class HubDownloads:
    """Those of one commit."""

    def __init__(
        self, cache: str, download: Callable[[str, bool], str], finish: Callable[[list[str]], None]
    ) -> None:
        """`download` gives a key's path in the cache, and with True replaces what is there.

        `finish` follows a load's last shard.
        """
        self._cache, self._download, self._finish = cache, download, finish
        self._requests = Requests(_FILES_AT_ONCE)
        self._lock = threading.Lock()
        self.wanted: list[HubKeeper] = []  # Not started yet, in the order of the load.

    def start(self) -> None:
        with self._lock:
            starting, self.wanted = [it for it in self.wanted if not it.closed], []
            if starting and self._has_room(sum(it.source.size for it in starting)):
                landed: list[str] = []
                for keeper in starting:
                    task = partial(self._land, keeper, landed, len(starting))
                    keeper.landing = self._requests.submit(task)

    def _land(self, keeper: "HubKeeper", landed: list[str], count: int) -> LocalSource | None:
        """None leaves the file to streaming, which words the Hub's refusals and resumes."""
        if keeper.closed:
            return None
        try:
            file = LocalSource.from_path(self._download(keeper.key, False))
            if not _looks_like(file, keeper.source):
                file.close()
                file = LocalSource.from_path(self._download(keeper.key, True))
        except RefusedError as error:
            warn_of_streaming(self._cache, OSError(0, f"the Hub's client failed: {error.cause}"))
            return None
        except OSError as error:
            warn_of_streaming(self._cache, error)
            return None
        if not _looks_like(file, keeper.source):
            warn_of_streaming(self._cache, OSError(0, f"{file.name} stays damaged. Remove it"))
            return None
        landed.append(keeper.key)
        if len(landed) == count:
            with suppress(OSError, RefusedError):
                self._finish(landed)
        threading.Thread(target=_sync, args=[file.name], daemon=True).start()
        return file

    def _has_room(self, nbytes: int) -> bool:
        cache = Path(self._cache).expanduser().absolute()
        disk = shutil.disk_usage(next(filter(os.path.exists, [cache, *cache.parents])))
        if nbytes + min(SPARE_BYTES, disk.total // 20) <= disk.free:
            return True
        warn_of_streaming(self._cache, OSError(errno.ENOSPC, "Its disk is too full"))
        return False


class HubKeeper(Keeper):
    def __init__(self, downloads: HubDownloads, source: RemoteSource, key: str) -> None:
        self._downloads, self.source, self.key = downloads, source, key
        self.landing: Future[LocalSource | None] | None = None
        self.closed = self._wanted = False
        self._file: LocalSource | None = None

    def expect(self, nbytes: int) -> None:
        data_bytes = self.source.size - len(self.source.start)
        if not self._wanted and nbytes >= NEARLY_ALL * data_bytes:
            self._wanted = True
            self._downloads.wanted.append(self)

    def whole_file(self) -> LocalSource | None:
        self._downloads.start()
        if landing := self.landing:
            self._file = landing.result()
        return self._file

    def remaining(self) -> list[Callable[[], object]]:
        return [self.whole_file]

    def check_unchanged(self) -> None:
        if file := self._file:
            file.check_unchanged()

    def close(self) -> None:
        """A download that has begun goes on, since the library cannot be told to stop."""
        if self._file:
            self._file.close()
        self.closed, self.landing, self._file = True, None, None


def _looks_like(file: LocalSource, origin: RemoteSource) -> bool:
    return file.size == origin.size and file.read(0, len(origin.start)) == origin.start


def _sync(path: str) -> None:
    """The library leaves that to the system, and a power loss would leave a torn file."""
    with suppress(OSError), open(path, "r+b") as file:
        sync_file(file.fileno())
