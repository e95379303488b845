"""One caller's work on the pump."""

import contextlib
import threading
import time
import weakref
from array import array
from collections.abc import Callable, Iterable, Mapping
from typing import Literal, NamedTuple, TypeAlias

from tensorlift._pump import _native
from tensorlift._pump.settings import Settings

# Python runs signal handlers between waits, so this is how long Ctrl-C can take.
_WAIT_MICROSECONDS = 50_000
_EXIT_PATIENCE_SECONDS = 2

# Runs of bytes that lie apart in the file: the first byte wanted, counting those of the runs alone,
# the length of a run, and then a count and a stride for each level of their grid, outermost first.
Pattern: TypeAlias = tuple[int, ...]

_callers: weakref.WeakKeyDictionary["Job", threading.Thread] = weakref.WeakKeyDictionary()


class Stop(NamedTuple):
    """Why the pump stopped: the arguments of a `Failure`."""

    kind: Literal["system", "end_of_file", "driver", "misuse", "exiting"]
    detail: str
    errno: int
    batch: int
    offset: int


def gpu_problem(ordinal: int) -> str | None:
    """Why the pump cannot reach this GPU, or None if it can."""
    try:
        _native.bind_gpu(ordinal)
    except _native.Failure as failure:
        return Stop(*failure.args).detail
    return None


def stop_for_exit() -> None:
    """Drains every job. A daemon thread that waits for one gets SystemExit."""
    callers = [_callers.get(job) for reference in _callers.keyrefs() if (job := reference())]
    _native.stop_for_exit()
    # torch aborts the process if such a thread is still freeing tensors when Python finalises.
    deadline = time.monotonic() + _EXIT_PATIENCE_SECONDS
    for caller in callers:
        if caller and caller.daemon:
            with contextlib.suppress(RuntimeError, AssertionError):  # Not started by Python.
                caller.join(max(0, deadline - time.monotonic()))


def extend_checksum(before: int, part: int, part_bytes: int) -> int:
    """The CRC32C of two stretches, one after the other, from that of each."""
    return _native.crc32c_share(before, part_bytes) ^ part


class Job:
    """Batches of copies that run in the background. Nothing is still copying after `close`."""

    def __init__(self, settings: Settings, checksums: bool = False) -> None:
        self._native = _native.Job(*settings, checksums)
        self._batches = 0
        # Bound directly, so that no bytecode, and so no second Ctrl-C, comes before the drain.
        self.close = self._native.close
        self.checksums = self._native.checksums
        self.start = self._native.start
        self.prepare = self._native.prepare
        self.guess = self._native.guess

    def add(
        self,
        file: _native.File,
        table: list[int],
        access: _native.Access,
        owners: Iterable[object],
        gpu: int | None = None,
        stream: int = 0,
        patterns: Mapping[int, Pattern] | None = None,
    ) -> None:
        """Queues rows of (file offset, bytes, address, length of the memory there).

        `owners` keep that memory alive, and are held until it is filled. `patterns` holds those
        of the rows that have one, by their number.
        """
        _callers[self] = threading.current_thread()
        rows = array("Q", table)
        ordinal = -1 if gpu is None else gpu
        self._native.add(file, rows, access, ordinal, stream, tuple(owners), patterns or {})
        self._batches += 1

    def wait(self, report: Callable[[int], None] | None = None, batches: int | None = None) -> None:
        """Returns when the first batches are complete, passing the bytes done to `report`."""
        done = False
        while not done:
            done = self._native.wait(batches or self._batches, _WAIT_MICROSECONDS)
            if report:
                report(self._native.finished_bytes())
