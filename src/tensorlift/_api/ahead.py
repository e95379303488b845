"""Loading tensors and slices onto the GPU before a caller's loop asks for them.

One at a time, each would wait in turn for its allocation, its read and its copy.
"""

import contextlib
import os
import threading
import weakref
from collections import deque
from collections.abc import Sequence

from tensorlift._api.loader import Loader
from tensorlift._api.loading import Loading
from tensorlift._api.reads import Read
from tensorlift._frameworks import Tensor
from tensorlift.errors import SafetensorError

# Of one tensor. The larger limit holds where the GPU has room to spare.
SMALL_BYTES, LARGE_BYTES = 16 << 20, 128 << 20
_MOST_MISSES = 2

_started: weakref.WeakSet["Ahead"] = weakref.WeakSet()
os.register_at_fork(after_in_child=_started.clear)


def stop_all() -> bool:
    """They last as long as their handles, and so must give way. Returns whether any was running."""
    stopped = False
    with contextlib.suppress(KeyError):
        while True:
            stopped |= _started.pop().stop()
    return stopped


class Ahead:
    """A wrong prediction costs time and bounded memory, and after two it is not tried again."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._loading: Loading | None = None
        self._expected: deque[Read] = deque()
        self._mode: object = None
        self._misses = 0

    @property
    def running(self) -> bool:
        return self._loading is not None

    @property
    def may_start(self) -> bool:
        return self._loading is None and self._misses < _MOST_MISSES

    def start(self, loader: Loader, reads: Sequence[Read], roomy: bool) -> None:
        stop_all()  # One at a time bounds the memory, however many handles are open.
        with self._lock:
            if self._loading is not None:
                return
            self._expected, self._mode = deque(reads), reads[0].device.allocation_mode()
            large = any(read.nbytes > SMALL_BYTES for read in reads)
            ahead = 2 * LARGE_BYTES if large else 4 * SMALL_BYTES
            self._loading = Loading(loader, reads, read_ahead=ahead, reserve=roomy)
            _started.add(self)
            try:
                self._loading.start()
            except SafetensorError:
                self._give_up()

    def take(self, read: Read) -> Tensor | None:
        """None unless it is the tensor that was expected next."""
        if self._loading is None:
            return None
        with self._lock:
            if self._loading is None:
                return None
            expected = self._expected.popleft()
            same = (expected.name, expected.region) == (read.name, read.region) and read.as_stored
            if not same or (expected.device, self._mode) != (
                read.device,
                read.device.allocation_mode(),
            ):
                self._give_up()
                return None
            try:
                read.shard.source.check_unchanged()
                taken = self._loading.take()
            except BaseException as error:
                self._give_up()
                if isinstance(error, SafetensorError):
                    return None  # It may be a later tensor's. If not, the plain read meets it too.
                raise
            if not self._expected:
                self._stop()
            return taken[1] if taken else None

    def stop(self) -> bool:
        with self._lock:
            if running := self.running:
                self._give_up()
            return running

    def _give_up(self) -> None:
        self._misses += 1
        self._stop()

    def _stop(self) -> None:
        loading, self._loading = self._loading, None
        if loading:
            loading.close()
