"""Opening, locking, renaming and removing files on Windows, where an open file is in the way.

Windows lets a file be renamed or removed only if every handle to it allows that. Ours do. Even then
the usual calls neither replace an open file nor free its name, so:

remove     renames the file aside, where it vanishes with its last handle.
replace    asks for POSIX's rules, which NTFS has. Elsewhere it refuses, since two steps would leave
           no file under the name if the process were killed between them.
displace   takes those two steps.
"""

import contextlib
import ctypes
import errno
import gc
import msvcrt
import os
import re
import struct
import sys
import time
from collections.abc import Callable, Iterator

from tensorlift._os.refusals import NOT_SUPPORTED
from tensorlift._os.windows import api, holders

assert sys.platform == "win32"

_READ, _WRITE, _DELETE = 0x8000_0000, 0x4000_0000, 0x1_0000
_SHARE_ALL = 7
_CREATE_NEW, _OPEN_EXISTING = 1, 3
_OVERLAPPED, _DELETE_ON_CLOSE = 0x4000_0000, 0x400_0000
_ALSO_FOLDERS, _LINK_ITSELF = 0x200_0000, 0x20_0000
_REPLACE_EXISTING, _POSIX_RULES, _WRITE_THROUGH = 1, 2, 8
_RENAME_INFO, _RENAME_INFO_EX = 3, 22
_RENAME_HEAD = struct.Struct("IPI")  # Flags, a folder's handle, and the bytes of the name.
_LOCK_NOW, _LOCK_EXCLUSIVE = 1, 2
_LOCKED_BYTE = 1 << 62  # A lock also blocks reads, so it lies far beyond the file's content.

_IN_USE = (api.ACCESS_DENIED, api.SHARING_VIOLATION, api.USER_MAPPED_FILE)
# Virus scanners, indexers and other loads hold a file for a moment.
_PATIENCE_SECONDS = 2.0
_POLL_SECONDS = 0.02
_MOST_DESCRIPTORS = 8192  # Of the C runtime.

_SPECIAL_NAME = re.compile(
    r'.*[\x00-\x1f<>:"|?*].*'  # A drive, a stream or a wildcard.
    r"|.*[. ]"  # Windows drops such an end, so this would be another name.
    r"|(con|prn|aux|nul|conin\$|conout\$|(com|lpt)[0-9\xb9\xb2\xb3]) *(\..*)?",  # A device.
    re.IGNORECASE | re.DOTALL,
)


def absolute(path: str) -> str:
    """The absolute path, also of "C:model" and "\\model", which are half absolute."""
    return os.path.abspath(path)


def is_ordinary(name: str) -> bool:
    return not any(it != "." and _SPECIAL_NAME.fullmatch(it) for it in re.split(r"[/\\]", name))


def open_for_reading(path: str) -> int:
    """Opens an overlapped handle, since the reads of any other handle take turns."""
    try:
        descriptor = _open(path, _READ, _OPEN_EXISTING, _OVERLAPPED | _ALSO_FOLDERS)
    except OSError as error:
        if error.winerror == api.SHARING_VIOLATION:
            cause = "Another program has the file open, and lets nobody read it meanwhile"
            raise OSError(errno.EBUSY, cause, path) from None
        if error.errno == errno.ENOENT:
            raise OSError(errno.ENOENT, os.strerror(errno.ENOENT), path) from None
        raise
    holders.note_descriptor(descriptor)
    return descriptor


def open_folder(path: str) -> int:
    return _open(path, _WRITE, _OPEN_EXISTING, _ALSO_FOLDERS)


def create_file(path: str, mode: int | None) -> int:
    """Windows has no modes. The file inherits the permissions of its folder."""
    return _open(path, _WRITE, _CREATE_NEW, 0)


def set_mode(descriptor: int, mode: int) -> None:
    """Windows has no modes."""


def open_files_limit() -> str:
    return f"{_MOST_DESCRIPTORS:,} in all"


def open_lock_file(path: str, *, create: bool, writable: bool) -> int:
    access = _READ | (_WRITE if writable else 0)
    return _open(path, access, _CREATE_NEW if create else _OPEN_EXISTING, _LINK_ITSELF)


def lock(descriptor: int, *, wait: bool) -> bool:
    """Polls, since Ctrl-C could not end a wait inside the system."""
    handle, place = msvcrt.get_osfhandle(descriptor), api.Overlapped(offset=_LOCKED_BYTE)
    while True:
        try:
            api.lock_file(handle, _LOCK_EXCLUSIVE | _LOCK_NOW, 0, 1, 0, ctypes.byref(place))
            return True
        except OSError as error:
            if error.errno in NOT_SUPPORTED:
                return False
            if error.winerror != api.LOCK_VIOLATION or not wait:
                raise
        time.sleep(_POLL_SECONDS)


