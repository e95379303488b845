"""CPUs and memory on Windows."""

import ctypes
import os
import platform
import sys
from ctypes import c_size_t, c_uint32, c_uint64

from tensorlift._os.windows import api

assert sys.platform == "win32"


class _MemoryStatus(ctypes.Structure):
    _fields_ = (
        ("size", c_uint32),
        ("percent_in_use", c_uint32),
        ("total_physical", c_uint64),
        ("available_physical", c_uint64),
        ("commit_limit", c_uint64),
        ("available_commit", c_uint64),
        ("address_space", c_uint64 * 3),
    )


def usable_cpus() -> int:
    own, all_cpus = c_size_t(), c_size_t()
    api.get_affinity(api.THIS_PROCESS, ctypes.byref(own), ctypes.byref(all_cpus))
    # A mask covers at most 64 CPUs, so it counts only where someone has narrowed it.
    return (own.value != all_cpus.value and own.value.bit_count()) or os.cpu_count() or 1


def available_memory() -> int:
    """Windows also refuses memory that the paging file could not back. psutil lacks that limit."""
    status = _memory_status()
    return int(min(status.available_physical, status.available_commit))


def total_memory() -> int:
    return int(_memory_status().total_physical)


def cpu_model() -> str:
    return platform.processor() or platform.machine()


def nvidia_driver_version() -> str | None:
    return None


def kernel_id() -> str:
    """The machine's name, which is enough to tell whether a lock was taken here."""
    return os.environ.get("COMPUTERNAME", "")


def boot_id() -> str:
    return ""


def _memory_status() -> _MemoryStatus:
    status = _MemoryStatus(size=ctypes.sizeof(_MemoryStatus))
    api.get_memory_status(ctypes.byref(status))
    return status
