"""Saying what keeps a file from being replaced or removed. Windows only says "Access is denied"."""

import contextlib
import errno
import mmap
import os
import stat
import sys
import weakref

from tensorlift._os.windows import api

assert sys.platform == "win32"

# Some have since been closed, or stand for another file. That shows when they are looked at.
_descriptors: set[int] = set()
_mappings: weakref.WeakKeyDictionary[mmap.mmap, os.stat_result] = weakref.WeakKeyDictionary()


def note_descriptor(descriptor: int) -> None:
    _descriptors.add(descriptor)


def note_mapping(mapping: mmap.mmap, descriptor: int) -> None:
    _mappings[mapping] = os.fstat(descriptor)


def check_not_read_only(path: str) -> None:
    if not os.lstat(path).st_mode & stat.S_IWRITE:
        raise _refusal(path, "is read-only (clear that attribute, or save under another name)")


def explained(path: str, error: OSError) -> OSError:
    """The error for a refusal that has lasted, which says what holds the file."""
    try:
        status = os.lstat(path)
    except OSError:
        return error
    elsewhere = "is open in another program, or in this one outside tensorlift"
    advice = "(close it there, or save under another name)"
    if error.winerror == api.SHARING_VIOLATION:  # No handle of ours causes that.
        return _refusal(path, f"{elsewhere} {advice}")
    mapped = (_mappings.get(it) for reference in _mappings.keyrefs() if (it := reference()))
    if any(it and os.path.samestat(it, status) for it in mapped):
        return _refusal(
            path,
            "is mapped by this process, for tensors from load_file or safe_open (drop those and "
            'their handle, load them with backend="pread", or save under another name)',
        )
    if any(_stands_for(it, status) for it in _descriptors.copy()):
        return _refusal(
            path,
            "is open in this process, by a checkpoint, a stream or a safe_open (close that and "
            "drop its slices, or save under another name)",
        )
    return _refusal(path, f"{elsewhere} {advice}, or this user may not change it")


def _stands_for(descriptor: int, status: os.stat_result) -> bool:
    with contextlib.suppress(OSError):
        return os.path.samestat(os.fstat(descriptor), status)
    return False


def _refusal(path: str, cause: str) -> OSError:
    return PermissionError(errno.EACCES, f"{os.path.basename(path)!r} {cause}", path)
