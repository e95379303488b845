"""transformers: `from_pretrained` and `to`. Its saves go through the patch of safetensors."""

import dataclasses
import functools
import inspect
import sys
from collections.abc import Callable
from contextvars import ContextVar
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch.utils._pytree import tree_map_only

from tensorlift._integrations import pretrained
from tensorlift._integrations.handles import (
    IntegratedOpen,
    IntegratedSlice,
    catchable,
    pumped_gpu,
    slices_recorded_by,
)
from tensorlift._integrations.moves import attach_moves
from tensorlift._integrations.patches import Patches, check_version, patchable, setting
from tensorlift._move.intercept import ring_copies
from tensorlift._record.recording import Recording
from tensorlift._record.tensor import StoredTensor
from tensorlift._storage.mirror import download_in_place
from tensorlift._storage.tree import Shard

_LOAD = "convert_and_load_state_dict_in_model"

_recording: ContextVar[Recording | None] = ContextVar("recording", default=None)
_load: ContextVar["_Load | None"] = ContextVar("load", default=None)
_unmapped = ContextVar("unmapped", default=False)


class _Load(NamedTuple):
    shards: list[Shard]  # They are recorded only once a tensor goes to a GPU, or is remote.
    gpu_of: Callable[[object], Any]


class _Open(IntegratedOpen):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs | ({"backend": "pread"} if _unmapped.get() else {}))


def attach(modeling: ModuleType, patches: Patches) -> None:
    check_version("transformers", (4, 57), (6,))
    patchable(modeling, "safe_open")
    patchable(modeling, "safe_save_file")
    model_class: Any = patchable(modeling, "PreTrainedModel")
    if sys.modules["transformers"].__version__.startswith("4."):
        _attach_to_version_4(modeling, patches)
    else:
        _attach_to_version_5(modeling, patches)
        _attach_to_unmapped_loading(modeling, patches)
    attach_moves(model_class, patches)


def _attach_to_version_5(modeling: ModuleType, patches: Patches) -> None:
    """It sends each slice to a device, converts some of them into one, and sets the parameter."""
    core: Any = sys.modules.get("transformers.core_model_loading")
    spawn = patchable(core, "spawn_materialize", "thread_pool", "tensor", "device", "dtype")
    collect = patchable(patchable(core, "WeightTransform"), "materialize_tensors", "self")
    set_parameter = patchable(core, "set_param_for_module", "model")
    load = patchable(modeling, _LOAD, "model", "state_dict")
    offload = patchable(modeling, "accelerate_disk_offload")

    patches.set(modeling, "accelerate_disk_offload", _downloading_first(offload))
    patches.set(modeling, "safe_open", _Open)
    patches.set(modeling, _LOAD, _recorded(load))
    patches.set(core, "spawn_materialize", _spawning_stored_tensors(spawn))
    patches.set(core.WeightTransform, "materialize_tensors", _real_for_others(collect, core))
    patches.set(core, "set_param_for_module", pretrained.setting_later(set_parameter, _recording))


def _downloading_first(offload: Callable[..., Any]) -> Callable[..., Any]:
    signature = inspect.signature(offload)

    @functools.wraps(offload)
    def accelerate_disk_offload(*args: Any, **kwargs: Any) -> Any:
        _download(signature.bind(*args, **kwargs).arguments.get("checkpoint_files"))
        return offload(*args, **kwargs)

    return accelerate_disk_offload


def _download(files: list[str] | None) -> None:
    """A weight that is offloaded to the disk is read from its file in every forward pass."""
    for file in files or ():
        catchable(download_in_place)(file)


