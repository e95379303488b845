"""accelerate's `save_state` and `load_state`. Its own code still saves models and runs hooks."""

import functools
import inspect
import os
import re
import sys
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from types import ModuleType
from typing import Any

from tensorlift._integrations.checkpoints import parts
from tensorlift._integrations.checkpoints.folder_save import FolderSave, current_save, warn_once
from tensorlift._integrations.checkpoints.ranks import PATIENCE_SECONDS
from tensorlift._integrations.checkpoints.staged import finish_commit, remove_folder
from tensorlift._integrations.checkpoints.weights import straight_into_the_model
from tensorlift._integrations.patches import Patches, check_version, patchable
from tensorlift._os.signals import deferring_signals
from tensorlift._state.api import load_state
from tensorlift._state.random_state import RandomState

_Function = Callable[..., Any]

_LAST = "random_states_0.pkl"
# The first rank always comes, but it often evaluates or logs before it saves.
_OFFER_SECONDS = 6 * PATIENCE_SECONDS


def attach(module: ModuleType, patches: Patches) -> None:
    check_version("accelerate", (1,), (2,))
    accelerator = patchable(module, "Accelerator")
    held = "optimizers schedulers dataloaders process_index"
    replacements = []

    def check(owner: Any, name: str, ours: _Function, parameters: str) -> None:
        theirs = patchable(owner, name, *parameters.split())
        replacements.append((owner, name, _instead(theirs, ours, patches)))

    check(accelerator, "save_state", _save, "self output_dir")
    check(accelerator, "load_state", _load, "self input_dir")
    check(module, "save_accelerator_state", _save_parts, f"output_dir model_states {held}")
    check(module, "load_accelerator_state", _load_parts, f"input_dir models {held} scaler")
    check(module, "save_custom_state", _save_custom, "obj path index")
    check(module, "load_custom_state", _load_custom, "obj path index")
    for replacement in replacements:
        patches.set(*replacement)


def _instead(theirs: _Function, ours: _Function, patches: Patches) -> _Function:
    @functools.wraps(theirs)
    def call(*args: Any, **kwargs: Any) -> Any:
        return ours(theirs, *args, **kwargs) if patches.active else theirs(*args, **kwargs)

    return call


def _save(
    theirs: _Function, accelerator: Any, output_dir: Any = None, *args: Any, **kwargs: Any
) -> Any:
    project = accelerator.project_configuration
    numbered, each_node = project.automatic_checkpoint_naming, project.save_on_each_node
    if cause := parts.unsupported(accelerator, accelerator._models):
        warn_once(f"tensorlift leaves accelerate to write its own checkpoints: it uses {cause}.")
    if cause or (output_dir is None and not numbered):
        return theirs(accelerator, output_dir, *args, **kwargs)
    final, old = _next_numbered(accelerator) if numbered else (Path(output_dir), [])
    writes = accelerator.is_local_main_process if each_node else accelerator.is_main_process
    random_file = _random_file(accelerator.process_index)

    def add_random_state() -> None:
        save.add_random_state(random_file, {"step": accelerator.step, "random": RandomState()})

    def remove_old() -> None:
        for folder in filter(Path.exists, old):
            remove_folder(folder)

    with deferring_signals(ctrl_c=False), ExitStack() as undoing:
        save = FolderSave(final.resolve(), _LAST, writes=writes, each_node=each_node)
        undoing.callback(save.close)
        undoing.callback(setattr, project, "automatic_checkpoint_naming", numbered)
        project.automatic_checkpoint_naming = False  # Or it would remove old checkpoints first.
        # The ranks meet first, since the writer's hooks may take any time.
        if not writes:
            add_random_state()
        save.meet(None if numbered else _OFFER_SECONDS)
        save.fill(theirs, accelerator, str(save.path), *args, **kwargs)
        (save.path / random_file).unlink(missing_ok=True)
        if writes:
            add_random_state()
        save.commit(remove_old)
    return final


