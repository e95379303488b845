"""`save(wait=False)`: taking a snapshot, and writing it out on a thread.

Background saves take turns, so a process has at most one snapshot. A training run saves again and
again, so the snapshot of a training state is kept for the next save.
"""

import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, suppress
from functools import partial
from typing import TypeAlias

from tensorlift._encodings.supply import Supply
from tensorlift._format.state import STATE_KEY
from tensorlift._os.process import after_fork
from tensorlift._os.signals import deferring_signals
from tensorlift._progress import Progress
from tensorlift._save.outcome import Outcome, wait_for_saves
from tensorlift._save.plan import SavePlan
from tensorlift._save.run import finish_save, open_sink
from tensorlift._save.snapshot import Snapshot, room_for
from tensorlift._storage.sink import Sink

# Copies what a supply holds, at the latest by its exit. The stack closes when the save has ended.
Taking: TypeAlias = Callable[[ExitStack], AbstractContextManager[dict[str, memoryview]]]
Finish: TypeAlias = Callable[[Sink, Supply], None]  # Writes and commits, from those copies.


class _Saver:
    """Owns the process's snapshot, and lends it to one save at a time."""

    def __init__(self) -> None:
        self._turn = threading.RLock()  # A signal's handler may save in the middle of a save.
        self._keeps = False
        # The snapshot between two saves. A list, whose `pop` gives it to one thread with no lock.
        self._idle: list[Snapshot] = []

    def save(self, plan: SavePlan, supply: Supply, progress: Progress, keep: bool) -> Outcome:
        def taking(held: ExitStack) -> AbstractContextManager[dict[str, memoryview]]:
            lent = self._lend(room_for(supply), plan.destination.name, keep)
            return held.enter_context(lent).taking(supply, progress, pin=self._keeps)

        return self.write(plan, supply, taking, partial(finish_save, plan))

    def write(self, plan: SavePlan, supply: Supply, taking: Taking, finish: Finish) -> Outcome:
        location = plan.destination.name
        with self._turn, ExitStack() as held:
            wait_for_saves()
            with taking(held) as copies:
                # Opened now, so that saves land in the order of their calls, and bad paths raise.
                sink = held.enter_context(closing(open_sink(plan, supply.team)))
            # The thread takes it from here, so that the copies are gone when its work ends.
            waiting = [supply.over(copies)]
            copies.clear()

            def write() -> None:
                with handed_over:
                    copied = waiting.pop()
                    copied.team.together(partial(finish, sink, copied))

            # A handler that saved in between would wait for a sink that no thread has yet.
            with deferring_signals():
                supply.team.gather()  # Every rank starts its thread, or none does.
                sink.hand_over()
                handed_over = held.pop_all()
                return Outcome(plan.destination.checkpoint_name, write, partial(_log, location))

    def work(self, supply: Supply, work: Callable[[Supply], None]) -> Outcome:
        with self._turn, ExitStack() as held:
            wait_for_saves()
            snapshot = held.enter_context(self._lend(room_for(supply), supply.location, True))
            with snapshot.taking(supply, False, pin=True) as copies:
                pass
            waiting = [supply.over(copies)]
            copies.clear()

            def run() -> None:
                with handed_over:
                    work(waiting.pop())

            with deferring_signals():
                handed_over = held.pop_all()
                return Outcome(supply.location, run, partial(_log, supply.location))

    def release(self) -> None:
        self._keeps = False
        while snapshot := self._take_idle():
            snapshot.close()

    @contextmanager
    def _lend(self, nbytes: int, location: str, keep: bool) -> Iterator[Snapshot]:
        """The kept snapshot if it is large enough, or else a new one."""
        while (snapshot := self._take_idle()) and snapshot.nbytes < nbytes:
            snapshot.close()
        self._keeps = keep or snapshot is not None
        # With room to spare, a state that grows a little does not start anew each time.
        snapshot = snapshot or Snapshot(nbytes + nbytes // 64 * keep, location)
        try:
            yield snapshot
        finally:
            self._idle.append(snapshot)
            if not self._keeps:
                self.release()

    def _take_idle(self) -> Snapshot | None:
        with suppress(IndexError):
            return self._idle.pop()
        return None


def _log(location: str, error: BaseException | None) -> None:
    if error:
        logging.getLogger("tensorlift").error("Saving %r failed: %s", location, error)


_saver = _Saver()
after_fork(_saver.__init__)  # type: ignore[misc]


def save_in_background(plan: SavePlan, supply: Supply, progress: Progress) -> Outcome:
    return _saver.save(plan, supply, progress, keep=STATE_KEY in (plan.layouts[0].metadata or {}))


def work_in_background(supply: Supply, work: Callable[[Supply], None]) -> Outcome:
    """For a checkpoint of several saves: `work` gets one snapshot of them all, which is kept."""
    return _saver.work(supply, work)


def write_in_background(plan: SavePlan, supply: Supply, taking: Taking, finish: Finish) -> Outcome:
    """For a caller that has a snapshot of its own."""
    return _saver.write(plan, supply, taking, finish)


def release_snapshot() -> None:
    """One that is being written is freed when its save ends."""
    _saver.release()
