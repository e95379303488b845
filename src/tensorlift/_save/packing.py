"""`pack=True`: turning the plan and the tensors of a plain save into those of a packed one.

A header stands before the data and holds each frame's size. So every tensor is read twice: now to
measure it, and later to pack it as the save asks for its bytes.
"""

import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing
from functools import cached_property
from mmap import mmap

from tensorlift._encodings.packed.codec import PackingCodec, changed_meanwhile
from tensorlift._encodings.packed.record import (
    FRAME_VALUES,
    PACKING_KEY,
    WIDTHS,
    Packed,
    encode_record,
    may_shrink,
    worth_packing,
)
from tensorlift._format.layout import Layout, Spec
from tensorlift._frameworks import Block, Outgoing
from tensorlift._os import memory
from tensorlift._pump import IO, File, address_of
from tensorlift._save.copier import Copier
from tensorlift._save.plan import SavePlan

_WINDOW_BYTES = 32 << 20  # Whole frames, of either width.


class Packer:
    """Packs tensors of any framework and device, on the CPU. `location` is for errors."""

    def __init__(self, io: IO, location: str) -> None:
        self._io, self._location, self._codec = io, location, PackingCodec(io)
        self._copier = Copier(io)
        self._spare: list[mmap] = []

    @cached_property
    def _buffer(self) -> memoryview:
        """For values that do not lie end to end in host memory."""
        return memoryview(memory.allocate(_WINDOW_BYTES, huge_pages=True))

    def measure(self, name: str, tensor: Outgoing) -> Packed | None:
        """None for a tensor that should stay plain."""
        dtype, shape = tensor.spec
        if not may_shrink(dtype, shape):
            return None
        frames: list[int] = []
        for window in self._windows(tensor):
            frames += self._codec.measure(window.address, window.nbytes, WIDTHS[dtype])
        packed = Packed(dtype, tuple(shape), frames)
        return packed if worth_packing(name, packed) else None

    def pack(self, name: str, tensor: Outgoing, packed: Packed) -> Iterator[Block]:
        """The stored bytes in order, each part in host memory of its own."""
        width, done = WIDTHS[packed.dtype], 0
        for window in self._windows(tensor):
            count = -(-window.nbytes // (width * FRAME_VALUES))
            sizes, done = packed.frames[done : done + count], done + count
            part = self._new_part(sum(sizes))
            target = address_of(part)
            if not self._codec.encode(
                window.address, window.nbytes, width, sizes, target, len(part)
            ):
                raise changed_meanwhile(self._location, name)
            yield Block(part, target, len(part), scratch=True)

    def _new_part(self, nbytes: int) -> memoryview:
        """Faulting in fresh pages takes longer than packing, so those of large parts are reused."""
        if not _WINDOW_BYTES // 2 <= nbytes <= _WINDOW_BYTES:
            return memoryview(memory.allocate(nbytes, huge_pages=True))
        pages = (
            self._spare.pop() if self._spare else memory.allocate(_WINDOW_BYTES, huge_pages=True)
        )
        part = memoryview(pages)[:nbytes]
        weakref.finalize(part, self._spare.append, pages)
        return part

    def _windows(self, tensor: Outgoing) -> Iterator[Block]:
        """Its values in host memory, cut between frames. Each window replaces the one before."""
        left, copier, used = tensor.spec.nbytes, self._copier, 0
        for block in tensor.blocks(tensor.on_pumped_gpu(self._io)):
            start = 0
            while start < block.nbytes:
                size = min(left, _WINDOW_BYTES)
                taken = min(block.nbytes - start, size - used)
                if taken == size and block.gpu is None:
                    yield Block(block.owner, block.address + start, size)
                    left -= size
                else:
                    with closing(File.in_memory(self._location, self._buffer)) as file:
                        copier.put(file, used, None, block, start, taken)
                        copier.run()
                    if (used := used + taken) == size:
                        yield Block(self._buffer, address_of(self._buffer), size)
                        left, used = left - size, 0
                start += taken


def names_to_measure(plan: SavePlan) -> list[str]:
    entries = (item for layout in plan.layouts for item in layout.entries.items())
    return [name for name, entry in entries if may_shrink(entry.dtype, entry.shape)]


def packed_plan(
    plan: SavePlan, tensors: Mapping[str, Outgoing]
) -> tuple[SavePlan, Callable[[Mapping[str, Outgoing]], dict[str, Outgoing]]]:
    """The same shards with their tensors packed, and what turns the tensors into their bytes."""
    packer = Packer(plan.io, plan.destination.name)
    measured = ((name, packer.measure(name, tensors[name])) for name in names_to_measure(plan))
    packed = {name: it for name, it in measured if it}

    def as_stored(plain: Mapping[str, Outgoing]) -> dict[str, Outgoing]:
        return {
            name: _PackedTensor(packer, name, it, packed[name]) if name in packed else it
            for name, it in plain.items()
        }

    return plan._replace(layouts=[_packed(layout, packed) for layout in plan.layouts]), as_stored


def _packed(layout: Layout, tensors: Mapping[str, Packed]) -> Layout:
    if not (own := {name: tensors[name] for name in layout.entries if name in tensors}):
        return layout
    record = encode_record(own, layout.metadata == {} and not layout.checksums)
    stored = {name: Spec("U8", (sum(it.frames),)) for name, it in own.items()}
    return layout.storing(stored, {PACKING_KEY: record})


class _PackedTensor(Outgoing):
    contiguous = False

    def __init__(self, packer: Packer, name: str, tensor: Outgoing, packed: Packed) -> None:
        self._packer, self._name, self._tensor, self._packed = packer, name, tensor, packed
        self.framework, self.identity = tensor.framework, id(self)
        self.spec = Spec("U8", (sum(packed.frames),))

    def blocks(self, from_gpu: bool) -> Iterator[Block]:
        return self._packer.pack(self._name, self._tensor, self._packed)
