"""`TrainingRun`: the checkpoints of one call of `Trainer.train`.

A save runs the Trainer's own `_save_checkpoint` on a staged folder. That writes the small files,
and our patches collect the tensors. What follows depends on who needs the folder:

    nobody              a snapshot. A thread writes it, commits, and removes old checkpoints.
    a callback, a push  the files are written and committed at once, marked as unfinished. After
                        `on_save` the mark goes, and a thread removes old checkpoints.
    a direct caller     all is done before the call returns.
"""

import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from tensorlift._integrations.checkpoints import readers, run_folder
from tensorlift._integrations.checkpoints.folder_save import FolderSave, clear_up
from tensorlift._integrations.checkpoints.ranks import PATIENCE_SECONDS
from tensorlift._integrations.checkpoints.run_folder import TRAINER_STATE
from tensorlift._integrations.checkpoints.staged import sync_tree
from tensorlift._os.signals import deferring_signals
from tensorlift._save.background import release_snapshot
from tensorlift._save.outcome import Outcome


class TrainingRun:
    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._training = False
        self._has_snapshot = False
        self._background: Outcome | None = None
        self._failure: BaseException | None = None  # Of a background save, and not yet raised.
        self._unfinished: FolderSave | None = None

    @contextmanager
    def training(self) -> Iterator[None]:
        """Makes the Trainer's own uses of its checkpoints wait for them."""
        trainer, handler = self._trainer, self._trainer.callback_handler
        on_save = handler.on_save

        def finishing_on_save(*args: Any, **kwargs: Any) -> Any:
            try:
                control = on_save(*args, **kwargs)
            except BaseException:
                # A callback may raise to stop the run, so the folder counts. It may lack a file.
                self._finish_marked(remove_old=False)
                raise
            self._finish_marked()
            return control

        with (
            # The end of training asks for the folder before it clears up or calls a callback.
            _replacing(trainer, _get_output_dir=_after(self._join, trainer._get_output_dir)),
            _replacing(trainer, _load_best_model=_after(self._wait, trainer._load_best_model)),
            _replacing(handler, on_train_end=_after(self._wait, handler.on_train_end)),
            _replacing(handler, on_save=finishing_on_save),
        ):
            self._training = True
            try:
                yield
            finally:
                self._training = False
                if self._has_snapshot:
                    release_snapshot()
                self._wait()

    def save(self, library_save: Callable[..., None], model: Any, trial: Any) -> None:
        trainer, methods = self._trainer, readers.saving_methods()
        scheduled = self._training and readers.is_scheduled(methods)
        self._finish_marked()
        # An earlier failure does not stop a save that may be the run's last chance.
        self._wait() if scheduled else self._join()
        # A handler that saves must find this save either not begun, or complete, or on its thread.
        with deferring_signals(ctrl_c=False), ExitStack() as undoing:
            name = f"checkpoint-{trainer.state.global_step}"
            folder = os.path.join(trainer._get_output_dir(trial=trial), name)
            save = FolderSave(
                Path(folder),
                TRAINER_STATE,
                writes=trainer.args.should_save,
                each_node=trainer.args.save_on_each_node,
            )
            undoing.callback(save.close)
            self._fill(save, folder, partial(library_save, trainer, model, trial))
            save.meet(None if scheduled else PATIENCE_SECONDS)
            if not scheduled:
                save.commit(self._tidying(save.final))
            elif readers.may_be_read(trainer, methods):
                if save.writes:
                    run_folder.mark_unfinished(save.final)
                    undoing.callback(run_folder.mark_finished, save.final)
                save.publish()
                self._unfinished = save
            else:
                self._background = save.commit_in_background(self._tidying(save.final))
                self._has_snapshot = True
            undoing.pop_all()
        if trainer.args.push_to_hub:
            trainer._push_from_checkpoint(folder)

    def _fill(self, save: FolderSave, folder: str, library_save: Callable[[], None]) -> None:
        """In the workspace, the Trainer finds no other checkpoint, and so removes none."""
        trainer, state = self._trainer, self._trainer.state
        best = state.best_model_checkpoint
        if step := getattr(state, "best_global_step", None):
            its = os.path.join(os.path.dirname(folder), f"checkpoint-{step}")
            best = its if step == state.global_step or os.path.exists(its) else best
        state.best_model_checkpoint = best
        try:
            with _replacing(
                trainer,
                _get_output_dir=lambda *_, **__: str(save.path.parent),
                _push_from_checkpoint=lambda *_, **__: None,
            ):
                save.fill(library_save)
        finally:
            recorded, state.best_model_checkpoint = state.best_model_checkpoint, best
        if recorded != best and save.writes:  # It has recorded the staged folder.
            state.save_to_json(str(save.path / TRAINER_STATE))

    def _tidying(self, newest: Path) -> Callable[[], None]:
        """What follows a commit, by the Trainer's state as it is now."""
        trainer = self._trainer
        limit, best = trainer.args.save_total_limit, trainer.state.best_model_checkpoint
        # In transformers 4, a subclass can have its own rule for what to keep.
        rule = getattr(trainer, "_rotate_checkpoints", None)

        def tidy() -> None:
            run_folder.mark_finished(newest)
            if rule and not rule.__module__.startswith("transformers."):
                rule(use_mtime=True, output_dir=str(newest.parent))
            else:
                run_folder.rotate(newest, limit, best)

        return tidy

    def _finish_marked(self, remove_old: bool = True) -> None:
        if not self._unfinished:
            return
        with deferring_signals(ctrl_c=False):
            save, self._unfinished = self._unfinished, None
            if save:
                save.close(None)  # The other ranks' callbacks have then added their files too.
            if save and save.writes:
                sync_tree(save.final)
                run_folder.mark_finished(save.final)
                if remove_old:
                    tidy = partial(clear_up, self._tidying(save.final))
                    self._background = Outcome(str(save.final), tidy, lambda _: None)

    def _join(self) -> None:
        if outcome := self._background:
            outcome.join()
            self._failure = self._failure or outcome.take_error()

    def _wait(self) -> None:
        self._finish_marked()
        self._join()
        failure, self._failure = self._failure, None
        if failure:
            raise failure


def _after(wait: Callable[[], None], method: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        wait()
        return method(*args, **kwargs)

    return call


@contextmanager
def _replacing(owner: Any, **methods: Callable[..., Any]) -> Iterator[None]:
    """On the object, where it also covers a subclass's override."""
    before = {name: vars(owner)[name] for name in methods if name in vars(owner)}
    vars(owner).update(methods)
    try:
        yield
    finally:
        for name in methods:
            vars(owner).pop(name, None)
        vars(owner).update(before)
