"""What a load would do on this machine, and what would limit it."""

import importlib.util
import sys
import time
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field

from tensorlift._bench.probes import link_rate, read_rate
from tensorlift._cli.raw_checkpoint import RawCheckpoint
from tensorlift._frameworks import Device, open_device
from tensorlift._load.direct import LEAST_DIRECT_BYTES, direct_enabled
from tensorlift._load.plan import Planner
from tensorlift._os import page_cache
from tensorlift._os.machine import available_memory, nvidia_driver_version, usable_cpus
from tensorlift._pump import IO, Access
from tensorlift._pump.compiled import NATIVE_PROBLEM, without_native_module
from tensorlift._pump.native import gpu_problem, pinning_problem
from tensorlift._pump.settings import pump_enabled
from tensorlift._storage.local.source import LocalSource
from tensorlift._storage.tree import Shard
from tensorlift._version import package_version

# Below this, a load's fixed costs outweigh any rate.
_SMALL_BYTES = 64 << 20


@dataclass
class Storage:
    location: str
    bytes: int
    remote: bool
    cached_share: float | None  # None where the kernel does not say.
    cache: str  # As in a `Report`.
    read_bytes_per_second: float | None = None  # From the page cache, or from the server.
    disk_bytes_per_second: float | None = None
    direct_bytes_per_second: float | None = None  # Of pinning and unpinning the cached pages.
    direct_problem: str | None = None  # Why a load to the GPU would not take the direct route.


@dataclass
class Diagnosis:
    cpus: int
    available_memory_bytes: int
    torch: str | None = None
    gpu: str | None = None
    driver: str | None = None
    link_bytes_per_second: float | None = None
    route: str = "host"
    storage: Storage | None = None
    limit: str | None = None
    least_seconds: float | None = None
    notes: list[str] = field(default_factory=list)
    native_module: bool = NATIVE_PROBLEM is None
    version: str = field(default_factory=package_version)


def diagnose(stored: RawCheckpoint | None) -> Diagnosis:
    found = Diagnosis(usable_cpus(), available_memory(), driver=nvidia_driver_version())
    device = _examine_gpu(found) or open_device("numpy", None)
    with warnings.catch_warnings(action="ignore"):
        found.route = Planner(IO()).route(device).name
        if NATIVE_PROBLEM and sys.platform == "linux":
            found.notes.append(without_native_module())
        if not pump_enabled(IO()):
            found.notes.append("TENSORLIFT_PUMP=0 is set, so the framework does every copy.")
        if stored:
            found.storage = _examine_storage(stored, device)
            if found.route == "gpu":
                _examine_direct_route(stored, found.storage, device)
            _find_limit(found, found.storage)
    return found


def _examine_gpu(found: Diagnosis) -> Device | None:
    if not importlib.util.find_spec("torch"):
        found.notes.append("torch is not installed, so no GPU was looked for.")
        return None
    import torch

    from tensorlift._frameworks.torch import NvidiaGpu

    found.torch = str(torch.__version__)
    kinds = {"cuda": torch.cuda, "xpu": torch.xpu, "mps": torch.backends.mps}
    if not (kind := next((name for name, it in kinds.items() if it.is_available()), None)):
        built = torch.version.cuda or torch.version.hip
        found.notes.append("torch finds no GPU." if built else "This torch is built without CUDA.")
        return None
    try:
        device = open_device("torch", kind)
        found.gpu = kind if kind == "mps" else kinds[kind].get_device_name()
        if kind == "cuda":
            found.link_bytes_per_second = link_rate(device.name)
    except RuntimeError as error:
        found.notes.append(f"The GPU cannot be used: {error}")
        return None
    if not isinstance(device, NvidiaGpu):
        found.notes.append("The native pump reaches NVIDIA GPUs only, so torch does the copies.")
    elif not NATIVE_PROBLEM and (problem := gpu_problem(device.ordinal)):
        found.notes.append(f"The pump cannot use the CUDA driver: {problem}.")
    return device


def _examine_storage(stored: RawCheckpoint, device: Device) -> Storage:
    """Leaves the page cache as it is."""
    shards, sizes = stored.shards, [shard.source.size for shard in stored.shards]
    expected, total = dict(zip(shards, sizes, strict=True)), sum(sizes)
    planned = Planner(IO()).settings(expected, [device])
    remote = planned.remote
    local = [shard.source for shard in shards if isinstance(shard.source, LocalSource)]
    shares = [source.file.cached_share() for source in local]
    cached = None
    if not remote and None not in shares:
        cached = sum((share or 0) * size for share, size in zip(shares, sizes, strict=True)) / total
    storage = Storage(stored.name, total, remote, cached, planned.cache)

    def rate(io: IO, access: Access, sampled: Sequence[Shard] = shards) -> float:
        return read_rate(
            Planner(io).settings(expected, [open_device("numpy", None)]), sampled, access
        )

    if planned.cache == "read":
        storage.read_bytes_per_second = rate(IO(), Access.READ)
    elif cached:  # Reading the file would cache the rest of it, so plain memory stands in.
        memory = Shard(LocalSource.from_bytes(b"\1" * _SMALL_BYTES), shards[0].header)
        storage.read_bytes_per_second = rate(IO(), Access.READ, [memory] * 4)
    if not remote and all(source.file.can_bypass_cache() for source in local):
        for source in local:  # A read past the cache would wait for pages that are not written yet.
            page_cache.flush(source.file.fileno())
        storage.disk_bytes_per_second = rate(IO(cache="bypass"), Access.BYPASS_CACHE)
    return storage


def _examine_direct_route(stored: RawCheckpoint, storage: Storage, device: Device) -> None:
    source = max((shard.source for shard in stored.shards), key=lambda source: source.size)
    if not direct_enabled(IO()):
        storage.direct_problem = "TENSORLIFT_DIRECT=0 is set"
    elif storage.remote or not isinstance(source, LocalSource):
        storage.direct_problem = "the files are remote"
    elif storage.cache != "read":
        storage.direct_problem = "the files are not in the page cache"
    elif storage.bytes < LEAST_DIRECT_BYTES:
        storage.direct_problem = "the checkpoint is too small to gain from it"
    else:
        nbytes, started = min(source.size, _SMALL_BYTES), time.perf_counter()
        if problem := pinning_problem(source.file, 0, nbytes, device.ordinal):
            storage.direct_problem = f"the files' pages cannot be pinned ({problem})"
        else:
            storage.direct_bytes_per_second = nbytes / (time.perf_counter() - started)


def _find_limit(found: Diagnosis, storage: Storage) -> None:
    seconds = {}
    if rate := found.link_bytes_per_second:
        seconds["the link"] = storage.bytes / rate
    if rate := storage.read_bytes_per_second:
        reader = "the server or the network" if storage.remote else "reading with these CPUs"
        seconds[reader] = storage.bytes / max(rate, storage.direct_bytes_per_second or 0)
    if storage.cache != "read":
        if not (rate := storage.disk_bytes_per_second):
            found.limit = "the disk, which refuses the direct reads that would measure it"
            return
        missing = 1 if storage.cache == "bypassed" else 1 - (storage.cached_share or 0)
        seconds["the disk"] = storage.bytes * missing / rate
    found.limit = max(seconds, key=seconds.__getitem__)
    found.least_seconds = seconds[found.limit]
    if found.route == "framework":
        found.limit = "the framework's own copies"
    elif storage.bytes < _SMALL_BYTES:
        found.limit = "the fixed cost of a load, since the checkpoint is small"
    if storage.cache == "bypassed":
        found.notes.append("It does not fit in free memory, so every load reads the disk.")
