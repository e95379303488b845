"""The functions of kernel32 that tensorlift calls, with their exact signatures."""

import ctypes
import errno
import sys
from ctypes import c_size_t, c_uint64, c_void_p
from ctypes.wintypes import BOOL, DWORD, HANDLE, LPCWSTR, LPWSTR
from typing import Any

assert sys.platform == "win32"

# Error codes.
ACCESS_DENIED, SHARING_VIOLATION, LOCK_VIOLATION, HANDLE_EOF = 5, 32, 33, 38
IO_PENDING, USER_MAPPED_FILE, COMMITMENT_LIMIT = 997, 1224, 1455

_INVALID_HANDLE = HANDLE(-1).value
# An invalid function, parameter or name, and what is not supported or not implemented.
_REALLY_INVALID = (1, 87, 123, 50, 120)
_ERRNO_OF_NO_ROOM = {39: errno.ENOSPC, 223: errno.EFBIG, 1295: errno.EDQUOT}

# Our own instance, since other libraries set their own signatures on the shared one.
_kernel32 = ctypes.WinDLL("kernel32", use_last_error=True)


class Overlapped(ctypes.Structure):
    _fields_ = (
        ("status", c_size_t),
        ("moved", c_size_t),
        ("offset", c_uint64),
        ("event", HANDLE),
    )


def _last_error() -> OSError:
    """Python gives EINVAL for any code that it does not know, such as that of a lost share.

    Callers would take that for a feature that the filesystem lacks, and go on.
    """
    error = ctypes.WinError(code := ctypes.get_last_error())
    if error.errno == errno.EINVAL and code not in _REALLY_INVALID:
        error.errno = _ERRNO_OF_NO_ROOM.get(code, errno.EIO)
    return error


def _bind(name: str, result: Any, *arguments: Any) -> Any:
    """The function raises an OSError where it fails."""

    def checked(returned: int | None, *_: object) -> int:
        if not returned or returned == _INVALID_HANDLE:
            raise _last_error()
        return returned

    function: Any = _kernel32[name]
    function.restype, function.argtypes, function.errcheck = result, arguments, checked
    return function


close_handle = _bind("CloseHandle", BOOL, HANDLE)
create_event = _bind("CreateEventW", HANDLE, c_void_p, BOOL, BOOL, LPCWSTR)

create_file = _bind("CreateFileW", HANDLE, LPCWSTR, DWORD, DWORD, c_void_p, DWORD, DWORD, HANDLE)
read_file = _bind("ReadFile", BOOL, HANDLE, c_void_p, DWORD, c_void_p, c_void_p)
write_file = _bind("WriteFile", BOOL, HANDLE, c_void_p, DWORD, c_void_p, c_void_p)
get_overlapped_result = _bind("GetOverlappedResult", BOOL, HANDLE, c_void_p, c_void_p, BOOL)
flush_file_buffers = _bind("FlushFileBuffers", BOOL, HANDLE)
lock_file = _bind("LockFileEx", BOOL, HANDLE, DWORD, DWORD, DWORD, DWORD, c_void_p)
unlock_file = _bind("UnlockFileEx", BOOL, HANDLE, DWORD, DWORD, DWORD, c_void_p)
move_file = _bind("MoveFileExW", BOOL, LPCWSTR, LPCWSTR, DWORD)
set_file_information = _bind("SetFileInformationByHandle", BOOL, HANDLE, DWORD, c_void_p, DWORD)
get_final_path = _bind("GetFinalPathNameByHandleW", DWORD, HANDLE, LPWSTR, DWORD, DWORD)
peek_pipe = _bind("PeekNamedPipe", BOOL, HANDLE, c_void_p, DWORD, c_void_p, c_void_p, c_void_p)

THIS_PROCESS = HANDLE(-1)
get_memory_status = _bind("GlobalMemoryStatusEx", BOOL, c_void_p)
get_affinity = _bind("GetProcessAffinityMask", BOOL, HANDLE, c_void_p, c_void_p)
open_process = _bind("OpenProcess", HANDLE, DWORD, BOOL, DWORD)
create_job = _bind("CreateJobObjectW", HANDLE, c_void_p, LPCWSTR)
set_job_information = _bind("SetInformationJobObject", BOOL, HANDLE, DWORD, c_void_p, DWORD)
assign_to_job = _bind("AssignProcessToJobObject", BOOL, HANDLE, HANDLE)
