"""The checkpoint job: saving a model with its AdamW state, and resuming from that.

Unlike the other jobs it runs in one process and has no warm-up round, as a training run has none.
Only the background saves have one, since they reuse what their first call sets up.
"""

import contextlib
import errno
import gc
import importlib.metadata
import importlib.util
import shutil
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

import tensorlift
from tensorlift._bench import checkpoints, disk, saving, state_savers
from tensorlift._bench.checkpoints import Shapes
from tensorlift._bench.contenders import Contender, Task, is_chosen
from tensorlift._bench.digest import digests_of_tensors
from tensorlift._bench.probes import link_rate
from tensorlift._bench.rounds import Row
from tensorlift._bench.state_savers import BackgroundSaver, StateSaver
from tensorlift._bench.timing import timing
from tensorlift._bench.trainer import TrainerRuns
from tensorlift._version import package_version

_TITLES = {
    "checkpoint-pause": "how long a save stops training; for a background save, from the second on",
    "checkpoint-resume": "resuming from a cached checkpoint, with a fresh optimizer",
    "checkpoint-save": "a durable save",
}
# The loader and setting of each row of transformers' Trainer, by whether it has our checkpoints.
_TRAINERS = {True: ("tensorlift.enable", "Trainer"), False: ("Trainer", "")}


def shapes_of(locations: Sequence[str], variant: str | None, shape: str | None) -> Shapes:
    """The model's shapes. The default is a Llama of 0.98B parameters, or 0.08B with no GPU."""
    if locations:
        location = locations[0] if len(locations) == 1 else locations
        with tensorlift.open(location, variant=variant) as checkpoint:
            return {name: info.shape for name, info in checkpoint.items()}
    if shape:
        return checkpoints.SHAPES[shape]()
    layers, vocabulary = (14, 32_000) if torch.cuda.is_available() else (1, 4_000)
    # Llama 3.2 1B has half of the widths of the dense model.
    halved = {4096: 2048, 1024: 512, 14_336: 8192}
    shapes = checkpoints.dense(layers, vocabulary)
    return {name: tuple(halved.get(it, it) for it in sizes) for name, sizes in shapes.items()}


def run(
    shapes: Shapes,
    scratch: Path,
    patterns: Sequence[str],
    repeats: int,
    announce: Callable[[str], None],
) -> dict[str, Any]:
    def wanted(*names: str) -> bool:
        return any(is_chosen(name, patterns) for name in names)

    savers = [it for it in state_savers.SAVERS if wanted(it.save_name, it.load_name)]
    background = state_savers.background_savers(torch.cuda.is_available())
    background = [it for it in background if wanted(it.name)]
    trainers = [on for on, (name, _) in _TRAINERS.items() if wanted(name, "trainer")]
    hosts = {it: _version_of(it) for it in ("transformers", "accelerate") if trainers}
    trainers = trainers if all(hosts.values()) else []
    if not savers and not background and not trainers:
        raise ValueError(f"no installed loader matches {', '.join(map(repr, patterns))}")
    # Three float32 values a parameter, in the old checkpoint and in the new.
    if (size := 12 * checkpoints.total_bytes(shapes)) > shutil.disk_usage(scratch).free:
        cause = f"The checkpoints need {size:,} bytes; choose another folder with --scratch"
        raise OSError(errno.ENOSPC, cause, str(scratch))

    announce("training the model for one step")
    if savers or background:
        state_savers.dcp()  # Its import takes seconds.
    bench = _Bench(shapes, scratch / "checkpoint", announce)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="torch.distributed")  # There is no process group.
        bench.measure_link()
        for it in background:
            bench.save_in_background(it, repeats)
        for _ in range(repeats):
            for saver in savers:
                bench.save_and_resume(saver)
        for enabled in trainers:
            bench.run_trainer(enabled, repeats)
    facts = {"device": bench.device, "bytes": bench.nbytes}
    return {
        "versions": {"tensorlift": package_version(), "torch": torch.__version__, **hosts},
        "checkpoint": {
            "name": f"{checkpoints.total_bytes(shapes) / 2e9:.2f}B parameters with AdamW",
            "bytes": bench.nbytes,
            "tensors": len(bench.digests),
            "files": bench.files,
        },
        "jobs": [
            {"job": job, "title": _TITLES[job], **facts, "rows": [*map(Row.summary, rows.values())]}
            for job, rows in bench.rows.items()
            if rows
        ],
    }


def _version_of(package: str) -> str | None:
    return importlib.metadata.version(package) if importlib.util.find_spec(package) else None


