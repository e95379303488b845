"""Which job a load takes, and how that reads each file."""

from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple, Self, TypeAlias

from tensorlift._format.header import Header
from tensorlift._frameworks import Device
from tensorlift._load.route import Route
from tensorlift._pump import IO, Access, DirectRoute, Job, open_pump_job
from tensorlift._pump.settings import Settings, choose_access, choose_settings, pump_enabled
from tensorlift._storage.remote.job import RemoteJob
from tensorlift._storage.tree import Shard

CacheUse: TypeAlias = Literal["read", "filled", "bypassed"]


class ReadSettings(NamedTuple):
    """How a load reads its files."""

    io: IO
    remote: bool
    pump: Settings
    access: Mapping[Header, Access]
    cache: CacheUse

    @property
    def by_native_pump(self) -> bool:
        """For a load to GPUs: whether one native job takes its bytes all the way."""
        return not (self.remote or self.pump.by_framework)

    @property
    def direct_bytes(self) -> int:
        """What its jobs have sent by the direct route so far."""
        return self.pump.direct.copied_bytes() if self.pump.direct else 0

    def through(self, route: DirectRoute | None) -> Self:
        return self._replace(pump=self.pump._replace(direct=route))

    def open_job(self, checksums: bool = False) -> Job:
        if self.remote:
            return RemoteJob(self.pump, checksums, self.io)
        return open_pump_job(self.pump, checksums)


def read_settings(
    io: IO, sizes: Mapping[Shard, int], routes: Mapping[Device, Route]
) -> ReadSettings:
    for shard, nbytes in sizes.items():
        shard.source.expect(nbytes)
    # Remote bytes always come by threads, though without the pump only as far as the host.
    remote = any(shard.source.remote for shard in sizes)
    threaded = remote or pump_enabled(io)
    accesses = [Access.READ] * len(sizes)
    if threaded:
        files = [(shard.source.file, size) for shard, size in sizes.items()]
        on_host = any(device.shares_host_memory() for device in routes)
        accesses = choose_access(files, io, tensors_in_host_memory=on_host)
    cache = _cache_use(accesses)
    streams = [device.gpu_stream() for device, route in routes.items() if route.on_gpu]
    pump = choose_settings(io, sum(sizes.values()), streams, from_disk=cache != "read")
    return ReadSettings(
        io=io,
        remote=remote,
        pump=pump if threaded else pump._replace(threads=0),
        access={shard.header: it for shard, it in zip(sizes, accesses, strict=True)},
        cache=cache,
    )


def _cache_use(accesses: Sequence[Access]) -> CacheUse:
    if Access.BYPASS_CACHE in accesses:
        return "bypassed"
    return "filled" if Access.FILL_CACHE in accesses else "read"
