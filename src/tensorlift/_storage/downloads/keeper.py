"""Putting the download folder between a remote file and its readers."""

import hashlib
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial

from tensorlift._format.lookalikes import SNIFF_BYTES
from tensorlift._pump import IO
from tensorlift._storage.downloads.download import Download, DownloadedSource
from tensorlift._storage.downloads.folder import DownloadFolder
from tensorlift._storage.downloads.warmed import folder_of_warming
from tensorlift._storage.remote.keeper import NEARLY_ALL, Keeper
from tensorlift._storage.remote.source import RemoteSource
from tensorlift._storage.remote.threads import Requests, side_by_side
from tensorlift._storage.tree import Source

_REQUEST_BYTES = 16 << 20
_BACKGROUND_THREADS = 8
# A load of less than this share of a file takes no other file's place.
_LEAST_SHARE_TO_REMOVE = 1 / 32


def keeping(source: Source, io: IO) -> Source:
    """The same file, from the download folder if that has all of this version."""
    if not isinstance(source, RemoteSource):
        return source
    given = io.download_dir
    if given is None:
        given = os.environ.get("TENSORLIFT_DOWNLOAD_DIR") or None
        given = False if given == "0" else given
    if given is False:
        source.keeper = Keeper()
    if given is False or source.identity is None:
        return source
    if given is not None:
        folder: DownloadFolder | None = DownloadFolder.at(given, io)
    else:
        folder = folder_of_warming(source.name)
    if not folder:
        return source
    key = hashlib.sha256(source.identity.encode() + source.read(0, min(source.size, SNIFF_BYTES)))
    download = folder.find(name := key.hexdigest()[:32], source.size)
    if download and (whole := download.open_whole(source)):
        return whole
    source.keeper = FolderKeeper(source, folder, name, download)
    return source


class FolderKeeper(Keeper):
    """It writes nothing until a tensor is fetched."""

    def __init__(
        self, source: RemoteSource, folder: DownloadFolder, key: str, found: Download | None
    ) -> None:
        self._source, self._folder, self._key = source, folder, key
        self._download = found
        self._whole: DownloadedSource | None = None
        self._lock = threading.Lock()
        self._expected_bytes = 0
        self._begun = self._closed = False

    def expect(self, nbytes: int) -> None:
        if nbytes > self._expected_bytes:
            self._expected_bytes = nbytes
            self._begun = self._begun and self._download is not None  # It may now make room.

    def whole_file(self) -> DownloadedSource | None:
        download = self._download
        if not self._whole and download and download.is_complete:
            with self._lock:
                if not (self._whole or self._closed):
                    self._whole = download.open_whole(self._source)
        return self._whole

    def fetch(self, begin: int, end: int) -> Iterator[bytes] | None:
        download = self._begin()
        return download.fetch(begin, end, self._source.from_server) if download else None

    def remaining(self) -> list[Callable[[], object]]:
        download = self._begin()
        return _requests_for(download, self._source) if download and not self.whole_file() else []

    def check_unchanged(self) -> None:
        if whole := self._whole:
            whole.check_unchanged()

    def suspect_damage(self) -> None:
        if download := self._download:
            download.discard()

    def close(self) -> None:
        """Where a load has skipped a few tensors, they follow, so that the next start is local.

        It takes no lock, since the garbage collector may call it on any thread.
        """
        self._closed, download, self._download = True, self._download, None
        if self._whole:
            self._whole.close()
        if (
            download
            and self._begun
            and NEARLY_ALL <= download.journal.held_bytes / download.size < 1
        ):
            with suppress(RuntimeError):  # No thread starts once Python is exiting.
                Requests(1).submit(partial(_fetch_rest, download, self._source))

    def _begin(self) -> Download | None:
        with self._lock:
            if not (self._begun or self._closed):
                size = self._source.size
                may_remove = self._expected_bytes >= size * _LEAST_SHARE_TO_REMOVE
                self._download = self._folder.begin(self._key, size, may_remove=may_remove)
                if self._download:
                    self._download.take_start(self._source.start)
                self._begun = True
            return self._download


def _fetch_rest(download: Download, source: RemoteSource) -> None:
    side_by_side(lambda it: it(), _requests_for(download, source), _BACKGROUND_THREADS)


def _requests_for(download: Download, source: RemoteSource) -> list[Callable[[], object]]:
    def request(begin: int, end: int) -> None:
        download.journal.refresh()
        for gap in download.journal.gaps(begin, end):
            for _ in download.fetch(*gap, source.from_server) if download.writable else ():
                pass

    download.journal.refresh()
    return [
        partial(request, at, min(end, at + _REQUEST_BYTES))
        for begin, end in download.journal.gaps(0, download.size)
        for at in range(begin, end, _REQUEST_BYTES)
    ]
