"""`ThreadedJob`: handing chunks to Python threads, which let go of the GIL for each copy."""

import atexit
import contextlib
import os
import threading
import weakref
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, Protocol, TypeVar

from tensorlift._os.interrupts import Bell, see_through, try_to_start
from tensorlift._os.machine import undo_binding
from tensorlift._progress import Reporter
from tensorlift._pump.compiled import Failure
from tensorlift._pump.exiting import join_daemons
from tensorlift._pump.failures import clear_frames, error_in_table, misuse
from tensorlift._pump.portable.chunks import Piece
from tensorlift._pump.settings import Settings
from tensorlift._pump.table import CopyTable

_THREAD_NAME = "tensorlift pump"
_IDLE_SECONDS = 0.05  # A thread outlasts the gaps between tables, since a new one is slow to start.
# Up to this size, a job is over before another thread would have started.
SMALL_JOB_BYTES = 1 << 20

# Not a WeakSet: its callback is written in Python, and would swallow a Ctrl-C that came during it.
_jobs: set[weakref.ref["ThreadedJob[Any]"]] = set()


class Work(Protocol):
    """What is moved at a time."""

    @property
    def nbytes(self) -> int: ...

    @property
    def pieces(self) -> Sequence[Piece]: ...


_Chunk = TypeVar("_Chunk", bound=Work)


@dataclass
class _Batch(Generic[_Chunk]):
    table: CopyTable | None  # None once it has been waited for, which lets its tensors go.
    waiting: deque[_Chunk]
    unfinished: int
    checksums: list[int]


@dataclass
class Taken(Generic[_Chunk]):
    chunk: _Chunk
    table: CopyTable  # Until the chunk is finished.
    batch: _Batch[_Chunk]


