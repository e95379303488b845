"""The pump's files, the native pump's jobs, and whether it reaches a GPU."""

import atexit
import contextlib
import os
import sys
import threading
import warnings
import weakref
from array import array
from collections.abc import Iterator
from typing import Any, Self, cast

from tensorlift._progress import Reporter
from tensorlift._pump.backend import Handle, crc32c_share
from tensorlift._pump.compiled import (
    NATIVE_PROBLEM,
    TURNED_OFF,
    Failure,
    _native,
    without_native_module,
)
from tensorlift._pump.exiting import join_daemons
from tensorlift._pump.failures import error_in_table, part_named, public_error
from tensorlift._pump.gpu import DriverStream
from tensorlift._pump.settings import Settings, beside_direct_route
from tensorlift._pump.table import CopyTable, Pattern, Verb

# Python runs signal handlers between waits, so this is how long Ctrl-C can take.
_WAIT_MICROSECONDS = 50_000
_HOST = DriverStream(-1)

# A WeakKeyDictionary's callback is written in Python, and would swallow a Ctrl-C during it.
_callers: dict[weakref.ref["NativeJob"], threading.Thread] = {}
_problems_warned_of: set[str] = set()


class File:
    """A file's bytes, behind a descriptor or in memory. `name` stands for it in errors."""

    def __init__(self, name: str, handle: Handle) -> None:
        self.name, self.handle = name, handle

    @classmethod
    def adopt(cls, name: str, descriptor: int, size: int) -> Self:
        return cls(name, Handle.adopt(descriptor, size))

    @classmethod
    def in_memory(cls, name: str, content: Any, begin: int = 0) -> Self:
        """`content` is a buffer with the file's bytes from `begin` on."""
        return cls(name, Handle.in_memory(content, begin))

    @classmethod
    def at_address(cls, name: str, address: int, size: int) -> Self:
        return cls(name, Handle.at_address(address, size))

    def fileno(self) -> int:
        """-1 for a file in memory."""
        return self.handle.fileno()

    def cached_share(self) -> float | None:
        return self.handle.cached_share()

    def can_bypass_cache(self) -> bool:
        return self.handle.can_bypass_cache()

    def read_into_cache(self, offset: int, nbytes: int) -> None:
        with self._explaining("load", "its tensors"):
            self.handle.read_into_cache(offset, nbytes)

    def read_header(self, offset: int, target: bytearray) -> None:
        with self._explaining("load", "its header"):
            self.handle.read_into(offset, target, ())

    def read_into(
        self, offset: int, target: memoryview, pattern: Pattern, tensor_name: str | None
    ) -> None:
        try:  # The wording waits for a failure, since a loop may read very little each time.
            self.handle.read_into(offset, target, pattern)
        except Failure as failure:
            raise public_error(
                failure, "load", self.name, part_named("load", tensor_name)
            ) from None

    def map_privately(self) -> Any:
        """The whole file as a copy-on-write NumPy array of bytes."""
        with self._explaining("load", "its tensors"):
            return self.handle.map_privately()

    def reserve(self) -> None:
        """Takes the file's space on the disk now, so that a full disk shows early."""
        with self._explaining("save", "it"):
            self.handle.reserve()

    def close(self) -> None:
        self.handle.close()

    @contextlib.contextmanager
    def _explaining(self, verb: Verb, part: str) -> Iterator[None]:
        try:
            yield
        except Failure as failure:
            raise public_error(failure, verb, self.name, part) from None


