"""A load in progress: every call that reads more than one plain tensor runs through here."""

import math
import traceback
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from tensorlift._api.devices import PLACING_ERRORS, cannot_place
from tensorlift._api.loader import Loader
from tensorlift._api.progress import Reporter
from tensorlift._api.reads import Read, Step, plan_steps
from tensorlift._api.reserver import Reserver
from tensorlift._api.scratch import Scratch, Slab
from tensorlift._api.verifier import Verifier
from tensorlift._frameworks import Device, Tensor
from tensorlift._pump import Failure, Pattern, Stop, crc32c
from tensorlift._storage.failures import explain_read
from tensorlift._storage.shards import Shard

# Host arrays that wait to be copied into a framework are memory beyond the tensors.
_UNCOPIED_BYTES = 128 << 20
# So many steps share the read-ahead, so that the pump has work while one is handed out.
_STEPS_AHEAD = 8


class _Queued(NamedTuple):
    step: Step
    tensors: list[Tensor]  # One for each of its reads.
    slab: Slab | None


class Loading:
    """Keeps the pump supplied with steps, and hands out complete tensors in the order of the reads.

    One thread at a time may use it. When a method raises, it is closed and nothing is copying.
    """

    def __init__(
        self,
        loader: Loader,
        reads: Sequence[Read],
        *,
        verify: bool = False,
        read_ahead: float = math.inf,
        report: Reporter = None,
        reserve: bool = False,
        alone_above: float = math.inf,
    ) -> None:
        """`read_ahead` bounds the bytes of tensors that are allocated and not yet taken.

        Under such a bound, blocks are reserved only with `reserve`, since they may double it. A
        tensor larger than `alone_above` is read only when it is asked for, and nothing else is
        until the next one is.
        """
        devices = {read.device for read in reads}
        self._loader = loader
        self._report = report
        self._alone_above = alone_above
        self._verifier = Verifier(reads, loader) if verify else None
        copying = any(device.copies for device in devices)
        self._read_ahead = min(read_ahead, _UNCOPIED_BYTES) if copying else read_ahead
        self._scratch = Scratch(
            reads, (d for d in devices if loader.gpu_of(d) is not None), loader.remote
        )
        reserving = reserve or self._read_ahead == math.inf
        self._reserver = None
        if reserving and any(device.kind == "cuda" for device in devices):
            self._reserver = Reserver(reads, self._read_ahead, self._scratch)
        for device in devices:
            device.expect(read.result for read in reads if read.device is device)
        self._steps = plan_steps(reads, self._read_ahead / _STEPS_AHEAD, self._scratch.slab_bytes)
        self._next = next(self._steps, None)
        self._queued: deque[_Queued] = deque()
        self._ready: deque[tuple[Read, Tensor]] = deque()
        self._ahead = self._bytes_read = self._finished_steps = 0
        self._shards: list[Shard] = []  # Of each step that was queued.
        self._unsettled: set[Device] = set()  # They may still be running our casts.
        self.unreliable: set[str] = set()  # Existing tensors that hold neither old nor new values.
        self._in_pieces: Tensor = None  # The tensor that the next step goes on with.
        self._job = None
        with self._guarded():
            self._job = loader.new_job(verify) if loader.pump else None

    def start(self) -> None:
        """Sets the pump going on as much as the read-ahead allows."""
        with self._guarded():
            self._top_up()
            if self._job:
                self._job.start()

    def take(self) -> tuple[str, Tensor] | None:
        """The next tensor, or None after the last."""
        with self._guarded():
            while not self._ready and self._advance():
                pass
            self._settle()
            if not self._ready:
                return None
            read, tensor = self._ready.popleft()
            self._ahead -= read.new_bytes
            if read.new_bytes <= self._alone_above:
                self._top_up()
            if self._job:
                self._job.start()
            return read.label, tensor

    def take_all(self) -> dict[str, Tensor]:
        tensors: dict[str, Tensor] = {}
        try:
            with self._guarded():
                while self._advance():
                    self._ahead -= sum(read.new_bytes for read, _ in self._ready)
                    tensors.update((read.label, tensor) for read, tensor in self._ready)
                    self._ready.clear()
                self._settle()
        except BaseException:
            tensors.clear()
            raise
        self.close()
        return tensors

    def close(self) -> None:
        try:
            if self._job:
                self._job.close()
            while self._unsettled:
                self._unsettled.pop().synchronize()
        finally:
            # A traceback keeps its frames' variables, and with them the device's memory.
            for queued in self._queued:
                queued.tensors.clear()
            self._queued.clear()
            self._ready.clear()
            self._scratch.clear()
            self._next = self._job = self._in_pieces = None

    @contextmanager
    def _guarded(self) -> Iterator[None]:
        try:
            try:
                yield
            except Failure as failure:
                stop = Stop(*failure.args)
                if not self._shards:
                    raise SystemExit from None  # Only an exit refuses a job before its work.
                raise explain_read(stop, self._shards[stop.batch]) from None
        except BaseException as error:
            self.close()
            traceback.clear_frames(error.__traceback__)
            if error.__context__:
                traceback.clear_frames(error.__context__.__traceback__)
            raise

    def _advance(self) -> bool:
        """Completes one step. False where none is left."""
        self._top_up(waiting=True)
        if not self._queued:
            return False
        self._finish(self._queued[0])
        self._queued.popleft()
        return True

    def _top_up(self, waiting: bool = False) -> None:
        while step := self._next:
            if step.new_bytes > self._alone_above and not waiting:
                return
            busy = self._queued or self._ready
            if busy and step.new_bytes and self._ahead + step.new_bytes > self._read_ahead:
                return
            slab = None
            if step.pieces and not (slab := self._take_slab(step.reads[0])):
                return
            self._ahead += step.new_bytes
            self._queued.append(_Queued(step, [], slab))
            self._queue(self._queued[-1])
            self._next = next(self._steps, None)

    def _take_slab(self, read: Read) -> Slab | None:
        try:
            return self._scratch.take(read.device)
        except PLACING_ERRORS as error:
            raise cannot_place(read.shard.source.name, read.name, read.device, error) from error

    def _queue(self, queued: _Queued) -> None:
        step, tensors, slab = queued
        shard, device = step.reads[0].shard, slab.device if slab else step.reads[0].device
        self._shards.append(shard)
        table: list[int] = []
        patterns: dict[int, Pattern] = {}
        for row, read in enumerate(step.reads):
            if slab:
                _, _, position, nbytes, place = step.pieces[row]
                tensors.append(self._in_pieces if position else self._place(read)[0])
                address, room = slab.address + place, self._scratch.slab_bytes - place
            else:
                position, nbytes = 0, read.nbytes
                tensor, address, room = self._place(read)
                tensors.append(tensor)
            offset, pattern = read.source(position)
            table += (offset, nbytes, address, room)
            if pattern:
                patterns[row] = pattern
        self._in_pieces = tensors[-1] if slab and position + nbytes < read.nbytes else None
        if not slab:
            self.unreliable.update(read.label for read in step.reads if read.into)
        if self._job:
            owners, gpu = [slab] if slab else tensors, self._loader.gpu_of(device)
            access = self._loader.access[shard.header]
            self._job.add(shard.source.file, table, access, owners, gpu, device.stream(), patterns)

    def _place(self, read: Read) -> tuple[Tensor, int, int]:
        if self._reserver:
            self._reserver.before_allocating()
        return place_of(read)

    def _finish(self, queued: _Queued) -> None:
        step, tensors, slab = queued
        checksums = self._await(queued)
        complete = []
        for row, read in enumerate(step.reads):
            position, nbytes = step.pieces[row][2:4] if slab else (0, read.nbytes)
            if self._verifier:
                self._verifier.note(checksums[row], nbytes)
            if slab and nbytes:
                self._write(queued, row)
            if position + nbytes == read.nbytes and self._sound(read):
                complete.append(row)
        step.reads[0].shard.source.check_unchanged()
        for row in complete:
            read = step.reads[row]
            if read.recast:
                with self._casting(read):
                    read.device.recast(tensors[row], read.entry.dtype)
            self._ready.append((read, finished(read, tensors[row])))
            self.unreliable.discard(read.label)
        tensors.clear()
        if slab:
            self._scratch.give_back(slab)

    def _await(self, queued: _Queued) -> Sequence[int]:
        """Returns the checksum of each row, where they are wanted."""
        self._finished_steps += 1
        if self._job:
            self._job.wait(self._report, self._finished_steps)
            return self._job.checksums(self._finished_steps - 1) if self._verifier else ()
        assert queued.slab
        checksums = []
        for read, _, position, nbytes, place in queued.step.pieces:
            target = queued.slab.content[place : place + nbytes]
            offset, pattern = read.source(position)
            with self._as_batch(self._finished_steps - 1):
                read.shard.source.file.read_into(offset, target, pattern)
            checksums.append(crc32c(target) if self._verifier else 0)
            self._bytes_read += nbytes
        if self._report:
            self._report(self._bytes_read)
        return checksums

    def _write(self, queued: _Queued, row: int) -> None:
        assert queued.slab
        read, window, _, nbytes, place = queued.step.pieces[row]
        content = queued.slab.content[place : place + nbytes]
        if read.into:
            self.unreliable.add(read.label)
        with self._casting(read):
            read.device.write(queued.tensors[row], window, content, read.entry.dtype)

    @contextmanager
    def _casting(self, read: Read) -> Iterator[None]:
        self._unsettled.add(read.device)
        try:
            yield
        except PLACING_ERRORS as error:
            raise cannot_place(read.shard.source.name, read.name, read.device, error) from error

    def _sound(self, read: Read) -> bool:
        if not self._verifier:
            return True
        with self._as_batch(self._finished_steps - 1):
            return self._verifier.conclude(read)

    @contextmanager
    def _as_batch(self, number: int) -> Iterator[None]:
        """For reads outside the job, whose failures do not know their step."""
        try:
            yield
        except Failure as failure:
            raise explain_read(Stop(*failure.args), self._shards[number]) from None

    def _settle(self) -> None:
        while self._unsettled:
            self._unsettled.pop().synchronize()
        if self._verifier:
            self._verifier.raise_if_damaged()


def place_of(read: Read) -> tuple[Tensor, int, int]:
    """The tensor that a read fills, with its address and length."""
    if read.into:
        return read.into.tensor, read.into.address or 0, read.into.tensor.nbytes
    try:
        return read.device.allocate(read.result)
    except PLACING_ERRORS as error:
        raise cannot_place(read.shard.source.name, read.name, read.device, error) from error


def finished(read: Read, tensor: Tensor) -> Tensor:
    try:
        return read.device.finish(tensor)
    except PLACING_ERRORS as error:
        raise cannot_place(read.shard.source.name, read.name, read.device, error) from error
