"""`ReadAhead`: bringing bytes to a GPU before a loader says which parameter they are for.

    file ─ the pump ─► slabs on the GPU ─ a copy on the caller's stream ─► parameter

Nothing is pending when a loader's `copy_` returns, so other threads and extensions may use the
parameter as they may after any copy of torch's. The link stays busy with the following tensors.
"""

from collections import deque
from collections.abc import Iterator

import msgspec
import torch

from tensorlift._encodings import Decoding, EncodedEntry
from tensorlift._frameworks import Device
from tensorlift._frameworks import torch as adapter
from tensorlift._load.decode import Decoder, frames_table
from tensorlift._load.plan import Step
from tensorlift._load.reads import Into, Read
from tensorlift._load.scratch import Slab, new_slab, scratch_table
from tensorlift._plan.views import whole_view
from tensorlift._pump import CopyTable
from tensorlift._record.feed import Feed, Wave
from tensorlift._record.forecast import Forecast, StoredPart
from tensorlift._record.values import Stored

_AHEAD_BYTES = 192 << 20  # The last slab may end beyond it.
_MOST_STEPS = 12
_WAVE_BYTES, _WAVE_READS = 128 << 20, 128
# A loader's threads ask a little out of order, so what was passed over is kept for so many steps.
_STEPS_KEPT = 2
# Plain bytes always wait in a slab. Frames are cut otherwise if they decode into their target.
_ANY_TARGET, _PLAIN_TARGET = Into(None, None), Into(None, 0)


class _Stage(msgspec.Struct, eq=False):
    """A step, with the places in it of each request that has not been served."""

    wave: Wave
    step: Step
    places: dict[StoredPart, list[int]]
    number: int = -1  # In the feed, once it has a slab.
    slab: Slab | None = None
    table: CopyTable | None = None
    typed: dict[torch.dtype, torch.Tensor] = {}  # Views of the slab.


