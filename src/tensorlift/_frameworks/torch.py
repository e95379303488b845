"""torch tensors."""

import functools
from typing import Any

import torch

from tensorlift._format.dtypes import DTYPES
from tensorlift._format.entries import Entry
from tensorlift._frameworks.base import Device, Tensor, UnsupportedError


def open_device(device: Any) -> "TorchDevice":
    chosen = torch.device("cpu" if device is None else device)
    # ROCm builds call their devices "cuda" too.
    if chosen.type == "cuda" and torch.version.hip is None:
        return CudaDevice(chosen)
    return TorchDevice(chosen)


def device_of(tensor: torch.Tensor) -> "TorchDevice":
    return open_device(tensor.device)


@functools.cache
def torch_dtype(code: str) -> torch.dtype:
    dtype = getattr(torch, DTYPES[code].name or "", None)
    if not isinstance(dtype, torch.dtype):
        raise UnsupportedError(f"torch {torch.__version__} has no dtype for {code}")
    return dtype


def torch_shape(entry: Entry) -> tuple[int, ...]:
    """The header counts 4-bit values where torch counts pairs of them."""
    if entry.dtype != "F4":
        return entry.shape
    if entry.shape[-1] % 2:
        raise UnsupportedError("torch packs F4 values in pairs, and the last dimension is odd")
    return (*entry.shape[:-1], entry.shape[-1] // 2)


def view_of_mapping(mapping: Any, data_start: int, entry: Entry) -> torch.Tensor:
    """A CPU tensor whose storage is exactly its own part of a mapped file."""
    dtype, shape = torch_dtype(entry.dtype), torch_shape(entry)
    begin, end = entry.data_offsets
    if begin == end:
        return torch.empty(shape, dtype=dtype, device="cpu")
    count = (end - begin) // dtype.itemsize
    flat = torch.frombuffer(mapping, dtype=dtype, count=count, offset=data_start + begin)
    return flat.view(shape)


class TorchDevice(Device):
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self.name = str(device)
        self.kind = "host" if device.type == "cpu" else "meta" if device.type == "meta" else "other"

    def allocate(self, entry: Entry) -> tuple[Tensor, int, int]:
        dtype = torch_dtype(entry.dtype)
        tensor = torch.empty(torch_shape(entry), dtype=dtype, device=self._device)
        return tensor, (0 if self.kind == "other" else tensor.data_ptr()), tensor.nbytes

    def empty_like(self, tensor: torch.Tensor) -> torch.Tensor:
        """Contiguous, and on this device."""
        return torch.empty(tensor.shape, dtype=tensor.dtype, device=self._device)

    def write(self, tensor: Tensor, start: int, content: memoryview) -> None:
        source = torch.frombuffer(content, dtype=torch.uint8)
        tensor.view(-1).view(torch.uint8)[start : start + len(content)].copy_(source)


class CudaDevice(TorchDevice):
    def __init__(self, device: torch.device) -> None:
        self.ordinal = torch.cuda.current_device() if device.index is None else device.index
        torch.cuda.init()  # type: ignore[no-untyped-call]
        if self.ordinal >= (count := torch.cuda.device_count()):
            raise RuntimeError(f"invalid device ordinal: this process sees {count} GPU(s)")
        super().__init__(torch.device("cuda", self.ordinal))
        self.kind = "cuda"

    def stream(self) -> int:
        return int(torch.cuda.current_stream(self.ordinal).cuda_stream)

    def shares_host_memory(self) -> bool:
        return bool(getattr(torch.cuda.get_device_properties(self._device), "is_integrated", False))
