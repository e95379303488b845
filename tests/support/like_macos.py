"""A pytest plugin, `-p support.like_macos`, that gives tensorlift only the calls that macOS has.

It takes away Linux's own, and imitates those of macOS as their manual pages describe them. That
shows that nothing else is needed, but not that macOS behaves so.
"""

import ctypes
import errno
import fcntl
import mmap
import os
import struct
import sys
from types import SimpleNamespace

import support.no_native  # noqa: F401

LINUX_ONLY = {
    os: """O_DIRECT copy_file_range fdatasync memfd_create pipe2
        posix_fadvise posix_fallocate preadv pwritev sched_getaffinity sched_setaffinity splice""",
    mmap: "MADV_DOFORK MADV_DONTFORK MADV_HUGEPAGE MAP_POPULATE",
}
F_PREALLOCATE, F_GETPATH, F_FULLFSYNC = 42, 50, 51
SYSCTL = {
    b"machdep.cpu.brand_string": b"Apple M2\0",
    b"kern.bootsessionuuid": b"0A1B2C3D\0",
}

_real = SimpleNamespace(fcntl=fcntl.fcntl, fsync=os.fsync, unlink=os.unlink)


def _fcntl(descriptor, command, argument=0):
    if command == F_FULLFSYNC:
        return _real.fsync(descriptor)
    if command == F_GETPATH:
        assert len(argument) >= 1024
        return os.readlink(b"/proc/self/fd/%d" % descriptor).ljust(len(argument), b"\0")
    if command == F_PREALLOCATE:
        assert struct.unpack("Iiqqq", argument)[:3] == (4, 3, 0)
        return argument
    return _real.fcntl(descriptor, command, argument)


def _unlink(path, **options):
    try:
        _real.unlink(path, **options)
    except IsADirectoryError:
        raise PermissionError(errno.EPERM, os.strerror(errno.EPERM), path) from None


def _sysctlbyname(name, value, size, new, new_size):
    value.raw, size._obj.value = SYSCTL[name], len(SYSCTL[name])
    return 0


def _refuse_linux_files(event, arguments):
    if event in ("open", "os.listdir") and str(arguments[0]).startswith(("/proc/", "/sys/")):
        frame = sys._getframe(1)
        while frame.f_globals["__name__"].startswith("pathlib"):
            frame = frame.f_back
        assert not frame.f_globals["__name__"].startswith("tensorlift"), arguments[0]


def _install():
    for module, names in LINUX_ONLY.items():
        for name in names.split():
            vars(module).pop(name, None)
    fcntl.fcntl, fcntl.F_GETPATH, fcntl.F_FULLFSYNC = _fcntl, F_GETPATH, F_FULLFSYNC
    os.unlink = _unlink
    sys.addaudithook(_refuse_linux_files)

    # Other libraries must go on taking this for Linux, so they are imported first.
    import psutil  # noqa: F401
    import torch  # noqa: F401

    linux = ctypes.CDLL(None, use_errno=True)
    shared = {it: linux[it] for it in ("madvise", "mmap", "munmap", "pread", "sigaction")}
    libc = SimpleNamespace(**shared, sysctlbyname=_sysctlbyname)
    real, ctypes.CDLL, sys.platform = ctypes.CDLL, lambda *_, **__: libc, "darwin"
    try:
        import tensorlift._os.page_cache  # noqa: F401
    finally:
        ctypes.CDLL, sys.platform = real, "linux"


_install()
