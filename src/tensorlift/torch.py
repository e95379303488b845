"""safetensors' torch functions."""

import os
from typing import Any

import torch

from tensorlift._compat import shared_tensors, torch_saving
from tensorlift._compat.files import borrow_each, load_content, save_as
from tensorlift._compat.raw import TensorSpec, deserialize, serialize, serialize_file
from tensorlift._compat.safe_open import safe_open
from tensorlift._compat.shared_tensors import storage_ptr, storage_size
from tensorlift._format.dtypes import CODES
from tensorlift._frameworks.torch import bytes_of
from tensorlift._frameworks.torch.saving import OutgoingTensor

__all__ = [
    "TensorSpec",
    "deserialize",
    "load",
    "load_file",
    "load_model",
    "safe_open",
    "save",
    "save_file",
    "save_model",
    "serialize",
    "serialize_file",
    "storage_ptr",
    "storage_size",
]


def load_file(
    filename: str | os.PathLike[str],
    device: str | int | torch.device = "cpu",
    *,
    backend: str = "mmap",
) -> dict[str, torch.Tensor]:
    """Loads every tensor of a file, in the order of its data. See `safe_open` for the arguments."""
    with safe_open(filename, "pt", device, backend=backend) as file:
        return file.get_tensors()


def load(data: bytes) -> dict[str, torch.Tensor]:
    """Loads every tensor of a file's content onto the CPU."""
    return load_content(data, "torch")


def save_file(
    tensors: dict[str, torch.Tensor],
    filename: str | os.PathLike[str],
    metadata: dict[str, str] | None = None,
) -> None:
    """Saves dense, contiguous tensors that share no memory. The file is replaced whole or not."""
    save_as(torch_saving.outgoing(tensors), os.fspath(filename), metadata)


def save(tensors: dict[str, torch.Tensor], metadata: dict[str, str] | None = None) -> bytes:
    """The bytes that `save_file` would write."""
    return save_as(torch_saving.outgoing(tensors), None, metadata)


def save_model(
    model: torch.nn.Module,
    filename: str | os.PathLike[str],
    metadata: dict[str, str] | None = None,
    force_contiguous: bool = True,
) -> None:
    """Saves a module. Tied tensors are stored once, and the metadata records their other names."""
    state = model.state_dict()
    torch_saving.check_values(state)
    ties = {
        name: kept for kept, names in shared_tensors.duplicates(state).items() for name in names
    }
    stored = {name: tensor for name, tensor in state.items() if name not in ties}
    if not force_contiguous:
        advice = (
            " Or use save_model(..., force_contiguous=True), read the docs for potential caveats."
        )
        torch_saving.check_contiguous(stored, advice)
    if ties:
        metadata = ties | (metadata or {})
    save_as(borrow_each(stored, OutgoingTensor), os.fspath(filename), metadata)


def load_model(
    model: torch.nn.Module,
    filename: str | os.PathLike[str],
    strict: bool = True,
    device: str | int | torch.device = "cpu",
    *,
    backend: str = "mmap",
) -> tuple[set[str], list[str]]:
    """Loads a file through `load_state_dict`, and returns the missing and the unexpected names."""
    with safe_open(filename, "pt", device, backend=backend) as file:
        file._open_handle().check_lazy_tensors()  # The model is about to read all of them.
        loaded = file.get_tensors()
    covered = shared_tensors.duplicates(model.state_dict(), preferred=loaded)
    result = model.load_state_dict(loaded, strict=False)
    twins = [name for names in covered.values() for name in names]
    absent = set(result.missing_keys)
    missing = absent.difference(twins)
    unexpected = result.unexpected_keys + [name for name in twins if name not in absent]
    if strict and (missing or unexpected):
        lines = [f"Error(s) in loading state_dict for {type(model).__name__}:"]
        for kind, names in (("Missing", missing), ("Unexpected", unexpected)):
            if listed := ", ".join(f'"{name}"' for name in sorted(names)):
                lines.append(f"    {kind} key(s) in state_dict: {listed}")
        raise RuntimeError("\n".join(lines))
    return missing, unexpected


# Private in safetensors, yet imported from it by other libraries.
_TYPES: dict[str, torch.dtype] = {
    code: getattr(torch, name) for name, code in CODES.items() if hasattr(torch, name)
}
_SIZE = {dtype: dtype.itemsize for dtype in _TYPES.values()}
_end_ptr = shared_tensors.end_ptr
_find_shared_tensors = shared_tensors.find_shared_tensors
_is_complete = shared_tensors.is_complete
_remove_duplicate_names = shared_tensors.remove_duplicate_names


def _getdtype(dtype_str: str) -> torch.dtype:
    return _TYPES[dtype_str]


def _to_ndarray(tensor: torch.Tensor) -> tuple[Any, torch.Tensor]:
    """The tensor's bytes as a flat NumPy array, and the CPU tensor that holds them."""
    owner = tensor.detach().cpu().resolve_conj().resolve_neg().contiguous()
    return bytes_of(owner).numpy(), owner
