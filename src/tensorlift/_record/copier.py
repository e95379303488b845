"""`Copier`: the copies that a loader makes from stored tensors, each by the quickest right way."""

import threading
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

import torch

from tensorlift._encodings import DerivedEntry
from tensorlift._format.dtypes import CODES
from tensorlift._frameworks import Device, name_of_dtype
from tensorlift._frameworks import torch as adapter
from tensorlift._load.direct import direct_route
from tensorlift._load.plan import LoadPlan, Planner
from tensorlift._load.reader import TensorReader
from tensorlift._load.reads import Into, Read
from tensorlift._load.run import LoadRun
from tensorlift._load.settings import ReadSettings
from tensorlift._load.verify import Verifier
from tensorlift._plan.regions import Region
from tensorlift._pump import IO
from tensorlift._pump.native import pinning_ring
from tensorlift._record.ahead import ReadAhead
from tensorlift._record.feed import Feed
from tensorlift._record.fetcher import Fetcher
from tensorlift._record.forecast import Forecast, StoredPart
from tensorlift._record.values import Stored
from tensorlift._storage.tree import Shard
from tensorlift.errors import SafetensorError

# A few requests may come late from a loader's threads. More mean that it has gone elsewhere.
_MISSES_TO_START_AGAIN = 4
# A read that needs more scratch memory than this takes the place of what was read ahead.
_SMALL_SCRATCH_BYTES = 8 << 20
# With so few, the direct route carries much. A window takes 32 MiB of a step, so only a wider slab
# leaves the readers work meanwhile. With more readers, wide slabs gain nothing.
_FEW_READERS, _WIDE_SLAB_BYTES = 4, 56 << 20


