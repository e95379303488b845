"""Cutting the tensors of a save into slabs, in batches on the device where the codec works."""

import math
from collections.abc import Container, Iterator, Sequence
from contextlib import closing
from typing import NamedTuple, cast

import msgspec

from tensorlift._encodings.delta.codec import DeltaCodec, WordView
from tensorlift._encodings.supply import Supply
from tensorlift._format.dtypes import item_bytes, item_shape
from tensorlift._format.layout import Spec
from tensorlift._frameworks import Device
from tensorlift._os.memory import allocate
from tensorlift._plan import boxes
from tensorlift._plan.boxes import Box
from tensorlift._pump import DriverStream, File, address_of
from tensorlift._pump.blocks import Block, BlockWriter

SLAB_BYTES = 32 << 20  # Whole blocks of changes, at any width of a word.
# On a GPU, the link must take longer over a batch than the calls that compare it do.
GPU_BATCH_BYTES, HOST_BATCH_BYTES = 128 << 20, 64 << 20
SLAB_PADDING = 1024  # What a batch leaves for aligning each slab.


class Slab(msgspec.Struct, eq=False, gc=False):
    """Some of a tensor's new values, end to end in memory."""

    name: str
    offset: int  # Among the bytes that this process holds of the tensor.
    nbytes: int
    box: Box | None  # None where its words follow each other in the whole tensor too.
    words: WordView
    block: Block  # Keeps the memory alive.


class SlabBatch(NamedTuple):
    device: Device | None  # A GPU, or None for the host.
    slabs: list[Slab]

    def codec(self, supply: Supply) -> DeltaCodec:
        stream = cast(DriverStream, self.device.gpu_stream()) if self.device else None
        return DeltaCodec(supply.io, stream)


def words_of(spec: Spec, box: Box | None, address: int) -> WordView:
    """For memory that holds this box of a tensor, or all of it, in row-major order."""
    if box is None:
        return WordView.of_bytes(address, spec.dtype, spec.nbytes)
    shape = boxes.shape_of(box)
    strides = [math.prod(shape[at + 1 :]) for at in range(len(shape))]
    return WordView.of_part(address, spec.dtype, item_shape(*spec) or (), box, strides)


def in_slab_batches(
    supply: Supply, names: Sequence[str], dropped: Container[str] = ()
) -> Iterator[SlabBatch]:
    """What this process has of these tensors. It skips the rest of one that enters `dropped`."""
    devices = {name: _codec_device(supply, name) for name in names}
    for device in dict.fromkeys(devices.values()):
        room = GPU_BATCH_BYTES if device else HOST_BATCH_BYTES
        slabs, used = list[Slab](), 0
        for slab in _slabs(supply, [it for it in names if devices[it] is device], dropped):
            if used + slab.nbytes > room + room // 32:
                yield _gathered(supply, device, slabs)
                slabs, used = [], 0
            slabs.append(slab)
            used += slab.nbytes + SLAB_PADDING
        if slabs:
            yield _gathered(supply, device, slabs)


def _codec_device(supply: Supply, name: str) -> Device | None:
    """Only torch lends scratch memory and a second stream. Other GPUs' tensors go to the host."""
    tensor = supply.held.get(name)
    if not (tensor and (device := tensor.device) and device.has_driver):
        return None
    usable = tensor.framework == "torch" and device.pump_reaches(supply.io)
    return device if usable and DeltaCodec.runs_on(device.ordinal) else None


def _slabs(supply: Supply, names: Sequence[str], dropped: Container[str]) -> Iterator[Slab]:
    for name, blocks in supply.own_blocks(names):
        spec, box, done = supply.specs[name], supply.box_of(name), 0
        for block in blocks:
            for start in range(0, block.nbytes, SLAB_BYTES):
                if name in dropped:
                    break
                nbytes, address = min(SLAB_BYTES, block.nbytes - start), block.address + start
                if box is None:
                    words = WordView.of_bytes(address, spec.dtype, nbytes, done)
                    yield Slab(name, done, nbytes, None, words, block)
                    done += nbytes
                    continue
                width = item_bytes(spec.dtype)
                for part in boxes.between(box, done // width, (done + nbytes) // width):
                    size = boxes.items_in(part) * width
                    yield Slab(name, done, size, part, words_of(spec, part, address), block)
                    done, address = done + size, address + size
            if name in dropped:
                break


def _gathered(supply: Supply, device: Device | None, slabs: list[Slab]) -> SlabBatch:
    """Copies to the host what the codec cannot reach on its GPU."""
    if device or not (away := [it for it in slabs if it.block.gpu is not None]):
        return SlabBatch(device, slabs)
    memory = allocate(sum(it.nbytes + SLAB_PADDING for it in away), huge_pages=True)
    landed, at = Block(memory, address_of(memory), len(memory)), 0
    with (
        closing(File.in_memory(supply.location, memory)) as file,
        closing(BlockWriter(supply.io)) as writer,
    ):
        for slab in away:
            start = slab.words.address - slab.block.address
            writer.put(file, at, slab.name, slab.block, start, slab.nbytes)
            slab.block, slab.words = landed, slab.words._replace(address=landed.address + at)
            at += slab.nbytes + -slab.nbytes % 64
        writer.run()
    return SlabBatch(device, slabs)
