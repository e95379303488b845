"""Allocating tensors and borrowing their addresses. Each framework is imported on first use."""

import operator
import sys
from collections.abc import Mapping
from typing import Any

from tensorlift._format.dtypes import CASTABLE, CODES, DTYPES
from tensorlift._format.layout import Spec
from tensorlift._frameworks.borrowed import Outgoing, TargetTensor
from tensorlift._frameworks.device import (
    PLACING_ERRORS,
    Device,
    Tensor,
    UnsupportedError,
    Window,
    cannot_place,
    device_for,
    open_device,
)
from tensorlift._pump.blocks import Block

__all__ = [
    "FRAMEWORKS",
    "PLACING_ERRORS",
    "Block",
    "Device",
    "Outgoing",
    "TargetTensor",
    "Tensor",
    "UnsupportedError",
    "Window",
    "borrow",
    "cannot_place",
    "cast_code",
    "declare",
    "device_for",
    "is_instance",
    "name_of_dtype",
    "open_device",
    "state_of",
]

FRAMEWORKS = ("torch", "numpy", "jax")  # The safetensors-style calls have three more.


def is_instance(value: object, framework: str, *names: str) -> bool:
    """Imports nothing: a value cannot belong to a framework that is not loaded yet."""
    module = sys.modules.get(framework)
    return module is not None and isinstance(value, operator.attrgetter(*names)(module))


def borrow(value: Any) -> Outgoing:
    if is_instance(value, "torch", "Tensor"):
        from tensorlift._frameworks.torch.saving import OutgoingTensor

        return OutgoingTensor(value)
    if is_instance(value, "numpy", "ndarray", "generic"):
        from tensorlift._frameworks.numpy import OutgoingArray

        return OutgoingArray(value)
    if is_instance(value, "jax", "Array"):
        from tensorlift._frameworks import jax

        return jax.borrow(value)
    raise TypeError(f"it is a {type(value).__name__}, not a torch tensor or a NumPy or JAX array")


def state_of(tensors: Any) -> tuple[Mapping[str, Any], set[str]]:
    """The named values of a mapping or a module, and the names best left out where tied."""
    if is_instance(tensors, "torch", "nn.Module"):
        from tensorlift._frameworks.torch import saving

        return saving.state_of(tensors)
    if not isinstance(tensors, Mapping):
        kind = type(tensors).__name__
        raise TypeError(f"a save takes a mapping of names to tensors, or a module, not {kind}")
    return dict(tensors), set()


def name_of_dtype(dtype: Any) -> str:
    """torch's name for a dtype of any framework. A string stays as it is."""
    if isinstance(dtype, str) or is_instance(dtype, "torch", "dtype"):
        return str(dtype).removeprefix("torch.")
    import numpy

    return str(numpy.dtype(dtype).name)


def cast_code(dtype: Any) -> str | None:
    """The header's code for the `dtype=` of a load or a save."""
    if dtype is None:
        return None
    name = name_of_dtype(dtype)
    code = CODES.get(name, name)
    choices = {it: name for name, it in CODES.items() if it in CASTABLE or it.startswith("F8")}
    if code not in choices:
        raise ValueError(
            f"dtype= takes a floating type of 8 to 64 bits, not {dtype!r}. The choices are "
            f"{', '.join(choices.values())}."
        )
    return code


def declare(dtype: Any, shape: tuple[int, ...]) -> tuple[Spec, str | None]:
    """The header's description of a tensor, and the framework that its dtype belongs to."""
    if isinstance(dtype, str):
        if dtype not in DTYPES:
            raise UnsupportedError(f"{dtype!r} is not one of the codes {', '.join(DTYPES)}")
        return Spec(dtype, shape), None
    if is_instance(dtype, "torch", "dtype"):
        from tensorlift._frameworks.torch import saving

        return saving.spec_of(dtype, shape), "torch"
    from tensorlift._frameworks import numpy

    return numpy.spec_of(dtype, shape), "numpy"
