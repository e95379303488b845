"""Signals, pipes and other programs on Windows, which has neither fork nor exec."""

import contextlib
import ctypes
import errno
import gc
import io
import msvcrt
import os
import shutil
import signal
import subprocess
import sys
import sysconfig
import time
import zipfile
from collections.abc import Callable, Mapping, Sequence
from ctypes.wintypes import DWORD
from typing import Any, NoReturn

from tensorlift._os.windows import api

assert sys.platform == "win32"

_POLL_SECONDS = 0.02
_MAY_JOIN_A_JOB = 0x101  # PROCESS_SET_QUOTA and PROCESS_TERMINATE
_EXTENDED_LIMITS = 9
_ITS_CHILDREN_STAY_OUT, _KILL_ON_CLOSE = 0x1000, 0x2000


class _JobLimits(ctypes.Structure):
    _fields_ = (("times", ctypes.c_int64 * 2), ("flags", DWORD), ("others", ctypes.c_int64 * 15))


def set_python_handler(number: int, handler: Any) -> None:
    signal.signal(number, handler)


def after_fork(in_child: Callable[[], object]) -> None:
    """There is no fork."""


def fail_at_exit() -> None:
    """Exits with status 1, once Python's exit handlers have run. C's own take no argument here."""
    for file in [it for it in gc.get_objects() if issubclass(type(it), io.IOBase)]:
        with contextlib.suppress(OSError, ValueError):
            file.flush()
    os._exit(1)


def wait_until_readable(pipe: int, seconds: float) -> bool:
    """`select` takes only sockets here."""
    handle, waiting = msvcrt.get_osfhandle(pipe), DWORD()
    deadline = time.monotonic() + seconds
    with contextlib.suppress(BrokenPipeError):
        while api.peek_pipe(handle, None, 0, None, ctypes.byref(waiting), None) and not waiting:
            if time.monotonic() > deadline:
                return False
            time.sleep(_POLL_SECONDS)
    return True


def is_broken_pipe(error: OSError) -> bool:
    """The C runtime calls a write to a pipe that is closing an invalid argument."""
    return error.errno in (errno.EPIPE, errno.EINVAL)


def python_command(name: str) -> str | None:
    folders = os.pathsep.join([sysconfig.get_path("scripts"), *os.get_exec_path()])
    if not (command := shutil.which(name, path=folders)):
        return None
    # conda puts the script beside a launcher. pip appends it as an archive, which Python can run.
    if os.path.isfile(script := f"{os.path.splitext(command)[0]}-script.py"):
        return script
    with contextlib.suppress(zipfile.BadZipFile), zipfile.ZipFile(command) as archive:
        if "__main__.py" in archive.namelist():
            return command
    return None


def become(command: Sequence[str], environment: Mapping[str, str]) -> NoReturn:
    """Waits for the program. `os.execve` would return to the shell at once, and quote nothing."""
    for number in (signal.SIGINT, signal.SIGBREAK):  # The console sends them to the program too.
        signal.signal(number, lambda *_: None)
    program = subprocess.Popen(command, env=environment)
    with contextlib.suppress(OSError):  # It may have ended, or a job that we are in may forbid it.
        _end_with_this_process(program.pid)
    sys.exit(ctypes.c_int32(program.wait()).value)  # Python exits only with a signed number.


def _end_with_this_process(pid: int) -> None:
    """The job's only handle closes when this process ends, however it does."""
    job, limits = api.create_job(None, None), _JobLimits()
    limits.flags = _KILL_ON_CLOSE | _ITS_CHILDREN_STAY_OUT
    api.set_job_information(job, _EXTENDED_LIMITS, ctypes.byref(limits), ctypes.sizeof(limits))
    api.assign_to_job(job, api.open_process(_MAY_JOIN_A_JOB, False, pid))
