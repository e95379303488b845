"""One load from a checkpoint, from its borrowed files to its report."""

import time
from collections.abc import Iterable, Sequence
from contextlib import ExitStack, suppress

from tensorlift._api.loader import Loader, Routes
from tensorlift._api.peers import Exchange, Peers
from tensorlift._api.progress import Reporter, progress_bar
from tensorlift._api.reads import Read
from tensorlift._api.records import Report
from tensorlift._api.selection import DeviceMap
from tensorlift._frameworks import Device
from tensorlift._pump import IO, Failure, Job
from tensorlift._pump.settings import choose_settings
from tensorlift._storage.shards import Shard

_LEAST_WARM_UP_BYTES = 64 << 20


class Call(ExitStack):
    """Has its own handles on the files, so that closing the checkpoint does not disturb it."""

    devices: DeviceMap

    def __init__(self, shards: list[Shard], io: IO, progress: bool, peers: Peers | None) -> None:
        super().__init__()
        self._started = time.perf_counter()
        self._progress = progress
        self._peers = peers
        self.shards = shards
        self.routes = Routes(io)
        for shard in shards:
            self.callback(shard.source.close)

    def warm_up(self, devices: Iterable[Device], nbytes: int | None = None) -> None:
        """Has the ring pinned while Python plans to read `nbytes`, or else everything."""
        gpu = next((it for it in devices if it.kind == "cuda" and self.routes[it] == "gpu"), None)
        if nbytes is None:
            nbytes = sum(shard.source.size - shard.header.data_start for shard in self.shards)
        if gpu is None or nbytes < _LEAST_WARM_UP_BYTES:
            return
        with suppress(Failure):  # The load itself meets the same fault, and words it.
            job = Job(choose_settings(self.routes.io, nbytes, gpu=True, from_disk=False))
            self.callback(job.close)
            job.prepare(gpu.ordinal)

    def begin(self, reads: Sequence[Read]) -> tuple[Loader, Reporter]:
        loader = Loader.for_reads(reads, self.routes)
        self._cache, self._bytes = loader.cache, sum(read.nbytes for read in reads)
        self._route = self.routes.of({read.device for read in reads} or self.devices.used)
        report = self.enter_context(progress_bar(self._progress, "Loading", self._bytes))
        return loader, self._peers.watching(report) if self._peers else report

    def exchange(self, loader: Loader, reads: Sequence[Read], possible: bool) -> Exchange | None:
        return self._peers.exchange(self.shards, loader, reads, possible) if self._peers else None

    def report(self) -> Report:
        return Report(self._route, self._bytes, time.perf_counter() - self._started, self._cache)
