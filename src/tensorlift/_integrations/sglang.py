"""The SGLang plugin, on with `TENSORLIFT_SGLANG=1`: its default loader, on stored tensors.

SGLang's load formats are a closed set, so this is a hook and not a format.
"""

import importlib
import logging
import os
import warnings
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

from tensorlift._integrations import servers
from tensorlift._integrations.patches import UnrecognisedError, check_version, seam, setting
from tensorlift._record.recording import Recording

_LOADER = "sglang.srt.model_loader.loader"
_ITERATORS = ("safetensors_weights_iterator", "buffered_multi_thread_safetensors_weights_iterator")

_log = logging.getLogger("sglang.tensorlift")
_recording: ContextVar[Recording | None] = ContextVar("recording", default=None)


def register() -> None:
    """The plugin's entry point. SGLang calls every installed plugin, in each of its processes."""
    if os.environ.get("TENSORLIFT_SGLANG") != "1":
        return
    try:
        hooks = importlib.import_module("sglang.srt.plugins.hook_registry")
        check_version("sglang", (1,), (2,))
        add_hook = seam(seam(hooks, "HookRegistry"), "register", "target", "hook", "hook_type")
        module = importlib.import_module(_LOADER)
        seam(seam(module, "DefaultModelLoader"), "load_weights_only", "model", "weights")
        for name in _ITERATORS:
            seam(module, name, "hf_weights_files")
    except (UnrecognisedError, ImportError) as error:
        warnings.warn(f"tensorlift leaves SGLang alone: {error}.", RuntimeWarning, stacklevel=2)
        return
    add_hook(f"{_LOADER}.DefaultModelLoader.load_weights_only", _load, hooks.HookType.AROUND)
    for name in _ITERATORS:
        add_hook(f"{_LOADER}.{name}", _iterate, hooks.HookType.AROUND)


def _load(original: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
    """The first load, and each update from the disk."""
    with (
        servers.new_recording() as recording,
        setting(_recording, recording),
        servers.filling(model, recording, _log),
    ):
        return original(model, *args, **kwargs)


def _iterate(original: Any, files: list[str], *args: Any, **kwargs: Any) -> Iterator[Any]:
    """It starts only once a model asks for its first tensor, which is inside `_load`."""
    if not (recording := _recording.get()):
        yield from original(files, *args, **kwargs)
        return
    recording.open(files)
    for file in files:
        yield from recording.tensors([file])
        if kwargs.get("drop_cache_after_load"):
            utilities = importlib.import_module("sglang.srt.model_loader.weight_utils")
            utilities._drop_file_cache_after_load(file)
