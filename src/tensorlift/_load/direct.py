"""Deciding whether a load may take the direct route, on which the GPU copies from the page cache.

The pages must be pinned for that, and unpinning them waits for every running kernel and holds up
every launch. That cannot be avoided afterwards, so a GPU that may be busy gets the ring throughout.
"""

import os
import sys
import threading
from collections.abc import Collection, Iterator
from contextlib import closing, contextmanager

from tensorlift._frameworks import Device
from tensorlift._load.plan import LoadPlan
from tensorlift._load.settings import ReadSettings
from tensorlift._os.machine import available_memory
from tensorlift._pump import IO, DirectRoute

LEAST_DIRECT_BYTES = 64 << 20

_MOST_PINNED_BYTES = 16 << 30
_LEAST_CAP_BYTES = 1 << 20
# Packages whose threads launch no kernels: progress bars, a notebook's housekeeping, and our own.
_IDLE_PACKAGES = frozenset({"tqdm", "ipykernel", "IPython", "tensorlift"})


@contextmanager
def going_direct(plan: LoadPlan) -> Iterator[LoadPlan]:
    """For a plan that runs to its end in one call, since the pages stay pinned until then."""
    gpus = {step.reads[0].device for step in plan.steps if step.on_gpu}
    with direct_route(plan.settings, gpus, plan.nbytes) as settings:
        yield plan._replace(settings=settings)


@contextmanager
def direct_route(
    settings: ReadSettings, gpus: Collection[Device], nbytes: int, *, idle: bool = False
) -> Iterator[ReadSettings]:
    """Adds the route to the settings of a call that may take it. Nothing stays pinned after it.

    `idle` is for a caller who knows that nothing but its own copies use the GPUs. Pinning would
    hold those up, so the route then pins only while that caller waits for it.
    """
    may_pin = _may_pin(settings, gpus, nbytes, idle)
    # Pinned pages cannot be reclaimed, so most of the free memory is left to others.
    cap = min(_MOST_PINNED_BYTES, available_memory() // 4) if may_pin else 0
    if cap < _LEAST_CAP_BYTES:
        yield settings
        return
    with closing(DirectRoute(cap, bool(settings.io.direct), idle)) as route:
        yield settings.through(route)


def direct_enabled(io: IO) -> bool:
    return io.direct is not False and os.environ.get("TENSORLIFT_DIRECT") != "0"


def _may_pin(settings: ReadSettings, gpus: Collection[Device], nbytes: int, idle: bool) -> bool:
    if not (gpus and settings.by_native_pump and direct_enabled(settings.io)):
        return False
    if settings.io.direct:
        return True
    busy = any(gpu.may_be_busy() for gpu in gpus) or _other_thread_may_use_gpu()
    return nbytes >= LEAST_DIRECT_BYTES and (idle or not busy)


def _other_thread_may_use_gpu() -> bool:
    """A thread that is asleep counts too, since a server's may wake at any moment."""
    idle = {it.ident for it in threading.enumerate() if _package_of(it) in _IDLE_PACKAGES}
    return bool(sys._current_frames().keys() - idle - {threading.get_ident()})


def _package_of(thread: threading.Thread) -> str:
    code = getattr(thread, "_target", None) or type(thread)
    return str(getattr(code, "__module__", "")).partition(".")[0]