class ReadAhead:
    """Reads what the forecast expects, from one tensor on."""

    def __init__(self, feed: Feed, forecast: Forecast, first: Stored, gpu: Device) -> None:
        self._feed, self._forecast, self._gpu = feed, forecast, gpu
        self._stream = gpu.gpu_stream()
        self._expected: Iterator[StoredPart] = forecast.starting_at(first)
        self._decoder = Decoder(feed.planner.io)
        self._stages_of: dict[StoredPart, list[_Stage]] = {}
        self._waiting: deque[_Stage] = deque()
        self._started: deque[_Stage] = deque()
        self._slab_bytes = 0

    @property
    def is_empty(self) -> bool:
        return not self._stages_of

    def serve(self, request: StoredPart, target: torch.Tensor, gpu: Device) -> bool:
        """Queues the copy on the caller's stream. False where the request was not expected."""
        # A slab is used again in the order of one stream.
        if gpu is not self._gpu or gpu.gpu_stream() != self._stream:
            return False
        if not self._started:
            self._start_more()
        if not (stages := self._stages_of.pop(request, None)):
            return False
        read = stages[0].step.reads[stages[0].places[request][0]]
        if read.straight and not (target.is_contiguous() and target.dtype == request[0].dtype):
            self._forecast.plain_targets = False
            self.close()
            return False
        for stage in stages:
            while not stage.slab:
                self._drop_oldest()
                self._start_more()
            self._feed.wait_for(stage.number)
            copy = self._decode if read.spans else self._copy
            copy(stage, stage.places.pop(request), request[0].dtype, target)
            if not stage.places or self._started[0].number < stage.number - _STEPS_KEPT:
                self._move_on(stage)
        if verifier := stage.wave.verifier:
            verifier.check([read])
        return True

    def close(self, before: Stored | None = None) -> None:
        """`before` is where the loader has got to, passing over what is left of earlier ones."""
        self._feed.close()
        for request in self._stages_of:
            if before and request[0].number < before.number:
                self._forecast.forget(request)
        self._expected = iter(())
        self._stages_of.clear()
        self._waiting.clear()
        self._started.clear()

    def _copy(
        self, stage: _Stage, places: list[int], dtype: torch.dtype, target: torch.Tensor
    ) -> None:
        assert stage.slab
        if (typed := stage.typed.get(dtype)) is None:
            typed = stage.typed[dtype] = stage.slab.content.view(dtype)
        for place in places:
            piece = stage.step.pieces[place]
            window = target[piece.window] if piece.window else target
            shape, strides, _ = whole_view(tuple(window.shape))
            window.copy_(typed.as_strided(shape, strides, piece.start // dtype.itemsize))

    def _decode(
        self, stage: _Stage, places: list[int], dtype: torch.dtype, target: torch.Tensor
    ) -> None:
        assert stage.slab
        assert stage.table
        read, device, in_place = stage.step.reads[places[0]], stage.slab.device, []
        for place in places:
            span = stage.step.spans[place]
            source = stage.slab.address + stage.table.rows[2 * place].start
            if read.straight:
                address, room = target.data_ptr() + span.position, target.nbytes - span.position
                in_place.append(Decoding(read.name, span.frames, source, address, room))
            else:
                content = self._decoder.values_of(read, span, source, device)
                target[span.window].copy_(content.view(dtype).squeeze(-1))
        self._decoder.decode(read, in_place, device)

    def _move_on(self, stage: _Stage) -> None:
        while self._started[0].number < stage.number - _STEPS_KEPT:
            self._drop_oldest()
        if not stage.places:
            self._release(stage)
        self._start_more()

    def _drop_oldest(self) -> None:
        """The loader has passed over what is left in it."""
        oldest = self._started[0]
        self._feed.wait_for(oldest.number)
        for request in list(oldest.places):
            self._forecast.forget(request)
            for stage in self._stages_of.pop(request):
                del stage.places[request]
        self._release(oldest)

    def _release(self, stage: _Stage) -> None:
        assert stage.slab
        self._started.remove(stage)
        self._slab_bytes -= stage.slab.nbytes
        stage.slab = stage.table = None
        stage.typed.clear()

    def _start_more(self) -> None:
        while len(self._started) < _MOST_STEPS and (self._waiting or self._plan_wave()):
            if self._slab_bytes >= _AHEAD_BYTES:
                return
            if (stage := self._waiting.popleft()).places:
                self._start(stage)

    def _start(self, stage: _Stage) -> None:
        wave, step = stage.wave, stage.step
        device = self._gpu if step.on_gpu else adapter.open_device(None)
        # torch's allocator hands back the slab that was just released, and the table then waits for
        # the copies out of it.
        stage.slab = new_slab(device, wave.slab_bytes, step.reads[0])
        stage.table = (frames_table if step.spans else scratch_table)(step, stage.slab)
        stage.number = self._feed.start(wave, step, stage.table)
        self._started.append(stage)
        self._slab_bytes += wave.slab_bytes

    def _plan_wave(self) -> bool:
        """False where nothing more is expected."""
        requests: dict[Read, StoredPart] = {}
        plan_read, nbytes = self._feed.planner.read, 0
        for request in self._expected:
            stored, region = request
            encoded = isinstance(stored.shard.header.entries[stored.name], EncodedEntry)
            into = _PLAIN_TARGET if encoded and self._forecast.plain_targets else _ANY_TARGET
            read = plan_read(stored.shard, stored.name, self._gpu, region, into=into)
            if read.derived:
                continue
            requests[read] = request
            nbytes += read.nbytes
            if nbytes >= _WAVE_BYTES or len(requests) == _WAVE_READS:
                break
        if not requests:
            return False
        wave = self._feed.plan(list(requests))
        for step in wave.steps:
            self._waiting.append(stage := _Stage(wave, step, {}))
            for place, read in enumerate(step.reads):
                if (request := requests[read]) not in stage.places:
                    self._stages_of.setdefault(request, []).append(stage)
                stage.places.setdefault(request, []).append(place)
        return True
