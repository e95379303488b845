"""safetensors' Flax functions. Arrays go to JAX's default device."""

import os

from jax import Array

from tensorlift._compat.files import borrow_each, load_content, save_as
from tensorlift._compat.safe_open import safe_open
from tensorlift._frameworks.jax import borrow

__all__ = ["load", "load_file", "safe_open", "save", "save_file"]


def load_file(filename: str | os.PathLike[str], *, backend: str = "mmap") -> dict[str, Array]:
    """Loads every array of a file, in the order of its data."""
    with safe_open(filename, "flax", backend=backend) as file:
        return file.get_tensors()


def load(data: bytes) -> dict[str, Array]:
    """Loads every array of a file's content."""
    return load_content(data, "jax")


def save_file(
    tensors: dict[str, Array],
    filename: str | os.PathLike[str],
    metadata: dict[str, str] | None = None,
) -> None:
    """Replaces the file whole or not at all."""
    save_as(borrow_each(tensors, borrow), os.fspath(filename), metadata)


def save(tensors: dict[str, Array], metadata: dict[str, str] | None = None) -> bytes:
    """The bytes that `save_file` would write."""
    return save_as(borrow_each(tensors, borrow), None, metadata)
