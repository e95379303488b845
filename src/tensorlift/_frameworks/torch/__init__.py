"""torch's devices, on which a load allocates and casts its tensors."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from tensorlift._format.dtypes import DTYPES, item_shape
from tensorlift._format.entries import Entry
from tensorlift._frameworks.device import Device, Tensor, UnsupportedError, Window
from tensorlift._frameworks.torch.ring import TorchStream
from tensorlift._os.machine import available_memory
from tensorlift._pump import DriverStream, GpuStream, driver_reaches

# Copies go through these, which every device can copy and which keep the bits of a NaN.
INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def open_device(device: Any) -> "TorchDevice":
    chosen = torch.device("cpu" if device is None else device)
    if chosen.type not in ("cuda", "xpu"):
        return _opened(TorchDevice, chosen)
    index = getattr(torch, chosen.type).current_device() if chosen.index is None else chosen.index
    # ROCm builds call their devices "cuda" too.
    nvidia = chosen.type == "cuda" and torch.version.hip is None
    return _opened(NvidiaGpu if nvidia else TorchGpu, torch.device(chosen.type, index))


@functools.cache
def _opened(kind: Callable[[torch.device], "TorchDevice"], device: torch.device) -> "TorchDevice":
    """One object for each device, so that its tensors share batches, settings and scratch."""
    return kind(device)


def device_of(tensor: torch.Tensor) -> "TorchDevice":
    return _of_tensors(tensor.device)


@functools.cache
def _of_tensors(device: torch.device) -> "TorchDevice":
    """A tensor's device always has its index, so the answer never changes."""
    return open_device(device)


@functools.cache
def torch_dtype(code: str) -> torch.dtype:
    dtype = getattr(torch, DTYPES[code].name or "", None)
    if not isinstance(dtype, torch.dtype):
        raise UnsupportedError(f"torch {torch.__version__} has no dtype for {code}")
    return dtype


def torch_shape(entry: Entry) -> tuple[int, ...]:
    if entry.dtype != "F4" or not entry.shape:
        return entry.shape
    if (shape := item_shape(entry.dtype, entry.shape)) is None:
        raise UnsupportedError("torch packs F4 values in pairs, and the last dimension is odd")
    return shape


def view_of_mapping(mapping: Any, data_start: int, entry: Entry) -> torch.Tensor:
    """A CPU tensor whose storage is exactly its own part of a mapped file."""
    dtype, shape = torch_dtype(entry.dtype), torch_shape(entry)
    begin, end = entry.data_offsets
    if begin == end:
        return torch.empty(shape, dtype=dtype, device="cpu")
    count = (end - begin) // dtype.itemsize
    flat = torch.frombuffer(mapping, dtype=dtype, count=count, offset=data_start + begin)
    return flat.view(shape)


def bytes_of(dense: torch.Tensor) -> torch.Tensor:
    """A flat view, in the order of memory."""
    return dense.as_strided((dense.numel(),), (1,)).view(torch.uint8)


def bytes_over(memory: Any) -> torch.Tensor:
    return torch.frombuffer(memory, dtype=torch.uint8)


def has_address(tensor: torch.Tensor) -> bool:
    return tensor.is_cpu or tensor.is_cuda or tensor.is_xpu


def addresses_of(dense: torch.Tensor) -> range:
    return range(dense.data_ptr(), dense.data_ptr() + dense.nbytes)


