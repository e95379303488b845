"""Allocating tensors and borrowing their addresses. Each framework is imported on first use."""

import importlib

from tensorlift._frameworks.base import Device, Tensor, UnsupportedError

__all__ = ["Device", "Tensor", "UnsupportedError", "open_device"]

_FRAMEWORKS = ("torch", "numpy")


def open_device(framework: str, device: object) -> Device:
    if framework not in _FRAMEWORKS:
        raise ValueError(f"framework must be one of {_FRAMEWORKS}, not {framework!r}")
    try:
        adapter = importlib.import_module(f"{__name__}.{framework}")
    except ModuleNotFoundError as error:
        if error.name != framework:
            raise
        advice = f"framework={framework!r} needs it: pip install {framework}, or pass another."
        raise ModuleNotFoundError(f"{error}. {advice}", name=framework) from None
    opened: Device = adapter.open_device(device)
    return opened
