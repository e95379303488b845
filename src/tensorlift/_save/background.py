"""`save(wait=False)`: taking a snapshot, and writing it out on a thread.

Background saves take turns, so a process has at most one snapshot. A training run saves again and
again, so the snapshot of a training state is kept for the next save.
"""

import logging
import threading
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager, suppress

from tensorlift._format.state import STATE_KEY
from tensorlift._frameworks import Outgoing
from tensorlift._os.process import after_fork
from tensorlift._os.signals import deferring_signals
from tensorlift._progress import Reporter
from tensorlift._save.outcome import Outcome, wait_for_saves
from tensorlift._save.plan import SavePlan
from tensorlift._save.run import TensorContent
from tensorlift._save.snapshot import Snapshot, room_for
from tensorlift._storage.sink import Destination


class _Saver:
    """Owns the process's snapshot, and lends it to one save at a time."""

    def __init__(self) -> None:
        self._turn = threading.RLock()  # A signal's handler may save in the middle of a save.
        self._keeps = False
        # The snapshot between two saves. A list, whose `pop` gives it to one thread with no lock.
        self._idle: list[Snapshot] = []

    def save(
        self, plan: SavePlan, tensors: Mapping[str, Outgoing], report: Reporter, keep: bool
    ) -> Outcome:
        location = plan.destination.name

        def log(error: BaseException | None) -> None:
            if error:
                logging.getLogger("tensorlift").error("Saving %r failed: %s", location, error)

        with self._turn, ExitStack() as held:
            wait_for_saves()
            snapshot = held.enter_context(self._lend(room_for(tensors), location, keep))
            with snapshot.taking(tensors, plan.io, report, pin=self._keeps):
                # Opened now, so that saves land in the order of their calls, and bad paths raise.
                sink = held.enter_context(closing(plan.open_sink()))

            def write() -> None:
                with handed_over:
                    sink.write(TensorContent(plan, snapshot.tensors, None))
                    sink.commit()

            # A handler that saved in between would wait for a sink that no thread has yet.
            with deferring_signals():
                sink.hand_over()
                handed_over = held.pop_all()
                return Outcome(_checkpoint_name(plan.destination), write, log)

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
            snapshot.tensors.clear()
            self._idle.append(snapshot)
            if not self._keeps:
                self.release()

    def _take_idle(self) -> Snapshot | None:
        with suppress(IndexError):
            return self._idle.pop()
        return None


_saver = _Saver()
after_fork(_saver.__init__)  # type: ignore[misc]


def save_in_background(
    plan: SavePlan, tensors: Mapping[str, Outgoing], report: Reporter
) -> Outcome:
    return _saver.save(plan, tensors, report, keep=STATE_KEY in (plan.layouts[0].metadata or {}))


def _checkpoint_name(destination: Destination) -> str:
    """A folder may hold several."""
    naming = destination.naming
    return f"{destination.name}/{naming.single}" if naming else destination.name


def release_snapshot() -> None:
    """One that is being written is freed when its save ends."""
    _saver.release()
