"""`Pending`: reads into new tensors that nobody else sees until they are complete.

That holds where a library only wants a parameter, and the call that sets it can be put off. The
bytes then land straight in their tensors, while the library goes on with the next.
"""

from collections.abc import Callable

import torch

from tensorlift._frameworks import Device
from tensorlift._frameworks import torch as adapter
from tensorlift._load.reads import Read
from tensorlift._load.run import straight_table
from tensorlift._plan.regions import Region
from tensorlift._pump import Access
from tensorlift._record.copier import Copier
from tensorlift._record.feed import Feed, Wave
from tensorlift._record.values import Stored

_WAVE_BYTES = 32 << 20


class Pending:
    """One thread may use it."""

    def __init__(self, copier: Copier) -> None:
        self._copier = copier
        self._feed: Feed | None = None
        self._next_wave: list[Read] = []
        self._next_bytes = 0
        self._waves: list[tuple[Wave, list[Read]]] = []
        self._last_step = -1
        # They wait for the end, to run in file order and share scratch memory.
        self._slow: list[Read] = []
        self._calls: list[Callable[[], object]] = []

    def copy(self, stored: Stored, region: Region | None, target: torch.Tensor) -> None:
        """To a GPU that the pump reaches, or from a remote file to any device."""
        copier, device = self._copier, adapter.device_of(target)
        if copier.has_fetched((stored, region)):
            return copier.copy(stored, region, target)
        read = copier.read(stored, region, target, device)
        copier.count(stored, region, device)
        on_gpu = copier.planner.route(device).on_gpu
        cached = on_gpu and copier.prepare(device).access[stored.shard.header] is Access.READ
        if cached and read.as_stored:
            self._next_wave.append(read)
            self._next_bytes += read.nbytes
        else:
            self._slow.append(read)

    def then(self, call: Callable[[], object]) -> None:
        """Makes the call once all reads so far are complete. Calls keep their order."""
        if self._next_bytes >= _WAVE_BYTES:
            self._start_wave(self._next_wave[0].device)
        if self._calls or self._waves or self._next_wave or self._slow:
            self._calls.append(call)
        else:
            call()

    def complete(self) -> None:
        if self._next_wave:
            self._start_wave(self._next_wave[0].device)
        if self._slow:
            self._copier.run(self._in_file_order(self._slow))
        if self._feed:
            self._feed.wait_for(self._last_step)
        for wave, reads in self._waves:
            if wave.verifier:
                wave.verifier.check(reads)
        calls = self._calls
        self.abandon()
        for call in calls:
            call()

    def abandon(self) -> None:
        """Nothing is still copying when this returns."""
        if self._feed:
            self._feed.close()
        self._feed, self._next_bytes = None, 0
        self._next_wave, self._waves, self._slow, self._calls = [], [], [], []

    def _start_wave(self, gpu: Device) -> None:
        feed = self._feed = self._feed or self._copier.open_feed(gpu)
        reads = self._in_file_order(self._next_wave)
        self._next_wave, self._next_bytes = [], 0
        self._waves.append((wave := feed.plan(reads), reads))
        for step in wave.steps:
            self._last_step = feed.start(wave, step, straight_table(step))

    def _in_file_order(self, reads: list[Read]) -> list[Read]:
        numbers = {shard: number for number, shard in enumerate(self._copier.readers)}
        return sorted(reads, key=lambda it: (numbers[it.shard], it.locate()[0]))
