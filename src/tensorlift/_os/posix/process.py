"""Signals, forks, pipes and other programs."""

import ctypes
import os
import select
import shutil
import signal
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

from tensorlift._os.posix.libc import libc

_SIGACTION_BYTES = 256  # More than the struct takes on any Linux or macOS.


def set_python_handler(number: int, handler: Any) -> None:
    """Changes Python's side alone, since flags or a native handler may have been set beneath it."""
    native = ctypes.create_string_buffer(_SIGACTION_BYTES)
    libc.sigaction(number, None, native)
    signal.signal(number, handler)
    libc.sigaction(number, native, None)


def after_fork(in_child: Callable[[], object]) -> None:
    os.register_at_fork(after_in_child=in_child)


def fail_at_exit() -> None:
    """Makes the exit status 1. Python still shuts down as ever, and so flushes its files."""
    register = libc["__cxa_atexit"]
    register.argtypes = [ctypes.c_void_p] * 3
    # The C library calls the last one first.
    register(libc["_exit"], 1, None)
    register(libc.fflush, None, None)


def wait_until_readable(pipe: int, seconds: float) -> bool:
    """Whether a read would now return at once."""
    return bool(select.select([pipe], [], [], seconds)[0])


def is_broken_pipe(error: OSError) -> bool:
    return isinstance(error, BrokenPipeError)


def python_command(name: str) -> str | None:
    """The file to give Python, for an installed command that is written in Python."""
    folders = os.pathsep.join([os.path.dirname(sys.executable), *os.get_exec_path()])
    if command := shutil.which(name, path=folders):
        with open(command, "rb") as file:
            start = file.read(512)
        if start.startswith(b"#!") and b"python" in start:
            return command
    return None


def become(command: Sequence[str], environment: Mapping[str, str]) -> NoReturn:
    """Runs a program in this one's place, with its input, output, signals and exit status."""
    os.execve(command[0], list(command), environment)
