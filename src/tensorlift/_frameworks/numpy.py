"""Allocating NumPy arrays for a load, and borrowing them to be filled or saved."""

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np

from tensorlift._format.dtypes import CODES, DTYPES
from tensorlift._format.entries import Entry
from tensorlift._format.layout import Spec
from tensorlift._frameworks.borrowed import WINDOW_BYTES, Outgoing, TargetTensor, layout_of
from tensorlift._frameworks.device import Device, Tensor, UnsupportedError, Window
from tensorlift._plan.boxes import windows
from tensorlift._pump import address_of
from tensorlift._pump.blocks import Block


def open_device(device: object) -> Device:
    if device is not None and str(device) != "cpu":
        raise ValueError(f"NumPy arrays live on the CPU, not on {device!r}")
    return _CPU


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

    def shape_of(self, entry: Entry) -> tuple[int, ...]:
        numpy_dtype(entry.dtype)
        return entry.shape

    def allocate(self, entry: Entry) -> tuple[Tensor, int, int]:
        array = np.empty(entry.shape, numpy_dtype(entry.dtype))
        memory: Any = array
        return array, address_of(memory), array.nbytes  # A quarter of the cost of `ctypes.data`.

    def strided(self, content: Any, shape: tuple[int, ...], strides: tuple[int, ...]) -> Any:
        return np.ndarray(shape, np.uint8, content, strides=strides)

    def write(self, tensor: Tensor, window: Window, content: Any, code: str) -> None:
        target = tensor[(*window, ...)]
        with np.errstate(all="ignore"):
            target[...] = content.view(numpy_dtype(code)).reshape(target.shape)


_CPU = NumpyDevice()


def describe_target(array: Any) -> TargetTensor:
    if not array.flags.writeable:
        raise UnsupportedError("it is read-only")
    if array.dtype.name not in CODES or hasattr(array, "mask"):
        raise UnsupportedError("it is a masked array, or of a dtype that safetensors lacks")
    extent, dense, overlapping = layout_of(array.shape, array.strides, array.itemsize)
    if overlapping:
        raise UnsupportedError("several of its elements may share one place in memory")
    first = array.ctypes.data
    steps = zip(array.shape, array.strides, strict=True)
    start = first + sum(min(0, (size - 1) * step) for size, step in steps)
    identity = (first, array.dtype, array.shape, array.strides)
    contiguous = array.flags.c_contiguous and array.dtype.isnative
    span = range(start, start + extent)
    return TargetTensor(
        array, _CPU, array.shape, array.dtype.name, identity, span, dense, contiguous
    )


def spec_of(dtype: Any, shape: tuple[int, ...]) -> Spec:
    name = dtype if isinstance(dtype, str) else np.dtype(dtype).name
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
        self.contiguous = array.flags.c_contiguous and array.dtype.isnative

    def blocks(self, from_gpu: bool) -> Iterator[Block]:
        array = self._array
        if self.contiguous:
            yield Block(array, array.ctypes.data, array.nbytes)
            return
        dtype = numpy_dtype(self.spec.dtype)
        for window in windows(array.shape, WINDOW_BYTES // max(array.itemsize, dtype.itemsize)):
            index: Any = (*window, ...)  # The ellipsis keeps an array of rank 0 an array.
            with np.errstate(all="ignore"):
                copy = np.array(array[index], dtype, order="C")
            yield Block(copy, copy.ctypes.data, copy.nbytes, scratch=True)
