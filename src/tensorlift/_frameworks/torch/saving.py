"""torch tensors and modules on their way into a file."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from tensorlift._format.dtypes import CODES, header_shape
from tensorlift._format.layout import Spec
from tensorlift._frameworks import torch as adapter
from tensorlift._frameworks.borrowed import WINDOW_BYTES, Outgoing
from tensorlift._frameworks.device import UnsupportedError
from tensorlift._plan.boxes import windows
from tensorlift._pump.blocks import Block


def spec_of(dtype: torch.dtype, shape: tuple[int, ...]) -> Spec:
    code = CODES.get(str(dtype).removeprefix("torch."))
    if code is None:
        raise UnsupportedError(f"safetensors has no dtype for {dtype}")
    if code == "F4" and not shape:
        raise UnsupportedError("a pair of F4 values needs at least one dimension")
    return Spec(code, header_shape(code, shape))


def state_of(module: torch.nn.Module) -> tuple[Mapping[str, Any], set[str]]:
    """Its tensors, and the names that transformers expects to be left out where they are tied."""
    state = module.state_dict()
    twins: set[str] = set()
    for path, part in module.named_modules(remove_duplicate=False):
        prefix = f"{path}." if path else ""
        for pattern in getattr(part, "_tied_weights_keys", None) or ():
            inside = (name for name in state if name.startswith(prefix))
            twins.update(name for name in inside if re.search(pattern, name.removeprefix(prefix)))
    return state, twins


class OutgoingTensor(Outgoing):
    framework = "torch"

    def __init__(self, tensor: torch.Tensor) -> None:
        check_has_data(tensor)
        self._tensor = tensor = tensor.detach()
        self.spec = spec_of(tensor.dtype, tuple(tensor.shape))
        self.device: adapter.TorchDevice = adapter.device_of(tensor)
        self._signs = (tensor.is_conj(), tensor.is_neg())
        self.contiguous = tensor.is_contiguous() and not any(self._signs)
        # Other devices may have no addresses, and then each tensor stands for itself.
        address = id(self) if self.device.kind == "other" else tensor.data_ptr()
        strides = tensor.is_contiguous() or tensor.stride()
        self.identity = (tensor.device, address, self.spec, strides, self._signs)

    def blocks(self, from_gpu: bool) -> Iterator[Block]:
        tensor, gpu = self._tensor, self.device.gpu_stream() if from_gpu else None
        reachable = gpu is not None or self.device.kind == "host"
        if self.contiguous and reachable:
            yield Block(tensor, tensor.data_ptr(), tensor.nbytes, gpu)
            return
        dtype = adapter.torch_dtype(self.spec.dtype)
        for window in windows(tensor.shape, WINDOW_BYTES // max(tensor.itemsize, dtype.itemsize)):
            values = tensor[window].resolve_conj().resolve_neg()
            if dtype == tensor.dtype:
                values = like = values.view(adapter.INTEGERS[tensor.itemsize])
            else:
                like = torch.empty(values.shape, dtype=dtype, device="meta")
            copy = (self.device if reachable else adapter.open_device("cpu")).empty_like(like)
            copy.copy_(values)
            yield Block(copy, copy.data_ptr(), copy.nbytes, gpu, scratch=True)


def check_plain(tensor: torch.Tensor) -> None:
    if tensor.layout != torch.strided or tensor.is_nested:
        raise UnsupportedError("it is sparse or nested; make it dense first")
    if torch.nn.parameter.is_lazy(tensor):
        raise UnsupportedError("it holds no data: it is not initialised")
    if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        raise UnsupportedError(f"a {type(tensor).__name__} is not plain data; pass a plain tensor")


def check_has_data(tensor: torch.Tensor) -> None:
    check_plain(tensor)
    if tensor.is_meta:
        raise UnsupportedError("it holds no data: it is on the meta device")
    if tensor.numel() and adapter.has_address(tensor):
        # Sharding libraries free a storage and keep its tensor.
        if tensor.is_contiguous():
            items = tensor.numel()
        else:
            steps = zip(tensor.shape, tensor.stride(), strict=True)
            items = 1 + sum((size - 1) * step for size, step in steps)
        if (tensor.storage_offset() + items) * tensor.itemsize > tensor.untyped_storage().nbytes():
            raise UnsupportedError("its storage has been freed or shrunk")
