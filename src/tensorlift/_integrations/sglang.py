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

from tensorlift._format.names import SUFFIX
from tensorlift._integrations import servers, updates
from tensorlift._integrations.buckets import Buckets
from tensorlift._integrations.patches import UnrecognisedError, check_version, patchable, setting
from tensorlift._record.recording import Recording

_LOADER = "sglang.srt.model_loader.loader"
_ARGUMENTS = "sglang.srt.arg_groups"
_ITERATORS = ("safetensors_weights_iterator", "buffered_multi_thread_safetensors_weights_iterator")

_log = logging.getLogger("sglang.tensorlift")
_recording: ContextVar[Recording | None] = ContextVar("recording", default=None)
_source: ContextVar[Any] = ContextVar("source", default=None)  # SGLang's, as it gets an iterator.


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
        patchable(loader, "_get_weights_iterator", "self", "source")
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
    for name in _ITERATORS:
        add_hook(f"{_LOADER}.{name}", _iterate, hooks.HookType.AROUND)
    for name, hook in (
        ("load_weights_only", _load),
        ("_get_weights_iterator", _note_source),
        ("_prepare_weights", _find_files),
    ):
        add_hook(f"{_LOADER}.DefaultModelLoader.{name}", hook, hooks.HookType.AROUND)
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


def _note_source(original: Any, loader: Any, source: Any, *args: Any, **kwargs: Any) -> Any:
    with setting(_source, source):
        return original(loader, source, *args, **kwargs)


def _find_files(
    original: Any, loader: Any, model_name_or_path: str, *args: Any, **more: Any
) -> Any:
    if str(model_name_or_path).endswith(SUFFIX) and os.path.isfile(model_name_or_path):
        return os.path.dirname(model_name_or_path), [model_name_or_path], True  # Such as a delta.
    return original(loader, _buckets().for_loading(model_name_or_path), *args, **more)


def _load(original: Any, model: Any, weights: Any, *args: Any, **kwargs: Any) -> Any:
    """The first load, and each update from the disk."""

    def load(weights: Any) -> Any:
        return original(model, weights, *args, **kwargs)

    starting = servers.is_starting(model)
    with (
        servers.new_recording() as recording,
        setting(_recording, recording),
        servers.filling(model, recording, _log),
    ):
        if starting:  # Some models derive weights only once, and SGLang refuses to update them.
            return load(weights)
        return updates.load_in_place(model, recording, _log, load, weights)


def _iterate(original: Any, files: list[str], *args: Any, **kwargs: Any) -> Iterator[Any]:
    default = functools.partial(original, files, *args, **kwargs)
    return _stored_tensors(default, files, _source.get(), kwargs.get("drop_cache_after_load"))


def _stored_tensors(default: Any, files: list[str], source: Any, drop_cache: Any) -> Iterator[Any]:
    """It starts only once a model asks for its first tensor, which is inside `_load`."""
    if not (recording := _recording.get()):
        yield from default()
        return
    recording.open(files)
    if source and (step := updates.step_of(recording.shards(files), source.model_or_path)):
        config = getattr(source.model_config, "hf_config", None)
        yield from updates.weights_of(step, recording, config)
        return
    for file in files:
        yield from recording.tensors([file])
        if drop_cache:
            utilities = importlib.import_module("sglang.srt.model_loader.weight_utils")
            utilities._drop_file_cache_after_load(file)
