"""Whether anything may use a checkpoint's folder as soon as the Trainer's save returns."""

from collections.abc import Callable
from typing import Any

from tensorlift._integrations.checkpoints.folder_save import callers, module_of

_LOOP = "_maybe_log_save_evaluate"

# transformers' loggers, with the setting under which their `on_save` uploads the folder.
_UPLOADS: dict[str, Callable[[Any], object]] = {
    "ClearMLCallback": lambda it: it._log_model,
    "DVCLiveCallback": lambda it: it._log_model == "all",
    "FlyteCallback": lambda it: it.sync_checkpoints,
    "MLflowCallback": lambda it: it._log_artifacts,
    "NeptuneCallback": lambda it: it._should_upload_checkpoint,
    "SwanLabCallback": lambda it: False,
    "TrackioCallback": lambda it: False,
    "TrainerCallback": lambda it: False,
    "WandbCallback": lambda it: it._log_model == "checkpoint",
}


def saving_methods() -> list[tuple[str, str]]:
    """The name and module of each method that has led to this save, overrides included."""
    methods = []
    for frame in callers():
        name, module = frame.f_code.co_name, module_of(frame)
        if name in ("_save_checkpoint", _LOOP):
            methods.append((name, module))
        elif not module.startswith("tensorlift."):
            break
    return methods


def is_scheduled(methods: list[tuple[str, str]]) -> bool:
    """Whether the training loop saves: on every rank, and with `on_save` to follow.

    Any other caller, such as a handler of SIGTERM, expects a complete folder.
    """
    return any(name == _LOOP for name, _ in methods)


def may_be_read(trainer: Any, methods: list[tuple[str, str]]) -> bool:
    # TRL's overrides find the folder through `_get_output_dir`, which waits for it.
    if not all(module.startswith(("transformers.", "trl.trainer.")) for _, module in methods):
        return True
    if trainer.args.push_to_hub and trainer.args.hub_strategy != "end":
        return True
    return any(map(_may_read, trainer.callback_handler.callbacks))


def _may_read(callback: Any) -> bool:
    on_save = callback.on_save
    if not str(getattr(on_save, "__module__", "")).startswith("transformers."):
        return True
    try:
        return bool(_UPLOADS[on_save.__qualname__.partition(".")[0]](callback))
    except (KeyError, AttributeError):  # A logger, or a version of one, that we do not know.
        return True
