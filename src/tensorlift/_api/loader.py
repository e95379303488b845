"""Choosing how tensors of open shards reach their devices."""

import itertools
import operator
import warnings
from collections.abc import Iterable, Sequence

from tensorlift._api.devices import choose_route
from tensorlift._api.reads import Into, Read, result_of
from tensorlift._api.records import CacheUse, Route
from tensorlift._frameworks import Device
from tensorlift._plan.regions import Region
from tensorlift._pump import IO, Access, Job
from tensorlift._pump.settings import choose_settings, pump_enabled
from tensorlift._storage.cache_policy import choose_access
from tensorlift._storage.remote.job import RemoteJob
from tensorlift._storage.remote.source import RemoteSource
from tensorlift._storage.shards import Shard
from tensorlift._text import listed, printable


class Routes(dict[Device, Route]):
    """Each device's route, chosen when it is first needed."""

    def __init__(self, io: IO) -> None:
        self.io = io

    def __missing__(self, device: Device) -> Route:
        return self.setdefault(device, choose_route(device, self.io))

    def read(
        self,
        shard: Shard,
        name: str,
        device: Device,
        region: Region | None = None,
        cast: str | None = None,
        into: Into | None = None,
    ) -> Read:
        """`cast` is the code of another dtype than the file's."""
        entry = shard.header.entries[name]
        nbytes = entry.nbytes
        result = result_of(entry, region, cast) if region or cast else entry
        if region and region.nbytes == nbytes and region.shape == entry.shape:
            region = None
        nbytes = 0 if device.kind == "meta" else region.nbytes if region else nbytes
        recast = bool(cast) and self.recasts(device, entry.dtype, cast)
        fits = (cast is None or recast) and (not into or into.address is not None)
        device = device.serving(result, fits and self[device] == "gpu")
        direct = fits and self[device] != "framework"
        return Read(shard, name, entry, region, nbytes, result, device, direct, recast, into, name)

    def recasts(self, device: Device, stored: str, wanted: str | None) -> bool:
        """Whether a cast needs no scratch. On the host, scratch is the faster: it stays cached."""
        return {stored, wanted} == {"F16", "BF16"} and device.recasts and self[device] == "gpu"

    def of(self, devices: Iterable[Device]) -> Route:
        """The one route that a report names."""
        routes = {"framework" if device.copies else self[device] for device in devices}
        return "gpu" if "gpu" in routes else "framework" if "framework" in routes else "host"


class Loader:
    """The settings for one load, or for many small ones."""

    def __init__(
        self, expected: Sequence[tuple[Shard, int]], devices: Iterable[Device], routes: Routes
    ) -> None:
        """`expected` gives the bytes that may be read from each shard."""
        devices = list(devices)
        self.routes = routes
        self.remote = any(isinstance(shard.source, RemoteSource) for shard, _ in expected)
        # Remote bytes always come by a job, though then only as far as the host.
        self.pump = pump_enabled(routes.io) or self.remote
        reads = [(shard.source, size) for shard, size in expected]
        accesses = [Access.BUFFERED] * len(reads)
        if self.pump:
            on_host = any(device.shares_host_memory() for device in devices)
            accesses = choose_access(reads, routes.io, tensors_in_host_memory=on_host)
        self.access = dict(zip((shard.header for shard, _ in expected), accesses, strict=True))
        self.cache = _cache_use(accesses)
        self.settings = choose_settings(
            routes.io,
            sum(size for _, size in reads),
            gpu=any(routes[device] == "gpu" for device in devices),
            from_disk=self.cache != "read",
        )

    @classmethod
    def for_reads(cls, reads: Sequence[Read], routes: Routes) -> "Loader":
        expected: dict[object, tuple[Shard, int]] = {}
        for shard, group in itertools.groupby(reads, operator.attrgetter("shard")):
            before = expected.get(shard.header, (shard, 0))[1]
            expected[shard.header] = (shard, before + sum(read.nbytes for read in group))
        return cls(list(expected.values()), {read.device for read in reads}, routes)

    def new_job(self, checksums: bool) -> Job | RemoteJob:
        if self.remote:
            return RemoteJob(self.settings, checksums, self.routes.io)
        return Job(self.settings, checksums)

    def gpu_of(self, device: Device) -> int | None:
        return device.ordinal if self.routes[device] == "gpu" else None


def warn_of_narrowing(reads: Sequence[Read], devices: Iterable[Device]) -> None:
    narrowed = {code for device in devices for code in device.narrowed()}
    if narrowed and (affected := [read for read in reads if read.result.dtype in narrowed]):
        warnings.warn(
            f"{printable(affected[0].shard.source.name)}: JAX's 64-bit types are off, so the "
            f"values of {listed([read.name for read in affected])} are cut to 32 bits, and may "
            'change. Call jax.config.update("jax_enable_x64", True) to keep them.',
            UserWarning,
            stacklevel=2,
        )


def _cache_use(accesses: Sequence[Access]) -> CacheUse:
    if Access.DIRECT in accesses:
        return "bypassed"
    return "filled" if Access.FILL_CACHE in accesses else "read"
