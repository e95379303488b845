"""diffusers. It loads each file on the CPU, whatever the device, and then sets tensor by tensor."""

import functools
import inspect
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from contextvars import ContextVar
from types import ModuleType
from typing import Any

from tensorlift._integrations import pretrained
from tensorlift._integrations.handles import IntegratedOpen, catchable, slices_recorded_by
from tensorlift._integrations.moves import attach_moves
from tensorlift._integrations.patches import Patches, check_version, patchable, setting
from tensorlift._move.intercept import ring_copies
from tensorlift._record.recording import Recording
from tensorlift._record.tensor import StoredTensor, real_tensor
from tensorlift._storage.placeholders import is_placeholder

_recording: ContextVar[Recording | None] = ContextVar("recording", default=None)


def attach(modeling: ModuleType, patches: Patches) -> None:
    check_version("diffusers", (0, 35), (1,))
    model_class: Any = patchable(modeling, "ModelMixin")
    loading = sys.modules.get("diffusers.models.model_loading_utils")
    patchable(model_class, "_load_pretrained_model", "model", "state_dict", "resolved_model_file")
    read_file = patchable(loading, "load_state_dict", "checkpoint_file")
    fill = patchable(loading, "load_model_dict_into_meta", "model", "state_dict")
    set_tensor = patchable(
        loading, "set_module_tensor_to_device", "module", "tensor_name", "device"
    )

    @catchable
    @functools.wraps(read_file)
    def load_state_dict(checkpoint_file: Any, *args: Any, **kwargs: Any) -> Any:
        if not ((recording := _recording.get()) and pretrained.are_safetensors([checkpoint_file])):
            if is_placeholder(checkpoint_file):  # diffusers may read bytes, and hides any error.
                return IntegratedOpen(checkpoint_file, "pt").get_tensors()
            return read_file(checkpoint_file, *args, **kwargs)
        recording.open(files := [str(checkpoint_file)])
        return dict(recording.tensors(files))

    @catchable
    @functools.wraps(fill)
    def load_model_dict_into_meta(*args: Any, **kwargs: Any) -> Any:
        from_memory = patches.active and not _recording.get()
        return (ring_copies()(fill) if from_memory else fill)(*args, **kwargs)

    pretrained.wrap_class_method(model_class, "from_pretrained", _from_pretrained, patches)
    pretrained.wrap_class_method(model_class, "_load_pretrained_model", _load_files, patches)
    patches.rebind(read_file, load_state_dict)
    patches.rebind(fill, load_model_dict_into_meta)
    later = pretrained.setting_later(set_tensor, _recording, "device")
    patches.set(loading, "set_module_tensor_to_device", later)
    attach_moves(model_class, patches)


def _from_pretrained(original: Callable[..., Any], call: inspect.BoundArguments) -> Any:
    """A lone file is read before the device map is worked out. A packed one must stay unread."""
    options = call.kwargs
    in_archive = options.get("dduf_entries")
    if in_archive or not (options.get("device_map") is not None or options.get("parallel_config")):
        with setting(_recording, None):
            return original(*call.args, **options)
    with _recorded(options, options.get("parallel_config")):
        return original(*call.args, **options)


def _recorded(options: dict[str, Any], parallel: object) -> AbstractContextManager[Recording]:
    mapping = not options.get("disable_mmap")
    return pretrained.recorded(_recording, sharded=bool(parallel), mapping=mapping)


def _load_files(original: Callable[..., Any], call: inspect.BoundArguments) -> Any:
    given, outer = call.arguments, _recording.get()
    ours = _goes_from_files_to_gpu(given)
    if not ours or given.get("hf_quantizer"):
        if ours:
            pretrained.check_files(given["resolved_model_file"])
        state = given["state_dict"] or {}
        state.update({k: real_tensor(v) for k, v in state.items() if isinstance(v, StoredTensor)})
        with setting(_recording, None):
            return original(*call.args, **call.kwargs)

    files = list(map(str, given["resolved_model_file"]))
    if given.get("is_parallel_loading_enabled"):  # Its threads would only take turns at the link.
        given["is_parallel_loading_enabled"] = False
    # There is no outer one where the program took `from_pretrained` before `enable`.
    with nullcontext(outer) if outer else _recorded(given, given.get("tp_config")) as recording:
        recording.open(files)
        if given["state_dict"] and not outer:
            given["state_dict"] = dict(recording.tensors(files))
            given["model"]._fix_state_dict_keys_on_load(given["state_dict"])
        with setting(slices_recorded_by, recording):
            result = original(*call.args, **call.kwargs)
        recording.complete()
        given["state_dict"] = None  # Or its tensors would count as kept.
        return result


def _goes_from_files_to_gpu(given: dict[str, Any]) -> bool:
    to_gpu = given.get("tp_shard_specs") is not None or pretrained.has_gpu(given.get("device_map"))
    in_archive = given.get("dduf_entries")
    return to_gpu and not in_archive and pretrained.are_safetensors(given["resolved_model_file"])
