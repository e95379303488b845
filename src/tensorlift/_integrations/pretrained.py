"""What transformers and diffusers share: `from_pretrained` makes each parameter of a tensor.

The call that sets a parameter is put off until its reads are complete, so nobody sees it before.
"""

import functools
import inspect
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch

from tensorlift._frameworks import open_device
from tensorlift._integrations.handles import catchable, pumped_gpu
from tensorlift._integrations.patches import Patches, setting
from tensorlift._load.reader import TensorReader
from tensorlift._record.recording import Recording
from tensorlift._storage.local.one_version import check_one_version
from tensorlift._storage.placeholders import is_placeholder
from tensorlift._storage.resolve import open_shard


@contextmanager
def recorded(variable: ContextVar[Recording | None], **options: bool) -> Iterator[Recording]:
    with Recording(**options) as recording, setting(variable, recording):
        yield recording


def has_gpu(device_map: dict[str, Any] | None) -> bool:
    return any(map(pumped_gpu, set((device_map or {}).values())))


def are_safetensors(files: Iterable[Any] | None) -> bool:
    """diffusers also passes a state dict where a file may stand."""
    paths = (str(it) if isinstance(it, str | os.PathLike) else "" for it in files or [None])
    return all(path.endswith(".safetensors") for path in paths)


def any_remote(files: Iterable[Any] | None) -> bool:
    return any(map(is_placeholder, files or ()))


def check_files(files: Iterable[Any]) -> None:
    """For a quantiser, which may give any tensor to an extension, and so gets the library's own."""
    check_one_version(shards := [open_shard(str(file)) for file in files])
    for shard in shards:
        if shard.header.checksums and not shard.source.remote:  # Those are checked as they come.
            TensorReader(shard).check_all(open_device("torch", None))


def setting_later(
    original: Callable[..., Any], variable: ContextVar[Recording | None], device: str | None = None
) -> Callable[..., Any]:
    """For a function that sets a parameter. `device` names its argument that says where to."""
    names = list(inspect.signature(original).parameters)

    @functools.wraps(original)
    def set_parameter(*args: Any, **kwargs: Any) -> Any:
        if not (recording := variable.get()):
            return original(*args, **kwargs)
        given = dict(zip(names, args, strict=False)) | kwargs
        name = next((k for k, v in given.items() if isinstance(v, torch.Tensor)), None)
        if name is None:
            recording.complete()
            return original(*args, **kwargs)
        gpu = pumped_gpu(given[device]) if device else None
        recording.set_later(lambda real: original(**given | {name: real}), given.pop(name), gpu)

    return set_parameter


def wrap_class_method(
    owner: type, name: str, wrapper: Callable[..., Any], patches: Patches
) -> None:
    """`wrapper` is called with the original function and its bound arguments."""
    original = vars(owner)[name].__func__
    signature = inspect.signature(original)

    @catchable
    @functools.wraps(original)
    def method(*args: Any, **kwargs: Any) -> Any:
        if not patches.active:
            return original(*args, **kwargs)
        return wrapper(original, signature.bind(*args, **kwargs))

    patches.set(owner, name, classmethod(method))
