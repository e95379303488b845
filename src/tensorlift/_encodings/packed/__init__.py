"""Packing: BF16 and F32 values in fewer bytes, without loss. docs/packing.md fixes the format."""

import itertools
import math
from collections.abc import Mapping, Sequence

from tensorlift._encodings.encoding import EncodedEntry, Encoding, Frames
from tensorlift._encodings.packed.codec import PackingCodec
from tensorlift._encodings.packed.record import FRAME_VALUES, PACKING_KEY, WIDTHS, read_record
from tensorlift._encodings.packed.supply import PackedSupply
from tensorlift._encodings.supply import Supply
from tensorlift._format.entries import Entry, Metadata


class PackedEntry(EncodedEntry, frozen=True, gc=False):
    codec = PackingCodec
    frame_values = FRAME_VALUES

    frames: Sequence[int]
    starts: Sequence[int]  # Of each frame, and the end of the last.

    def frames_of(self, first: int, last: int) -> Frames:
        begin, end = first // FRAME_VALUES, -(-last // FRAME_VALUES)
        skipped = begin * FRAME_VALUES
        return Frames(
            offset=self.starts[begin],
            nbytes=self.starts[end] - self.starts[begin],
            sizes=self.frames[begin:end],
            values=min(math.prod(self.shape), end * FRAME_VALUES) - skipped,
            width=WIDTHS[self.dtype],
            first=first - skipped,
            last=last - skipped,
        )


class Packing(Encoding):
    key = PACKING_KEY
    codec = PackingCodec

    @staticmethod
    def read_record(
        metadata: Metadata, entries: Mapping[str, Entry]
    ) -> tuple[Metadata | None, dict[str, Entry]]:
        rest, tensors = read_record(metadata, entries)
        real = dict(entries)
        for name, it in tensors.items():
            starts = tuple(itertools.accumulate(it.frames, initial=0))
            offsets = entries[name].data_offsets
            real[name] = PackedEntry(it.dtype, it.shape, offsets, tuple(it.frames), starts)
        return rest, real

    def encode(self, plain: Supply) -> Supply:
        return PackedSupply(plain)


PACKED = Packing()