def _next_numbered(accelerator: Any) -> tuple[Path, list[Path]]:
    """The folder to save, and those to remove afterwards."""
    limit, existing = accelerator.project_configuration.total_limit, _numbered(accelerator)
    final = Path(accelerator.project_dir, "checkpoints", f"checkpoint_{accelerator.save_iteration}")
    old = [] if limit is None else existing[: max(0, len(existing) + 1 - limit)]
    if final.exists() and final not in old:
        raise ValueError(
            f"Checkpoint directory {final} ({accelerator.save_iteration}) already exists. Set "
            "`project_configuration.iteration` to the number to go on with."
        )
    return final, [it for it in old if it != final]


def _numbered(accelerator: Any) -> list[Path]:
    folders = Path(accelerator.project_dir, "checkpoints").glob("checkpoint_*")
    numbered = (it for it in folders if re.fullmatch("checkpoint_[0-9]+", it.name))
    return sorted(numbered, key=lambda it: int(it.name.removeprefix("checkpoint_")))


def _load(
    theirs: _Function, accelerator: Any, input_dir: Any = None, *args: Any, **kwargs: Any
) -> Any:
    if parts.unsupported(accelerator, accelerator._models):
        return theirs(accelerator, input_dir, *args, **kwargs)
    if input_dir is None and accelerator.project_configuration.automatic_checkpoint_naming:
        # It would take what a killed save has left for a checkpoint.
        if not (existing := _numbered(accelerator)):
            folder = os.path.join(accelerator.project_dir, "checkpoints")
            raise FileNotFoundError(f"{folder} holds no checkpoint.")
        input_dir = str(existing[-1])
    if input_dir is not None:
        finish_commit(Path(input_dir).expanduser(), _LAST)
    return theirs(accelerator, input_dir, *args, **kwargs)


def _save_parts(theirs: _Function, *args: Any, **kwargs: Any) -> Any:
    call = inspect.signature(theirs).bind(*args, **kwargs)
    if (save := current_save.get()) and save.path == Path(call.arguments["output_dir"]):
        for name, part in _take_parts(call.arguments).items():
            _add_part(save, name, part)
    return theirs(*call.args, **call.kwargs)


def _load_parts(theirs: _Function, *args: Any, **kwargs: Any) -> Any:
    call = inspect.signature(theirs).bind(*args, **kwargs)
    given, folder = call.arguments, Path(call.arguments["input_dir"])
    random_file = folder / _random_file(given["process_index"])
    is_ours = any(map(parts.is_note, (folder / _LAST, random_file)))
    taken = _take_parts(given) if is_ours else {}
    if parts.is_note(random_file):
        given["process_index"] = -1  # It passes over a random state that it does not find.
    with straight_into_the_model():
        attributes = theirs(*call.args, **call.kwargs)
    device = sys.modules["accelerate"].PartialState().device
    for name, part in taken.items():
        parts.restore(folder / name, part, device, **given.get("load_kwargs") or {})
    if parts.is_note(random_file):
        saved = load_state(parts.state_file(random_file), into={"random": RandomState()})
        attributes["step"] = saved["step"]
    return attributes


def _take_parts(arguments: dict[str, Any]) -> dict[str, Any]:
    """Takes out of a call what accelerate would pickle, and returns it by the name of its file."""
    taken = {"scaler.pt": arguments["scaler"]} if arguments.get("scaler") else {}
    for kind in ("optimizer", "scheduler"):
        for number, part in enumerate(arguments[f"{kind}s"]):
            taken[f"{kind}_{number}.bin" if number else f"{kind}.bin"] = part
    arguments.update(optimizers=[], schedulers=[], scaler=None)
    return taken


def _save_custom(theirs: _Function, obj: Any, path: Any, index: int = 0, **options: Any) -> None:
    if (save := current_save.get()) and save.path == Path(path):
        _add_part(save, f"custom_checkpoint_{index}.pkl", obj)
    else:
        theirs(obj, path, index, **options)


def _add_part(save: FolderSave, name: str, part: Any) -> None:
    if save.writes:
        save.add_part(name, part)
    else:
        part.state_dict()  # As accelerate does, so the writer's call may wait for this one.


def _load_custom(theirs: _Function, obj: Any, path: Any, index: int = 0) -> None:
    if parts.is_note(pickle := Path(path, f"custom_checkpoint_{index}.pkl")):
        parts.restore(pickle, obj, "cpu")
    else:
        theirs(obj, path, index)


def _random_file(rank: int) -> str:
    return f"random_states_{rank}.pkl"