class ThreadedJob(ABC, Generic[_Chunk]):
    """A `Job` but for `_cut` and `_run`. Its threads start with the work, and end with it."""

    def __init__(self, settings: Settings, checksums: bool, threads: int) -> None:
        self._settings, self._summing, self._most_threads = settings, checksums, threads
        self._process, self._caller = os.getpid(), threading.current_thread()
        self._batches: list[_Batch[_Chunk]] = []
        self._queue: deque[_Batch[_Chunk]] = deque()  # Those with chunks that nobody has taken.
        self._lock, self._changed = threading.RLock(), Bell()
        self._queued = threading.Condition(self._lock)  # Only the job's own threads wait on it.
        self._threads: set[threading.Thread] = set()
        self._complete = self._waiting_chunks = self._waiting_bytes = self._done_bytes = 0
        self._error: BaseException | None = None
        self._closed = False
        _jobs.add(weakref.ref(self, _jobs.discard))

    def submit(self, table: CopyTable) -> None:
        self._check_usable()
        try:
            chunks = deque(self._cut(table))
        except Failure as failure:
            raise error_in_table(failure, table) from None
        batch = _Batch(table, chunks, len(chunks), [0] * len(table.rows) if self._summing else [])
        with self._lock:
            self._caller = threading.current_thread()
            self._batches.append(batch)
            if self._error:
                chunks.clear()  # They would keep their file open.
            if chunks:
                self._queue.append(batch)
                self._waiting_chunks += len(chunks)
                self._waiting_bytes += table.nbytes
                self._queued.notify(len(chunks))

    def start(self) -> None:
        self._check_usable()
        with self._lock:
            while len(self._threads) < min(self._most_threads, self._waiting_chunks):
                thread = threading.Thread(target=self._work, name=_THREAD_NAME, daemon=True)
                if not try_to_start(thread):
                    return  # With no thread at all, `wait` does the work.
                self._threads.add(thread)

    def wait(self, count: int | None = None, report: Reporter = None) -> None:
        self._check_usable()
        try:
            self._start_unless_small()
            self._wait(len(self._batches) if count is None else count, report)
        except BaseException as error:
            # Here as well as in `close`, which a second Ctrl-C can keep the caller from reaching.
            self._error = self._error or error
            see_through(self._stop)
            raise

    def checksums(self, number: int) -> list[int]:
        return self._batches[number].checksums

    def close(self) -> None:
        self._closed = True
        if self._process != os.getpid():
            return  # A forked child has none of the threads.
        try:
            see_through(self._stop)
        finally:
            for batch in self._batches:
                batch.table = None
            self._error = None

    @abstractmethod
    def _cut(self, table: CopyTable) -> Iterable[_Chunk]:
        """Runs on the thread that submits the table."""

    @abstractmethod
    def _run(self) -> None:
        """Takes chunks and finishes them, until there are none. It raises public errors."""

    def _wait(self, count: int, report: Reporter) -> None:
        while True:
            if self._threads and not self._advance(count):
                self._changed.wait()
            alone = not self._threads
            done = self._advance(count)
            if report:
                report(self._done_bytes)
            if done:
                return
            if alone:
                self._run_on_caller()

    def _run_on_caller(self) -> None:
        self._run_or_fail()

    def _take(self) -> Taken[_Chunk] | None:
        with self._lock:
            if not self._queue:
                return None
            batch = self._queue[0]
            assert batch.table
            chunk = batch.waiting.popleft()
            if not batch.waiting:
                self._queue.popleft()
            elif batch.table.access.writes:
                self._queue.rotate(-1)  # Writes to one file queue on a lock, so files take turns.
            self._waiting_chunks -= 1
            self._waiting_bytes -= chunk.nbytes
            return Taken(chunk, batch.table, batch)

    def _finish(self, taken: Taken[_Chunk], shares: Sequence[int]) -> None:
        """When summing, `shares` has each piece's share of its row's checksum."""
        chunk, batch = taken.chunk, taken.batch
        # `wait` may return before this thread runs again, and the tensors must be free by then.
        del taken.table
        with self._lock:
            for piece, share in zip(chunk.pieces, shares, strict=False):
                batch.checksums[piece.row] ^= share
            self._done_bytes += chunk.nbytes
            batch.unfinished -= 1
            if not batch.unfinished:
                self._changed.wake()

    def _start_unless_small(self) -> None:
        if self._waiting_chunks > 1 and self._waiting_bytes > SMALL_JOB_BYTES:
            self.start()

    def _advance(self, count: int) -> bool:
        """Whether the first so many tables are complete."""
        with self._lock:
            self._check_going()
            while self._complete < count and not self._batches[self._complete].unfinished:
                self._batches[self._complete].table = None
                self._complete += 1
            return self._complete >= count

    def _work(self) -> None:
        with self._lock:
            if threading.current_thread() not in self._threads:
                return  # Ctrl-C came as it started, so nobody would wait for it.
        if self._settings.cpus:
            with contextlib.suppress(OSError):
                undo_binding()
        while True:
            self._run_or_fail()
            with self._lock:
                if not (self._queue or self._closed or self._error):
                    self._queued.wait(_IDLE_SECONDS)
                if not self._queue:
                    self._threads.remove(threading.current_thread())
                    self._changed.wake()
                    return

    def _run_or_fail(self) -> None:
        try:
            self._run()
        except BaseException as error:
            clear_frames(error)
            with self._lock:
                self._error = self._error or error
                self._drop_waiting()
                self._changed.wake()

    def _stop(self) -> None:
        with self._lock:
            self._drop_waiting()
        # The garbage collector may close a forgotten job on any job's thread, for which this one's
        # may be waiting. A chunk that has been taken keeps its table, and so its memory.
        current = threading.current_thread()
        if current is self._caller or current.name != _THREAD_NAME:
            while self._threads:
                self._changed.wait()

    def _drop_waiting(self) -> None:
        while self._queue:
            self._queue.pop().waiting.clear()
        self._waiting_chunks = self._waiting_bytes = 0
        self._queued.notify_all()

    def _check_going(self) -> None:
        if self._error:
            raise self._error
        self._check_usable()

    def _check_usable(self) -> None:
        if self._process != os.getpid():
            raise error_in_table(misuse("the work belongs to the parent of this process"), None)
        if self._closed:
            raise error_in_table(misuse("the job was closed"), None)


@atexit.register
def _stop_for_exit() -> None:
    """Ends all copies while their tensors exist. A daemon thread that waits for one exits."""
    alive = [job for reference in list(_jobs) if (job := reference())]
    jobs = [it for it in alive if it._process == os.getpid() and not it._closed]
    for job in jobs:
        job._error = SystemExit()
        job._changed.wake()
    for job in jobs:
        see_through(job._stop)
    join_daemons(job._caller for job in jobs)
