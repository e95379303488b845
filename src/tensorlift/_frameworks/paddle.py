"""Loading and saving PaddlePaddle tensors, by way of NumPy arrays."""

import ctypes
import functools
from typing import Any

import numpy as np
import paddle

from tensorlift._format.dtypes import CODES
from tensorlift._frameworks.borrowed import Outgoing
from tensorlift._frameworks.converted import ConvertingDevice, OutgoingConverted
from tensorlift._frameworks.device import Device

# Paddle names the wider unsigned types, but cannot allocate them.
_DTYPES = [
    name for name in CODES if hasattr(paddle, name) and name not in ("uint16", "uint32", "uint64")
]


@functools.cache
def open_device(device: str | int) -> Device:
    place = f"gpu:{device}" if isinstance(device, int) else device.replace("cuda", "gpu")
    return ConvertingDevice(place, _DTYPES, functools.partial(_from_numpy, place))


def _from_numpy(place: str, array: Any) -> Any:
    """Copies by address, since Paddle converts neither bfloat16 nor float8 arrays."""
    tensor = paddle.empty(array.shape, getattr(paddle, array.dtype.name), device="cpu")
    if array.nbytes:
        ctypes.memmove(tensor.data_ptr(), array.ctypes.data, array.nbytes)
    return tensor if place == "cpu" else tensor.to(place)


def borrow(tensor: Any) -> Outgoing:
    def to_numpy() -> Any:
        dense = tensor.detach().cpu().contiguous()
        content = np.empty(int(dense.size) * dense.element_size(), np.uint8)
        ctypes.memmove(content.ctypes.data, dense.data_ptr(), content.nbytes)
        return content

    return OutgoingConverted(str(tensor.dtype).rpartition(".")[2], tensor.shape, to_numpy)