class TorchDevice(Device):
    casts_in_place = True

    def __init__(self, device: torch.device) -> None:
        self.torch_device = device
        self.name = str(device)
        self.kind = "host" if device.type == "cpu" else "meta" if device.type == "meta" else "other"

    def shape_of(self, entry: Entry) -> tuple[int, ...]:
        torch_dtype(entry.dtype)
        return torch_shape(entry)

    def allocate(self, entry: Entry) -> tuple[Tensor, int, int]:
        dtype = torch_dtype(entry.dtype)
        tensor = torch.empty(torch_shape(entry), dtype=dtype, device=self.torch_device)
        return tensor, (0 if self.kind == "other" else tensor.data_ptr()), tensor.nbytes

    def empty_like(self, tensor: torch.Tensor) -> torch.Tensor:
        """A new contiguous tensor of the same shape and dtype, on this device."""
        return torch.empty(tensor.shape, dtype=tensor.dtype, device=self.torch_device)

    def empty_with_layout(self, tensor: torch.Tensor) -> torch.Tensor:
        """A new tensor that also has the same strides, on this device."""
        return self.empty_with_strides(tensor.shape, tensor.stride(), tensor.dtype)

    def empty_with_strides(
        self, shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype
    ) -> torch.Tensor:
        return torch.empty_strided(shape, strides, dtype=dtype, device=self.torch_device)

    def allocation_mode(self) -> object:
        return self.gpu_stream(), torch.is_inference_mode_enabled()

    def is_pinned(self, tensor: torch.Tensor) -> bool:
        """Whether this device can copy from a host tensor where it lies."""
        return self.kind == "gpu" and tensor.is_pinned()

    def may_be_busy(self) -> bool:
        """A collective of NCCL's is a kernel that may wait for a launch on another rank."""
        dist = torch.distributed
        groups = list(dist.distributed_c10d._world.pg_map) if dist.is_available() else []
        return any("nccl" in dist.get_backend_config(group) for group in groups)

    def write(self, tensor: Tensor, window: Window, content: Any, code: str) -> None:
        values = content if isinstance(content, torch.Tensor) else torch.from_numpy(content)
        dtype = torch_dtype(code)
        # Only in this mode may every tensor be written, whichever mode it was made in.
        with torch.inference_mode():
            target = tensor.detach()[window]
            if dtype == target.dtype and not (target.is_conj() or target.is_neg()):
                target = target.view(dtype := INTEGERS[dtype.itemsize])
            target.copy_(values.view(dtype).view(target.shape))

    def strided(self, content: Any, shape: tuple[int, ...], strides: tuple[int, ...]) -> Any:
        return content.as_strided(shape, strides)

    def cast_in_place(self, tensor: Tensor, code: str) -> None:
        """The first one in a process takes about 30 ms, while CUDA loads torch's kernel."""
        with torch.inference_mode():
            target = tensor.detach()
            target.copy_(target.view(torch_dtype(code)))


class TorchGpu(TorchDevice):
    """A GPU of any maker. The pump reaches it through torch's own calls."""

    def __init__(self, device: torch.device) -> None:
        self.calls: Any = getattr(torch, device.type)
        self.ordinal = device.index
        self.calls.init()
        if self.ordinal >= (count := self.calls.device_count()):
            raise RuntimeError(f"invalid device ordinal: this process sees {count} GPU(s)")
        super().__init__(device)
        self.kind = "gpu"

    def gpu_stream(self) -> GpuStream:
        return TorchStream(self.calls, self.ordinal, self.calls.current_stream(self.ordinal))

    def free_bytes(self) -> int:
        try:
            free = int(self.calls.mem_get_info(self.ordinal)[0])
        except (AttributeError, RuntimeError):  # Some of Intel's GPUs do not say.
            free = 0
        if not self.shares_host_memory():
            return free
        # Its driver leaves out the page cache, which the system would give up.
        total: int = self.calls.get_device_properties(self.ordinal).total_memory
        return max(free, min(available_memory(), total))

    def start_copy(self, target: torch.Tensor, source: torch.Tensor) -> None:
        """Starts a copy between this GPU and pinned memory. `synchronize` waits for it."""
        target.copy_(source, non_blocking=True)

    def synchronize(self) -> None:
        self.calls.current_stream(self.ordinal).synchronize()

    def shares_host_memory(self) -> bool:
        properties = self.calls.get_device_properties(self.ordinal)
        # torch.cuda has the first name, and torch.xpu the second.
        return any(getattr(properties, it, False) for it in ("is_integrated", "is_integrated_gpu"))


class NvidiaGpu(TorchGpu):
    """The native pump calls its driver, where it can."""

    @functools.cached_property
    def has_driver(self) -> bool:
        return driver_reaches(self.ordinal)

    def gpu_stream(self) -> GpuStream:
        if not self.has_driver:
            return super().gpu_stream()
        # A tenth of the cost of `current_stream`, which shows in a loop over small tensors.
        return DriverStream(self.ordinal, torch._C._cuda_getCurrentRawStream(self.ordinal))
