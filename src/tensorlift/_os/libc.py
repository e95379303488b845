"""System calls for the portable pump that Python lacks, or wraps in an unsuitable way."""

import ctypes
import errno
import mmap
import os
import weakref
from ctypes import c_int, c_int64, c_size_t, c_void_p
from typing import Any

HUGE_PAGE_BYTES = 2 << 20

_MAP_NORESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000)  # Named from Python 3.13 on.
_MAP_FAILED = c_void_p(-1).value

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.argtypes = [c_void_p, c_size_t, c_int, c_int, c_int, ctypes.c_long]
_libc.mmap.restype = c_void_p
_libc.munmap.argtypes = [c_void_p, c_size_t]
_libc.madvise.argtypes = [c_void_p, c_size_t, c_int]


def prefer_huge_pages(address: int, nbytes: int) -> None:
    begin, end = address + -address % HUGE_PAGE_BYTES, address + nbytes
    end -= end % HUGE_PAGE_BYTES
    if begin < end:
        _libc.madvise(begin, end - begin, mmap.MADV_HUGEPAGE)


def reserve(descriptor: int, size: int) -> None:
    """Takes a file's space now, where the filesystem can. `posix_fallocate` would else write it."""
    failed = _libc.fallocate(descriptor, 0, c_int64(0), c_int64(size))
    if failed and ctypes.get_errno() in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        raise _last_error()


def map_privately(descriptor: int, size: int) -> Any:
    """A copy-on-write buffer. Python's `mmap` would hold a descriptor for as long as it lives."""
    # Without NORESERVE the kernel refuses a writable mapping that is larger than memory.
    protection, flags = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_PRIVATE | _MAP_NORESERVE
    address = _libc.mmap(None, size, protection, flags, descriptor, 0)
    if address == _MAP_FAILED:
        raise _last_error()
    memory = (ctypes.c_ubyte * size).from_address(address)
    weakref.finalize(memory, _libc.munmap, address, size).atexit = False
    return memory


def _last_error() -> OSError:
    return OSError(number := ctypes.get_errno(), os.strerror(number))
