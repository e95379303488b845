"""`Read`: what a load takes of one stored tensor, and where that goes."""

from collections.abc import Sequence

import msgspec

from tensorlift._encodings import Codec, DerivedEntry, EncodedEntry
from tensorlift._encodings.spans import Span, covers
from tensorlift._format.entries import Entry
from tensorlift._frameworks import Device, Tensor
from tensorlift._plan.regions import Region
from tensorlift._pump import Pattern
from tensorlift._storage.tree import Shard


class Into(msgspec.Struct, eq=False, gc=False):
    """An existing tensor that a read fills."""

    tensor: Tensor
    address: int | None  # Only where it is contiguous, and of the dtype that the read results in.
    wave: int = 0  # Tensors that may share bytes are filled in waves, one after the other.
    is_blank: bool = False  # Whether it was made for this load, and has no values to lose or use.


class Read(msgspec.Struct, eq=False, gc=False, kw_only=True):
    """One tensor of a file, or a region of it, on its way to a device."""

    shard: Shard
    name: str
    entry: Entry
    region: Region | None = None
    nbytes: int  # In the file.
    result: Entry  # The tensor that it makes.
    device: Device
    straight: bool  # Whether the file's values land in the tensor, or the framework copies them.
    into: Into | None = None
    spans: Sequence[Span] = ()  # Of an encoded tensor. `nbytes` counts their frames.

    @property
    def codec(self) -> type[Codec] | None:
        return self.entry.codec if self.spans and isinstance(self.entry, EncodedEntry) else None

    @property
    def derived(self) -> bool:
        """Whether its values are made from other reads, which its landing works out."""
        return isinstance(self.entry, DerivedEntry)

    @property
    def as_stored(self) -> bool:
        """Whether the tensor is complete as soon as the bytes have landed."""
        plain = not (self.spans or self.derived)
        return plain and self.straight and self.result.dtype == self.entry.dtype

    @property
    def whole(self) -> bool:
        """Whether it takes every value of the stored tensor."""
        stored, taken = self.shard.header.entries[self.name], self.region or self.entry
        return (taken is stored or taken.nbytes == stored.nbytes) and self.device.kind != "meta"

    @property
    def checkable(self) -> bool:
        """Whether it reads all that a checksum covers, as a part of an encoded tensor may."""
        return self.whole or covers(self.spans, self.entry)

    @property
    def new_bytes(self) -> int:
        return 0 if self.into else self.result.nbytes

    @property
    def overwrites(self) -> bool:
        return self.into is not None and not self.into.is_blank

    @property
    def wave(self) -> int:
        return self.into.wave if self.into else 0

    def locate(self, position: int = 0) -> tuple[int, Pattern]:
        """Where its bytes lie in the file, from `position` on, unless it has spans."""
        offset = self.shard.header.data_start + self.entry.data_offsets[0]
        region = self.region
        if region and region.levels:
            return offset + region.start, (position, region.run, *region.levels)
        return offset + (region.start if region else 0) + position, ()
