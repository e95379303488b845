"""transformers: `from_pretrained` and `to`. Its saves go through the patch of safetensors."""

import dataclasses
import functools
import inspect
import sys
from collections.abc import Callable
from contextvars import ContextVar
from types import ModuleType
from typing import Any

from tensorlift._frameworks import is_instance, open_device
from tensorlift._integrations.handles import IntegratedOpen, IntegratedSlice, catchable, pumped_gpu
from tensorlift._integrations.moves import attach_moves
from tensorlift._integrations.patches import Patches, check_version, seam
from tensorlift._load.direct import direct_route
from tensorlift._move.intercept import ring_copies
from tensorlift._pump import IO, DirectRoute

_LOAD = "convert_and_load_state_dict_in_model"

_direct: ContextVar[DirectRoute | None] = ContextVar("direct", default=None)
_unmapped = ContextVar("unmapped", default=False)


class _Open(IntegratedOpen):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs | ({"backend": "pread"} if _unmapped.get() else {}))


def attach(modeling: ModuleType, patches: Patches) -> None:
    check_version("transformers", (4, 57), (6,))
    seam(modeling, "safe_open")
    seam(modeling, "safe_save_file")
    model_class: Any = seam(modeling, "PreTrainedModel")
    if sys.modules["transformers"].__version__.startswith("4."):
        _attach_to_serial_loading(modeling, patches)
    else:
        _attach_to_threaded_loading(modeling, patches)
        _attach_to_unmapped_loading(modeling, patches)
    attach_moves(model_class, patches)


def _attach_to_threaded_loading(modeling: ModuleType, patches: Patches) -> None:
    """Version 5 opens every file on the CPU. This is where a slice first meets its device."""
    core = sys.modules.get("transformers.core_model_loading")
    original = seam(core, "spawn_materialize", "thread_pool", "tensor", "device", "dtype")

    @functools.wraps(original)
    def spawn_materialize(
        thread_pool: Any,
        tensor: Any,
        device: Any = None,
        dtype: Any = None,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        if isinstance(tensor, IntegratedSlice):
            tensor = tensor.bound_for(device, dtype, _direct.get())
        elif is_instance(tensor, "torch", "Tensor") and pumped_gpu(device):
            # From a state dict or a pickle. Without a pool, the original returns its job.
            job = original(None, tensor, device, dtype, *args, **kwargs)
            if not callable(job):
                return job
            job = catchable(ring_copies(deferred=False)(job))
            return thread_pool.submit(job) if thread_pool else job
        return original(thread_pool, tensor, device, dtype, *args, **kwargs)

    patches.set(core, "spawn_materialize", spawn_materialize)
    patches.set(modeling, "safe_open", _Open)
    if load := getattr(modeling, _LOAD, None):
        patches.set(modeling, _LOAD, _sharing_direct_route(load))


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
        token = _unmapped.set(True)
        try:
            return original(*call.args, **call.kwargs)
        finally:
            _unmapped.reset(token)

    patches.set(modeling.PreTrainedModel, "_load_pretrained_model", staticmethod(load))
    patches.set(modeling, "_is_on_hf_mount", lambda path: not _unmapped.get() and is_mounted(path))


def _sharing_direct_route(load: Callable[..., Any]) -> Callable[..., Any]:
    """The choice is made before transformers starts its threads, which only copy for this load."""

    @functools.wraps(load)
    def loading(*args: Any, **kwargs: Any) -> Any:
        values = (*args, *kwargs.values())
        slices = (it for given in values if type(given) is dict for it in given.values())
        nbytes = sum(it.nbytes for it in slices if isinstance(it, IntegratedSlice))
        # No slice knows its GPU yet, and any of torch's devices can tell whether NCCL is in use.
        with direct_route(IO(), [open_device("torch", "cpu")], nbytes) as direct:
            token = _direct.set(direct)
            try:
                return load(*args, **kwargs)
            finally:
                _direct.reset(token)

    return loading


def _attach_to_serial_loading(modeling: ModuleType, patches: Patches) -> None:
    """With several devices, 4.57 opens files on the CPU and moves each tensor itself."""
    name = "_load_state_dict_into_meta_model"
    original = seam(modeling, name, "model", "state_dict")
    patches.set(modeling, name, catchable(ring_copies(deferred=False)(original)))
