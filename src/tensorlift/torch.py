"""safetensors' torch functions."""

import os

import torch

from tensorlift._compat.safe_open import safe_open

__all__ = ["load_file", "safe_open"]


def load_file(
    filename: str | os.PathLike[str],
    device: str | int | torch.device = "cpu",
    *,
    backend: str = "mmap",
) -> dict[str, torch.Tensor]:
    """Loads every tensor of a file, in the order of its data. See `safe_open` for the arguments."""
    with safe_open(filename, "pt", device, backend=backend) as file:
        return file.get_tensors()
