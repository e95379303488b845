"""Loading and saving MLX arrays, by way of NumPy arrays."""

import functools
from typing import Any

import mlx.core as mx
import numpy as np

from tensorlift._format.dtypes import CODES
from tensorlift._frameworks.borrowed import Outgoing
from tensorlift._frameworks.converted import ConvertingDevice, OutgoingConverted
from tensorlift._frameworks.device import Device
from tensorlift._frameworks.numpy import OutgoingArray

_DTYPES = {
    name: dtype
    for name in CODES
    if (dtype := getattr(mx, "bool_" if name == "bool" else name, None)) is not None
}


@functools.cache
def open_device(device: object) -> Device:
    return ConvertingDevice("MLX's memory", _DTYPES, _from_numpy)


def _from_numpy(array: Any) -> mx.array:
    if array.dtype.name == "bfloat16":
        converted = mx.array(array.view(np.uint16)).view(mx.bfloat16)
        mx.eval(converted)
        return converted
    # Without a dtype, MLX would narrow float64.
    return mx.array(array, dtype=_DTYPES[array.dtype.name])


def borrow(array: Any) -> Outgoing:
    if not isinstance(array, mx.array):
        return OutgoingArray(array)
    name = str(array.dtype).rpartition(".")[2]

    def to_numpy() -> Any:
        return np.asarray(array.view(mx.uint16) if name == "bfloat16" else array)

    return OutgoingConverted(name, array.shape, to_numpy)
