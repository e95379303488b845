"""Loading tensors and slices onto the GPU before a `get_tensor` or `get_slice` loop asks for them.

One at a time, each would wait in turn for its allocation, its read and its copy. Once two calls in
a row have kept the order, and have cut a tensor like its counterpart in an earlier layer, the rest
of the loop runs as a stream with a bounded read-ahead.
"""

import contextlib
import threading
import weakref
from collections import deque
from collections.abc import Iterator, Mapping
from functools import cached_property

from tensorlift._format.entries import Entry
from tensorlift._frameworks import Device, Tensor
from tensorlift._load.plan import Planner
from tensorlift._load.reads import Read
from tensorlift._load.run import LoadRun
from tensorlift._load.settings import ReadSettings
from tensorlift._os.process import after_fork
from tensorlift._plan.regions import Region
from tensorlift._storage.tree import Shard
from tensorlift.errors import SafetensorError

# Of one tensor. The larger limit holds where the GPU has room to spare.
_SMALL_BYTES, _LARGE_BYTES = 16 << 20, 128 << 20
_SPARE_BYTES = 2 << 30
_LEAST_STREAK = 2
_LEAST_TENSORS, _MOST_TENSORS = 4, 1024
_MOST_SKIPPED = 8
_MOST_MISSES = 2
_MOST_REMEMBERED = 512
_NO_DIGITS = str.maketrans("", "", "0123456789")

# Callers cut a tensor as they cut its counterpart in the layer before, which may be in another
# shard. So this is shared, from a name without its digits to the part that was last asked for.
_last_regions: dict[object, Region | None] = {}

_started: weakref.WeakSet["Prefetcher"] = weakref.WeakSet()
after_fork(_started.clear)


def stop_all() -> bool:
    """Stops every prefetcher, which frees its memory. Returns whether any was running."""
    stopped = False
    with contextlib.suppress(KeyError):
        while True:
            stopped |= _started.pop().stop()
    return stopped


class AccessOrder:
    """Follows a caller through the sorted names, or through the order of the data."""

    def __init__(self, entries: Mapping[str, Entry]) -> None:
        self._entries = entries
        self._orders = [
            (names, {name: place for place, name in enumerate(names)})
            for names in (sorted(entries), list(entries))
        ]
        self._last: str | None = None
        self._names: list[str] = []  # Of the order that the caller follows, if there is one.
        self._place = 0
        self._whole_only = True
        self.streak = 0  # The calls in a row that kept both the order and the earlier cut.

    def note(self, name: str, region: Region | None) -> None:
        last, self._last = self._last, name
        self._whole_only &= region is None
        self._names = []
        for names, places in self._orders:
            skipped = places[name] - 1 - (-1 if last is None else places[last])
            if 0 <= skipped <= (0 if last is None or self._whole_only else _MOST_SKIPPED):
                self._names, self._place = names, places[name]
                break
        role = self._role(name)
        as_before = self._names and _last_regions.get(role, ...) == region
        self.streak = self.streak + 1 if as_before else 0
        if len(_last_regions) >= _MOST_REMEMBERED:
            _last_regions.clear()
        _last_regions[role] = region

    def predict(self) -> Iterator[tuple[str, Region | None]]:
        """The coming tensors whose counterparts were asked for, each with its part."""
        for name in self._names[self._place + 1 : self._place + 1 + _MOST_TENSORS]:
            if (region := _last_regions.get(self._role(name), ...)) is not ...:
                yield name, region

    def _role(self, name: str) -> object:
        entry = self._entries[name]
        return name.translate(_NO_DIGITS), entry.dtype, entry.shape


class Prefetcher:
    """A wrong prediction costs time and bounded memory, and after two it is not tried again."""

    def __init__(self, shard: Shard, planner: Planner) -> None:
        self._shard, self._planner = shard, planner
        self._lock = threading.Lock()
        self._run: LoadRun | None = None
        self._expected: deque[Read] = deque()
        self._mode: object = None
        self._misses = 0
        self._roomy: dict[Device, bool] = {}

    def take(self, read: Read) -> Tensor | None:
        """Notes a read. Returns its tensor if that was the one expected next."""
        self._order.note(read.name, read.region)
        if self._run is None:
            return None
        with self._lock:
            if self._run is None:
                return None
            if not self._matches(self._expected.popleft(), read):
                self._give_up()
                return None
            try:
                read.shard.source.check_unchanged()
                taken = self._run.take()
            except BaseException as error:
                self._give_up()
                if isinstance(error, SafetensorError):
                    return None  # It may be a later tensor's. If not, the plain read meets it too.
                raise
            if not self._expected:
                self._close_run()
            return taken[1] if taken else None

    def start_after(self, last: Read, settings: ReadSettings) -> None:
        """Starts on the rest of a loop that has become predictable, while its tensors are small."""
        if self._run or self._misses >= _MOST_MISSES or self._order.streak < _LEAST_STREAK:
            return
        most_bytes, reads = _LARGE_BYTES if self._has_room(last.device) else _SMALL_BYTES, []
        for name, region in self._order.predict() if last.nbytes <= most_bytes else ():
            read = self._planner.read(self._shard, name, last.device, region)
            if read.nbytes > most_bytes or not read.as_stored or read.device is not last.device:
                break
            reads.append(read)
        if len(reads) >= _LEAST_TENSORS:
            self._start(reads, settings)

    def stop(self) -> bool:
        """Returns whether it was running."""
        with self._lock:
            if running := self._run is not None:
                self._give_up()
            return running

    @cached_property
    def _order(self) -> AccessOrder:
        return AccessOrder(self._shard.header.entries)

    def _start(self, reads: list[Read], settings: ReadSettings) -> None:
        stop_all()  # One at a time bounds the memory, however many handles are open.
        with self._lock:
            if self._run is not None:
                return
            self._expected, self._mode = deque(reads), reads[0].device.allocation_mode()
            large = any(read.nbytes > _SMALL_BYTES for read in reads)
            ahead = 2 * _LARGE_BYTES if large else 4 * _SMALL_BYTES
            try:
                self._run = LoadRun(self._planner.plan(reads, read_ahead=ahead, settings=settings))
                _started.add(self)
                self._run.start()
            except SafetensorError:
                self._give_up()

    def _matches(self, expected: Read, read: Read) -> bool:
        return (
            (expected.name, expected.region, expected.device)
            == (read.name, read.region, read.device)
            and read.as_stored
            and self._mode == read.device.allocation_mode()
        )

    def _has_room(self, device: Device) -> bool:
        """Whether the caller could keep the whole file twice over, with memory to spare."""
        if device not in self._roomy:
            self._roomy[device] = device.free_bytes() >= 2 * self._shard.source.size + _SPARE_BYTES
        return self._roomy[device]

    def _give_up(self) -> None:
        self._misses += 1
        self._close_run()

    def _close_run(self) -> None:
        run, self._run = self._run, None
        if run:
            run.close()
