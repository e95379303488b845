"""NumPy arrays."""

import functools
from typing import Any

import numpy as np

from tensorlift._format.dtypes import DTYPES
from tensorlift._format.entries import Entry
from tensorlift._frameworks.base import Device, Tensor, UnsupportedError


def open_device(device: object) -> Device:
    if device is not None and str(device) != "cpu":
        raise ValueError(f"NumPy arrays live on the CPU, not on {device!r}")
    return NumpyDevice()


@functools.cache
def numpy_dtype(code: str) -> np.dtype[Any]:
    bits, name = DTYPES[code]
    if name is None or bits < 8:
        raise UnsupportedError(f"NumPy has no dtype for packed {code} values")
    if name.startswith(("bfloat", "float8")):
        import ml_dtypes

        scalar: type[np.generic] = getattr(ml_dtypes, name)
        return np.dtype(scalar)
    return np.dtype(name)


class NumpyDevice(Device):
    name = "cpu"
    kind = "host"

    def allocate(self, entry: Entry) -> tuple[Tensor, int, int]:
        array = np.empty(entry.shape, numpy_dtype(entry.dtype))
        return array, array.ctypes.data, array.nbytes

    def write(self, tensor: Tensor, start: int, content: memoryview) -> None:
        tensor.reshape(-1).view(np.uint8)[start : start + len(content)] = content
