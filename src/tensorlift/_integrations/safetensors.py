"""safetensors: calls with a GPU, or an encoded or remote file. All others stay its own."""

import functools
import importlib
from collections.abc import Callable
from types import ModuleType
from typing import Any

from tensorlift._compat import raw
from tensorlift._compat.files import is_encoded_content, is_encoded_file
from tensorlift._integrations.handles import (
    IntegratedOpen,
    catchable,
    pumped_gpu,
    slices_recorded_by,
)
from tensorlift._integrations.patches import Patches, check_version, patchable
from tensorlift._storage.placeholders import is_placeholder


def attach(module: ModuleType, patches: Patches) -> None:
    """`load_file` calls `safe_open` and `load` calls `deserialize`, so they need no patch."""
    check_version("safetensors", (0, 4, 3), (0, 10))
    patchable(module, "safe_open")
    parse = patchable(module, "deserialize")

    @functools.wraps(parse)
    def deserialize(bytes: Any) -> Any:
        ours = patches.active and is_encoded_content(bytes)
        return (catchable(raw.deserialize) if ours else parse)(bytes)

    _take_opens(module, patches, _is_recorded, _is_remote, _is_for_a_gpu, _is_encoded)
    patches.rebind(parse, deserialize)


def attach_to_placeholders(module: ModuleType, patches: Patches) -> None:
    """Without `enable`, for a server that looks into a mirror's files by itself."""
    _take_opens(module, patches, _is_remote)


def _take_opens(module: ModuleType, patches: Patches, *reasons: Callable[..., bool]) -> None:
    """Each reason is given the arguments of `safe_open`."""
    reference: Any = patchable(module, "safe_open")

    class Either(type):
        def __call__(cls, *args: Any, **kwargs: Any) -> Any:
            ours = patches.active and any(reason(*args, **kwargs) for reason in reasons)
            return (IntegratedOpen if ours else reference)(*args, **kwargs)

        def __getattr__(cls, name: str) -> Any:
            return getattr(reference, name)

        def __dir__(cls) -> list[str]:
            return dir(reference)

        def __instancecheck__(cls, instance: object) -> bool:
            return isinstance(instance, reference | IntegratedOpen)

    members = {"__doc__": reference.__doc__, "__module__": "safetensors"}
    patches.rebind(reference, Either("safe_open", (), members))


def attach_saving(module: ModuleType, patches: Patches) -> None:
    reference = patchable(module, "save_file", "tensors", "filename", "metadata")

    @functools.wraps(reference)
    def save_file(tensors: Any, filename: Any, metadata: Any = None, **more: Any) -> None:
        ours = patches.active and not more and _has_gpu_tensors(tensors)
        save = (
            catchable(importlib.import_module("tensorlift.torch").save_file) if ours else reference
        )
        save(tensors, filename, metadata, **more)

    patches.rebind(reference, save_file)


def _is_for_a_gpu(
    filename: object = None, framework: object = None, device: object = "cpu", **more: object
) -> bool:
    is_torch = framework in ("pt", "torch", "pytorch")
    named = "cuda:0" if device == "cuda" else device
    return is_torch and device != "cpu" and more.keys() <= {"backend"} and bool(pumped_gpu(named))


def _is_recorded(*_: object, **__: object) -> bool:
    return slices_recorded_by.get() is not None


def _is_remote(filename: object = None, *_: object, **__: object) -> bool:
    return is_placeholder(filename)


def _is_encoded(filename: object = None, *_: object, **__: object) -> bool:
    return is_encoded_file(filename)


def _has_gpu_tensors(tensors: Any) -> bool:
    from tensorlift._frameworks import torch as adapter
    from tensorlift._frameworks.torch.plain import has_data

    return (
        isinstance(tensors, dict)
        and all(map(has_data, tensors.values()))
        and any(adapter.device_of(tensor).kind == "gpu" for tensor in tensors.values())
    )
