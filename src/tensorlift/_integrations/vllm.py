"""vLLM's `--load-format tensorlift`.

vLLM yields mapped CPU tensors, and each layer copies its own rank's part of one into a parameter.
Those copies take the ring. So no rank moves more than its part, no GPU memory is taken for whole
tensors, and the choice of files, names and experts stays vLLM's.
"""

import copy
import importlib
import warnings
from typing import Any

from tensorlift._integrations.patches import UnrecognisedError, check_version, seam
from tensorlift._move.intercept import ring_copies

FORMAT = "tensorlift"


def register() -> None:
    """The plugin's entry point, which vLLM calls in each of its processes."""
    try:
        loaders = importlib.import_module("vllm.model_executor.model_loader")
        check_version("vllm", (0, 11), (1,))
        register_loader = seam(loaders, "register_model_loader", "load_format")
        default = seam(loaders, "DefaultModelLoader")
        seam(default, "__init__", "self", "load_config")
        seam(default, "load_weights", "self", "model", "model_config")
    except (UnrecognisedError, ImportError) as error:
        message = f"tensorlift leaves vLLM alone, and adds no load format: {error}."
        warnings.warn(message, RuntimeWarning, stacklevel=2)
    else:
        register_loader(FORMAT)(_loader_class(default))


def _loader_class(default: Any) -> type:
    class TensorliftLoader(default):  # type: ignore[misc]
        def __init__(self, load_config: Any) -> None:
            # The inherited search for files refuses a format that it does not know.
            known = copy.copy(load_config)
            known.load_format = "auto"
            super().__init__(known)

        def load_weights(self, model: Any, model_config: Any) -> None:
            # A quantiser may give a tensor to an extension at once, which would not wait.
            with ring_copies(deferred=model_config.quantization is None):
                super().load_weights(model, model_config)

    return TensorliftLoader
