"""The caller's own tensors, described alike for every framework: to be saved, or to be filled."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

import msgspec

from tensorlift._format.layout import Spec
from tensorlift._frameworks.device import Device, Tensor
from tensorlift._plan.boxes import Box
from tensorlift._pump import IO, GpuStream

WINDOW_BYTES = 16 << 20


class Block(NamedTuple):
    """Bytes in row-major, little-endian order, which stay valid while `owner` lives."""

    owner: object
    address: int
    nbytes: int
    gpu: GpuStream | None = None  # Work queued there may still be producing the bytes.
    scratch: bool = False


class Outgoing(ABC):
    """A tensor that a save is to write."""

    framework: str
    spec: Spec
    identity: Hashable  # Equal for tied tensors: the same view of the same memory.
    device: Device | None = None  # Needed only where it may be a GPU.
    contiguous: bool  # Whether its memory holds the file's bytes as they are.

    def on_pumped_gpu(self, io: IO) -> bool:
        return self.device is not None and self.device.pump_reaches(io)

    @abstractmethod
    def blocks(self, from_gpu: bool) -> Iterator[Block]:
        """Its logical values in order: its own memory, or scratch copies of bounded size.

        Without `from_gpu`, every block is in host memory.
        """


class TargetTensor(msgspec.Struct, eq=False, gc=False):
    """A tensor that `load_into` is to fill."""

    value: Tensor
    device: Device
    shape: tuple[int, ...]
    dtype: str  # As torch spells it.
    identity: Hashable  # Equal for tied tensors: the same view of the same memory.
    span: range  # The addresses from its first byte to its last. Empty where it has none.
    dense: bool  # Whether it has every byte of that span.
    contiguous: bool  # Whether those bytes are its values in row-major order.
    part_of: tuple[tuple[int, ...], Box] | None = None  # For a DTensor: its shape, and this part.


def layout_of(shape: Any, byte_strides: Any, item_bytes: int) -> tuple[int, bool, bool]:
    """The bytes that a view spans, whether it has them all, and whether elements may overlap."""
    if 0 in shape:
        return 0, True, False
    extent, dense, overlapping = item_bytes, True, False
    for stride, size in sorted(zip(map(abs, byte_strides), shape, strict=True)):
        if size > 1:
            dense &= stride == extent
            overlapping |= stride < extent
            extent += (size - 1) * stride
    return extent, dense, overlapping
