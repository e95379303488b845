"""A caller's tensor that is to be filled."""

from collections.abc import Hashable
from typing import Any, NamedTuple

from tensorlift._frameworks.base import Device, Tensor
from tensorlift._plan.boxes import Box


class Destination(NamedTuple):
    tensor: Tensor
    device: Device
    shape: tuple[int, ...]
    dtype: str  # As torch spells it.
    identity: Hashable  # Equal for tied tensors: the same view of the same memory.
    span: range  # The addresses from its first byte to its last. Empty where it has none.
    dense: bool  # Whether it has every byte of that span.
    packed: bool  # Whether those bytes are its values in row-major order.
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