class NativeJob:
    """A `Job` on the pump's worker threads."""

    def __init__(self, settings: Settings, checksums: bool = False) -> None:
        self._pending: dict[int, CopyTable] = {}
        self._submitted = self._complete = 0
        try:
            self._native = _open(beside_direct_route(settings), checksums)
        except Failure as failure:
            raise self._error(failure) from None

    def submit(self, table: CopyTable) -> None:
        _callers[weakref.ref(self, _callers.pop)] = threading.current_thread()
        rows = table.rows
        numbers = [
            number
            for row in rows
            for number in (
                row.offset,
                row.nbytes,
                row.address + row.start,
                row.capacity - row.start,
            )
        ]
        self._pending[self._submitted] = table
        try:
            self._native.add(
                cast(File, table.file).handle,
                array("Q", numbers),
                table.access,
                *cast(DriverStream, table.gpu or _HOST),
                [row.owner for row in rows],
                {number: row.pattern for number, row in enumerate(rows) if row.pattern},
            )
        except Failure as failure:
            raise self._error(failure) from None
        self._submitted += 1

    def start(self) -> None:
        try:
            self._native.start()
        except Failure as failure:
            raise self._error(failure) from None

    def wait(self, count: int | None = None, report: Reporter = None) -> None:
        count, done = self._submitted if count is None else count, False
        try:
            while not done:
                done = self._native.wait(count, _WAIT_MICROSECONDS)
                if report:
                    report(self._native.finished_bytes())
        except Failure as failure:
            raise self._error(failure) from None
        except BaseException:
            self._native.close()  # A second Ctrl-C can keep the caller from reaching `close`.
            raise
        while self._complete < count:
            del self._pending[self._complete]
            self._complete += 1

    def checksums(self, number: int) -> list[int]:
        try:
            return self._native.checksums(number)
        except Failure as failure:  # Of a later table.
            raise self._error(failure) from None

    def close(self) -> None:
        self._native.close()
        self._pending.clear()

    def _error(self, failure: Failure) -> BaseException:
        *_, number, _ = failure.args
        table = self._pending.get(number) or next(iter(self._pending.values()), None)
        return error_in_table(failure, table)


def _open(it: Settings, checksums: bool) -> "_native.Job":
    return _native.Job(it.threads, it.chunk_bytes, it.slots, it.cpus, checksums, it.direct)


@contextlib.contextmanager
def pinning_ring(settings: Settings, gpu: int) -> Iterator[None]:
    """Has a worker pin the ring meanwhile, for a job that is still being planned."""
    with contextlib.ExitStack() as held:
        with contextlib.suppress(Failure):  # That job meets the same fault, and reports it.
            job = held.enter_context(contextlib.closing(_open(settings, False)))
            job.prepare(gpu)
        yield


def gpu_problem(ordinal: int) -> str | None:
    """Why the pump cannot reach this GPU, or None if it can."""
    if NATIVE_PROBLEM:
        return f"the native module {NATIVE_PROBLEM}"
    try:
        _native.bind_gpu(ordinal)
    except Failure as failure:
        return str(failure.args[1])
    return None


def pinning_problem(file: File, offset: int, nbytes: int, gpu: int) -> str | None:
    """Pins and unpins a range of a file. Returns why that was refused, or None."""
    try:
        _native.pin_and_unpin(file.handle, offset, nbytes, gpu)
    except Failure as failure:
        kind, detail, errno, *_ = failure.args
        return f"{detail}: {os.strerror(errno)}" if kind == "system" else str(detail)
    return None


def driver_reaches(gpu: int) -> bool:
    """Warns once where the driver stands in the way, or the lack of the native module."""
    if TURNED_OFF or (NATIVE_PROBLEM and sys.platform != "linux"):
        return False
    problem = gpu_problem(gpu)
    if problem is not None and problem not in _problems_warned_of:
        _problems_warned_of.add(problem)
        message = f"tensorlift cannot use the CUDA driver ({problem}), so GPU copies are slower."
        warnings.warn(
            without_native_module() if NATIVE_PROBLEM else message, RuntimeWarning, stacklevel=2
        )
    return problem is None


def extend_checksum(before: int, part: int, part_bytes: int) -> int:
    """The CRC32C of two ranges, one after the other, from that of each."""
    return crc32c_share(before, part_bytes) ^ part


def _stop_for_exit() -> None:
    """Ends all copies while their tensors and the driver exist. A waiting daemon thread exits."""
    callers = list(_callers.copy().values())
    _native.stop_for_exit()
    join_daemons(callers)


if NATIVE_PROBLEM is None:
    atexit.register(_stop_for_exit)
