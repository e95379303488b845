"""diffusers. It maps each file on the CPU, whatever the device, and then moves tensor by tensor."""

import functools
import inspect
import sys
from collections.abc import Callable
from contextlib import nullcontext
from types import ModuleType
from typing import Any

from tensorlift._integrations.handles import catchable
from tensorlift._integrations.moves import attach_moves
from tensorlift._integrations.patches import Patches, UnrecognisedError, check_version, seam
from tensorlift._move.intercept import ring_copies


def attach(modeling: ModuleType, patches: Patches) -> None:
    check_version("diffusers", (0, 35), (1,))
    model_class: Any = seam(modeling, "ModelMixin")
    loading = sys.modules.get("diffusers.models.model_loading_utils")
    original = seam(loading, "load_model_dict_into_meta", "model", "state_dict")
    signature = inspect.signature(original)
    if "hf_quantizer" not in signature.parameters:
        raise UnrecognisedError("its load_model_dict_into_meta takes no hf_quantizer")

    @catchable
    @functools.wraps(original)
    def load_model_dict_into_meta(*args: Any, **kwargs: Any) -> Any:
        if not patches.active:
            return original(*args, **kwargs)
        # A quantiser may give a tensor to an extension at once, which would not wait for its copy.
        quantizer = signature.bind(*args, **kwargs).arguments.get("hf_quantizer")
        with ring_copies(deferred=quantizer is None):
            return original(*args, **kwargs)

    patches.rebind(original, load_model_dict_into_meta)
    if sharded := getattr(loading, "_load_shard_file_tp", None):  # Older versions have none.
        patches.rebind(sharded, _through_the_ring(sharded, patches))
    attach_moves(model_class, patches)


def _through_the_ring(original: Callable[..., Any], patches: Patches) -> Callable[..., Any]:
    """A tensor-parallel load cuts each rank's part from the mapping, and moves that itself."""

    @catchable
    @functools.wraps(original)
    def load(*args: Any, **kwargs: Any) -> Any:
        with ring_copies(deferred=True) if patches.active else nullcontext():
            return original(*args, **kwargs)

    return load
