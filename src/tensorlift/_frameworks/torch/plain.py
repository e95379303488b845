"""Whether a torch tensor is plain data, whose bytes can be copied."""

from typing import Any, TypeGuard

import torch

from tensorlift._frameworks.borrowed import layout_of
from tensorlift._frameworks.device import UnsupportedError
from tensorlift._frameworks.torch.dtensor import is_sharded
from tensorlift._frameworks.torch.saving import check_has_data

PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)


def has_data(value: Any) -> bool:
    if not isinstance(value, torch.Tensor) or value.is_quantized:
        return False
    try:
        check_has_data(value)
    except UnsupportedError:
        return False
    return True


def is_plain(value: Any) -> TypeGuard[torch.Tensor]:
    """Whether its memory holds its values. Subclasses may do more in their `to`."""
    return (
        type(value) in PLAIN_TYPES and has_data(value) and not (value.is_conj() or value.is_neg())
    )


def is_bytes(tensor: torch.Tensor) -> bool:
    """Whether a copy of one range of memory moves it."""
    if not is_plain(tensor) or tensor.grad_fn is not None:
        return False
    return tensor.is_contiguous() or layout_of(tensor.shape, tensor.stride(), 1)[1]


def is_subclass(value: Any) -> bool:
    """Whether it is made of inner tensors, and says which."""
    return (
        type(value) not in PLAIN_TYPES
        and isinstance(value, torch.Tensor)
        and hasattr(value, "__tensor_flatten__")
        and not (is_sharded(value) or value.is_nested)
    )
