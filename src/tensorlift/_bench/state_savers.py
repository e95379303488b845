"""The contenders of the checkpoint job: ways to save a model with its optimizer, and to resume."""

import importlib
from collections.abc import Callable
from concurrent.futures import Future
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import torch

import tensorlift
from tensorlift._os.files import sync_file

TrainingState = dict[str, Any]  # The model and the optimizer.

_DCP_THREADS = 8


class StateSaver(NamedTuple):
    """A durable save, with the load that goes with it."""

    save_name: str
    save: Callable[[TrainingState, Path], None]
    load_name: str
    load: Callable[[TrainingState, Path], None]


class BackgroundSaver(NamedTuple):
    """A background save. It does not sync, which would come after the pause that is timed."""

    name: str
    setting: str
    # Gives the function that starts a save, with whatever that reuses from one to the next.
    begin: Callable[[Path], Callable[[TrainingState], Future[Any]]]
    load: Callable[[TrainingState, Path], None] | None = None


def _save_state(state: TrainingState, folder: Path) -> None:
    tensorlift.save_state(state, folder)


def _load_state(state: TrainingState, folder: Path) -> None:
    tensorlift.load_state(folder, into=state)


def _begin_save_state(folder: Path) -> Callable[[TrainingState], Future[Any]]:
    return lambda state: tensorlift.save_state(state, folder, wait=False, durable=False)


def _torch_save(state: TrainingState, folder: Path) -> None:
    with open(folder / "state.pt", "wb") as file:
        torch.save({name: it.state_dict() for name, it in state.items()}, file)
        file.flush()
        sync_file(file.fileno())


def _torch_load(state: TrainingState, folder: Path) -> None:
    for name, saved in torch.load(folder / "state.pt", weights_only=True).items():
        state[name].load_state_dict(saved)


@cache
def dcp() -> Any:
    importlib.import_module("torch.distributed.checkpoint.state_dict")
    return importlib.import_module("torch.distributed.checkpoint")


def _dcp_state(state: TrainingState) -> TrainingState:
    """The state as dcp's manual gets it, which also gives a fresh optimizer its state."""
    return dict(zip(state, dcp().state_dict.get_state_dict(*state.values()), strict=True))


def _dcp_save(state: TrainingState, folder: Path) -> None:
    writer = dcp().FileSystemWriter(folder, thread_count=_DCP_THREADS)
    dcp().save(_dcp_state(state), storage_writer=writer)


def _dcp_load(state: TrainingState, folder: Path) -> None:
    dcp().load(saved := _dcp_state(state), checkpoint_id=folder)
    dcp().state_dict.set_state_dict(
        *state.values(), model_state_dict=saved["model"], optim_state_dict=saved["optimizer"]
    )


def _begin_async_save(folder: Path, pinned: bool) -> Callable[[TrainingState], Future[Any]]:
    writer = dcp().FileSystemWriter(
        folder, thread_count=_DCP_THREADS, sync_files=False, cache_staged_state_dict=pinned
    )
    return lambda state: dcp().async_save(_dcp_state(state), storage_writer=writer)


SAVERS = [
    StateSaver("tensorlift.save_state", _save_state, "tensorlift.load_state", _load_state),
    StateSaver("torch.save", _torch_save, "torch.load", _torch_load),
    StateSaver("dcp.save", _dcp_save, "dcp.load", _dcp_load),
]


def background_savers(gpu: bool) -> list[BackgroundSaver]:
    """With a GPU, async_save is at its best when it keeps a pinned copy."""
    setting = "cached pinned copy" if gpu else ""
    return [
        BackgroundSaver("tensorlift.save_state", "wait=False", _begin_save_state, _load_state),
        BackgroundSaver("dcp.async_save", setting, partial(_begin_async_save, pinned=gpu)),
    ]
