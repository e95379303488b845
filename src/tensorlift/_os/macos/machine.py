"""CPUs and memory on macOS, by sysctl(3) and psutil."""

import ctypes
import os
import platform
import sys
from typing import Any

from tensorlift._os.posix.libc import libc

assert sys.platform == "darwin"


def usable_cpus() -> int:
    return os.cpu_count() or 1


def available_memory() -> int:
    """Bytes that new pages can take, counting the pages that the kernel would give up."""
    return int(_virtual_memory().available)


def total_memory() -> int:
    return int(_virtual_memory().total)


def cpu_model() -> str:
    return _sysctl("machdep.cpu.brand_string").rstrip(b"\0").decode() or platform.machine()


def nvidia_driver_version() -> str | None:
    return None


def kernel_id() -> str:
    return _sysctl("kern.bootsessionuuid").rstrip(b"\0").decode()


boot_id = kernel_id


def _virtual_memory() -> Any:
    import psutil  # Here, so that importing tensorlift stays quick.

    return psutil.virtual_memory()


def _sysctl(name: str) -> bytes:
    """The value of that name, or no bytes where the system does not say."""
    value = ctypes.create_string_buffer(256)
    size = ctypes.c_size_t(len(value))
    failed = libc.sysctlbyname(name.encode(), value, ctypes.byref(size), None, ctypes.c_size_t(0))
    return b"" if failed else value.raw[: size.value]
