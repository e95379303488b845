"""`PortableJob`: a `Job` on Python threads, which let go of the GIL for each read and write."""

import atexit
import contextlib
import os
import threading
import weakref
from collections import deque
from dataclasses import dataclass
from typing import Any, cast

from tensorlift._os.machine import undo_binding
from tensorlift._progress import Reporter
from tensorlift._pump.compiled import Failure
from tensorlift._pump.failures import error_in_table, misuse
from tensorlift._pump.portable.chunks import Chunk, cut, move_on_host
from tensorlift._pump.settings import Settings
from tensorlift._pump.table import CopyTable

_WAIT_SECONDS = 0.05
_EXIT_PATIENCE_SECONDS = 2
# Up to this size, a job is over before another thread would have started.
_SMALL_JOB_BYTES = 1 << 20

_jobs: weakref.WeakSet["PortableJob"] = weakref.WeakSet()


@dataclass
class _Batch:
    table: CopyTable | None  # None once it has been waited for, which lets its tensors go.
    waiting: deque[Chunk]
    unfinished: int
    checksums: list[int]


class PortableJob:
    """It schedules chunks and knows no device: only `_cut` and `_move` know that of the host.

    Its threads start with the work, and end when none is left.
    """

    def __init__(self, settings: Settings, checksums: bool = False, direct: object = None) -> None:
        """`direct` is unused, since that route needs the native module."""
        self._settings, self._summing = settings, checksums
        self._process, self._caller = os.getpid(), threading.current_thread()
        self._batches: list[_Batch] = []
        self._queue: deque[_Batch] = deque()  # Those with chunks that nobody has taken.
        self._changed = threading.Condition()
        self._threads = self._moving = self._complete = 0
        self._waiting_chunks = self._waiting_bytes = self._done_bytes = 0
        self._error: BaseException | None = None
        self._closed = False
        _jobs.add(self)

    def submit(self, table: CopyTable) -> None:
        self._check_usable()
        try:
            chunks = self._cut(table)
        except Failure as failure:
            raise error_in_table(failure, table) from None
        batch = _Batch(table, chunks, len(chunks), [0] * len(table.rows) if self._summing else [])
        with self._changed:
            self._caller = threading.current_thread()
            self._batches.append(batch)
            if chunks and not self._error:
                self._queue.append(batch)
                self._waiting_chunks += len(chunks)
                self._waiting_bytes += table.nbytes

    def start(self) -> None:
        self._check_usable()
        # Where the system has no more threads, or Python is exiting, `wait` does the work.
        with self._changed, contextlib.suppress(RuntimeError):
            while self._threads < min(self._settings.threads, self._waiting_chunks):
                threading.Thread(target=self._work, name="tensorlift pump", daemon=True).start()
                self._threads += 1

    def wait(self, count: int | None = None, report: Reporter = None) -> None:
        self._check_usable()
        count = len(self._batches) if count is None else count
        if self._waiting_chunks > 1 and self._waiting_bytes > _SMALL_JOB_BYTES:
            self.start()
        while True:
            with self._changed:
                if self._threads and not self._advance(count):
                    self._changed.wait(_WAIT_SECONDS)
                done, alone = self._advance(count), not self._threads
            if report:
                report(self._done_bytes)
            if done:
                return
            if alone:
                self._move_next()

    def checksums(self, number: int) -> list[int]:
        return self._batches[number].checksums

    def close(self) -> None:
        self._closed = True
        if self._process != os.getpid():
            return  # A forked child has none of the threads.
        with self._changed:
            self._drop_waiting()
            self._changed.wait_for(lambda: not self._moving)
            for batch in self._batches:
                batch.table = None
            self._error = None

    def _cut(self, table: CopyTable) -> deque[Chunk]:
        if table.gpu is not None:
            raise misuse("copying to or from a GPU by address needs the native module")
        return deque(cut(table, cast(Any, table.file).handle.content, self._settings.chunk_bytes))

    def _move(self, chunk: Chunk) -> list[int]:
        """Runs on many threads at once. The chunk's bytes are in place when it returns."""
        return move_on_host(chunk, self._summing)

    def _advance(self, count: int) -> bool:
        """Whether the first so many tables are complete."""
        if self._error:
            raise self._error
        self._check_usable()
        while self._complete < count and not (batch := self._batches[self._complete]).unfinished:
            batch.table = None
            self._complete += 1
        return self._complete >= count

    def _work(self) -> None:
        if self._settings.cpus:
            with contextlib.suppress(OSError):
                undo_binding()
        while True:
            self._move_next()
            with self._changed:
                if not self._queue:
                    self._threads -= 1
                    self._changed.notify_all()
                    return

    def _move_next(self) -> None:
        with self._changed:
            if not self._queue:
                return
            batch = self._queue[0]
            chunk = batch.waiting.popleft()
            if not batch.waiting:
                self._queue.popleft()
            elif chunk.writing:  # Writes to one file queue on a kernel lock, so files take turns.
                self._queue.rotate(-1)
            self._waiting_chunks -= 1
            self._waiting_bytes -= chunk.nbytes
            # Only other threads count: Ctrl-C could leave the caller's own count standing.
            counted = threading.current_thread() is not self._caller
            self._moving += counted
        error: BaseException | None = None
        try:
            shares = self._move(chunk)
        except Failure as failure:
            error = error_in_table(failure, batch.table)
        except Exception as unexpected:
            error = unexpected
        nbytes, pieces = chunk.nbytes, chunk.pieces
        del chunk  # It holds the file open, which must end with the job.
        with self._changed:
            self._moving -= counted
            if error:
                self._fail(error)
                return
            for piece, share in zip(pieces, shares, strict=False):
                batch.checksums[piece.row] ^= share
            self._done_bytes += nbytes
            batch.unfinished -= 1
            if not batch.unfinished or self._closed:
                self._changed.notify_all()

    def _fail(self, error: BaseException) -> None:
        self._error = self._error or error
        self._drop_waiting()
        self._changed.notify_all()

    def _drop_waiting(self) -> None:
        while self._queue:
            self._queue.pop().waiting.clear()
        self._waiting_chunks = self._waiting_bytes = 0

    def _check_usable(self) -> None:
        if self._process != os.getpid():
            raise error_in_table(misuse("the work belongs to the parent of this process"), None)
        if self._closed:
            raise error_in_table(misuse("the job was closed"), None)


@atexit.register
def _stop_for_exit() -> None:
    """Ends the jobs of daemon threads, which must not be freeing tensors when Python finalises."""
    jobs = [it for it in list(_jobs) if it._process == os.getpid() and not it._closed]
    jobs = [it for it in jobs if it._caller.daemon]
    for job in jobs:
        with job._changed:
            job._fail(SystemExit())
    for job in jobs:
        with contextlib.suppress(RuntimeError, AssertionError):  # Not started by Python.
            job._caller.join(_EXIT_PATIENCE_SECONDS / len(jobs))
