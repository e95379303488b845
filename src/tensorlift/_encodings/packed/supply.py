"""Packing on a save, which the CPU does.

A header stands before the data and holds each frame's size. So every tensor is read twice: first
to measure it, and then to pack it as the save asks for its bytes.
"""

import itertools
import weakref
from collections.abc import Iterator, Mapping, Sequence
from mmap import mmap

from tensorlift._encodings.packed.codec import PackingCodec
from tensorlift._encodings.packed.record import (
    FRAME_VALUES,
    PACKING_KEY,
    WIDTHS,
    Packed,
    encode_record,
)
from tensorlift._encodings.supply import StoredForm, Supply
from tensorlift._format.layout import Layout, Spec
from tensorlift._os.memory import allocate
from tensorlift._pump import address_of
from tensorlift._pump.blocks import Block, BlockWriter, HostWindows, NamedBlocks
from tensorlift._text import printable, quoted
from tensorlift.errors import TransferError

_WINDOW_BYTES = 32 << 20  # Whole frames, of either width.


class PackedSupply(Supply):
    def __init__(self, plain: Supply) -> None:
        super().__init__(plain.specs, plain.held, plain.io, plain.location, plain.team)
        self._plain, self._codec = plain, PackingCodec(plain.io)
        self._windows = HostWindows(_WINDOW_BYTES, BlockWriter(plain.io), plain.location)
        self._packed: dict[str, Packed] = {}
        self._spare: list[mmap] = []

    def over(self, copies: Mapping[str, memoryview]) -> Supply:
        return PackedSupply(self._plain.over(copies))

    def measure(self, layouts: Sequence[Layout]) -> list[StoredForm]:
        names = (name for layout in layouts for name in layout.entries)
        wanted = [name for name in names if self._codec.may_shrink(*self.specs[name])]
        for name, blocks in self._tensor_by_tensor(wanted):
            spec, frames = self.specs[name], []
            for window in self._windows.over(blocks, spec.nbytes):
                frames += self._codec.measure(address_of(window), len(window), WIDTHS[spec.dtype])
            if self._codec.pays(name, *spec, frames):
                self._packed[name] = Packed(*spec, frames)
        return list(map(self._stored_form, layouts))

    def read(self, names: Sequence[str]) -> NamedBlocks:
        for name, blocks in self._tensor_by_tensor(names):
            yield from self._pack(name, blocks) if name in self._packed else blocks

    def read_side_by_side(self, files: Sequence[Sequence[str]]) -> NamedBlocks:
        plain = [[name for name in names if name not in self._packed] for names in files]
        yield from self._plain.read_side_by_side(plain)
        yield from self.read([name for names in files for name in names if name in self._packed])

    def _tensor_by_tensor(self, names: Sequence[str]) -> Iterator[tuple[str, NamedBlocks]]:
        return itertools.groupby(self._plain.read(names), lambda named: named[0])

    def _stored_form(self, layout: Layout) -> StoredForm:
        if not (own := {it: self._packed[it] for it in layout.entries if it in self._packed}):
            return StoredForm({}, {})
        record = encode_record(own, layout.metadata == {} and not layout.checksums)
        specs = {name: Spec("U8", (sum(it.frames),)) for name, it in own.items()}
        return StoredForm(specs, {PACKING_KEY: record})

    def _pack(self, name: str, blocks: NamedBlocks) -> NamedBlocks:
        spec, frames = self.specs[name], iter(self._packed[name].frames)
        width = WIDTHS[spec.dtype]
        for window in self._windows.over(blocks, spec.nbytes):
            sizes = list(itertools.islice(frames, -(-len(window) // (width * FRAME_VALUES))))
            part = self._new_part(sum(sizes))
            source, target = address_of(window), address_of(part)
            if not self._codec.encode(source, len(window), width, sizes, target, len(part)):
                raise TransferError(
                    f"{printable(self.location)}: cannot save tensor {quoted(name)}: its values "
                    "changed while it was being packed."
                )
            yield name, Block(part, target, len(part), scratch=True)

    def _new_part(self, nbytes: int) -> memoryview:
        """Faulting in fresh pages takes longer than packing, so those of large parts are reused."""
        if not _WINDOW_BYTES // 2 <= nbytes <= _WINDOW_BYTES:
            return memoryview(allocate(nbytes, huge_pages=True))
        pages = self._spare.pop() if self._spare else allocate(_WINDOW_BYTES, huge_pages=True)
        part = memoryview(pages)[:nbytes]
        weakref.finalize(part, self._spare.append, pages)
        return part
