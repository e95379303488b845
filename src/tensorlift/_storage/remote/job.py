"""`RemoteJob`: the `Job` for tables whose files are in a bucket or on a web server."""

import ctypes
import mmap
import threading
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import TypeAlias

from tensorlift._os import memory
from tensorlift._os.interrupts import Bell, see_through
from tensorlift._plan.fetches import Segment, plan_fetches
from tensorlift._progress import Reporter
from tensorlift._pump import (
    IO,
    Access,
    CopyTable,
    File,
    address_of,
    crc32c_share,
    open_pump_job,
    prefer_huge_pages,
)
from tensorlift._pump.settings import Settings
from tensorlift._storage.remote.source import RemoteSource
from tensorlift._storage.remote.threads import Requests

_THREADS = 32
_LEAST_REQUEST_BYTES = 2 << 20
_BUFFERED_REQUEST_BYTES = 8 << 20  # Each thread has one such buffer.
_STRAIGHT_REQUEST_BYTES = 32 << 20
_REQUESTS_PER_BATCH = 8


class _ClosedError(Exception):
    pass


@dataclass
class _RemoteTable:
    table: CopyTable | None  # None once it is complete, which lets its tensors go.
    checksums: list[int]
    unfinished: int


_Serve: TypeAlias = Callable[[_RemoteTable, RemoteSource, list[Segment]], None]


