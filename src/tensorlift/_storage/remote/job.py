"""A job whose tables may read remote files. It stands in for the pump's own."""

import ctypes
import mmap
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial

from tensorlift._plan.fetches import Segment, plan_fetches
from tensorlift._pump import (
    IO,
    Access,
    Failure,
    File,
    Job,
    Pattern,
    Stop,
    address_of,
    crc32c_share,
    prefer_huge_pages,
)
from tensorlift._pump.settings import Settings
from tensorlift._storage.remote.source import RemoteSource
from tensorlift._storage.remote.threads import Requests

_THREADS = 32
_LEAST_REQUEST_BYTES = 2 << 20
_BUFFERED_REQUEST_BYTES = 8 << 20  # Each thread has one such buffer.
_DIRECT_REQUEST_BYTES = 32 << 20
_REQUESTS_PER_BATCH = 8
_WAIT_SECONDS = 0.05


class _ClosedError(Exception):
    pass


@dataclass
class _Batch:
    number: int
    table: list[int]
    patterns: Mapping[int, Pattern]
    owners: object
    gpu: int | None
    stream: int
    checksums: list[int] = field(default_factory=list)
    unfinished: int = 0


class RemoteJob:
    """Threads fetch ranges, straight into host tensors or else into a buffer for the pump."""

    def __init__(self, settings: Settings, checksums: bool, io: IO) -> None:
        self._settings, self._summing, self._io = settings, checksums, io
        self._requests = Requests(io.threads or _THREADS)
        self._buffers: list[mmap.mmap] = []
        self._batches: list[_Batch] = []
        self._changed = threading.Condition()
        self._complete = self._writers = self._done_bytes = 0
        self._failure: BaseException | None = None
        self._closed = False

    def add(
        self,
        file: File | RemoteSource,
        table: list[int],
        access: Access,
        owners: Iterable[object],
        gpu: int | None = None,
        stream: int = 0,
        patterns: Mapping[int, Pattern] | None = None,
    ) -> None:
        if any(nbytes > room for nbytes, room in zip(table[1::4], table[3::4], strict=True)):
            raise Failure(
                *Stop("misuse", "a copy does not fit its memory", 0, len(self._batches), 0)
            )
        batch = _Batch(len(self._batches), table, patterns or {}, tuple(owners), gpu, stream)
        batch.checksums = [0] * (len(table) // 4)
        self._batches.append(batch)
        direct = gpu is None and not patterns and not self._summing
        most = _DIRECT_REQUEST_BYTES if direct else _BUFFERED_REQUEST_BYTES
        size = min(most, max(_LEAST_REQUEST_BYTES, sum(table[1::4]) // _REQUESTS_PER_BATCH))
        tasks: list[Callable[[], None]]
        if isinstance(file, RemoteSource):
            fetches = plan_fetches(table, batch.patterns, self._io.chunk_bytes or size)
            serve = self._fetch_directly if direct else self._fetch_through_buffer
            tasks = [partial(serve, batch, file, fetch) for fetch in fetches]
        else:
            tasks = [partial(self._read_locally, batch, file, access)]
        for address, nbytes in zip(table[2::4], table[1::4], strict=True) if gpu is None else ():
            prefer_huge_pages(address, nbytes)
        batch.unfinished = len(tasks)
        for task in tasks:
            self._requests.submit(partial(self._run, batch, task))

    def start(self) -> None:
        """Requests start when they are added."""

    def wait(self, report: Callable[[int], None] | None = None, batches: int | None = None) -> None:
        wanted = batches or len(self._batches)
        while self._complete < wanted:
            with self._changed:
                if self._batches[self._complete].unfinished and not self._failure:
                    self._changed.wait(_WAIT_SECONDS)
                if self._failure:
                    raise self._failure
                if not (batch := self._batches[self._complete]).unfinished:
                    batch.owners, batch.table = None, []
                    self._complete += 1
            if report:
                report(self._done_bytes)

    def checksums(self, batch: int) -> list[int]:
        return self._batches[batch].checksums

    def close(self) -> None:
        """Requests that are still running are abandoned, and write nothing more."""
        with self._changed:
            self._closed = True
            self._requests.drop_waiting()
            self._changed.wait_for(lambda: not self._writers)
        for batch in self._batches:
            batch.owners = None
        self._buffers.clear()

    def _run(self, batch: _Batch, task: Callable[[], None]) -> None:
        try:
            task()
        except BaseException as error:
            if isinstance(error, Failure):
                error.args = Stop(*error.args)._replace(batch=batch.number)
            self._requests.drop_waiting()
            with self._changed:
                self._failure = self._failure or error
                self._changed.notify_all()
        else:
            with self._changed:
                batch.unfinished -= 1
                self._changed.notify_all()

    @contextmanager
    def _writing(self, nbytes: int) -> Iterator[None]:
        with self._changed:
            if self._closed:
                raise _ClosedError
            self._writers += 1
        try:
            yield
        finally:
            with self._changed:
                self._writers -= 1
                self._done_bytes += nbytes
                if self._closed:
                    self._changed.notify_all()

    def _fetch_directly(self, batch: _Batch, source: RemoteSource, fetch: list[Segment]) -> None:
        at, pending = fetch[0].begin, 0
        for piece in source.fetch(at, fetch[-1].end):
            start, end, copies = address_of(piece), at + len(piece), []
            while pending < len(fetch) and (segment := fetch[pending]).begin < end:
                first = max(segment.begin, at)
                target = batch.table[4 * segment.row + 2] + segment.position + first - segment.begin
                copies.append((target, start + first - at, min(segment.end, end) - first))
                if segment.end > end:
                    break
                pending += 1
            with self._writing(sum(nbytes for _, _, nbytes in copies)):
                for copy in copies:
                    ctypes.memmove(*copy)
            at = end

    def _fetch_through_buffer(
        self, batch: _Batch, source: RemoteSource, fetch: list[Segment]
    ) -> None:
        begin, filled = fetch[0].begin, 0
        try:
            buffer = self._buffers.pop()
        except IndexError:
            buffer = mmap.mmap(
                -1, self._io.chunk_bytes or _BUFFERED_REQUEST_BYTES, mmap.MAP_PRIVATE
            )
        for piece in source.fetch(begin, fetch[-1].end):
            if self._closed:
                raise _ClosedError
            ctypes.memmove(address_of(buffer) + filled, piece, len(piece))
            filled += len(piece)

        table: list[int] = []
        patterns = {}
        for number, (row, position, nbytes, first, _) in enumerate(fetch):
            offset, _, address, room = batch.table[4 * row : 4 * row + 4]
            if pattern := batch.patterns.get(row):
                patterns[number] = (pattern[0] + position, *pattern[1:])
            table += (offset if pattern else first, nbytes, address + position, room - position)
        file = File.part_in_memory(memoryview(buffer)[:filled], begin)
        sums = self._pump(batch, file, table, Access.BUFFERED, patterns)
        with self._changed:
            for (row, position, nbytes, _, _), checksum in zip(fetch, sums, strict=False):
                after = batch.table[4 * row + 1] - position - nbytes
                batch.checksums[row] ^= crc32c_share(checksum, after)
        self._buffers.append(buffer)

    def _read_locally(self, batch: _Batch, file: File, access: Access) -> None:
        batch.checksums = self._pump(batch, file, batch.table, access, batch.patterns)

    def _pump(
        self,
        batch: _Batch,
        file: File,
        table: list[int],
        access: Access,
        patterns: Mapping[int, Pattern],
    ) -> list[int]:
        def stop_if_closed(_: int) -> None:
            if self._closed:
                raise _ClosedError

        with self._writing(sum(table[1::4])):
            job = Job(self._settings, self._summing)
            try:
                job.add(file, table, access, [batch.owners], batch.gpu, batch.stream, patterns)
                job.wait(stop_if_closed)
                return job.checksums(0) if self._summing else []
            finally:
                job.close()
