"""safetensors' arguments, and its words for refusing them."""

import numbers
import os
import re
import sys
from typing import Any

from tensorlift.errors import SafetensorError

_FRAMEWORKS = {
    "pt": "torch",
    "torch": "torch",
    "pytorch": "torch",
    "np": "numpy",
    "numpy": "numpy",
    "jax": "jax",
    "flax": "jax",
    "tf": "tensorflow",
    "tensorflow": "tensorflow",
    "mlx": "mlx",
    "paddle": "paddle",
}
_JAX_DEVICE = re.compile("(cpu|gpu|cuda|rocm|tpu)(:[0-9]+)?|[0-9]+")
_DEVICE = re.compile(r"(cpu|cuda|mps|xpu|npu|xla|mlu|musa|hpu|meta)(?::(.*))?", re.DOTALL)


def parse_filename(filename: str | os.PathLike[str]) -> str:
    path = os.fspath(filename)
    if not isinstance(path, str):
        raise TypeError(f"filename must be a str or a path, not {type(path).__name__}")
    return path


def parse_framework(framework: str) -> str:
    if not isinstance(framework, str):
        raise TypeError(f"framework must be a str, not {type(framework).__name__}")
    if framework not in _FRAMEWORKS:
        raise SafetensorError(f"framework {framework} is invalid")
    return _FRAMEWORKS[framework]


def check_backend(backend: str) -> None:
    if backend not in ("mmap", "pread"):
        raise SafetensorError(f'backend "{backend}" is invalid (expected one of: "mmap", "pread")')


def parse_device(device: object, framework: str) -> Any:
    """Spells the CPU as "cpu", and bare "cuda" as "cuda:0", which is what safetensors means."""
    if framework == "jax":
        # safetensors gives JAX arrays on the default device, whatever it calls that.
        if device is None or device == "cpu":
            return ...
        if type(device).__module__.startswith("jax") or _JAX_DEVICE.fullmatch(str(device)):
            return device
        raise SafetensorError(f"device {device} is invalid")
    if framework == "paddle" and (place := re.fullmatch(r"Place\((.*)\)", str(device))):
        device = place[1]
    if framework == "paddle" and isinstance(device, str):
        device = re.sub("^gpu", "cuda", device)
    parsed = "cpu" if device is None else _parse_device(device)
    if parsed != "cpu" and framework not in ("torch", "paddle"):
        raise SafetensorError(f"Device {parsed} is not supported for framework {framework}")
    return parsed


def not_contiguous(name: str) -> str:
    return (
        f"You are trying to save a non contiguous tensor: `{name}` which is not allowed. It either "
        "means you are trying to save tensors which are reference of each other in which case it's "
        "recommended to save only the full tensors, and reslice at load time, or simply call "
        "`.contiguous()` on your tensor to pack it before saving."
    )


def _parse_device(device: object) -> str | int:
    if isinstance(device, numbers.Integral) and int(device) >= 0:
        return int(device)
    torch = sys.modules.get("torch")
    if torch and isinstance(device, torch.device):
        device = str(device)
    if isinstance(device, str):
        if match := _DEVICE.fullmatch(device):
            kind, index = match.groups()
            if index is not None and not (index.isascii() and index.isdigit()):
                raise ValueError("invalid digit found in string")
            return "cpu" if kind == "cpu" else "cuda:0" if device == "cuda" else device
        if torch and _torch_accepts(device):
            return device
    raise SafetensorError(f"device {device} is invalid")


def _torch_accepts(device: str) -> bool:
    try:
        sys.modules["torch"].device(device)
    except RuntimeError:
        return False
    return True
