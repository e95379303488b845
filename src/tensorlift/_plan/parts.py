"""`Part`."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Part:
    """Part `index` of `of` along dimension `dim`, as `torch.chunk` cuts them.

    Where that makes too few parts, the rest are empty.
    """

    dim: int
    index: int
    of: int

    def __post_init__(self) -> None:
        for field in ("dim", "index", "of"):
            object.__setattr__(self, field, operator.index(getattr(self, field)))
        if not 0 <= self.index < self.of:
            raise ValueError(f"a Part needs 0 <= index < of, not index={self.index}, of={self.of}")


def index_of(part: Part, shape: Sequence[int]) -> tuple[slice, ...]:
    if not -len(shape) <= part.dim < len(shape):
        raise IndexError(f"there is no dimension {part.dim} in shape {list(shape)}")
    dim = part.dim % len(shape)
    size = -(-shape[dim] // part.of)
    return (*[slice(None)] * dim, slice(part.index * size, (part.index + 1) * size))
