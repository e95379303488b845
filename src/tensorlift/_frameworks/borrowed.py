"""The caller's own tensors, described alike for every framework: to be saved, or to be filled."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterator
from typing import Any

import msgspec

from tensorlift._format.layout import Spec
from tensorlift._frameworks.device import Device, Tensor
from tensorlift._plan.boxes import Box
from tensorlift._pump import IO
from tensorlift._pump.blocks import Block

WINDOW_BYTES = 16 << 20


class Outgoing(ABC):
    """A tensor that a save is to write."""

    framework: str
    spec: Spec
    identity: Hashable  # Equal for tied tensors: the same view of the same memory.
    device: Device | None = None  # Needed only where it may be a GPU.
    contiguous: bool  # Whether its memory holds the file's bytes as they are.

    def cast_to(self, code: str) -> None:
        """Its blocks then hold values of this float dtype."""
        self.spec, self.contiguous = Spec(code, self.spec.shape), False

    def read(self, io: IO) -> Iterator[Block]:
        """Its blocks, from its GPU where the pump may copy from that. None if it is empty."""
        from_gpu = self.device is not None and self.device.pump_reaches(io)
        return self.blocks(from_gpu) if self.spec.nbytes else iter(())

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
