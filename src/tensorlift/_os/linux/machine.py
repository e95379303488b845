"""CPUs and memory on Linux, within the limits of affinity and control groups."""

import functools
import math
import os
import platform
import re
from collections.abc import Iterator
from pathlib import Path

from tensorlift._os.linux.binding import cpus_beyond_binding

_CGROUPS = Path("/sys/fs/cgroup")
_MEMBERSHIP = Path("/proc/self/cgroup")
_MEMINFO = Path("/proc/meminfo")


def usable_cpus() -> int:
    return min(len(cpus_beyond_binding() or os.sched_getaffinity(0)), _cpu_quota())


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


def kernel_id() -> str:
    """Equal for the processes of one running kernel. Empty where the system does not say."""
    return _text(Path("/proc/sys/kernel/random/boot_id")).strip()


boot_id = kernel_id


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
