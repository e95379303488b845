"""`FrameworkJob`: the `Job` for a GPU that only the framework's own calls reach.

Each chunk takes a pinned slot and two steps. In a load, a host job's threads fill the slot from the
file, and the framework then copies it on a side stream. A save takes the steps the other way round.
One thread makes all of the framework's calls, since several would mostly wait for the GIL.
"""

import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from typing import NamedTuple, cast

from tensorlift._os.signals import intercepting
from tensorlift._pump.backend import crc32c_share
from tensorlift._pump.compiled import Failure
from tensorlift._pump.failures import error_in_table
from tensorlift._pump.gpu import FrameworkStream, Slot, Stretch, needs_framework
from tensorlift._pump.job import Job
from tensorlift._pump.portable.chunks import Piece, pieces_of
from tensorlift._pump.portable.threads import SMALL_JOB_BYTES, Taken, ThreadedJob
from tensorlift._pump.settings import Settings
from tensorlift._pump.table import CopyTable

_NAP_SECONDS = 100e-6


class SlotChunk(NamedTuple):
    pieces: list[Piece]  # They lie end to end in the slot.
    nbytes: int
    may_start: Callable[[], bool] | None  # None for a whole table that needs no slot.


class FrameworkJob(ThreadedJob[SlotChunk]):
    def __init__(self, settings: Settings, checksums: bool, open_host: Callable[[], Job]) -> None:
        super().__init__(settings, checksums, threads=1)
        self._open_host = open_host

    def submit(self, table: CopyTable) -> None:
        super().submit(table)
        self._start_unless_small()  # The link works while the caller allocates.

    def _cut(self, table: CopyTable) -> Iterator[SlotChunk]:
        if not needs_framework(table.gpu):
            rows = [Piece(number, 0, it.nbytes, 0, 0) for number, it in enumerate(table.rows)]
            yield SlotChunk(rows, table.nbytes, None)
            return
        gpu = cast(FrameworkStream, table.gpu)
        with _explaining(table):
            may_start = gpu.mark()
        pieces: list[Piece] = []
        used, limit = 0, gpu.slot_bytes
        for number, row in enumerate(table.rows):
            for piece in pieces_of(number, row.address + row.start, row.nbytes, limit):
                if used + piece.nbytes > limit:
                    yield SlotChunk(pieces, used, may_start)
                    pieces, used = [], 0
                pieces.append(piece)
                used += piece.nbytes
        if pieces:
            yield SlotChunk(pieces, used, may_start)

    def _run_on_caller(self) -> None:
        """Raised between two steps, Ctrl-C could lose a slot with its copy still under way."""

        def fail_at_next_check(interrupt: BaseException) -> bool:
            self._error = interrupt
            return True

        with intercepting(fail_at_next_check):
            self._run_or_fail()

    def _run(self) -> None:
        with closing(_Pipeline(self._open_host(), self._summing, self._check_going)) as pipeline:
            taken = self._take()
            while taken or pipeline.is_busy:
                if taken and pipeline.admit(taken):
                    taken = self._take()
                elif pipeline.is_busy:
                    for done, shares in pipeline.advance():
                        self._finish(done, shares)
                    taken = taken or self._take()
                else:
                    # Waiting here, a long kernel holds up neither a slot nor the end of the job.
                    time.sleep(_NAP_SECONDS)
                self._check_going()


@dataclass
class _Flight:
    taken: Taken[SlotChunk]
    slot: Slot | None
    number: int = 0  # Of its table in the host job.

    @property
    def writing(self) -> bool:
        return self.taken.table.access.writes


class _Pipeline:
    """The chunks that are on their first step and on their second, oldest first."""

    def __init__(self, host: Job, summing: bool, check: Callable[[], None]) -> None:
        """`check` raises if the work is to stop."""
        self._host, self._summing, self._check = host, summing, check
        self._first: deque[_Flight] = deque()
        self._second: deque[_Flight] = deque()
        self._submitted = 0

    @property
    def is_busy(self) -> bool:
        return bool(self._first or self._second)

    def admit(self, taken: Taken[SlotChunk]) -> bool:
        """False where the chunk must wait for a slot, or for the work that its caller queued."""
        slot = None
        with _explaining(taken.table):
            if may_start := taken.chunk.may_start:
                gpu = cast(FrameworkStream, taken.table.gpu)
                if not (may_start() and (slot := gpu.take_slot(wait=not self.is_busy))):
                    return False
            self._first.append(flight := _Flight(taken, slot))
            self._start_step(flight, on_host=not flight.writing)
        return True

    def advance(self) -> Iterator[tuple[Taken[SlotChunk], list[int]]]:
        """Waits for one step. Gives the chunks that are complete, with their shares of the sums."""
        must_wait = not self._first
        if self._first:
            flight = self._first[0]
            with _explaining(flight.taken.table):
                self._await_step(flight, on_host=not flight.writing)
                self._start_step(flight, on_host=flight.writing)
            self._second.append(self._first.popleft())
        while self._second:
            flight = self._second[0]
            with _explaining(flight.taken.table):
                if not must_wait and (flight.writing or (flight.slot and flight.slot.is_copying())):
                    return
                self._await_step(flight, on_host=flight.writing)
                self._second.popleft()
                if flight.slot:
                    flight.slot.release()
            must_wait = False
            yield flight.taken, self._shares(flight)

    def close(self) -> None:
        self._host.close()
        for flights in (self._first, self._second):
            while flights:
                if slot := flights.pop().slot:
                    with suppress(RuntimeError):  # The first error is on its way.
                        slot.release()

    def _start_step(self, flight: _Flight, on_host: bool) -> None:
        chunk, table = flight.taken.chunk, flight.taken.table
        if on_host:
            self._host.submit(_table_of_slot(table, chunk, flight.slot) if flight.slot else table)
            flight.number, self._submitted = self._submitted, self._submitted + 1
            if chunk.nbytes > SMALL_JOB_BYTES:
                self._host.start()
        elif flight.slot:
            flight.slot.start_copy(_stretches_of(table, chunk), to_gpu=not flight.writing)

    def _await_step(self, flight: _Flight, on_host: bool) -> None:
        if on_host:
            self._host.wait(flight.number + 1, lambda _: self._check())
        elif flight.slot:
            flight.slot.wait()

    def _shares(self, flight: _Flight) -> list[int]:
        sums = self._host.checksums(flight.number) if self._summing else []
        pairs = zip(sums, flight.taken.chunk.pieces, strict=False)
        return [crc32c_share(checksum, piece.bytes_after) for checksum, piece in pairs]


def _table_of_slot(table: CopyTable, chunk: SlotChunk, slot: Slot) -> CopyTable:
    part, used = CopyTable(table.verb, table.file, table.access), 0
    for piece in chunk.pieces:
        row = table.rows[piece.row]
        offset, pattern = row.locate(piece.start)
        part.add(
            offset,
            piece.nbytes,
            slot.address,
            chunk.nbytes,
            pattern,
            owner=slot,
            start=used,
            tensor_name=row.tensor_name,
        )
        used += piece.nbytes
    return part


def _stretches_of(table: CopyTable, chunk: SlotChunk) -> list[Stretch]:
    owners = (table.rows[piece.row].owner for piece in chunk.pieces)
    return [
        Stretch(owner[0] if isinstance(owner, tuple) else owner, piece.address, piece.nbytes)
        for owner, piece in zip(owners, chunk.pieces, strict=True)
    ]


@contextmanager
def _explaining(table: CopyTable) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        failure = Failure("framework", str(error).strip().removesuffix("."), 0, 0, 0)
        raise error_in_table(failure, table) from None
