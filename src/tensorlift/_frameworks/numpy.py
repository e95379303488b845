"""NumPy arrays."""

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np

from tensorlift._format.dtypes import CODES, DTYPES
from tensorlift._format.entries import Entry
from tensorlift._format.layout import Spec
from tensorlift._frameworks.base import Device, Tensor, UnsupportedError
from tensorlift._frameworks.outgoing import WINDOW_BYTES, Block, Outgoing
from tensorlift._plan.windows import windows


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


def spec_of(dtype: Any, shape: tuple[int, ...]) -> Spec:
    name = np.dtype(dtype).name
    if name not in CODES:
        raise UnsupportedError(f"safetensors has no dtype for {name}")
    return Spec(CODES[name], shape)


class OutgoingArray(Outgoing):
    framework = "numpy"

    def __init__(self, array: Any) -> None:
        if hasattr(array, "mask"):
            raise UnsupportedError("a masked array would lose its mask")
        self._array = array = np.asarray(array)
        self.spec = spec_of(array.dtype, array.shape)
        self.identity = (array.ctypes.data, array.dtype, array.shape, array.strides)
        self.packed = array.flags.c_contiguous and array.dtype.isnative

    def blocks(self, from_gpu: bool) -> Iterator[Block]:
        array = self._array
        if self.packed:
            yield Block(array, array.ctypes.data, array.nbytes)
            return
        for window in windows(array.shape, WINDOW_BYTES // array.itemsize):
            index: Any = (*window, ...)  # The ellipsis keeps an array of rank 0 an array.
            copy = np.array(array[index], array.dtype.newbyteorder("="), order="C")
            yield Block(copy, copy.ctypes.data, copy.nbytes, scratch=True)