class _Bench:
    def __init__(self, shapes: Shapes, folder: Path, announce: Callable[[str], None]) -> None:
        self._folder, self._announce = folder, announce
        self._gpu = torch.cuda.is_available()
        self.device = "cuda:0" if self._gpu else "cpu"
        self.rows: dict[str, dict[str, Row]] = {job: {} for job in _TITLES}
        self.files = 0
        self._model = torch.nn.ParameterList(
            torch.empty(shape, device=self.device) for shape in shapes.values()
        )
        self._train()

    def measure_link(self) -> None:
        for job, to_host in (("checkpoint-pause", True), ("checkpoint-resume", False)):
            if self._gpu:
                row = self._row(job, "link", "pinned copy", checked=False)
                row.timings.append(self.nbytes / link_rate(self.device, to_host))

    def save_in_background(self, saver: BackgroundSaver, repeats: int) -> None:
        row = self._row("checkpoint-pause", saver.name, saver.setting, checked=bool(saver.load))
        with self._turn(row):
            start = saver.begin(self._folder)
            for _ in range(1 + repeats):
                self._train()  # A stale copy must not pass for the new one.
                self._empty_folder()
                with timing(row):
                    future = start(self._state)
                future.result()
            row.warm_up = row.timings.pop(0)
            if saver.load:
                self._forget()
                saver.load(self._state, self._folder)
                self._check(row)
        tensorlift.release()

    def save_and_resume(self, saver: StateSaver) -> None:
        saved = self._row("checkpoint-save", saver.save_name)
        resumed = self._row("checkpoint-resume", saver.load_name)
        self._train()
        self._empty_folder()
        with self._turn(saved), timing(saved):
            saver.save(self._state, self._folder)
        files = [str(it) for it in self._folder.iterdir()]
        if saved.error:
            resumed.error = "its save failed"
            return
        with self._turn(resumed):
            disk.ensure_cached(files)
            self._forget()
            with timing(resumed, new_bytes=self._optimizer_bytes):
                saver.load(self._state, self._folder)
            self._check(resumed, saved)
        if saver is state_savers.SAVERS[0]:
            self._measure_disk([it for it in files if it.endswith(".safetensors")])

    def run_trainer(self, enabled: bool, repeats: int) -> None:
        paused = self._row("checkpoint-pause", *_TRAINERS[enabled])
        resumed = self._row("checkpoint-resume", *_TRAINERS[enabled])

        def remember(optimizer: torch.optim.Optimizer) -> None:
            self._state["optimizer"] = optimizer
            self.digests = digests_of_tensors(self._tensors())

        def check(optimizer: torch.optim.Optimizer) -> None:
            self._state["optimizer"] = optimizer
            self._check(resumed, paused)

        self._train()
        self._state.pop("optimizer")
        self._empty_folder()
        saves = repeats + enabled
        with tensorlift.enable(checkpoints=True) if enabled else contextlib.nullcontext():
            with self._turn(paused):
                runs = TrainerRuns(self._model, self._folder)
                runs.save(paused, saves, remember)
                if enabled:
                    paused.warm_up = paused.timings.pop(0)
                if enabled != any(self._folder.glob("*/training_state")):
                    raise RuntimeError("the checkpoint is not of the kind that this row measures")
            if paused.error:
                resumed.error = "its save failed"
                return
            self.files = self.files or len([*self._folder.rglob("*.safetensors")])
            for _ in range(repeats):
                self._forget()
                with self._turn(resumed):
                    runs.resume(resumed, saves, self._optimizer_bytes, check)

    def _measure_disk(self, files: list[str]) -> None:
        self.files, probe = len(files), saving.SAVERS[0]
        row = self._row("checkpoint-save", probe.loader, probe.setting, checked=False)
        with self._turn(row), timing(row):
            probe.run(Task(None, files, self.device, self.nbytes, output=str(self._folder)))

    def _train(self) -> None:
        """Gives the model and the optimizer new values."""
        self._forget()
        for parameter in self._model:
            parameter.detach().uniform_()
            parameter.grad = torch.rand_like(parameter)
        self._state["optimizer"].step()
        self._model.zero_grad()
        tensors = self._tensors()
        self.digests = digests_of_tensors(tensors)
        self.nbytes = sum(it.nbytes for it in tensors.values())
        self._optimizer_bytes = self.nbytes - sum(it.nbytes for it in self._model)

    def _forget(self) -> None:
        """Leaves things as a new process finds them."""
        self._state: dict[str, Any] = {"model": self._model}
        self._state["optimizer"] = torch.optim.AdamW(self._model.parameters())
        for parameter in self._model:
            parameter.detach().zero_()
        gc.collect()
        torch.cuda.empty_cache()

    def _tensors(self) -> dict[str, torch.Tensor]:
        tensors = {str(number): it.detach() for number, it in enumerate(self._model)}
        for number, parameter in enumerate(self._model):
            values = self._state["optimizer"].state.get(parameter, {})
            tensors |= {f"{number}.{key}": it for key, it in values.items()}
        return tensors

    def _check(self, *rows: Row) -> None:
        if digests_of_tensors(self._tensors()) != self.digests:
            for row in rows:
                row.wrong_bytes, row.error = True, "wrong or missing tensors"

    def _empty_folder(self) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)
        self._folder.mkdir()

    def _row(self, job: str, loader: str, setting: str = "", checked: bool = True) -> Row:
        contender = Contender(loader, setting, lambda task: None, checked=checked)
        return self.rows[job].setdefault(contender.name, Row(contender))

    @contextlib.contextmanager
    def _turn(self, row: Row) -> Iterator[None]:
        self._announce(row.contender.name)
        tensorlift.release()  # Each pays for its own ring and threads.
        try:
            yield
        except (Exception, state_savers.dcp().CheckpointException) as error:
            row.error = f"{type(error).__name__}: {error}".strip().splitlines()[-1]