class RemoteJob:
    """Threads fetch ranges, straight into host tensors or else into a buffer for the pump."""

    def __init__(self, settings: Settings, checksums: bool, io: IO) -> None:
        self._settings, self._summing, self._io = settings, checksums, io
        self._requests = Requests(io.threads or _THREADS)
        self._buffers: list[mmap.mmap] = []
        self._batches: list[_RemoteTable] = []
        self._lock, self._changed = threading.RLock(), Bell()
        self._complete = self._writers = self._done_bytes = 0
        self._failure: BaseException | None = None
        self._closed = False

    def submit(self, table: CopyTable) -> None:
        batch = _RemoteTable(table, [0] * len(table.rows), 0)
        self._batches.append(batch)
        tasks = self._tasks_for(batch, table)
        for row in table.rows if table.gpu is None else ():
            prefer_huge_pages(row.address + row.start, row.nbytes)
        batch.unfinished = len(tasks)
        for task in tasks:
            self._requests.submit(partial(self._run, batch, task))

    def start(self) -> None:
        """Requests start when they are submitted."""

    def wait(self, count: int | None = None, report: Reporter = None) -> None:
        try:
            self._wait(len(self._batches) if count is None else count, report)
        except BaseException as error:
            # Here as well as in `close`, which a second Ctrl-C can keep the caller from reaching.
            self._failure = self._failure or error
            see_through(self._stop)
            raise

    def checksums(self, number: int) -> list[int]:
        return self._batches[number].checksums

    def close(self) -> None:
        try:
            see_through(self._stop)
        finally:
            for batch in self._batches:
                batch.table = None
            self._failure = None
            self._buffers.clear()

    def _wait(self, count: int, report: Reporter) -> None:
        while self._complete < count:
            batch = self._batches[self._complete]
            if batch.unfinished and not self._failure:
                self._changed.wait()
            if self._failure:
                raise self._failure
            if not batch.unfinished:
                batch.table = None
                self._complete += 1
            if report:
                report(self._done_bytes)

    def _stop(self) -> None:
        """Requests that are still running are abandoned, and write nothing more."""
        with self._lock:
            self._closed = True
        self._requests.drop_waiting()
        while self._writers:
            self._changed.wait()

    def _tasks_for(self, batch: _RemoteTable, table: CopyTable) -> list[Callable[[], None]]:
        if not isinstance(table.file, RemoteSource):  # A checkpoint may have local files too.
            return [partial(self._read_locally, batch)]
        patterned = any(row.pattern for row in table.rows)
        straight = table.gpu is None and not patterned and not self._summing
        most = _STRAIGHT_REQUEST_BYTES if straight else _BUFFERED_REQUEST_BYTES
        size = min(most, max(_LEAST_REQUEST_BYTES, table.nbytes // _REQUESTS_PER_BATCH))
        rows = ((row.offset, row.nbytes, row.pattern) for row in table.rows)
        serve = self._fetch_straight if straight else self._fetch_through_buffer
        fetches = plan_fetches(rows, self._io.chunk_bytes or size)
        return [partial(self._serve, serve, batch, table.file, fetch) for fetch in fetches]

    def _serve(
        self, by_request: _Serve, batch: _RemoteTable, source: RemoteSource, fetch: list[Segment]
    ) -> None:
        if whole := source.keeper.whole_file():
            self._copy_from(whole.file, batch, fetch)
        else:
            by_request(batch, source, fetch)

    def _run(self, batch: _RemoteTable, task: Callable[[], None]) -> None:
        try:
            task()
        except BaseException as error:
            self._requests.drop_waiting()
            with self._lock:
                # After a close nobody asks, and its traceback would keep the tensors alive.
                if not self._closed:
                    self._failure = self._failure or error
                self._changed.wake()
        else:
            with self._lock:
                batch.unfinished -= 1
                self._changed.wake()

    @contextmanager
    def _writing(self, batch: _RemoteTable, nbytes: int) -> Iterator[CopyTable]:
        """Only inside this may a thread hold the table: an abandoned request must not keep it."""
        with self._lock:
            if self._closed or batch.table is None:
                raise _ClosedError
            self._writers += 1
        try:
            yield batch.table
        finally:
            with self._lock:
                self._writers -= 1
                self._done_bytes += nbytes
                if self._closed:
                    self._changed.wake()

    def _fetch_straight(
        self, batch: _RemoteTable, source: RemoteSource, fetch: list[Segment]
    ) -> None:
        at, pending = fetch[0].begin, 0
        for piece in source.fetch(at, fetch[-1].end):
            end, parts = at + len(piece), []
            while pending < len(fetch) and (segment := fetch[pending]).begin < end:
                first, last = max(segment.begin, at), min(segment.end, end)
                position = segment.position + first - segment.begin
                parts.append(Segment(segment.row, position, last - first, first, last))
                if segment.end > end:
                    break
                pending += 1
            self._store(batch, parts, address_of(piece) - at)
            at = end

    def _store(self, batch: _RemoteTable, parts: list[Segment], file_address: int) -> None:
        """`file_address` is where the file's first byte would lie, had it been fetched."""
        with self._writing(batch, sum(part.nbytes for part in parts)) as table:
            for part in parts:
                row = table.rows[part.row]
                target = row.address + row.start + part.position
                ctypes.memmove(target, file_address + part.begin, part.nbytes)

    def _fetch_through_buffer(
        self, batch: _RemoteTable, source: RemoteSource, fetch: list[Segment]
    ) -> None:
        begin, filled = fetch[0].begin, 0
        try:
            buffer = self._buffers.pop()
        except IndexError:
            buffer = memory.allocate(self._io.chunk_bytes or _BUFFERED_REQUEST_BYTES)
        for piece in source.fetch(begin, fetch[-1].end):
            self._raise_if_closed()
            ctypes.memmove(address_of(buffer) + filled, piece, len(piece))
            filled += len(piece)
        file = File.in_memory(source.name, memoryview(buffer)[:filled], begin)
        self._copy_from(file, batch, fetch)
        self._buffers.append(buffer)

    def _copy_from(self, file: File, batch: _RemoteTable, fetch: list[Segment]) -> None:
        with self._writing(batch, sum(segment.nbytes for segment in fetch)) as table:
            sums = self._pump(_table_of_fetch(table, file, fetch))
            with self._lock:
                for segment, checksum in zip(fetch, sums, strict=False):
                    after = table.rows[segment.row].nbytes - segment.position - segment.nbytes
                    batch.checksums[segment.row] ^= crc32c_share(checksum, after)

    def _read_locally(self, batch: _RemoteTable) -> None:
        with self._writing(batch, batch.table.nbytes if batch.table else 0) as table:
            batch.checksums = self._pump(table)

    def _pump(self, table: CopyTable) -> list[int]:
        with closing(open_pump_job(self._settings, self._summing)) as job:
            job.submit(table)
            job.wait(None, lambda _: self._raise_if_closed())
            return job.checksums(0) if self._summing else []

    def _raise_if_closed(self) -> None:
        if self._closed:
            raise _ClosedError


def _table_of_fetch(table: CopyTable, fetched: File, fetch: list[Segment]) -> CopyTable:
    """The part of a table that one request serves, from its answer or from a download."""
    part = CopyTable(table.verb, fetched, Access.READ, table.gpu)
    for segment in fetch:
        part.add_part(table.rows[segment.row], segment.position, segment.nbytes)
    return part
