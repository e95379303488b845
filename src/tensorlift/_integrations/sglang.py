"""The SGLang plugin, on with `TENSORLIFT_SGLANG=1`: its default loader, on stored tensors.

SGLang's load formats are a closed set, so this is a hook and not a format.
"""

import functools
import importlib
import logging
import os
import sys
import warnings
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

from tensorlift._integrations import servers
from tensorlift._integrations.buckets import Buckets
from tensorlift._integrations.patches import UnrecognisedError, check_version, patchable, setting
from tensorlift._record.recording import Recording

_LOADER = "sglang.srt.model_loader.loader"
_ARGUMENTS = "sglang.srt.arg_groups"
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
        add_hook = patchable(
            patchable(hooks, "HookRegistry"), "register", "target", "hook", "hook_type"
        )
        module = importlib.import_module(_LOADER)
        loader = patchable(module, "DefaultModelLoader")
        patchable(loader, "load_weights_only", "model", "weights")
        patchable(loader, "_prepare_weights", "self", "model_name_or_path")
        steps = importlib.import_module(f"{_ARGUMENTS}.resolution_hooks")
        around_step = patchable(steps, "register_resolution_hook", "name")(
            "handle_model_source_paths"
        )
        patchable(importlib.import_module(f"{_ARGUMENTS}.overrides"), "declare_resolution")
        patchable(importlib.import_module(f"{_ARGUMENTS}.model_override_base"), "resolving_view")
        for name in _ITERATORS:
            patchable(module, name, "hf_weights_files")
    except (UnrecognisedError, ImportError, ValueError) as error:
        warnings.warn(f"tensorlift leaves SGLang alone: {error}.", RuntimeWarning, stacklevel=2)
        return
    add_hook(f"{_LOADER}.DefaultModelLoader.load_weights_only", _load, hooks.HookType.AROUND)
    for name in _ITERATORS:
        add_hook(f"{_LOADER}.{name}", _iterate, hooks.HookType.AROUND)
    add_hook(f"{_LOADER}.DefaultModelLoader._prepare_weights", _find_files, hooks.HookType.AROUND)
    around_step(_use_mirrors)


@functools.cache
def _buckets() -> Buckets:
    return Buckets(importlib.import_module("sglang.srt.environ").envs.SGLANG_CACHE_DIR.get())


def _use_mirrors(server_args: Any, previous: Any) -> None:
    """SGLang would give a bucket to Run:ai's loader, so it sees only local folders."""
    given = sys.modules[f"{_ARGUMENTS}.model_override_base"].resolving_view(server_args)
    if given.load_format in ("auto", "safetensors"):
        local, fields = functools.cache(_buckets().for_launch), {}
        for field in ("model_path", "tokenizer_path", "speculative_draft_model_path"):
            if (location := getattr(given, field)) and local(location) != location:
                fields[field] = local(location)
        if "model_path" in fields:
            fields["served_model_name"] = given.served_model_name or given.model_path
        if fields:
            declare = sys.modules[f"{_ARGUMENTS}.overrides"].declare_resolution
            declare(server_args, "tensorlift", **fields)
    previous(server_args)


def _find_files(
    original: Any, loader: Any, model_name_or_path: str, *args: Any, **more: Any
) -> Any:
    return original(loader, _buckets().for_loading(model_name_or_path), *args, **more)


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
