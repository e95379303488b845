"""Starting threads and waiting for them on a thread that Ctrl-C can interrupt anywhere.

`threading` is written in Python, so an interrupt can come between any two of its steps. A
`Condition` then keeps its lock or raises RuntimeError, and `join` takes a running thread for ended.
Plain locks and `SimpleQueue` are written in C, and are safe.
"""

import queue
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

_POLL_SECONDS = 0.05


class Bell:
    """Wakes a thread that waits for some state, which it must then look at again."""

    def __init__(self) -> None:
        self._calls: queue.SimpleQueue[None] = queue.SimpleQueue()

    def wake(self) -> None:
        if self._calls.empty():
            self._calls.put(None)

    def wait(self) -> None:
        """Also returns after a moment, since another thread may have been woken instead."""
        with suppress(queue.Empty):
            self._calls.get(timeout=_POLL_SECONDS)


def see_through(finish: Callable[[], object]) -> None:
    """Calls it again whenever it is interrupted. The interrupt goes on once a call has returned."""
    try:
        finish()
    except BaseException:
        see_through(finish)
        raise


def try_to_start(thread: threading.Thread) -> bool:
    """Starts the thread. False where the system has no more threads, or Python is exiting.

    If it is interrupted, the thread may run all the same.
    """
    with unmasking_interrupts():
        handled = sys.exception()
        try:
            thread.start()
        except RuntimeError as error:
            if error.__context__ is not handled:
                raise
            return False
    return True


@contextmanager
def unmasking_interrupts() -> Iterator[None]:
    """Raises the interrupt itself, where `threading` has raised an error about a lock over it."""
    handled = sys.exception()
    try:
        yield
    except RuntimeError as error:
        masked = error.__context__
        if masked is None or masked is handled or "lock" not in str(error):
            raise
        raise masked from None
