"""safetensors' PaddlePaddle functions."""

import os
from typing import Any

import paddle

from tensorlift._compat.arguments import not_contiguous
from tensorlift._compat.files import borrow_each, load_content, save_as
from tensorlift._compat.safe_open import safe_open
from tensorlift._frameworks import Outgoing
from tensorlift._frameworks.paddle import borrow

__all__ = ["load", "load_file", "safe_open", "save", "save_file"]


def load_file(
    filename: str | os.PathLike[str], device: str | int = "cpu", *, backend: str = "mmap"
) -> dict[str, paddle.Tensor]:
    """Loads every tensor of a file, in the order of its data."""
    with safe_open(filename, "paddle", device, backend=backend) as file:
        return file.get_tensors()


def load(data: bytes, device: str = "cpu") -> dict[str, paddle.Tensor]:
    """Loads every tensor of a file's content."""
    return load_content(data, "paddle", device)


def save_file(
    tensors: dict[str, paddle.Tensor],
    filename: str | os.PathLike[str],
    metadata: dict[str, str] | None = None,
) -> None:
    """Saves contiguous tensors. The file is replaced whole or not at all."""
    save_as(_outgoing(tensors), os.fspath(filename), metadata)


def save(tensors: dict[str, paddle.Tensor], metadata: dict[str, str] | None = None) -> bytes:
    """The bytes that `save_file` would write."""
    return save_as(_outgoing(tensors), None, metadata)


def _outgoing(tensors: Any) -> dict[str, Outgoing]:
    if not isinstance(tensors, dict):
        raise ValueError(f"Expected a dict of [str, paddle.Tensor] but received {type(tensors)}")
    for name, tensor in tensors.items():
        if not isinstance(tensor, paddle.Tensor):
            raise ValueError(
                f"Key `{name}` is invalid, expected paddle.Tensor but received {type(tensor)}"
            )
        if not tensor.is_contiguous():
            raise ValueError(not_contiguous(name))
    return borrow_each(tensors, borrow)
