"""safetensors' MLX functions."""

import os

import mlx.core as mx

from tensorlift._compat.files import borrow_each, load_content, save_as
from tensorlift._compat.safe_open import safe_open
from tensorlift._frameworks.mlx import borrow

__all__ = ["load", "load_file", "safe_open", "save", "save_file"]


def load_file(filename: str | os.PathLike[str], *, backend: str = "mmap") -> dict[str, mx.array]:
    """Loads every array of a file, in the order of its data."""
    with safe_open(filename, "mlx", backend=backend) as file:
        return file.get_tensors()


def load(data: bytes) -> dict[str, mx.array]:
    """Loads every array of a file's content."""
    return load_content(data, "mlx")


def save_file(
    tensors: dict[str, mx.array],
    filename: str | os.PathLike[str],
    metadata: dict[str, str] | None = None,
) -> None:
    """Replaces the file whole or not at all."""
    save_as(borrow_each(tensors, borrow), os.fspath(filename), metadata)


def save(tensors: dict[str, mx.array], metadata: dict[str, str] | None = None) -> bytes:
    """The bytes that `save_file` would write."""
    return save_as(borrow_each(tensors, borrow), None, metadata)
