"""Taking back what modules have loaded for themselves, and seeing what they have left unwritten."""

from collections.abc import Iterable
from typing import Any

import torch

from tensorlift._frameworks.torch import bytes_of
from tensorlift._frameworks.torch.dtensor import local_tensor
from tensorlift._frameworks.torch.plain import has_data, is_subclass

_UNLIKELY_BYTE = 0xA5


class Backup:
    """The modules' own parameters and buffers, with a copy of their values."""

    def __init__(self, modules: Iterable[torch.nn.Module], blanks: Iterable[Any] = ()) -> None:
        """`blanks` are those of the tensors that have no values to keep."""
        self._slots: list[tuple[Any, dict[str, Any]]] = [
            (members, dict(members.items()))
            for module in modules
            for members in (module._parameters, module._buffers)
        ]
        tensors = {id(it): local_tensor(it) for _, held in self._slots for it in held.values()}
        for blank in blanks:
            tensors.pop(id(blank), None)
        self._plain = [
            (it, it.data, it.data.to("cpu", copy=True))
            for it in tensors.values()
            if has_data(it) and not it.is_inference()
        ]
        self._composite = [
            (it, it.detach().clone()) for it in tensors.values() if _is_composite(it)
        ]

    def restore(self) -> None:
        for members, held in self._slots:
            for name, tensor in held.items():
                members[name] = tensor
        for tensor, memory, values in self._plain:
            tensor.data = memory.copy_(values)  # A hook may have resized it.
        with torch.no_grad():
            for tensor, values in self._composite:
                if tensor.shape == values.shape:
                    tensor.copy_(values)
                else:
                    tensor.data = values


def mark_unwritten(blank: torch.Tensor) -> None:
    """A write through `.data` leaves no trace but in the values."""
    if _has_nan(blank):
        blank.fill_(torch.nan)
    else:
        bytes_of(blank).fill_(_UNLIKELY_BYTE)


def is_unwritten(tensor: torch.Tensor) -> bool:
    data = local_tensor(tensor).detach()
    if data.is_meta or not data.numel():
        return False
    marks = data.isnan() if _has_nan(data) else bytes_of(data.contiguous()) == _UNLIKELY_BYTE
    return bool(marks.all())


def _has_nan(tensor: torch.Tensor) -> bool:
    return tensor.is_floating_point() and tensor.itemsize > 1


def _is_composite(tensor: torch.Tensor | None) -> bool:
    """Whether its values are in inner tensors, or need their scales."""
    if tensor is None or tensor.is_meta:
        return False
    return is_subclass(tensor) or tensor.layout != torch.strided or tensor.is_quantized
