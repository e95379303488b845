"""`Fetcher`: keeping a network link full while a loader takes one tensor at a time.

    bucket ─ range requests ─► tensors in host memory ─ torch's copy ─► parameter

A wrong guess costs far more here than with a local file. So, unlike `ReadAhead`, this never starts
anew, keeps what was passed over while there is room, and serves any part of a tensor to any device.
"""

import dataclasses
from collections.abc import Sequence

import torch

from tensorlift._frameworks import torch as adapter
from tensorlift._load.plan import Planner
from tensorlift._load.run import LoadRun
from tensorlift._plan.regions import Region
from tensorlift._pump import IO
from tensorlift._record.forecast import Forecast, StoredPart
from tensorlift._record.values import Stored

_AHEAD_BYTES = 256 << 20  # The last tensor may end beyond it.
_MOST_HELD_BYTES = 1 << 30
_LARGEST_BYTES = 512 << 20  # A larger read fills the link by itself.
_WAVE_BYTES = 32 << 20
_TENSORS_AHEAD = 1024
_REQUEST_BYTES = 8 << 20
_LEAST_THREADS, _MOST_THREADS = 8, 32  # Of one wave.


class _FetchedWave:
    """One load into host memory, which runs until its first tensor is needed."""

    def __init__(self, requests: Sequence[StoredPart], io: IO) -> None:
        threads = sum(map(_size, requests)) // _REQUEST_BYTES
        threads = min(max(threads, _LEAST_THREADS), _MOST_THREADS)
        planner = Planner(dataclasses.replace(io, threads=threads, chunk_bytes=_REQUEST_BYTES))
        host = adapter.open_device(None)
        self._requests = sorted(requests, key=_place_in_files)
        reads = [planner.read(it.shard, it.name, host, region) for it, region in self._requests]
        self._tensors: dict[StoredPart, torch.Tensor] | None = None
        self.run = LoadRun(planner.plan(reads))
        self.run.start()

    def tensors(self) -> dict[StoredPart, torch.Tensor]:
        if self._tensors is None:
            self._tensors = dict(zip(self._requests, self.run.take_all(), strict=True))
        return self._tensors


class Fetcher:
    """One thread at a time may use it. After an error, close it."""

    def __init__(self, io: IO, order: Sequence[Stored], whole: bool) -> None:
        """`order` and `whole` are those of `Forecast`."""
        self._io, self._order, self._whole = io, order, whole
        self._forecast = Forecast(order, whole)
        self._asked: set[StoredPart] = (
            set()
        )  # Of the network, by anyone. None is fetched ahead twice.
        self._held: dict[StoredPart, _FetchedWave] = {}
        self._held_bytes = 0
        self._taken: dict[StoredPart, int] = {}  # The bytes that were copied out of a held tensor.
        self._place = self._looked_from = self._bytes_since_look = 0

    def holds(self, request: StoredPart) -> bool:
        return request in self._held or (request[0], None) in self._held

    def fetched_whole(self, stored: Stored) -> bool:
        """Whether a whole read has checked it, or will before any part is served."""
        return (stored, None) in self._held

    def note(self, request: StoredPart) -> None:
        """The loader has got to a request that the caller reads by itself."""
        self._asked.add(self._move_to(request))

    def expect(self, request: StoredPart) -> None:
        """The loader waits for this request. It is fetched now, with those after it."""
        if self._move_to(request) not in self._asked:
            self._look_ahead()
        else:
            self.keep_up()

    def keep_up(self) -> None:
        """Fetches more, once the loader has gone far enough for that to make a wave."""
        far = abs(self._place - self._looked_from) >= _TENSORS_AHEAD // 4
        if far or self._bytes_since_look >= _WAVE_BYTES // 2:
            self._look_ahead()

    def serve(self, request: StoredPart, target: torch.Tensor) -> None:
        """Completes the copy of a request that it `holds`."""
        stored, region = request
        held = request if request in self._held else (stored, None)
        tensor = self._held[held].tensors()[held]
        target.copy_(_part_of(tensor, region) if region and held != request else tensor)
        self._taken[held] = self._taken.get(held, 0) + _size(request)
        if self._taken[held] >= _size(held):
            self._drop(held)

    def close(self) -> None:
        """Nothing is still copying when this returns."""
        for wave in set(self._held.values()):
            wave.run.close()
        self._asked.difference_update(self._held)
        self._held.clear()
        self._taken.clear()
        self._held_bytes = 0

    def _move_to(self, request: StoredPart) -> StoredPart:
        """Returns what to fetch for it. A lone rank will want the other parts of a tensor too."""
        stored = request[0]
        self._place = stored.number
        self._bytes_since_look += _size(request)
        if self._whole and stored.nbytes <= _LARGEST_BYTES:
            request = stored, None
        self._forecast.learn(request)
        return request

    def _look_ahead(self) -> None:
        self._looked_from, self._bytes_since_look = self._place, 0
        passed = sorted(
            (it for it in self._held if it[0].number < self._place), key=lambda it: -it[0].number
        )
        for request in passed:
            if request not in self._taken:
                self._forecast.forget(request)
        wave: list[StoredPart] = []
        wave_bytes = 0
        for request in self._coming():
            needed = wave_bytes + _size(request)
            while passed and self._held_bytes + needed > _MOST_HELD_BYTES:
                self._drop(passed.pop())
            if self._held_bytes + needed > _MOST_HELD_BYTES:
                break
            wave.append(request)
            if (wave_bytes := needed) >= _WAVE_BYTES:
                self._start(wave)
                wave, wave_bytes = [], 0
        if wave:
            self._start(wave)

    def _coming(self) -> list[StoredPart]:
        """What is expected within the read-ahead, and has not been asked for."""
        coming, ahead = [], 0
        for stored in self._order[self._place : self._place + _TENSORS_AHEAD]:
            for request in self._forecast.requests_for(stored):
                if _size(request) > _LARGEST_BYTES:
                    continue
                if self._asked.isdisjoint([request, (stored, None)]):
                    coming.append(request)
                elif request not in self._held:
                    continue
                # The link must have work left when the loader gets the tensor that it waits for.
                ahead += _size(request) if stored.number > self._place or request[1] else 0
                if ahead >= _AHEAD_BYTES:
                    return coming
        return coming

    def _start(self, requests: Sequence[StoredPart]) -> None:
        self._held |= dict.fromkeys(requests, _FetchedWave(requests, self._io))
        self._held_bytes += sum(map(_size, requests))
        self._asked.update(requests)

    def _drop(self, request: StoredPart) -> None:
        del self._held[request].tensors()[request], self._held[request]
        self._taken.pop(request, None)
        self._held_bytes -= _size(request)


def _size(request: StoredPart) -> int:
    return (request[1] or request[0]).nbytes


def _place_in_files(request: StoredPart) -> tuple[str, int]:
    """Neighbours in a file share a range request."""
    stored, region = request
    source, header = stored.shard
    return source.name, header.entries[stored.name].data_offsets[0] + (
        region.start if region else 0
    )


def _part_of(tensor: torch.Tensor, region: Region) -> torch.Tensor:
    size, counts, strides = tensor.itemsize, region.levels[::2], region.levels[1::2]
    shape, steps = (*counts, region.run // size), (*(it // size for it in strides), 1)
    return tensor.as_strided(shape, steps, region.start // size).reshape(region.shape)