class Copier:
    """Threads may share it."""

    def __init__(self, io: IO, order: Sequence[Stored], whole: bool) -> None:
        """`order` and `whole` are those of `Forecast`."""
        self.planner = Planner(io)
        self.readers: dict[Shard, TensorReader] = {}
        self.gpu_is_idle = False  # Whether nothing but this load uses it.
        self.failure: SafetensorError | None = None  # A library may swallow it.
        self.bytes_to: Counter[Device] = Counter()  # As the tensors count them, not the files.
        self.direct_bytes = 0
        self.reads_ahead = True
        self.remote = False  # Whether any of the files is.
        self._forecast = Forecast(order, whole)
        self._fetcher = Fetcher(io, order, whole)
        self._lock = threading.RLock()
        self._ahead: ReadAhead | None = None
        self._misses = 0
        self._settings: dict[Device, ReadSettings] = {}
        self._held = ExitStack()
        self._parts: defaultdict[Stored, set[Region | None]] = defaultdict(set)

    def add(self, shards: Sequence[Shard]) -> None:
        """No read may be pending."""
        with self._lock:
            self.release()
            self.readers |= {shard: TensorReader(shard, self.planner.io) for shard in shards}
            for source in (shard.source for shard in shards if shard.source.remote):
                self.remote = True
                source.expect(source.size)  # No one of the many small plans would say so.

    def prepare(self, gpu: Device) -> ReadSettings:
        """Chooses the route to a GPU, and starts to pin the ring."""
        if settings := self._settings.get(gpu):
            return settings
        sizes = {shard: shard.source.size for shard in self.readers}
        settings = self.planner.settings(sizes, [gpu])
        if settings.by_native_pump and not self._settings:
            self._held.enter_context(pinning_ring(settings.pump, gpu.ordinal))
            route = direct_route(settings, [gpu], sum(sizes.values()), idle=self.gpu_is_idle)
            settings = self._held.enter_context(route)
        self._settings[gpu] = settings
        return settings

    def open_feed(self, gpu: Device) -> Feed:
        settings = self.prepare(gpu)
        few_readers = settings.pump.direct and settings.pump.threads <= _FEW_READERS
        planner = Planner(settings.io, _WIDE_SLAB_BYTES) if few_readers else self.planner
        return Feed(planner, settings)

    def copy(self, stored: Stored, region: Region | None, target: torch.Tensor) -> None:
        """When this returns, the target has its values, or will have them in its stream's order."""
        device = adapter.device_of(target)
        try:
            if self.reads_ahead and self.remote and not target.is_meta:
                self._copy_from_network((stored, region), target, device)
            elif self.reads_ahead and self.planner.route(device).on_gpu:
                with self._lock:
                    self._copy_to_gpu((stored, region), target, device)
            else:
                self.readers[stored.shard].run(self.read(stored, region, target, device))
        except SafetensorError as error:
            self.failure = self.failure or error
            raise
        self.count(stored, region, device)

    def has_fetched(self, request: StoredPart) -> bool:
        """Whether `copy` would take it from memory. If not, the caller must read it by itself."""
        if not self.remote:
            return False
        with self._lock:
            if not (held := self._fetcher.holds(request)):
                self._fetcher.note(request)
        return held

    def fetch_on(self) -> None:
        """Keeps the network busy while the caller works with what it has read."""
        if self.remote:
            with self._fetching():
                self._fetcher.keep_up()

    def read(
        self, stored: Stored, region: Region | None, target: torch.Tensor, device: Device
    ) -> Read:
        plain = target.is_contiguous() and device.kind != "other"
        into = Into(target, target.data_ptr() if plain else None)
        cast = None if target.dtype == stored.dtype else CODES[name_of_dtype(target.dtype)]
        return self.planner.read(stored.shard, stored.name, device, region, cast=cast, into=into)

    def count(self, stored: Stored, region: Region | None, device: Device) -> None:
        self.bytes_to[device] += region.nbytes if region else stored.nbytes
        if stored.shard.header.checksums:
            self._parts[stored].add(region)

    def run(self, reads: Sequence[Read]) -> LoadPlan:
        """Completes reads to GPUs, as one ordinary load."""
        with self._lock:
            self._make_room(reads)
            plan, prepared = self.planner.plan(reads), self.prepare(reads[0].device)
            LoadRun(plan._replace(settings=plan.settings.through(prepared.pump.direct))).take_all()
        return plan

    def check_parts(self) -> None:
        """A tensor whose parts were all read has a checksum to meet, although no read was whole."""
        unchecked = []
        for stored, regions in list(self._parts.items()):
            sizes = [region.nbytes if region else stored.nbytes for region in regions]
            if sum(sizes) >= stored.nbytes:
                del self._parts[stored]
                unchecked += [stored] if max(sizes) < stored.nbytes else []
        self.check(unchecked)

    def check(self, tensors: Sequence[Stored]) -> None:
        """Reads them through a small buffer, and raises where their checksums do not match."""
        host = adapter.open_device(None)
        summed = (it for it in tensors if it.shard.header.checksums)
        if reads := [self.planner.read(it.shard, it.name, host) for it in summed]:
            plan = self.planner.plan(reads)
            Verifier(plan).check(plan.checksums)
            for read in (it for it in reads if it.derived):  # Only their values can be checked.
                LoadRun(self.planner.plan([read])).take_all()

    def release(self) -> None:
        """Gives back all memory and pinned pages. A later copy takes them anew."""
        with self._lock:
            self._stop_reading_ahead()
            self._fetcher.close()
            self.direct_bytes += sum(it.direct_bytes for it in self._settings.values())
            self._settings.clear()
            self._held.close()

    def _copy_from_network(self, request: StoredPart, target: torch.Tensor, device: Device) -> None:
        stored = request[0]
        with self._fetching():
            self._fetcher.expect(request)
            if self._fetcher.holds(request):
                if stored.shard.header.checksums and self._fetcher.fetched_whole(stored):
                    self._parts[stored].add(None)
                return self._fetcher.serve(request, target)
            self._fetcher.note(request)
        self.readers[stored.shard].run(self.read(*request, target, device))

    @contextmanager
    def _fetching(self) -> Iterator[None]:
        with self._lock:
            try:
                yield
            except BaseException:
                self._fetcher.close()
                raise

    def _copy_to_gpu(self, request: StoredPart, target: torch.Tensor, gpu: Device) -> None:
        try:
            stored = request[0]
            # What is made from other files has no bytes of its own to read ahead.
            if isinstance(stored.shard.header.entries[stored.name], DerivedEntry) or not (
                self._served(request, target, gpu) or self._served_anew(request, target, gpu)
            ):
                settings = self.prepare(gpu)
                self._make_room([read := self.read(*request, target, gpu)])
                self.readers[read.shard].run(read, settings)
        except BaseException:
            self._stop_reading_ahead()
            raise
        self._forecast.served.add(request)

    def _served(self, request: StoredPart, target: torch.Tensor, gpu: Device) -> bool:
        if not (self._ahead and self._ahead.serve(request, target, gpu)):
            return False
        self._misses = 0
        return True

    def _served_anew(self, request: StoredPart, target: torch.Tensor, gpu: Device) -> bool:
        """Reading ahead starts at a request that the forecast would have got right."""
        if not self._forecast.expects(request):
            self._forecast.learn(request)
            return False
        self._misses += 1
        if request in self._forecast.served or (
            self._ahead and not self._ahead.is_empty and self._misses < _MISSES_TO_START_AGAIN
        ):
            return False
        self._stop_reading_ahead(before=request[0])
        self._ahead = ReadAhead(self.open_feed(gpu), self._forecast, request[0], gpu)
        return self._served(request, target, gpu)

    def _make_room(self, reads: Sequence[Read]) -> None:
        if sum(it.nbytes for it in reads if it.spans or not it.straight) > _SMALL_SCRATCH_BYTES:
            self._stop_reading_ahead()

    def _stop_reading_ahead(self, before: Stored | None = None) -> None:
        ahead, self._ahead = self._ahead, None
        if ahead:
            ahead.close(before)
