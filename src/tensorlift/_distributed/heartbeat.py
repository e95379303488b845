"""A heartbeat that tells of failed and lost ranks between exchanges, by way of torch's store.

A request to the store cannot be interrupted, and blocks for as long as its server is silent. So a
thread makes them all, which also answers a roll call while its rank is busy.

If the store's server exits, a group that includes rank 0 has lost a rank. Other groups, and all
groups while the server is silent, learn of an error at their next exchange, and of a lost rank only
from the backend. A silent store adds a second to a call, or about six where a rank is lost. A call
from an `atexit` handler gets no wait at exit, so a late answer can then abort the process.
"""

import atexit
import os
import queue
import threading
import time
from collections.abc import Sequence
from typing import Any

_POLL_SECONDS = 0.5
_ROLL_CALL_SECONDS = 3
_ANSWER_SECONDS = 1  # By then, each rank's heartbeat has had two polls.
_SILENT_STORE_SECONDS = 1


class Heartbeat:
    def __init__(self, store: Any, rank: int, members: Sequence[int]) -> None:
        """Ranks go by their global numbers."""
        self.failed = False  # A rank waits to say why.
        self.lost = False  # A rank has died or left.
        self._store, self._rank, self._members = store, rank, members
        # News, and whether it is the last. Unlike a lock, this is safe in a signal's handler.
        self._outbox: queue.SimpleQueue[tuple[str | None, bool]] = queue.SimpleQueue()
        self._thread: threading.Thread | None = None
        # After a signal, `join` may mark a live thread as ended, an `Event` may keep its lock, and
        # a `SimpleQueue` may forget its timeout. So the thread's end releases a bare lock.
        self._ended = False
        self._ending = threading.Lock()
        self._ending.acquire()
        self._absent: list[int] | None = None
        # With a tcp:// address the store is rank 0's, and a group without it can outlive that.
        self._may_hold_the_store = 0 in members

    def start(self, key: str) -> None:
        self._thread = threading.Thread(
            target=self._run, args=(key,), name="tensorlift-heartbeat", daemon=True
        )
        self._thread.start()

    def tell_of_failure(self) -> None:
        self._outbox.put(("failed", False))

    def close(self, midway: bool) -> None:
        """A rank that leaves midway calls for a roll, which it will not answer."""
        try:
            self._outbox.put(("lost" if midway else None, True))
            self._join(_SILENT_STORE_SECONDS)
        finally:
            if self._thread and not self._ended:
                # A request that ends while Python shuts down would abort the process.
                atexit.register(self._join_at_exit, os.getpid())

    def name_the_lost(self) -> str:
        """A collective's own error does not say who has gone."""
        self._outbox.put(("lost", False))
        self._outbox.put((f"waiting/{self._rank}", False))
        self._join(_POLL_SECONDS + _ROLL_CALL_SECONDS + _SILENT_STORE_SECONDS)
        if self._absent:
            return f"rank {', '.join(map(str, self._absent))}"
        if self._thread and self._absent is None and self._may_hold_the_store:
            return "rank 0 or the launcher"
        return "the other ranks"

    def _join(self, seconds: float | None) -> None:
        if not (self._thread and self._thread.ident):
            return
        if not self._ended:
            self._ending.acquire(timeout=-1 if seconds is None else seconds)
        if self._ended:
            self._thread.join()

    def _join_at_exit(self, owner: int) -> None:
        if os.getpid() == owner:  # A forked child inherits the handler without the thread.
            self._join(None)

    def _run(self, key: str) -> None:
        try:
            while not self.lost:
                if not self._send_or_rest(key):
                    return
                self.failed = self.failed or self._store.check([f"{key}/failed"])
                self.lost = self._store.check([f"{key}/lost"])
            self._call_the_roll(key)
        except RuntimeError:
            self.lost = self.lost or self._may_hold_the_store
        finally:
            self._ended = True
            self._ending.release()

    def _call_the_roll(self, key: str) -> None:
        self._store.set(f"{key}/alive/{self._rank}", "yes")
        dead = stuck = [rank for rank in self._members if rank != self._rank]
        began, waited = time.monotonic(), 0.0
        while waited < _ROLL_CALL_SECONDS and self._send_or_rest(key):
            waited = time.monotonic() - began
            if waited >= _ANSWER_SECONDS:
                # Where all are alive, a collective has run out of time for those that are busy.
                if not (dead := self._missing_from(f"{key}/alive", dead)):
                    stuck = self._missing_from(f"{key}/waiting", stuck)
                # Kept at each poll, since the store goes once rank 0 has its own answer.
                self._absent = dead or stuck

    def _missing_from(self, roll: str, ranks: Sequence[int]) -> list[int]:
        return [rank for rank in ranks if not self._store.check([f"{roll}/{rank}"])]

    def _send_or_rest(self, key: str) -> bool:
        """False once closed."""
        try:
            news, last = self._outbox.get(timeout=_POLL_SECONDS)
        except queue.Empty:
            return True
        if news:
            self._store.set(f"{key}/{news}", "yes")
        return not last
