"""safetensors' TensorFlow functions."""

import os

import tensorflow as tf

from tensorlift._compat.files import borrow_each, load_content, save_as
from tensorlift._compat.safe_open import safe_open
from tensorlift._frameworks.tensorflow import borrow

__all__ = ["load", "load_file", "safe_open", "save", "save_file"]


def load_file(filename: str | os.PathLike[str], *, backend: str = "mmap") -> dict[str, tf.Tensor]:
    """Loads every tensor of a file, in the order of its data."""
    with safe_open(filename, "tensorflow", backend=backend) as file:
        return file.get_tensors()


def load(data: bytes) -> dict[str, tf.Tensor]:
    """Loads every tensor of a file's content."""
    return load_content(data, "tensorflow")


def save_file(
    tensors: dict[str, tf.Tensor],
    filename: str | os.PathLike[str],
    metadata: dict[str, str] | None = None,
) -> None:
    """Replaces the file whole or not at all."""
    save_as(borrow_each(tensors, borrow), os.fspath(filename), metadata)


def save(tensors: dict[str, tf.Tensor], metadata: dict[str, str] | None = None) -> bytes:
    """The bytes that `save_file` would write."""
    return save_as(borrow_each(tensors, borrow), None, metadata)
