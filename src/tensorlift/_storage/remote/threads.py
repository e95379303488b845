"""Threads for requests, which nobody has to wait for: a stalled request cannot be interrupted."""

import functools
import threading
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import Future, wait
from typing import Any, TypeAlias, TypeVar

from tensorlift._os.interrupts import unmasking_interrupts

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")

# Is called now and then during a wait, and may raise to end it.
Idle: TypeAlias = Callable[[], None] | None

POLL_SECONDS = 0.1
_OPENING_THREADS = 16


class Requests:
    """Runs functions in order on daemon threads, which end when there is nothing left."""

    def __init__(self, most_threads: int) -> None:
        self._most_threads = most_threads
        self._threads = 0
        self._waiting: deque[tuple[Future[Any], Callable[[], Any]]] = deque()
        self._lock = threading.Lock()

    def submit(self, function: Callable[[], _Result]) -> Future[_Result]:
        future: Future[_Result] = Future()
        with self._lock:
            self._waiting.append((future, function))
            if self._threads < self._most_threads:
                thread = threading.Thread(target=self._work, name="tensorlift request", daemon=True)
                with unmasking_interrupts():
                    thread.start()
                self._threads += 1
        return future

    def drop_waiting(self) -> None:
        with self._lock:
            self._waiting.clear()

    def _work(self) -> None:
        while True:
            with self._lock:
                if not self._waiting:
                    self._threads -= 1
                    return
                future, function = self._waiting.popleft()
            try:
                future.set_result(function())
            except BaseException as error:
                future.set_exception(error)


def result_of(future: Future[_Result], idle: Idle = None) -> _Result:
    with unmasking_interrupts():
        while idle and not wait([future], POLL_SECONDS).done:
            idle()
        return future.result()


def side_by_side(
    function: Callable[[_Item], _Result], items: Iterable[_Item], threads: int = _OPENING_THREADS
) -> list[_Result]:
    """Ctrl-C ends the wait, which it could not inside a request."""
    requests = Requests(threads)
    try:
        futures = [requests.submit(functools.partial(function, item)) for item in items]
        return list(map(result_of, futures))
    finally:
        requests.drop_waiting()