def lock_range(descriptor: int, begin: int, length: int, *, shared: bool = False) -> bool:
    """Never waits. False where another process has part of it, and True without locks."""
    handle, place = msvcrt.get_osfhandle(descriptor), api.Overlapped(offset=_LOCKED_BYTE + begin)
    flags = _LOCK_NOW | (0 if shared else _LOCK_EXCLUSIVE)
    try:
        api.lock_file(handle, flags, 0, length & 0xFFFF_FFFF, length >> 32, ctypes.byref(place))
    except OSError as error:
        if error.errno not in NOT_SUPPORTED and error.winerror != api.LOCK_VIOLATION:
            raise
        return error.errno in NOT_SUPPORTED
    return True


def unlock_range(descriptor: int, begin: int, length: int) -> None:
    handle, place = msvcrt.get_osfhandle(descriptor), api.Overlapped(offset=_LOCKED_BYTE + begin)
    with contextlib.suppress(OSError):
        api.unlock_file(handle, 0, length & 0xFFFF_FFFF, length >> 32, ctypes.byref(place))


def user_id() -> str:
    return os.environ.get("USERNAME", "user")


def is_own_folder(path: str) -> bool:
    """Windows has no modes. Python makes a folder of mode 0o700 private from 3.11.10 on."""
    return os.path.isdir(path) and not os.path.islink(path)


def rename(source: str, target: str) -> None:
    _patiently(source, lambda: os.rename(source, target))


def replace(source: str, target: str) -> None:
    def attempt() -> None:
        try:
            api.move_file(source, target, _REPLACE_EXISTING | _WRITE_THROUGH)
        except OSError as error:
            error.filename = target
            if error.winerror not in _IN_USE:
                raise
            if not _replace_open_file(source, target):
                with contextlib.suppress(FileNotFoundError):
                    _try_handle(target)  # Its error tells a stranger's handle from one of ours.
                raise

    with contextlib.suppress(FileNotFoundError):
        _check_is_changeable_file(target)
    _patiently(target, attempt)


def displace(source: str, target: str, aside: str) -> None:
    with contextlib.suppress(FileNotFoundError):
        remove(target, aside)
    replace(source, target)


def remove(path: str, aside: str) -> None:
    def attempt() -> None:
        # Marked first, so that a kill leaves nothing under the other name.
        with _handle(path, _DELETE_ON_CLOSE) as handle, contextlib.suppress(OSError):
            _rename_handle(handle, aside, _RENAME_INFO, 0)

    _check_is_changeable_file(path)
    _patiently(path, attempt)


def check_removable(path: str) -> None:
    with contextlib.suppress(FileNotFoundError):
        _check_is_changeable_file(path)
        _patiently(path, lambda: _try_handle(path))


def _try_handle(path: str) -> None:
    with _handle(path, 0):
        pass


def _check_is_changeable_file(path: str) -> None:
    """Windows has one error for these and for a file in use, which is worth waiting for."""
    if os.path.isdir(path) and not os.path.islink(path):
        raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), path)
    holders.check_not_read_only(path)


def _replace_open_file(source: str, target: str) -> bool:
    with contextlib.suppress(OSError), _handle(source, 0) as handle:
        _rename_handle(handle, target, _RENAME_INFO_EX, _REPLACE_EXISTING | _POSIX_RULES)
        return True
    return False


def _patiently(path: str, attempt: Callable[[], None]) -> None:
    deadline, collected = time.monotonic() + _PATIENCE_SECONDS, False
    while True:
        try:
            return attempt()
        except OSError as error:
            if error.winerror not in _IN_USE:
                raise
            if collected and time.monotonic() > deadline:
                raise holders.explained(path, error) from None
        if not collected:  # What holds it may be a tensor that only a reference cycle keeps.
            gc.collect()
            collected = True
        time.sleep(_POLL_SECONDS)


def _rename_handle(handle: int, target: str, kind: int, flags: int) -> None:
    name = os.path.abspath(target).encode("utf-16-le", "surrogatepass")
    request = _RENAME_HEAD.pack(flags, 0, len(name)) + name + bytes(4)
    api.set_file_information(handle, kind, request, len(request))


@contextlib.contextmanager
def _handle(path: str, flags: int) -> Iterator[int]:
    """One that may rename and remove."""
    handle = _create(path, _DELETE, _OPEN_EXISTING, flags | _ALSO_FOLDERS | _LINK_ITSELF)
    try:
        yield handle
    finally:
        api.close_handle(handle)


def _open(path: str, access: int, disposition: int, flags: int) -> int:
    """`os.open` would keep the file from being renamed or removed."""
    handle = _create(path, access, disposition, flags)
    try:
        return msvcrt.open_osfhandle(handle, os.O_NOINHERIT)
    except OSError:
        api.close_handle(handle)
        raise


def _create(path: str, access: int, disposition: int, flags: int) -> int:
    if "\0" in (name := os.fspath(path)):  # The system would take what is before it.
        raise ValueError("embedded null byte")
    try:
        return int(api.create_file(name, access, _SHARE_ALL, None, disposition, flags, None))
    except OSError as error:
        error.filename = path
        raise
