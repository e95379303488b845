"""What machine this is, and how many of its CPUs and bytes this process may really use."""

import contextlib
import ctypes
import functools
import math
import os
import platform
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

_CGROUPS = Path("/sys/fs/cgroup")
_MEMBERSHIP = Path("/proc/self/cgroup")
_MEMINFO = Path("/proc/meminfo")
_BINDING_VARIABLES = ("OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY")


def usable_cpus() -> int:
    return min(len(cpus_beyond_binding() or os.sched_getaffinity(0)), _cpu_quota())


def cpus_beyond_binding() -> Sequence[int]:
    """The CPUs of the process, where OpenMP has tied this thread to some of them. Else empty.

    With `OMP_PROC_BIND` set, importing torch does that, and every new thread inherits it.
    """
    if not any(name in os.environ for name in _BINDING_VARIABLES):
        return ()
    own = os.sched_getaffinity(0)
    places = _openmp_places(frozenset(own))
    return sorted(set().union(*places)) if own in places else ()


@functools.cache
def _openmp_places(binding: frozenset[int]) -> list[set[int]]:
    """How OpenMP divided the CPUs. Kept by `binding`, which changes when a runtime is loaded."""
    places = []
    for path in set(
        re.findall(r"/.*/libgomp[^/\s]*$", _text(Path("/proc/self/maps")), re.MULTILINE)
    ):
        runtime = ctypes.CDLL(path)
        for place in range(runtime.omp_get_num_places()):
            cpus = (ctypes.c_int * runtime.omp_get_place_num_procs(place))()
            runtime.omp_get_place_proc_ids(place, cpus)
            places.append(set(cpus))
    return places


def undo_binding() -> None:
    """Gives this thread all CPUs of the process back, since a child process gets the thread's."""
    if cpus := cpus_beyond_binding():
        os.sched_setaffinity(0, cpus)


def restrict_to_cpus(count: int) -> None:
    """Ties every thread of this process to the first so many of its CPUs."""
    cpus = sorted(cpus_beyond_binding() or os.sched_getaffinity(0))[:count]
    for name in _BINDING_VARIABLES:  # Or one CPU would pass for OpenMP's binding, and be widened.
        os.environ.pop(name, None)
    for thread in os.listdir("/proc/self/task"):
        with contextlib.suppress(ProcessLookupError):
            os.sched_setaffinity(int(thread), cpus)


def available_memory() -> int:
    """Bytes that new pages can take, counting cached pages that the kernel would give up."""
    limits = [_counters(_MEMINFO).get("MemAvailable:", 0) << 10]
    for group in _groups("memory"):
        limit = _words(group / "memory.max") or _words(group / "memory.limit_in_bytes")
        used = _words(group / "memory.current") or _words(group / "memory.usage_in_bytes")
        if limit and used and limit[0].isdigit():
            stat = _counters(group / "memory.stat")
            cached = sum(
                stat.get(f"total_{kind}", stat.get(kind, 0))
                for kind in ("active_file", "inactive_file")
            )
            limits.append(int(limit[0]) - int(used[0]) + cached)
    return max(0, min(limits))


def total_memory() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def cpu_model() -> str:
    found = re.search("^model name.*: (.*)", _text(Path("/proc/cpuinfo")), re.MULTILINE)
    return found[1] if found else platform.machine()


def nvidia_driver_version() -> str | None:
    found = re.search(r"[0-9]+\.[0-9.]+", _text(Path("/proc/driver/nvidia/version")))
    return found[0] if found else None


def boot_id() -> str:
    """Equal for the processes of one running kernel. Empty where the system does not say."""
    return _text(Path("/proc/sys/kernel/random/boot_id")).strip()


@functools.cache
def _cpu_quota() -> int:
    quotas = [os.cpu_count() or 1]
    for group in _groups("cpu"):
        words = _words(group / "cpu.max") or (
            _words(group / "cpu.cfs_quota_us") + _words(group / "cpu.cfs_period_us")
        )
        if len(words) == 2 and words[0].isdigit():
            quotas.append(math.ceil(int(words[0]) / int(words[1])))
    return max(1, min(quotas))


def _groups(controller: str) -> Iterator[Path]:
    """The process's control group and all above it, in version 2 or version 1."""
    for line in _text(_MEMBERSHIP).splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            root = _CGROUPS / controller if controllers else _CGROUPS
            group = Path(path.lstrip("/"))
            yield from (root / level for level in (group, *group.parents))


def _text(path: Path) -> str:
    try:
        return os.fsdecode(path.read_bytes())
    except OSError:
        return ""


def _words(path: Path) -> list[str]:
    return _text(path).split()


def _counters(path: Path) -> dict[str, int]:
    rows = (line.split() for line in _text(path).splitlines())
    return {row[0]: int(row[1]) for row in rows}
