"""Units that wait in pinned memory encoded, and are decoded on the GPU.

Frames cross the link into one staging buffer, a span at a time. The copies and the kernels share a
stream, so the next span cannot overwrite one that is still being decoded.
"""

import ctypes
from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

import torch

from tensorlift._encodings import Codec, Decoding, Frames
from tensorlift._format.dtypes import CODES
from tensorlift._frameworks import Tensor, name_of_dtype
from tensorlift._frameworks.torch import bytes_over
from tensorlift._offload.sources import Arrival, Link, Unpinned
from tensorlift._offload.weights import Unit, Weight
from tensorlift._os.memory import allocate
from tensorlift._plan.batches import gpu_aligned
from tensorlift._pump import DriverStream
from tensorlift._pump.pinned import Pin

_SPAN_BYTES = 32 << 20  # Of values. Whole frames, of either width.
_WHERE = "<offloaded model>"


def staging_bytes(units: Sequence[Unit], codec: Codec) -> int:
    """Enough for any span, since one that does not shrink is sent as it is."""
    sizes = (it.nbytes for unit in units for it in unit.weights if _code_of(it, codec))
    return gpu_aligned(min(_SPAN_BYTES, max(sizes, default=0)))


class _WeightPart(NamedTuple):
    """A part of a weight."""

    start: int  # In the weight's own bytes.
    nbytes: int
    frames: Frames | None  # None where it is kept as it is.

    @property
    def stored_bytes(self) -> int:
        return self.frames.nbytes if self.frames else self.nbytes


_PinnedParts = list[tuple[_WeightPart, Tensor]]  # Of one weight, each with its pinned bytes.


class EncodedUnit(Unpinned):
    """Making one measures the unit, and `pin` then encodes it. Once outdated, it takes the pump."""

    def __init__(self, unit: Unit, codec: Codec) -> None:
        self._unit, self._codec = unit, codec
        self._spans = [list(self._measure(weight)) for weight in unit.weights]
        spans = [span for spans in self._spans for span in spans]
        self.shrinks = any(span.frames for span in spans)
        self.pinned_bytes = sum(gpu_aligned(span.stored_bytes) for span in spans)

    def pin(self, gpu: int) -> None:
        """Raises MemoryError or OSError where the system refuses, and then changes nothing."""
        memory = allocate(self.pinned_bytes, huge_pages=True)
        free, weights = bytes_over(memory), self._unit.weights
        self._versions = self._unit.host_versions
        self._stored: list[_PinnedParts] = [[] for _ in weights]
        for weight, spans, stored in zip(weights, self._spans, self._stored, strict=True):
            for span in spans:
                stored.append((span, free[: span.stored_bytes]))
                self._encode(weight, *stored[-1])
                free = free[gpu_aligned(span.stored_bytes) :]
        self._pin = Pin(memory, gpu)
        for weight, stored in zip(weights, self._stored, strict=True):
            weight.was_lent = weight.is_lent_on_host
            weight.release_host(partial(_decode_on_host, self._codec, stored))

    @property
    def is_outdated(self) -> bool:
        """Whether a weight has been written to since it was encoded, or may be at any time."""
        weights = self._unit.weights
        if self._versions != self._unit.host_versions:
            return True
        for weight, stored in zip(weights, self._stored, strict=True):
            if weight.is_lent_on_host:
                return True
            # Most state dicts are only read, and must not cost the model its encoded form.
            if weight.was_lent and not self._holds(stored, weight.host):
                self._versions.clear()
                return True
            weight.was_lent = False
        return False

    def send(self, link: Link, targets: Sequence[Tensor]) -> Arrival:
        if self.is_outdated:
            return super().send(link, targets)
        with link.stream.queueing() as stream:
            kernels = DriverStream(link.gpu.ordinal, stream.cuda_stream)
            for target, stored in zip(targets, self._stored, strict=True):
                for span, source in stored:
                    part = target[span.start : span.start + span.nbytes]
                    landing = link.staging[: len(source)] if span.frames else part
                    landing.copy_(source, non_blocking=True)
                    work = _decoding(span, landing.data_ptr(), part.data_ptr())
                    self._codec.decode(_WHERE, work, kernels, wait=False)
        return link.stream.arrival()

    def close(self) -> None:
        self._pin.close()

    def _holds(self, stored: _PinnedParts, host: Tensor) -> bool:
        decoded = torch.empty_like(host)
        _decode_on_host(self._codec, stored, decoded.data_ptr())
        return decoded.equal(host)

    def _measure(self, weight: Weight) -> Iterator[_WeightPart]:
        code, width = _code_of(weight, self._codec), weight.layout.itemsize
        for start in range(0, weight.nbytes, _SPAN_BYTES):
            nbytes, frames = min(_SPAN_BYTES, weight.nbytes - start), None
            if code:
                values = nbytes // width
                sizes = self._codec.measure(weight.host.data_ptr() + start, nbytes, width)
                if self._codec.pays("", code, (values,), sizes):
                    frames = Frames(0, sum(sizes), sizes, values, width, 0, values)
            yield _WeightPart(start, nbytes, frames)

    def _encode(self, weight: Weight, span: _WeightPart, target: Tensor) -> None:
        source, frames = weight.host.data_ptr() + span.start, span.frames
        if not frames:
            ctypes.memmove(target.data_ptr(), source, span.nbytes)
        elif not self._codec.encode(
            source, span.nbytes, frames.width, frames.sizes, target.data_ptr(), len(target)
        ):
            raise RuntimeError(f"a weight of {self._unit.path!r} changed while it was being packed")


def _code_of(weight: Weight, codec: Codec) -> str | None:
    """Its dtype's code, where encoding may pay."""
    code = CODES.get(name_of_dtype(weight.layout.dtype))
    return code if code and codec.may_shrink(code, weight.layout.shape) else None


def _decoding(span: _WeightPart, source: int, target: int) -> list[Decoding]:
    return [Decoding("", span.frames, source, target, span.nbytes)] if span.frames else []


def _decode_on_host(codec: Codec, stored: _PinnedParts, target: int) -> None:
    for span, source in stored:
        if span.frames:
            codec.decode(_WHERE, _decoding(span, source.data_ptr(), target + span.start))
        else:
            ctypes.memmove(target + span.start, source.data_ptr(), span.nbytes)
