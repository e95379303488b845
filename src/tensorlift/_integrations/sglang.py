"""The SGLang plugin, which `TENSORLIFT_SGLANG=1` switches on.

As in vLLM, each layer copies its own rank's part of a mapped CPU tensor into a parameter, and those
copies take the ring. SGLang's load formats are a closed set, so this is a hook and not a format.
"""

import importlib
import os
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from tensorlift._integrations.patches import UnrecognisedError, check_version, seam
from tensorlift._move.intercept import ring_copies

_LOADER = "sglang.srt.model_loader.loader"


def register() -> None:
    """The plugin's entry point. SGLang calls every installed plugin, in each of its processes."""
    if os.environ.get("TENSORLIFT_SGLANG") != "1":
        return
    try:
        hooks = importlib.import_module("sglang.srt.plugins.hook_registry")
        check_version("sglang", (1,), (2,))
        add_hook = seam(seam(hooks, "HookRegistry"), "register", "target", "hook", "hook_type")
        default = seam(importlib.import_module(_LOADER), "DefaultModelLoader")
        seam(default, "load_weights_only", "model", "weights")
        utilities = importlib.import_module("sglang.srt.model_loader.utils")
        can_wait = seam(utilities, "should_async_load", "weight")
    except (UnrecognisedError, ImportError) as error:
        warnings.warn(f"tensorlift leaves SGLang alone: {error}.", RuntimeWarning, stacklevel=2)
        return

    def load(original: Any, model: Any, weights: Any, *args: Any, **kwargs: Any) -> Any:
        # A quantiser may give a tensor to an extension at once, which would not wait.
        with ring_copies(deferred=not _is_quantised(model)) as wait:
            return original(model, _paced(weights, can_wait, wait), *args, **kwargs)

    add_hook(f"{_LOADER}.DefaultModelLoader.load_weights_only", load, hooks.HookType.AROUND)


def _is_quantised(model: Any) -> bool:
    """Asks the layers, because not every model keeps its `quant_config`."""
    methods = (getattr(module, "quant_method", None) for module in model.modules())
    return any(it is not None and not type(it).__name__.startswith("Unquantized") for it in methods)


def _paced(
    weights: Iterable[tuple[str, Any]], can_wait: Callable[[Any], bool], wait: Callable[[], None]
) -> Iterator[tuple[str, Any]]:
    """The Run:ai streamer overwrites a tensor's memory once it is asked for the next one."""
    for name, tensor in weights:
        yield name, tensor
        if not can_wait(tensor):
            wait()
