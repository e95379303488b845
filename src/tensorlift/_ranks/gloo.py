"""Waiting for gloo, whose threads crash the process if they need Python while it exits.

So they are given no callback. They would also need it to free a collective's tensors, which they do
some time after the wait ends, unless the collective has another holder.
"""

import contextlib
import weakref
from collections import deque
from collections.abc import Callable
from datetime import timedelta
from typing import Any

_HELD_COLLECTIVES = 8
_MOST_HELD_BYTES = 1 << 20  # Every call ends with small collectives.

_held: weakref.WeakKeyDictionary[Any, deque[Any]] = weakref.WeakKeyDictionary()


def wait_for_gloo(
    group: Any, work: Any, nbytes: int, poll_seconds: float, idle: Callable[[], None]
) -> None:
    """`nbytes` is the memory that `work` keeps alive. `idle` may raise to end the wait."""
    held = _held.setdefault(group, deque(maxlen=_HELD_COLLECTIVES))
    held.append(work)
    while not work.is_completed():
        # Running out of time does not cancel it, and a real error is raised again below.
        with contextlib.suppress(RuntimeError):
            work.wait(timedelta(seconds=poll_seconds))
        if not work.is_completed():
            idle()
    work.wait()
    if nbytes > _MOST_HELD_BYTES:
        held.remove(work)
