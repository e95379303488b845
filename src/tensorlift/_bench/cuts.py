"""What a job makes of each tensor of the checkpoint."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

PARTS = 8
RANK = 3


def eighth(dim: int, shape: Sequence[int]) -> Any:
    """The index of one rank's part of a matrix. Other tensors are taken whole."""
    if len(shape) < 2:
        return ...
    size = -(-shape[dim] // PARTS)
    return (*[slice(None)] * dim, slice(RANK * size, (RANK + 1) * size))


def _halved(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.half() if tensor.is_floating_point() and tensor.itemsize > 1 else tensor


CUTS: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "whole": lambda tensor: tensor,
    "rows": lambda tensor: tensor[eighth(0, tensor.shape)].contiguous(),
    "columns": lambda tensor: tensor[eighth(1, tensor.shape)].contiguous(),
    "fp16": _halved,
}
