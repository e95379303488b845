"""Reading tensors of open shards onto one device."""

import time
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from tensorlift._api.devices import PLACING_ERRORS, cannot_place, choose_route
from tensorlift._api.progress import progress_bar
from tensorlift._api.records import CacheUse, Report
from tensorlift._format.checksums import stored_checksums
from tensorlift._format.entries import Entry
from tensorlift._frameworks import Device, Tensor
from tensorlift._plan.batches import Batcher
from tensorlift._pump import IO, Access, Failure, Job, Stop, address_of, crc32c, extend_checksum
from tensorlift._pump.settings import choose_settings, pump_enabled
from tensorlift._storage.cache_policy import choose_access
from tensorlift._storage.failures import explain
from tensorlift._storage.shards import Shard
from tensorlift._text import listed, printable, quoted
from tensorlift.errors import ChecksumError

_STAGING_BYTES = 32 << 20

_Reporter = Callable[[int], None] | None


class Request(NamedTuple):
    """Tensors of one shard, in the order of its data."""

    shard: Shard
    names: list[str]
    entries: list[Entry]
    sizes: list[int]

    @classmethod
    def of(cls, shard: Shard, names: list[str]) -> "Request":
        known = shard.header.entries
        entries = [known[name] for name in names]
        return cls(shard, names, entries, [entry.nbytes for entry in entries])


