"""What saving and resuming must know of torch's tensors, and of those that are made of several."""

import enum
import sys
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import torch

from tensorlift._format.dtypes import CODES
from tensorlift._format.entries import Entry
from tensorlift._frameworks import torch as adapter
from tensorlift._frameworks.torch.dtensor import is_sharded, sharded_like
from tensorlift._frameworks.torch.dtensor import local_tensor as local_tensor
from tensorlift._frameworks.torch.plain import PLAIN_TYPES
from tensorlift._frameworks.torch.plain import is_subclass as is_subclass
from tensorlift._frameworks.torch.saving import check_has_data, spec_of
from tensorlift._state.stored import StoredSparse

_DEEPEST_SETTING = 8


def local_device(tensor: Any) -> adapter.TorchDevice:
    return adapter.device_of(local_tensor(tensor))


def check_can_save(tensor: Any) -> None:
    check_has_data(local_tensor(tensor))
    spec_of(tensor.dtype, tuple(tensor.shape))


def has_backend(device: str) -> bool:
    """Whether the device's module is imported. If not, torch would import what the file names."""
    kind = device.partition(":")[0]
    return any(name in sys.modules for name in (f"torch.{kind}", f"torch_{kind}"))


def dtype_name(tensor: torch.Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def identity_of(tensor: Any) -> Hashable:
    """A key that is equal for a tensor and for what `detach` makes of it."""
    tensor = local_tensor(tensor)
    if is_subclass(tensor):
        return tuple(map(identity_of, parts_of(tensor).values()))
    try:
        return tensor.untyped_storage()._cdata, tensor.storage_offset(), tensor.shape
    except (RuntimeError, ValueError):  # It has no storage.
        return id(tensor)


def can_take(tensor: Any, entry: Entry) -> bool:
    """Whether it can be filled with no cast."""
    if not isinstance(tensor, torch.Tensor) or tensor.is_meta or tensor.layout != torch.strided:
        return False
    wanted = (adapter.torch_dtype(entry.dtype), adapter.torch_shape(entry))
    return (tensor.dtype, tensor.shape) == wanted and not is_subclass(local_tensor(tensor))


def is_plain_block(tensor: Any) -> bool:
    """Whether it lies in memory as a new tensor of its shape would."""
    is_dense = (
        type(tensor) in PLAIN_TYPES and tensor.layout == torch.strided and not tensor.is_nested
    )
    return is_dense and tensor.is_contiguous()


def address_to_fill(tensor: Any, entry: Entry) -> int | None:
    """The tensor's address, or None unless the entry's bytes can go there as they are."""
    if not (is_plain_block(tensor) and adapter.has_address(tensor)) or entry.dtype == "F4":
        return None
    if (CODES.get(dtype_name(tensor)), tensor.shape) != (entry.dtype, entry.shape):
        return None
    end = tensor.storage_offset() * tensor.itemsize + entry.nbytes
    if tensor.is_conj() or tensor.is_neg() or end > tensor.untyped_storage().nbytes():
        return None
    return int(tensor.data_ptr())


def laid_out_like(
    model: torch.Tensor, entry: Entry, from_cpu: bool, dtype: torch.dtype | None = None
) -> torch.Tensor | None:
    """A new tensor, where a plain one would not do: one of another dtype, a DTensor, or one with
    `model`'s own strides, which fused kernels need.
    """
    if model.layout != torch.strided or is_subclass(model):
        return None
    if is_sharded(model) and entry.shape:
        dtype = dtype or adapter.torch_dtype(entry.dtype)
        if entry.shape != model.shape:
            return model.new_empty(entry.shape, dtype=dtype)  # Replicated.
        return torch.empty_like(model, dtype=dtype)
    strided = not model.is_contiguous() and (model.is_cpu or not from_cpu)
    if strided and entry.shape == model.shape:
        return torch.empty_like(model, dtype=dtype or adapter.torch_dtype(entry.dtype))
    if dtype is None:
        return None
    return local_device(model).empty_like(torch.empty(entry.shape, dtype=dtype, device="meta"))


def parts_of(subclass: Any) -> dict[str, Any]:
    return {name: getattr(subclass, name) for name in subclass.__tensor_flatten__()[0]}


def describe_subclass(subclass: Any) -> str:
    """Its class, dtype, shape and settings, as text that a load only compares."""
    settings = _described(subclass.__tensor_flatten__()[1], 0)
    return f"{type(subclass).__name__}({dtype_name(subclass)}, {list(subclass.shape)}, {settings})"


def _described(value: Any, depth: int) -> str:
    """A setting as text, without addresses and devices, which differ between processes."""
    if value is None or isinstance(value, enum.Enum | int | float | str | bytes | torch.dtype):
        return str(value)
    if isinstance(value, type):
        return value.__name__
    if depth < _DEEPEST_SETTING:
        if isinstance(value, list | tuple):
            return f"[{', '.join(_described(it, depth + 1) for it in value)}]"
        if isinstance(value, Mapping):
            items = (
                f"{_described(k, depth + 1)}={_described(v, depth + 1)}" for k, v in value.items()
            )
            return f"{{{', '.join(sorted(items))}}}"
        if hasattr(value, "__dict__") and not isinstance(value, torch.Tensor):
            return type(value).__name__ + _described(vars(value), depth + 1)
    return type(value).__name__


def blank_subclass(model: Any) -> Any:
    """Like `model`, with inner tensors of its own."""
    if is_sharded(model):
        return sharded_like(model, blank_subclass(local_tensor(model)))
    if not is_subclass(model):
        return torch.empty_like(model)
    parts = {name: blank_subclass(it) for name, it in parts_of(model).items()}
    settings = model.__tensor_flatten__()[1]
    return type(model).__tensor_unflatten__(parts, settings, model.shape, model.stride())


def sparse_parts(tensor: torch.Tensor) -> tuple[str, dict[str, torch.Tensor]] | None:
    """Its layout with its indices and values. Those of a sum that is not yet coalesced stay so."""
    if tensor.layout == torch.strided:
        return None
    layout, tensor = str(tensor.layout).removeprefix("torch.sparse_"), tensor.detach()
    if layout == "coo":
        return layout, {"indices": tensor._indices(), "values": tensor._values()}
    if layout in ("csr", "bsr"):
        indices = tensor.crow_indices(), tensor.col_indices()
    elif layout in ("csc", "bsc"):
        indices = tensor.ccol_indices(), tensor.row_indices()
    else:
        return None
    return layout, {"compressed": indices[0], "indices": indices[1], "values": tensor.values()}


def sparse_from(
    layout: str, shape: Sequence[int], coalesced: bool, parts: Sequence[torch.Tensor]
) -> torch.Tensor:
    """Builds a sparse tensor and checks it, since torch would follow an index out of range."""
    options: Any = {"size": shape, "device": parts[-1].device}
    options["check_invariants"] = not parts[-1].is_meta
    if layout == "coo":
        indices, values = parts
        return torch.sparse_coo_tensor(indices, values, is_coalesced=coalesced, **options)
    compressed, indices, values = parts
    options["layout"] = vars(torch)[f"sparse_{layout}"]
    return torch.sparse_compressed_tensor(compressed, indices, values, **options)


def problem_with_sparse(target: torch.Tensor, saved: StoredSparse) -> str | None:
    own = sparse_parts(target)
    if not own or own[0] != saved.layout or target.shape != saved.shape:
        return f"the checkpoint has a sparse {saved.layout} tensor of shape {list(saved.shape)}"
    if saved.layout != "coo" and own[1]["values"].shape != saved.parts[-1].entry.shape:
        return "the checkpoint's sparse tensor has another number of values"
    return None


def copy_sparse(target: torch.Tensor, source: torch.Tensor) -> None:
    with torch.no_grad():
        target.copy_(source.to(target.device))
