"""CPUs and memory on macOS, by sysctl(3) and Mach's statistics."""

import ctypes
import functools
import mmap
import os
import platform
import sys

from tensorlift._os.posix.libc import libc

assert sys.platform == "darwin"

_HOST_VM_INFO = 2
_VM_STATISTICS_WORDS = 15  # The first three count the free, the active and the inactive pages.


def usable_cpus() -> int:
    return os.cpu_count() or 1


def available_memory() -> int:
    """Bytes that new pages can take, counting the pages that the kernel would give up."""
    pages, words = (ctypes.c_uint * _VM_STATISTICS_WORDS)(), ctypes.c_uint(_VM_STATISTICS_WORDS)
    if libc.host_statistics(_host_of(os.getpid()), _HOST_VM_INFO, pages, ctypes.byref(words)):
        return total_memory()
    free, _, inactive = pages[:3]
    return int(free + inactive) * mmap.PAGESIZE


def total_memory() -> int:
    return int.from_bytes(_sysctl("hw.memsize"), sys.byteorder)


def cpu_model() -> str:
    return _sysctl("machdep.cpu.brand_string").rstrip(b"\0").decode() or platform.machine()


def nvidia_driver_version() -> str | None:
    return None


def kernel_id() -> str:
    return _sysctl("kern.bootsessionuuid").rstrip(b"\0").decode()


boot_id = kernel_id


@functools.cache
def _host_of(process: int) -> int:
    """Each call takes a new reference to the port, and a forked child needs its own."""
    return int(libc.mach_host_self())


def _sysctl(name: str) -> bytes:
    """Empty where the system does not say."""
    value = ctypes.create_string_buffer(256)
    size = ctypes.c_size_t(len(value))
    failed = libc.sysctlbyname(name.encode(), value, ctypes.byref(size), None, ctypes.c_size_t(0))
    return b"" if failed else value.raw[: size.value]