class Loader:
    """Chooses the route and the settings once, for one load or for many small ones."""

    def __init__(self, expected: Sequence[tuple[Shard, int]], device: Device, io: IO) -> None:
        """`expected` gives the bytes that may be read from each shard."""
        self._device = device
        self._pump = pump_enabled(io)
        self._route = choose_route(device, io)
        self._gpu = device.ordinal if self._route == "gpu" else None
        reads = [(shard.source, size) for shard, size in expected]
        accesses = [Access.BUFFERED] * len(reads)
        if self._pump:
            accesses = choose_access(reads, io, tensors_in_host_memory=device.shares_host_memory())
        self._access = dict(zip((shard.header for shard, _ in expected), accesses, strict=True))
        self._cache = _cache_use(accesses)
        self._settings = choose_settings(
            io,
            sum(size for _, size in reads),
            gpu=self._route == "gpu",
            from_disk=self._cache != "read",
        )
        self._guesses: dict[Entry, Job] = {}  # One at most. `pop` hands it to one thread only.

    def load(
        self, requests: Sequence[Request], progress: bool = False, verify: bool = False
    ) -> tuple[dict[str, Tensor], Report]:
        started = time.perf_counter()
        total = 0 if self._device.kind == "meta" else sum(sum(r.sizes) for r in requests)
        stored = [_stored_checksums(request) for request in requests] if verify else []
        if verify and self._device.kind == "meta":
            raise ValueError("verify=True needs a device that holds data, not meta")
        tensors: dict[str, Tensor] = {}
        try:
            with progress_bar(progress, "Loading", total) as report:
                load = self._load_staged if self._route == "framework" else self._load_pumped
                found = iter(load(requests, tensors, report, verify))
            for request in requests:
                request.shard.source.check_unchanged()
            for request, checksums in zip(requests, stored, strict=False):
                _compare_checksums(request, checksums, found)
        except BaseException:
            # A traceback keeps its frames' variables, and with them the device's memory.
            tensors.clear()
            raise
        return tensors, Report(self._route, total, time.perf_counter() - started, self._cache)

    def load_one(self, shard: Shard, name: str, entry: Entry, then: Entry | None) -> Tensor:
        """As short as can be, since the link idles between two of these calls.

        `then` is the tensor that will probably be asked for next.
        """
        if self._route == "framework":
            return self.load([Request.of(shard, [name])])[0][name]
        held: list[Tensor] = []
        access = self._access[shard.header]
        try:
            job = self._guesses.pop(entry, None) or Job(self._settings)
            try:
                table = self._allocate(shard, [name], [entry], held)
                job.add(shard.source.file, table, access, held, self._gpu, self._device.stream())
                if then and self._gpu is not None and then not in self._guesses:
                    # Into the ring only, so that a wrong guess takes no memory on the GPU.
                    guess = Job(self._settings)
                    offset = shard.header.data_start + then.data_offsets[0]
                    guess.guess(shard.source.file, offset, then.nbytes, access, self._gpu)
                    self._guesses = {then: guess}  # Last: another thread may take it at once.
                job.wait()
            finally:
                job.close()
            shard.source.check_unchanged()
            return held[0]
        except Failure as failure:
            raise _explain(shard, Stop(*failure.args)) from None
        finally:
            held.clear()

    def _load_pumped(
        self,
        requests: Sequence[Request],
        tensors: dict[str, Tensor],
        report: _Reporter,
        verify: bool,
    ) -> list[int]:
        """With `verify`, returns the checksum of each tensor in turn."""
        stream = self._device.stream()
        shard_of_batch: list[Shard] = []
        batch: list[Tensor] = []
        try:
            job = Job(self._settings, verify)
            try:
                for (shard, names, entries, _), part in _batches(requests):
                    table = self._allocate(shard, names[part], entries[part], batch)
                    tensors.update(zip(names[part], batch, strict=True))
                    shard_of_batch.append(shard)
                    access = self._access[shard.header]
                    job.add(shard.source.file, table, access, batch, self._gpu, stream)
                    batch.clear()
                job.wait(report)
                return job.checksums()
            finally:
                job.close()
                batch.clear()
        except Failure as failure:
            stop = Stop(*failure.args)
            shard = shard_of_batch[stop.batch] if shard_of_batch else requests[0].shard
            raise _explain(shard, stop) from None

    def _allocate(
        self, shard: Shard, names: list[str], entries: list[Entry], batch: list[Tensor]
    ) -> list[int]:
        """Appends the tensors to `batch`, and returns the table that fills them."""
        data_start = shard.header.data_start
        allocate = self._device.allocate
        table: list[int] = []
        try:
            for entry in entries:
                tensor, address, room = allocate(entry)
                batch.append(tensor)
                del tensor
                begin, end = entry.data_offsets
                table += (data_start + begin, end - begin, address, room)
        except PLACING_ERRORS as error:
            raise cannot_place(shard.source.name, names[len(batch)], self._device, error) from error
        return table

    def _load_staged(
        self,
        requests: Sequence[Request],
        tensors: dict[str, Tensor],
        report: _Reporter,
        verify: bool,
    ) -> list[int]:
        """A host read and the framework's own copy, a bounded piece at a time."""
        largest = max((max(request.sizes, default=0) for request in requests), default=0)
        staging = memoryview(bytearray(min(largest, _STAGING_BYTES)))
        done = 0
        checksums = []
        for shard, names, entries, _ in requests:
            for name, entry in zip(names, entries, strict=True):
                first = shard.header.data_start + entry.data_offsets[0]
                checksums.append(0)
                size = 0 if self._device.kind == "meta" else entry.nbytes
                try:
                    tensors[name] = self._device.allocate(entry)[0]
                    for start in range(0, size, _STAGING_BYTES):
                        piece = staging[: size - start]
                        self._read(shard, first + start, piece)
                        self._device.write(tensors[name], start, piece)
                        if verify:
                            checksums[-1] = extend_checksum(
                                checksums[-1], crc32c(piece), len(piece)
                            )
                        done += len(piece)
                        if report:
                            report(done)
                except Failure as failure:
                    raise _explain(shard, Stop(*failure.args)) from None
                except PLACING_ERRORS as error:
                    raise cannot_place(shard.source.name, name, self._device, error) from error
        return checksums

    def _read(self, shard: Shard, offset: int, target: memoryview) -> None:
        if not self._pump:
            shard.source.file.read_into(offset, target)
            return
        job = Job(self._settings)
        try:
            table = [offset, len(target), address_of(target), len(target)]
            job.add(shard.source.file, table, self._access[shard.header], [target])
            job.wait()
        finally:
            job.close()


def _batches(requests: Sequence[Request]) -> Iterator[tuple[Request, slice]]:
    batcher = Batcher()
    for request in requests:
        for part in batcher.split(request.sizes):
            yield request, part


def _explain(shard: Shard, stop: Stop) -> BaseException:
    name = shard.header.name_at(stop.offset)
    part = "its tensors" if name is None else f"tensor {quoted(name)}"
    return explain(stop, shard.source.name, "load", part)


def _stored_checksums(request: Request) -> list[int]:
    source, header = request.shard
    return stored_checksums(source.name, header.metadata, request.names)


def _compare_checksums(request: Request, stored: list[int], found: Iterator[int]) -> None:
    pairs = zip(request.names, stored, found, strict=False)
    if damaged := [name for name, expected, actual in pairs if expected != actual]:
        raise ChecksumError(
            f"{printable(request.shard.source.name)}: the data of {listed(damaged)} does not match "
            "its checksum. The file is damaged, or was edited by a program that kept the old sums."
        )


def _cache_use(accesses: Sequence[Access]) -> CacheUse:
    if Access.DIRECT in accesses:
        return "bypassed"
    return "filled" if Access.FILL_CACHE in accesses else "read"
