"""Allocating JAX arrays for a load, and borrowing them for a save."""

import functools
import itertools
import re
from collections.abc import Callable, Collection, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from tensorlift._format.dtypes import DTYPES
from tensorlift._format.entries import Entry
from tensorlift._frameworks.borrowed import WINDOW_BYTES, Outgoing
from tensorlift._frameworks.device import Device, Tensor, UnsupportedError
from tensorlift._frameworks.numpy import NumpyDevice, OutgoingArray, numpy_dtype, spec_of
from tensorlift._plan.boxes import windows
from tensorlift._pump import DriverStream, GpuStream, driver_reaches
from tensorlift._pump.blocks import Block

_ALIGNMENT = 64  # On the CPU, JAX takes over such an array and copies any other.
# Each shape costs a compilation to allocate on the GPU, which small tensors do not repay.
_LEAST_PUMPED_BYTES = 1 << 20
_KEPT_ALLOCATORS = 256
_COMPILING_THREADS = 8
_WIDE = ("I64", "U64", "F64")
_NAME = re.compile(r"([a-z]+)(?::([0-9]+))?")


def open_device(device: object) -> Device:
    if device is ...:  # JAX's default device, where arrays stay uncommitted.
        return _opened(_resolve(jax.default_device.value or jax.local_devices()[0]), False)
    return _opened(_resolve("cpu" if device is None else device), True)


def _resolve(device: object) -> Any:
    if isinstance(device, jax.Device | jax.sharding.Sharding):
        return device
    found = _NAME.fullmatch(f"gpu:{device}" if type(device) is int else str(device))
    if not found:
        raise ValueError(f'a JAX device is a jax.Device, or a name like "cuda:0", not {device!r}')
    devices = jax.local_devices(backend=found[1])
    if (index := int(found[2] or 0)) >= len(devices):
        raise RuntimeError(f"JAX sees {len(devices)} device(s) of that kind")
    return devices[index]


@functools.lru_cache(64)
def _opened(device: Any, committed: bool) -> Device:
    through_host = ThroughHost(device, committed)
    ordinal = cuda_ordinal(device)
    return through_host if ordinal is None else JaxCudaDevice(through_host, ordinal)


def cuda_ordinal(device: Any) -> int | None:
    """ROCm's platform is called "gpu" too."""
    if isinstance(device, jax.Device) and "cuda" in device.client.platform_version.lower():
        return int(device.local_hardware_id)
    return None


class ThroughHost(NumpyDevice):
    """Fills a host array that nothing else will use, and gives it to `device_put`."""

    def __init__(self, device: Any, committed: bool) -> None:
        self.device, self.committed = device, committed
        self.name = str(device)
        self.copies = getattr(device, "platform", None) != "cpu"

    def allocate(self, entry: Entry) -> tuple[Tensor, int, int]:
        dtype = numpy_dtype(entry.dtype)
        padded = np.empty(entry.nbytes + _ALIGNMENT, np.uint8)
        aligned = padded[-padded.ctypes.data % _ALIGNMENT :][: entry.nbytes]
        return aligned.view(dtype).reshape(entry.shape), aligned.ctypes.data, entry.nbytes

    def finish(self, tensor: Tensor) -> Tensor:
        _check_range(tensor)
        with jax.ensure_compile_time_eval():
            if self.committed:
                return jax.device_put(tensor, self.device).block_until_ready()
            with jax.default_device(self.device):
                return jax.device_put(tensor).block_until_ready()

    def narrowed(self) -> Collection[str]:
        return _WIDE if jax.dtypes.canonicalize_dtype(np.int64) != np.int64 else ()


def _check_range(array: Any) -> None:
    """With 64-bit types off, JAX wraps large integers round, and makes large floats infinite."""
    narrow = jax.dtypes.canonicalize_dtype(array.dtype)
    if narrow == array.dtype:
        return
    with np.errstate(all="ignore"):
        cut = array.astype(narrow)
    if (np.isinf(cut) != np.isinf(array) if narrow.kind == "f" else cut != array).any():
        raise UnsupportedError(
            f"its values do not fit {narrow}, and JAX's 64-bit types are off. Call "
            'jax.config.update("jax_enable_x64", True) first'
        )