def _recorded(load: Callable[..., Any]) -> Callable[..., Any]:
    @catchable
    @functools.wraps(load)
    def loading(model: Any, state_dict: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        slices = (it for it in state_dict.values() if isinstance(it, IntegratedSlice))
        shards = list(dict.fromkeys(it.shard for it in slices))
        sharded = torch.distributed.is_available() and torch.distributed.is_initialized()
        with (
            pretrained.recorded(_recording, sharded=sharded),
            setting(_load, _Load(shards, functools.cache(pumped_gpu))),
        ):
            return load(model, state_dict, *args, **kwargs)

    return loading


def _spawning_stored_tensors(spawn: Callable[..., Any]) -> Callable[..., Any]:
    """This is where a slice first meets its device. Local ones for the CPU stay mapped."""

    @functools.wraps(spawn)
    def spawn_materialize(
        thread_pool: Any, tensor: Any, device: Any = None, *args: Any, **kwargs: Any
    ) -> Any:
        load = _load.get()
        gpu = load.gpu_of(device) if load else pumped_gpu(device)
        if not (gpu or (isinstance(tensor, IntegratedSlice) and tensor.shard.source.remote)):
            return spawn(thread_pool, tensor, device, *args, **kwargs)
        # Without a pool, the original returns its job for whoever needs the result to call.
        if load and isinstance(tensor, IntegratedSlice) and (recording := _recording.get()):
            if not recording.has_files:
                recording.add(load.shards, across_files=True)
            if gpu:
                recording.copier.prepare(gpu)
            return spawn(None, tensor.recorded(recording, gpu), device, *args, **kwargs)
        if not isinstance(tensor, torch.Tensor):
            return spawn(thread_pool, tensor, device, *args, **kwargs)
        job = catchable(ring_copies()(spawn(None, tensor, device, *args, **kwargs)))
        return thread_pool.submit(job) if thread_pool else job

    return spawn_materialize


def _real_for_others(collect: Callable[..., Any], core: ModuleType) -> Callable[..., Any]:
    """A quantiser's operations may call extensions, and look at parameters that were set before."""

    @functools.wraps(collect)
    def materialize_tensors(self: Any) -> Any:
        tensors, recording = collect(self), _recording.get()
        operations = [*getattr(self, "operations", ()), self.quantization_operation]
        if recording and any(it and type(it).__module__ != core.__name__ for it in operations):
            tensors = tree_map_only(StoredTensor, recording.start_reading, tensors)
            recording.copier.fetch_on()
            recording.complete()
        return tensors

    return materialize_tensors


def _attach_to_unmapped_loading(modeling: ModuleType, patches: Patches) -> None:
    """`disable_mmap`, which a Hub mount implies, would read each file whole and then copy it.

    Plain reads keep the same promise, so such a load takes the usual way with those.
    """
    original = getattr(modeling.PreTrainedModel, "_load_pretrained_model", None)
    is_mounted = getattr(modeling, "_is_on_hf_mount", None)
    if not (original and is_mounted):  # Older versions always map.
        return
    signature = inspect.signature(original)

    @functools.wraps(original)
    def load(*args: Any, **kwargs: Any) -> Any:
        call = signature.bind(*args, **kwargs)
        files: Any = call.arguments.get("checkpoint_files")
        config: Any = call.arguments.get("load_config")
        ours = files and str(files[0]).endswith(".safetensors") and hasattr(config, "disable_mmap")
        if not (patches.active and ours and (config.disable_mmap or any(map(is_mounted, files)))):
            return original(*args, **kwargs)
        call.arguments["load_config"] = dataclasses.replace(config, disable_mmap=False)
        with setting(_unmapped, True):
            return original(*call.args, **call.kwargs)

    patches.set(modeling.PreTrainedModel, "_load_pretrained_model", staticmethod(load))
    patches.set(modeling, "_is_on_hf_mount", lambda path: not _unmapped.get() and is_mounted(path))


def _attach_to_version_4(modeling: ModuleType, patches: Patches) -> None:
    """It goes through each file's slices, and casts, moves and sets one after the other."""
    name = "_load_state_dict_into_meta_model"
    load_file = patchable(modeling, name, "model", "state_dict")
    set_parameter = patchable(
        modeling, "_load_parameter_into_model", "model", "param_name", "tensor"
    )
    patchable(modeling.PreTrainedModel, "_load_pretrained_model", "model", "state_dict")

    def load_files(original: Callable[..., Any], call: inspect.BoundArguments) -> Any:
        given = call.arguments
        files: Any = given.get("checkpoint_files")
        if "disk" in (given.get("device_map") or {}).values():
            _download(files)
        ours = pretrained.has_gpu(given.get("device_map")) or pretrained.any_remote(files)
        if not (ours and pretrained.are_safetensors(files)) or given.get("device_mesh"):
            return original(*call.args, **call.kwargs)
        if given.get("hf_quantizer"):
            pretrained.check_files(files)
            return original(*call.args, **call.kwargs)
        with pretrained.recorded(_recording, mapping=True) as recording:
            recording.open(map(str, files))
            return original(*call.args, **call.kwargs)

    @catchable
    @functools.wraps(load_file)
    def load_one(*args: Any, **kwargs: Any) -> Any:
        if not (recording := _recording.get()):
            return ring_copies()(load_file)(*args, **kwargs)
        with setting(slices_recorded_by, recording):
            result = load_file(*args, **kwargs)
        recording.complete()
        return result

    pretrained.wrap_class_method(
        modeling.PreTrainedModel, "_load_pretrained_model", load_files, patches
    )
    patches.set(modeling, name, load_one)
    later = pretrained.setting_later(set_parameter, _recording)
    patches.set(modeling, "_load_parameter_into_model", later)
