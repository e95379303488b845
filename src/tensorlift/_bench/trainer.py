"""transformers' Trainer in the checkpoint job. Callbacks start and stop the clock.

None of them has `on_save`, for which a save would wait.
"""

import gc
import importlib
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch

from tensorlift._bench import disk
from tensorlift._bench.rounds import Row
from tensorlift._bench.timing import peaks, timing
from tensorlift._save.outcome import wait_for_saves

_Event = Callable[[Any, Any], None]  # Gets the Trainer's state and control.
_Inspect = Callable[[torch.optim.Optimizer], None]


class TrainerRuns:
    """Runs that train the job's own parameters, and save them through `save_pretrained`."""

    def __init__(self, parameters: torch.nn.ParameterList, folder: Path) -> None:
        os.environ["USE_HUB_KERNELS"] = "0"  # Or transformers would try a download.
        self._library: Any = importlib.import_module("transformers")
        self._folder, self._model = folder, _as_pretrained(self._library, parameters)

    def save(self, row: Row, saves: int, before_the_last: _Inspect) -> None:
        """A pause lasts from the end of one step to the beginning of the next."""

        def step_end(state: Any, control: Any) -> None:
            if state.global_step == saves:
                before_the_last(trainer.optimizer)
            if state.global_step <= saves:
                control.should_save = True
                clock.enter_context(_pause(row))

        with ExitStack() as clock:
            trainer = self._trainer(
                saves + 1, on_step_end=step_end, on_step_begin=lambda *_: clock.close()
            )
            trainer.train()
        _drop_optimizer(trainer)

    def resume(self, row: Row, saves: int, new_bytes: int, once_resumed: _Inspect) -> None:
        """It lasts from the call of `train` to the beginning of the first step."""

        def step_begin(state: Any, control: Any) -> None:
            clock.close()
            once_resumed(trainer.optimizer)

        disk.ensure_cached([str(it) for it in self._folder.rglob("*") if it.is_file()])
        trainer = self._trainer(saves + 1, on_step_begin=step_begin)
        with ExitStack() as clock:
            clock.enter_context(timing(row, new_bytes))
            trainer.train(resume_from_checkpoint=True)
        _drop_optimizer(trainer)

    def _trainer(self, steps: int, **events: _Event) -> Any:
        def method(event: _Event) -> Callable[..., None]:
            return lambda self, args, state, control, **_: event(state, control)

        library = self._library
        methods = {name: method(event) for name, event in events.items()}
        arguments = library.TrainingArguments(
            str(self._folder),
            max_steps=steps,
            per_device_train_batch_size=1,
            save_strategy="no",
            save_total_limit=1,
            logging_strategy="no",
            report_to=[],
            disable_tqdm=True,
            use_cpu=not torch.cuda.is_available(),
        )
        arguments._n_gpu = min(arguments.n_gpu, 1)  # Or it would use every GPU.
        trainer = library.Trainer(
            self._model,
            arguments,
            train_dataset=[{"scale": 1.0}] * steps,
            callbacks=[type("Clock", (library.TrainerCallback,), methods)()],
        )
        trainer.remove_callback(library.PrinterCallback)
        library.logging.disable_progress_bar()
        return trainer


def _as_pretrained(library: Any, parameters: torch.nn.ParameterList) -> Any:
    def forward(self: Any, scale: torch.Tensor) -> dict[str, Any]:
        return {"loss": scale.sum() * sum(it.square().sum() for it in self.weights)}

    model = type("Model", (library.PreTrainedModel,), {"forward": forward})(
        library.PretrainedConfig()
    )
    model.post_init()  # While it is empty, so that it gives no parameter new values.
    model.weights = parameters
    return model


@contextmanager
def _pause(row: Row) -> Iterator[None]:
    """The files are written before the next save, as in a real run, and memory is watched."""
    with peaks(row):
        with timing(row, watch_memory=False):
            yield
        wait_for_saves()


def _drop_optimizer(trainer: Any) -> None:
    """Or whatever still refers to the Trainer would hold GPU memory during the next run."""
    trainer.optimizer.state.clear()
    gc.collect()