class JaxCudaDevice(Device):
    """The pump fills a new array of JAX's own pool before anyone else can see it.

    Memory handed over by DLPack would have to come from outside that pool, which JAX has usually
    reserved most of the GPU for.
    """

    kind = "gpu"

    def __init__(self, through_host: ThroughHost, ordinal: int) -> None:
        self._through_host = through_host
        self.name, self.ordinal = through_host.name, ordinal

    def shape_of(self, entry: Entry) -> tuple[int, ...]:
        return self._through_host.shape_of(entry)

    def allocate(self, entry: Entry) -> tuple[Tensor, int, int]:
        dtype, host = numpy_dtype(entry.dtype), self._through_host
        array = _allocator(entry.shape, dtype, host.device, host.committed)().block_until_ready()
        return array, array.unsafe_buffer_pointer(), array.on_device_size_in_bytes()

    def expect(self, entries: Iterable[Entry]) -> None:
        """Compiles side by side. Not for 64-bit types, which a thread may turn on for itself."""
        host, kinds = self._through_host, {(it.shape, it.dtype) for it in entries}
        with ThreadPoolExecutor(_COMPILING_THREADS) as pool:
            for shape, code in itertools.islice(kinds if len(kinds) > 1 else (), _KEPT_ALLOCATORS):
                if code not in _WIDE and DTYPES[code].bits >= 8:
                    pool.submit(_allocator, shape, numpy_dtype(code), host.device, host.committed)

    @functools.cached_property
    def has_driver(self) -> bool:
        return driver_reaches(self.ordinal)

    def gpu_stream(self) -> GpuStream | None:
        return DriverStream(self.ordinal) if self.has_driver else None

    def serving(self, entry: Entry, pumped: bool) -> Device:
        straight = pumped and entry.nbytes >= _LEAST_PUMPED_BYTES
        return self if straight and entry.dtype not in self.narrowed() else self._through_host

    def narrowed(self) -> Collection[str]:
        return self._through_host.narrowed()


@functools.lru_cache(_KEPT_ALLOCATORS)
def _allocator(
    shape: tuple[int, ...], dtype: Any, device: Any, committed: bool
) -> Callable[[], jax.Array]:
    """Compiled ahead, so that it gives a real array with a buffer of its own under any trace."""
    placed: Any = {"out_shardings": jax.sharding.SingleDeviceSharding(device)} if committed else {}
    with jax.default_device(device):
        return jax.jit(lambda: jnp.zeros(shape, dtype), **placed).lower().compile()


def borrow(array: Any) -> Outgoing:
    """Flax's parameter trees often hold NumPy arrays and Python numbers too."""
    if not isinstance(array, jax.Array):
        return OutgoingArray(array)
    devices = array.devices()
    if len(devices) == 1 and next(iter(devices)).platform == "cpu":
        return OutgoingArray(array)
    return OutgoingJaxArray(array)


class OutgoingJaxArray(Outgoing):
    framework = "jax"

    def __init__(self, array: Any) -> None:
        self._array = array
        self.spec = spec_of(array.dtype, array.shape)
        self.identity = id(array)
        device, *others = array.devices()
        layout = getattr(getattr(array, "format", None), "layout", None)
        self.contiguous = getattr(layout, "major_to_minor", None) == tuple(range(array.ndim))
        self.device = _opened(device, True) if self.contiguous and not others else None

    def blocks(self, from_gpu: bool) -> Iterator[Block]:
        array = self._array.block_until_ready()
        if from_gpu and self.device and self.contiguous:
            address = array.unsafe_buffer_pointer()
            yield Block(array, address, array.nbytes, self.device.gpu_stream())
            return
        # NumPy casts, as on a load. JAX would round tiny values to zero, and may lack float64.
        dtype = numpy_dtype(self.spec.dtype)
        for window in windows(array.shape, WINDOW_BYTES // max(array.itemsize, dtype.itemsize)):
            # JAX keeps the host copy for as long as the array, so that must be a temporary one.
            with np.errstate(all="ignore"):
                copy = np.ascontiguousarray(array[window] if window else array.copy(), dtype)
            yield Block(copy, copy.ctypes.data, copy.nbytes, scratch=True)
