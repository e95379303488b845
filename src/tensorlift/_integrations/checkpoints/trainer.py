"""transformers' Trainer, and whatever builds on it. It has no plug-in for storage."""

import functools
import os
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from tensorlift._integrations.checkpoints import parts
from tensorlift._integrations.checkpoints.folder_save import current_save, warn_once
from tensorlift._integrations.checkpoints.run_folder import TRAINER_STATE, last_checkpoint
from tensorlift._integrations.checkpoints.staged import finish_commit
from tensorlift._integrations.checkpoints.training_run import TrainingRun
from tensorlift._integrations.checkpoints.weights import straight_into_the_model
from tensorlift._integrations.patches import Patches, check_version, patchable
from tensorlift._save.outcome import wait_for_saves
from tensorlift._state.api import load_state
from tensorlift._state.random_state import RandomState

_Method = Callable[..., Any]

_OPTIMIZER, _SCHEDULER, _SCALER = "optimizer.pt", "scheduler.pt", "scaler.pt"

_runs: dict[int, TrainingRun] = {}  # By the id of each trainer that is training.


def attach(module: ModuleType, patches: Patches) -> None:
    check_version("transformers", (4, 57), (6,))
    trainer = patchable(module, "Trainer")
    find_last = patchable(module, "get_last_checkpoint", "folder")
    # These are not patched, but a `TrainingRun` relies on them.
    patchable(trainer, "_maybe_log_save_evaluate")
    patchable(trainer, "_get_output_dir", "self", "trial")
    patchable(trainer, "_push_from_checkpoint", "self", "checkpoint_folder")
    patchable(trainer, "_load_best_model")
    ours: dict[str, tuple[_Method, str]] = {
        "train": (_train, "resume_from_checkpoint"),
        "_save_checkpoint": (_save, "model"),
        "_save_optimizer_and_scheduler": (_save_optimizer, "output_dir"),
        "_save_scaler": (_save_scaler, "output_dir"),
        "_save_rng_state": (_save_random_state, "output_dir"),
        "_load_from_checkpoint": (_load_model, "resume_from_checkpoint"),
        "_load_optimizer_and_scheduler": (_load_optimizer, "checkpoint"),
        "_load_scaler": (_load_scaler, "checkpoint"),
        "_load_rng_state": (_load_random_state, "checkpoint"),
    }
    theirs = {name: patchable(trainer, name, "self", first) for name, (_, first) in ours.items()}
    patchable(trainer, "_save_checkpoint", "self", "model", "trial")

    @functools.wraps(find_last)
    def get_last_checkpoint(folder: Any) -> Any:
        if patches.active:
            wait_for_saves(str(Path(folder).absolute()))
            if found := last_checkpoint(Path(folder)):
                return os.path.join(folder, found.name)
        return find_last(folder)

    for name, (method, _) in ours.items():
        patches.set(trainer, name, _instead(theirs[name], method, patches))
    patches.rebind(find_last, get_last_checkpoint)


def _instead(theirs: _Method, ours: _Method, patches: Patches) -> _Method:
    @functools.wraps(theirs)
    def method(trainer: Any, *args: Any, **kwargs: Any) -> Any:
        if patches.active and _is_supported(trainer):
            return ours(theirs, trainer, *args, **kwargs)
        return theirs(trainer, *args, **kwargs)

    return method


def _is_supported(trainer: Any) -> bool:
    cause = parts.unsupported(trainer.accelerator, [trainer.model])
    if trainer.args.fsdp:
        cause = "FSDP"
    if trainer.args.parallel_mode.value == "sagemaker_model_parallel":
        cause = "SageMaker's model parallelism"
    if cause:
        warn_once(f"tensorlift leaves the Trainer to write its own checkpoints: it uses {cause}.")
    return not cause


def _train(
    theirs: _Method, trainer: Any, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any
) -> Any:
    if isinstance(resume_from_checkpoint, str | os.PathLike):
        finish_commit(Path(resume_from_checkpoint), TRAINER_STATE)
    run = _runs[id(trainer)] = TrainingRun(trainer)
    try:
        with run.training():
            return theirs(trainer, resume_from_checkpoint, *args, **kwargs)
    finally:
        _runs.pop(id(trainer), None)


def _save(theirs: _Method, trainer: Any, model: Any, trial: Any) -> None:
    (_runs.get(id(trainer)) or TrainingRun(trainer)).save(theirs, model, trial)


def _save_optimizer(theirs: _Method, trainer: Any, output_dir: str) -> None:
    if (save := current_save.get()) and save.path == Path(output_dir):
        save.add_part(_OPTIMIZER, trainer.optimizer)
        save.add_part(_SCHEDULER, trainer.lr_scheduler)
    else:
        theirs(trainer, output_dir)


def _save_scaler(theirs: _Method, trainer: Any, output_dir: str) -> None:
    if (save := current_save.get()) and save.path == Path(output_dir):
        if scaler := trainer.accelerator.scaler:
            save.add_part(_SCALER, scaler)
    else:
        theirs(trainer, output_dir)


def _save_random_state(theirs: _Method, trainer: Any, output_dir: str) -> None:
    if (save := current_save.get()) and save.path == Path(output_dir):
        save.add_random_state(_random_file(trainer), RandomState())
    else:
        theirs(trainer, output_dir)


def _load_model(theirs: _Method, trainer: Any, *args: Any, **kwargs: Any) -> None:
    with straight_into_the_model():
        theirs(trainer, *args, **kwargs)


def _load_optimizer(theirs: _Method, trainer: Any, checkpoint: str | None) -> None:
    targets = {_OPTIMIZER: trainer.optimizer, _SCHEDULER: trainer.lr_scheduler}
    if checkpoint and any(parts.is_note(Path(checkpoint, name)) for name in targets):
        for name, target in targets.items():
            parts.restore(Path(checkpoint, name), target, trainer.args.device)
    else:
        theirs(trainer, checkpoint)


def _load_scaler(theirs: _Method, trainer: Any, checkpoint: str | None) -> None:
    if not (checkpoint and parts.is_note(Path(checkpoint, _SCALER))):
        theirs(trainer, checkpoint)
    elif scaler := trainer.accelerator.scaler:
        parts.restore(Path(checkpoint, _SCALER), scaler, trainer.args.device)


def _load_random_state(theirs: _Method, trainer: Any, checkpoint: str | None) -> None:
    if checkpoint and parts.is_note(pickle := Path(checkpoint, _random_file(trainer))):
        load_state(parts.state_file(pickle), into=RandomState())
    else:
        theirs(trainer, checkpoint)


def _random_file(trainer: Any) -> str:
    args = trainer.args
    return f"rng_state_{args.process_index}.pth" if args.world_size > 1 else "rng_state.pth"
