"""Which job a load takes, and how that reads each file."""

from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple, TypeAlias

from tensorlift._format.header import Header
from tensorlift._frameworks import Device
from tensorlift._load.route import Route
from tensorlift._pump import IO, Access
from tensorlift._pump.settings import Settings, choose_access, choose_settings, pump_enabled
from tensorlift._storage.tree import Shard

CacheUse: TypeAlias = Literal["read", "filled", "bypassed"]


class ReadSettings(NamedTuple):
    """How a load reads its files."""

    io: IO
    job: Literal["pump", "ring", "remote", "inline"]
    pump: Settings
    access: Mapping[Header, Access]
    cache: CacheUse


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
    gpus = [device for device, route in routes.items() if route.on_gpu]
    by_framework = not all(gpu.has_driver for gpu in gpus)
    pump = choose_settings(
        io,
        sum(sizes.values()),
        gpu=bool(gpus),
        from_disk=cache != "read",
        by_framework=by_framework,
    )
    return ReadSettings(
        io=io,
        job="remote" if remote else "ring" if by_framework else "pump" if threaded else "inline",
        pump=pump,
        access={shard.header: it for shard, it in zip(sizes, accesses, strict=True)},
        cache=cache,
    )


def _cache_use(accesses: Sequence[Access]) -> CacheUse:
    if Access.BYPASS_CACHE in accesses:
        return "bypassed"
    return "filled" if Access.FILL_CACHE in accesses else "read"
