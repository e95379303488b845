"""Copies of encoded tensors: a step's frames land in a slab, and are decoded from there.

That happens on the GPU where the tensors are on one, while the pump copies the following steps.
"""

from typing import Any, cast

from tensorlift._encodings import Codec, Decoding
from tensorlift._encodings.spans import SPAN_BYTES, Span
from tensorlift._frameworks import Device, Tensor
from tensorlift._load.finish import Outputs, allocate
from tensorlift._load.plan import LoadPlan, Step
from tensorlift._load.reads import Read
from tensorlift._load.scratch import Slab, Slabs, new_slab
from tensorlift._pump import IO, CopyTable, DriverStream, prefer_huge_pages
from tensorlift.errors import ChecksumError, FormatError, _both


def frames_table(step: Step, slab: Slab) -> CopyTable:
    """Two rows for each span."""
    table, start = step.new_table(), 0
    for read, span in zip(step.reads, step.spans, strict=True):
        offset = read.shard.header.data_start + read.entry.data_offsets[0] + span.frames.offset
        # The first frame may also end the span before. In a row of its own it has a sum of its
        # own, and so counts once in the tensor's checksum.
        first = span.frames.sizes[0]
        for nbytes in (first, span.frames.nbytes - first):
            table.add(
                offset,
                nbytes,
                slab.address,
                slab.nbytes,
                owner=slab.content,
                start=start,
                tensor_name=read.name,
            )
            offset, start = offset + nbytes, start + nbytes
    return table


class Decoder:
    """Decodes frames that have landed on a device, there."""

    def __init__(self, io: IO) -> None:
        self._io = io
        self._codecs: dict[type[Codec], Codec] = {}
        self._buffers: dict[Device, Slab] = {}

    def values_of(self, read: Read, span: Span, source: int, device: Device) -> Any:
        """The bytes of a span's window, which are valid until the next call.

        The kernel and the framework's copies share a stream, so one buffer serves them all.
        """
        frames, buffer = span.frames, self._buffers.get(device)
        needed = (frames.last - frames.first) * frames.width
        if not buffer or buffer.nbytes < needed:
            size = SPAN_BYTES if buffer else needed
            buffer = self._buffers[device] = new_slab(device, size, read)
        work = Decoding(read.name, frames, source, buffer.address, buffer.nbytes)
        self.decode(read, [work], device)
        return device.strided(buffer.content, (*span.shape, frames.width), (*span.strides, 1))

    def decode(self, read: Read, work: list[Decoding], device: Device) -> None:
        """All of the work has the file and the codec of `read`."""
        (source, header), kind = read.shard, read.codec
        assert kind
        codec = self._codecs[kind] = self._codecs.get(kind) or kind(self._io)
        source.check_unchanged()  # Or a file that is being overwritten would pass for damaged.
        try:
            codec.decode(source.name, work, cast(DriverStream | None, device.gpu_stream()))
        except FormatError as error:
            source.suspect_damage()
            if not header.checksums:
                raise
            # It comes before the sums are compared, and its caller expects them to find damage.
            raise _both(ChecksumError, FormatError)(*error.args) from None


class DecodedCopies:
    def __init__(self, plan: LoadPlan, outputs: Outputs, slabs: Slabs) -> None:
        self._outputs, self._slabs = outputs, slabs
        self._decoder = Decoder(plan.settings.io)
        self._tensors: dict[Read, tuple[Tensor, int, int]] = {}  # Those that wait for spans.

    def begin(self, step: Step) -> CopyTable | None:
        if not (slab := self._slabs.take(step)):
            return None
        for read, span in zip(step.reads, step.spans, strict=True):
            if span is read.spans[0]:
                _, address, capacity = self._tensors[read] = allocate(read)
                if read.straight and not step.on_gpu and not read.into:
                    prefer_huge_pages(address, capacity)
        return frames_table(step, slab)

    def end(self, step: Step, table: CopyTable) -> list[tuple[Read, Tensor]]:
        slab, in_place, filled = self._slabs.oldest(), [], []
        for read, span, row in zip(step.reads, step.spans, table.rows[::2], strict=True):
            tensor, address, capacity = self._tensors[read]
            source = slab.address + row.start
            if read.straight:
                target, room = address + span.position, capacity - span.position
                in_place.append(Decoding(read.name, span.frames, source, target, room))
                if read.into:
                    self._outputs.unreliable.add(read)
            else:
                values = self._decoder.values_of(read, span, source, slab.device)
                self._outputs.write(read, tensor, span.window, values)
            if span is read.spans[-1]:
                filled.append((read, tensor))
                del self._tensors[read]
        self._decoder.decode(step.reads[0], in_place, slab.device)
        self._slabs.free_oldest()
        return filled
