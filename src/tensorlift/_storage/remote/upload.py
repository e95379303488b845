"""One object on its way into a bucket."""

import queue
from collections.abc import Callable, Iterator
from concurrent.futures import wait
from contextlib import suppress

from tensorlift._os.interrupts import unmasking_interrupts
from tensorlift._storage.remote.threads import POLL_SECONDS, Idle, Requests, result_of
from tensorlift.errors import TransferError

ABORT_SECONDS = 5


class Upload:
    """obstore pulls its bytes and cannot be interrupted, so it runs on a thread of its own."""

    def __init__(self, put: Callable[[Iterator[bytes]], None], idle: Idle) -> None:
        self._parts: queue.Queue[bytes | None] = queue.Queue(1)
        self._idle, self._abandoned = idle, False
        self._done = Requests(1).submit(lambda: put(self._pulled()))

    def feed(self, part: bytes | None) -> None:
        while not self._done.done():
            with suppress(queue.Full), unmasking_interrupts():
                return self._parts.put(part, timeout=POLL_SECONDS)
            if self._idle:
                self._idle()
        self._done.result()

    def finish(self) -> None:
        self.feed(None)
        result_of(self._done, self._idle)

    def close(self) -> None:
        """Before `finish`, this aborts it."""
        self._abandoned = True
        wait([self._done], timeout=ABORT_SECONDS)

    def _pulled(self) -> Iterator[bytes]:
        while not self._abandoned:
            with suppress(queue.Empty):
                if (part := self._parts.get(timeout=POLL_SECONDS)) is None:
                    return
                yield part
        raise TransferError("the save was abandoned")
