"""`Backlog`: what is still to happen to this process's checkpoints, in the order of its asking.

After a failure, nothing that was behind it happens. So no link leads to a checkpoint that was not
saved, and no older one is removed for its sake.

Only rank 0 writes, but any rank may read. Such a reader cannot count on the others to join a
collective, so rank 0 notes in torch's store which work it has added last, and which has ended.
"""

import contextlib
import os
import time
from collections.abc import Callable
from typing import Any

from tensorlift._os.process import after_fork
from tensorlift._os.signals import deferring_signals
from tensorlift._save.outcome import Outcome
from tensorlift.errors import TransferError

_ADDED, _ENDED = "tensorlift/lightning/added", "tensorlift/lightning/ended"
_POLL_SECONDS = 0.02


class Backlog:
    def __init__(self) -> None:
        self._last: Outcome | None = None
        # By path: whether the file will exist once the work is done.
        self.expected: dict[str, bool] = {}
        self._store_to_watch: Any = None

    def add(self, work: Callable[[], object]) -> None:
        store, token = _store(), os.urandom(8).hex()

        def run() -> None:
            try:
                if before := waiting.pop():
                    finish(before)
                work()
            finally:
                if store:
                    with contextlib.suppress(RuntimeError):  # The other ranks have left.
                        store.set(_ENDED, token)

        with deferring_signals():
            waiting = [self._last]
            if store:
                store.set(_ADDED, token)
            # Not under a path's name, since a save to that path would wait for it.
            self._last = Outcome("<Lightning's checkpoints>", run, lambda _: None)

    def watch_rank_0(self) -> None:
        """Every rank calls this once rank 0 has added some work."""
        import torch

        if (store := _store()) and torch.distributed.get_rank():
            self._store_to_watch = store

    def wait(self) -> None:
        """Until all work has ended, on rank 0 too. Raises a failure, once."""
        if store := self._store_to_watch:
            _wait_for_rank_0(store)
            self._store_to_watch = None
        self.wait_for_own()

    def wait_for_own(self) -> None:
        try:
            if self._last:
                finish(self._last)
        finally:
            self.expected.clear()


def finish(outcome: Outcome) -> None:
    outcome.join()
    if error := outcome.take_error():
        raise error


def _store() -> Any:
    import torch.distributed as dist

    has_ranks = dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1
    return dist.distributed_c10d._get_default_store() if has_ranks else None


def _wait_for_rank_0(store: Any) -> None:
    deadline = time.monotonic() + store.timeout.total_seconds()
    # A store that has gone was rank 0's, which finishes its saves before it exits.
    with contextlib.suppress(RuntimeError):
        added = store.check([_ADDED]) and store.get(_ADDED)
        while added and not (store.check([_ENDED]) and store.get(_ENDED) == added):
            if time.monotonic() > deadline:
                raise TransferError(f"rank 0 has not finished a checkpoint in {store.timeout}")
            time.sleep(_POLL_SECONDS)
            added = store.get(_ADDED)


backlog = Backlog()
after_fork(backlog.__init__)  # type: ignore[misc]
