"""`Outcome`: the future of work that a thread finishes, and whose failure never passes in silence.

A signal's handler may save, and so wait for such work, at any point of the main thread. That
thread may then hold the lock of a future or of a log. So the work says that it has ended before it
needs either, and `join` waits for nothing else.
"""

import atexit
import contextlib
import threading
import traceback
from collections.abc import Callable
from concurrent.futures import Future

from tensorlift._os.process import after_fork, fail_at_exit
from tensorlift._os.signals import deferring_signals

_running: set["Outcome"] = set()
_lost: dict[str, "Outcome"] = {}  # By location: the failures that the program has not been told of.
after_fork(_running.clear)
after_fork(_lost.clear)


class Outcome(Future[None]):
    def __init__(
        self, location: str, work: Callable[[], None], log: Callable[[BaseException | None], None]
    ) -> None:
        """Starts the work. `log` gets its error or None, before the future is done."""
        super().__init__()
        self.location = location
        self._error: BaseException | None = None
        self._working = threading.Lock()
        self._working.acquire()
        self.set_running_or_notify_cancel()
        with deferring_signals():
            _running.add(self)
            started = _start_thread(lambda: self._run(work, log))
        if not started:
            self._run(work, log)

    def join(self) -> None:
        """Waits for the work, unless that belongs to the process that this one was forked from."""
        if self in _running:
            with self._working:
                pass

    def take_error(self) -> BaseException | None:
        """The failure, if there is one that nobody has been told of. The caller must pass it on."""
        if _lost.get(self.location) is not self:
            return None
        _lost.pop(self.location, None)
        return self._error

    def exception(self, timeout: float | None = None) -> BaseException | None:
        error = super().exception(timeout)
        self.take_error()
        return error

    def result(self, timeout: float | None = None) -> None:
        self.exception(timeout)
        return super().result()

    def _run(self, work: Callable[[], None], log: Callable[[BaseException | None], None]) -> None:
        try:
            work()
            _lost.pop(self.location, None)  # This save has made up for it.
        except BaseException as error:
            self._error, _lost[self.location] = error, self
            _clear_frames(error)
        _running.discard(self)
        self._working.release()
        try:
            log(self._error)
        finally:
            self.set_exception(self._error) if self._error else self.set_result(None)


def wait_for_saves(under: str = "") -> None:
    """For all background work of this process whose location starts like that."""
    while waiting := [it for it in _running.copy() if it.location.startswith(under)]:
        waiting[0].join()


def _start_thread(run: Callable[[], None]) -> bool:
    """Python finishes it before it exits. False where it is past waiting for threads."""
    with contextlib.suppress(RuntimeError):
        if threading.main_thread().is_alive():
            threading.Thread(target=run, name="tensorlift save", daemon=False).start()
            return True
    return False


def _clear_frames(error: BaseException | None) -> None:
    """They hold the copy of the tensors."""
    while error:
        traceback.clear_frames(error.__traceback__)
        error = error.__context__


class _ExitCheck:
    """atexit lets go of this once all handlers have run, any of which may save or take an error."""

    def __call__(self) -> None:
        pass

    def __del__(self) -> None:
        if _lost:
            fail_at_exit()


atexit.register(_ExitCheck())
