"""Putting off a signal's handler, or what it raises, wherever the main thread happens to be."""

import _signal  # type: ignore[import-not-found]
import contextlib
import signal
import threading
from collections.abc import Callable, Iterator
from typing import Any

from tensorlift._os.system import process


@contextlib.contextmanager
def intercepting(holds: Callable[[BaseException], bool]) -> Iterator[None]:
    """Handlers run as ever, and what they raise goes on unless `holds` takes it."""

    def guarding(handler: Callable[..., object]) -> Callable[..., None]:
        def guarded(*arguments: object) -> None:
            try:
                handler(*arguments)
            except BaseException as error:
                if not holds(error):
                    raise

        return guarded

    with _wrapping_handlers(guarding):
        yield


@contextlib.contextmanager
def deferring_signals(*, ctrl_c: bool = True) -> Iterator[None]:
    """Handlers run only after the block, once for each signal that came meanwhile.

    Without `ctrl_c`, Python's own handler still raises KeyboardInterrupt at once.
    """
    pending: dict[object, Callable[[], object]] = {}

    def noting(handler: Callable[..., object]) -> Callable[..., object]:
        def note(number: object, frame: object) -> None:
            pending[number] = lambda: handler(number, frame)

        return note if ctrl_c or handler is not signal.default_int_handler else handler

    try:
        with _wrapping_handlers(noting):
            yield
    finally:
        with contextlib.ExitStack() as handlers:
            for call in reversed(pending.values()):
                handlers.callback(call)


@contextlib.contextmanager
def _wrapping_handlers(wrap: Callable[[Any], Callable[..., object]]) -> Iterator[None]:
    on_main_thread = threading.current_thread() is threading.main_thread()
    with contextlib.ExitStack() as restoring:
        # `signal` would make an enum of each answer, which takes many times as long.
        for number in _signal.valid_signals() if on_main_thread else ():
            if callable(handler := _signal.getsignal(number)):
                wrapped = wrap(handler)
                restoring.callback(_exchange_handler, number, wrapped, handler)
                _exchange_handler(number, handler, wrapped)
        yield


def _exchange_handler(number: int, old: Any, new: Any) -> None:
    if _signal.getsignal(number) is old:  # A handler may have installed another.
        process.set_python_handler(number, new)
