"""safetensors' NumPy functions. bfloat16 and float8 arrays have the dtypes of ml_dtypes."""

import os
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensorlift._compat.files import borrow_each, load_content, save_as
from tensorlift._compat.raw import TensorSpec, code_of, deserialize, serialize, serialize_file
from tensorlift._compat.safe_open import safe_open
from tensorlift._frameworks import Outgoing
from tensorlift._frameworks.numpy import OutgoingArray
from tensorlift.errors import _both

__all__ = [
    "TensorSpec",
    "deserialize",
    "load",
    "load_file",
    "safe_open",
    "save",
    "save_file",
    "serialize",
    "serialize_file",
]


def load_file(
    filename: str | os.PathLike[str], *, backend: str = "mmap"
) -> dict[str, NDArray[Any]]:
    """Loads every array of a file, in the order of its data."""
    with safe_open(filename, "np", backend=backend) as file:
        return file.get_tensors()


def load(data: bytes) -> dict[str, NDArray[Any]]:
    """Loads every array of a file's content."""
    return load_content(data, "numpy")


def save_file(
    tensor_dict: dict[str, NDArray[Any]],
    filename: str | os.PathLike[str],
    metadata: dict[str, str] | None = None,
) -> None:
    """Saves arrays of any layout. The file is replaced whole or not at all."""
    save_as(borrow_each(tensor_dict, _borrow), os.fspath(filename), metadata)


def save(tensor_dict: dict[str, NDArray[Any]], metadata: dict[str, str] | None = None) -> bytes:
    """The bytes that `save_file` would write."""
    return save_as(borrow_each(tensor_dict, _borrow), None, metadata)


def _borrow(array: Any) -> Outgoing:
    if not isinstance(array, np.ndarray | np.generic):
        raise _both(TypeError, AttributeError)(f"a {type(array).__name__} is not a NumPy array")
    code_of(array.dtype.name)
    return OutgoingArray(array)
