"""Scenarios with Lightning, each in a process of its own: with_lightning.py SCENARIO [ARGUMENT...]

Lightning's own plugin is the oracle.
"""

import collections
import contextlib
import dataclasses
import datetime
import enum
import io
import json
import logging
import os
import random
import signal
import sys
import threading
import traceback
import warnings
from argparse import Namespace
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import fsspec
import lightning as pl
import numpy as np
import pytest
import torch
from lightning.fabric.utilities import AttributeDict
from lightning.pytorch.callbacks import EarlyStopping, LambdaCallback, ModelCheckpoint
from support.kills import die, die_after, die_at_file_operation, die_in_a_save

import tensorlift
from tensorlift._save import background, snapshot

torch.set_num_threads(1)
logging.disable(logging.INFO)
warnings.simplefilter("ignore")

ACCELERATOR = os.environ.get("ACCELERATOR", "cpu")
QUIET = {"enable_progress_bar": False, "enable_model_summary": False, "logger": False}
SCORES = [5.0, 3.0, 4.0, 9.0, 1.0, 2.0, 8.0, 7.0]


def plugin(**options):
    return tensorlift.lightning.CheckpointIO(**options)


class Training:
    def build(self):
        torch.manual_seed(0)
        self.embedding, self.head = torch.nn.Embedding(32, 8), torch.nn.Linear(8, 32)
        self.layer = torch.nn.TransformerEncoderLayer(8, 2, 16, dropout=0.2, batch_first=True)
        self.head.weight = self.embedding.weight

    def training_step(self, tokens, _):
        self.log("score", SCORES[self.global_step % len(SCORES)])
        logits = self.head(self.layer(self.embedding(tokens)))
        return torch.nn.functional.cross_entropy(logits.flatten(0, 1), tokens.flatten())

    def train_dataloader(self):
        tokens = torch.arange(24 * 6).view(24, 6) * 7 % 32
        return torch.utils.data.DataLoader(tokens, batch_size=2, shuffle=True)

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), lr=0.01)
        scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [3, 9], 0.7)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


class Model(Training, pl.LightningModule):
    def __init__(self, settings=None, width: int = 3):
        super().__init__()
        self.save_hyperparameters()
        self.build()


def trainer(steps=8, library=pl, **options):
    defaults = {"accelerator": ACCELERATOR, "devices": 1, "max_steps": steps} | QUIET
    return library.Trainer(**defaults | options)


def fit(*callbacks, steps=8, resume=None, **options):
    trainer(steps, callbacks=list(callbacks), **options).fit(model := Model(), ckpt_path=resume)
    return model


def every_step(folder="run", kind=ModelCheckpoint, **options):
    return kind(folder, **{"every_n_train_steps": 1} | options)


def same(ours, theirs):
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


def is_ours(path):
    return Path(path).read_bytes()[8:10] == b'{"'


def plain(value):
    """A checkpoint in a form that == compares."""
    if isinstance(value, dict):
        return type(value), [(key, plain(it)) for key, it in value.items()]
    if isinstance(value, list | tuple):
        return type(value), [plain(it) for it in value]
    return (value.dtype, value.tolist()) if isinstance(value, torch.Tensor | np.ndarray) else value


@contextlib.contextmanager
def slow_disk():
    """Each background save waits for a permit, or else for a moment."""
    disk = SimpleNamespace(permits=threading.Semaphore(0), patience=0.2, saves=0, waited=0)
    finish = background.finish_save

    def held(*arguments):
        disk.saves += 1
        disk.waited += not disk.permits.acquire(timeout=disk.patience)
        finish(*arguments)

    with mock.patch.object(background, "finish_save", held):
        yield disk


def rotation():
    """It leaves the same names and links with the same contents."""
    cases = [
        {"save_last": True},
        {"save_last": "link", "wait": True},
        {"save_last": True, "monitor": "score", "save_top_k": 2},
        {"save_last": "link", "monitor": "score", "save_top_k": 2, "filename": "best"},
        {"save_last": True, "filename": "last", "save_weights_only": True},
    ]
    for number, options in enumerate(cases):
        found = []
        for plugins in ([], [plugin(wait=options.pop("wait", False))]):
            stopping = EarlyStopping("score", patience=99)
            fit(every_step(**options), stopping, steps=6, plugins=plugins)
            assert all(is_ours(it) == bool(plugins) for it in Path("run").iterdir())
            found.append(
                {
                    it.name: (
                        it.is_symlink() and it.readlink(),
                        plain(plugin().load_checkpoint(it)),
                    )
                    for it in Path("run").iterdir()
                }
            )
            os.rename("run", f"run-{number}-{len(found)}")
        assert found[0] == found[1], options


def training_goes_on():
    """Until the next step has run, nothing is written, and the old files are whole."""
    for last in (True, "link"):

        def check(trainer, *_, folder=Path(str(last))):
            step = trainer.global_step
            if step in (3, 6):
                old = [f"epoch=0-step={step - 3}.ckpt", "last.ckpt"] if step == 6 else []
                assert sorted(it.name for it in folder.glob("*.ckpt") if it.exists()) == old
                disk.permits.release()
            if step == 5:
                assert plugin().load_checkpoint(folder / "last.ckpt")["global_step"] == 3

        with slow_disk() as disk:
            disk.patience = 20
            callback = every_step(str(last), every_n_train_steps=3, save_last=last)
            fit(callback, LambdaCallback(on_after_backward=check), plugins=[plugin()])
        assert (disk.saves, disk.waited) == (2, 0)


def readers_wait():
    seen = []

    class Uploading(pl.pytorch.loggers.logger.DummyLogger):
        def after_save_checkpoint(self, callback):
            seen.append(is_ours(callback.best_model_path))

    class Copying(ModelCheckpoint):
        def _save_checkpoint(self, trainer, filepath):
            super()._save_checkpoint(trainer, filepath)
            seen.append(is_ours(filepath))

    def load(trainer, model, *_):
        if trainer.global_step == 1:
            same(Model.load_from_checkpoint("c/last.ckpt").state_dict(), model.state_dict())
            trainer.save_checkpoint("by-hand.ckpt")
            seen.append(is_ours("by-hand.ckpt"))

    def at_end(*_):
        seen.append(is_ours("c/epoch=0-step=2.ckpt"))

    with slow_disk() as disk:
        fit(every_step("a"), steps=1, plugins=[plugin()], logger=Uploading())
        fit(every_step("b", Copying), steps=1, plugins=[plugin()])
        readers = LambdaCallback(on_train_batch_start=load, on_train_end=at_end)
        fit(every_step("c", save_last=True), readers, steps=2, plugins=[plugin()])
    assert (seen, disk.waited) == ([True] * 4, 3)


def failed_save():
    """It is raised, and costs no older checkpoint."""
    real = background.finish_save
    for last, steps in ((True, 3), (True, 8), ("link", 8)):
        outcomes = iter([real, real])

        def fill_up(*arguments, outcomes=outcomes):
            next(outcomes, mock.Mock(side_effect=OSError("full")))(*arguments)

        folder = f"{last}-{steps}"
        with (
            mock.patch.object(background, "finish_save", fill_up),
            pytest.raises(OSError, match="full"),
        ):
            fit(every_step(folder, save_last=last), steps=steps, plugins=[plugin()])
        assert sorted(os.listdir(folder)) == ["epoch=0-step=2.ckpt", "last.ckpt"]
        assert plugin().load_checkpoint(f"{folder}/last.ckpt")["global_step"] == 2


def no_room_for_a_snapshot():
    with mock.patch.object(snapshot, "available_memory", return_value=1), slow_disk() as disk:
        model = fit(every_step(save_last=True), steps=3, plugins=[plugin()])
    assert disk.saves == 0
    assert sorted(os.listdir("run")) == ["epoch=0-step=3.ckpt", "last.ckpt"]
    same(Model.load_from_checkpoint("run/last.ckpt", "cpu").state_dict(), model.state_dict())


def weights_that_change_between_two_saves():
    class Changing(Model):
        def on_save_checkpoint(self, checkpoint):
            checkpoint["state_dict"]["head.bias"].add_(1)
            saved.append(self.head.bias.detach().to("cpu", copy=True))

    saved = []
    trainer(1, callbacks=[every_step(save_last=True)], plugins=[plugin()]).fit(Changing())
    for name, bias in zip(("epoch=0-step=1", "last"), saved, strict=True):
        same(plugin().load_checkpoint(f"run/{name}.ckpt")["state_dict"]["head.bias"], bias)


class Mode(enum.Enum):
    FAST = (1, 2)


class Phase(enum.StrEnum):
    WARM = "warm"


class Parts(enum.IntFlag):
    A, B, C = 1, 2, 4


@dataclasses.dataclass(frozen=True)
class Sizes:
    layers: int
    mode: Mode


def hyperparameters():
    from omegaconf import OmegaConf

    settings = [
        Namespace(rate=0.1, inner=SimpleNamespace(mode=Mode.FAST)),
        AttributeDict(root=Path("a/b"), dtype=torch.bfloat16, rate=np.float32(0.5)),
        {Phase.WARM: [Parts.A | Parts.C, Parts(0), Parts.B | 8], "tensorlift.kind": "set"},
        ({1, 2}, frozenset("a"), 1j, slice(1, None), collections.deque([1], 3)),
        [datetime.timedelta(1, 2, 3), datetime.date(2020, 1, 2), datetime.datetime(2020, 1, 2, 3)],
        Sizes(2, Mode.FAST),
    ]
    trainer(1, callbacks=[every_step(filename="a")], plugins=[plugin()]).fit(Model(settings))
    with pytest.raises(tensorlift.MismatchError, match=r"a\.ckpt.*Sizes.*add_safe_globals"):
        Model.load_from_checkpoint("run/a.ckpt")
    with torch.serialization.safe_globals([Sizes]):
        loaded = Model.load_from_checkpoint("run/a.ckpt", width=5)
    assert repr(loaded.hparams.settings) == repr(settings)
    assert (loaded.hparams.settings, loaded.hparams.width) == (settings, 5)

    class Configured(Training, pl.LightningModule):
        def __init__(self, config):
            super().__init__()
            self.save_hyperparameters(config)
            self.build()

    config = OmegaConf.create({"a": 2, "b": {"c": ["${a}"]}, "text": r"\${oc.env:HOME}"})
    trainer(1, callbacks=[every_step(filename="b")], plugins=[plugin()]).fit(Configured(config))
    found = Configured.load_from_checkpoint("run/b.ckpt").hparams
    assert OmegaConf.is_config(found)
    assert (found.b.c[0], found.text) == (2, "${oc.env:HOME}")


def values_come_back():
    from hypothesis import given, settings
    from hypothesis import strategies as st

    names = st.sampled_from(["a", "value", "tensorlift.kind"])
    keys = names | st.integers() | st.sampled_from([*Mode, *Phase]) | st.dates()

    def containers(inner):
        named = st.dictionaries(names, inner)
        return (
            st.lists(inner)
            | st.tuples(inner, keys)
            | st.dictionaries(keys, inner).map(collections.OrderedDict)
            | st.dictionaries(keys, inner)
            | named.map(AttributeDict)
            | named.map(lambda it: Namespace(**it))
        )

    @settings(derandomize=True, deadline=None, database=None, max_examples=40)
    @given(st.recursive(keys | st.timedeltas() | st.frozensets(keys), containers, max_leaves=8))
    def check(value):
        plugin().save_checkpoint({"a": value}, "a.ckpt")
        assert plain(plugin().load_checkpoint("a.ckpt")) == plain({"a": value})

    check()


def what_cannot_be_stored():
    """It is refused before the first step."""
    for value in (torch.nn.ReLU, torch.nn.Linear(1, 1), print, Namespace(act=partial(max, 0))):
        run = trainer(plugins=[plugin()])
        with pytest.raises(TypeError, match=r"\['settings'\].*pickle.*ignore=\['settings'\]"):
            run.fit(Model(value))
        assert run.global_step == 0
    loop = Namespace()
    loop.itself = loop
    with pytest.raises(ValueError, match="contains itself"):
        plugin().save_checkpoint({"loop": loop}, "loop.ckpt")
    with pytest.raises(ValueError, match="could not resume"):
        trainer(strategy=pl.pytorch.strategies.ModelParallelStrategy(), plugins=[plugin()])
    assert not list(Path().rglob("*.ckpt"))


def a_file_imports_and_runs_nothing():
    Path("planted.py").write_text("raise SystemExit('imported')")
    sys.path.insert(0, os.getcwd())
    stored = [
        ("enum", ("planted", "Kind", "A"), "Import that before loading"),
        ("enum", ("os", "system", "A"), "has not defined"),
        ("enum", ("__main__", "Mode", "SLOW"), "no member 'SLOW'"),
        ("dataclass", ("subprocess", "Popen", {}), "add_safe_globals"),
        ("config", "a: ${oc.env:HOME}", "neither a dict nor a list"),
        ("timedelta", "x", "cannot read its 'timedelta'"),
        ("planted.Kind", 1, "needs a newer tensorlift"),
    ]
    for kind, value, cause in stored:
        tensorlift.save_state({"a": {"tensorlift.kind": kind, "value": value}}, "a.safetensors")
        with pytest.raises(tensorlift.SafetensorError, match=f"a.safetensors: .*{cause}"):
            plugin().load_checkpoint("a.safetensors")


def the_switch():
    """A run goes from Lightning's own files to ours, and cannot go back in silence."""

    def resumed(folder, steps):
        return fit(every_step(folder, save_last=True), steps=steps, resume="last").state_dict()

    expected = [resumed("theirs", steps) for steps in (2, 4, 6)][-1]
    resumed("run", 2)
    with tensorlift.enable(checkpoints=True), slow_disk() as disk:
        assert not is_ours("run/last.ckpt")
        assert Model.load_from_checkpoint("run/last.ckpt").hparams.width == 3
        disk.patience = 0
        same([resumed("run", steps) for steps in (4, 6)][-1], expected)
        assert (is_ours("run/last.ckpt"), disk.saves) == (True, 4)

        fabric = pl.Fabric(accelerator="cpu")
        fabric.save("fabric.ckpt", {"step": 1})
        assert (is_ours("fabric.ckpt"), disk.saves) == (True, 4)
        theirs = pl.pytorch.plugins.TorchCheckpointIO()
        assert trainer(plugins=[theirs]).strategy.checkpoint_io is theirs
        with pytest.warns(UserWarning, match="leaves Lightning's ModelParallelStrategy"):
            trainer(strategy=pl.pytorch.strategies.ModelParallelStrategy())
    for weights_only in (True, False):
        with pytest.raises(Exception, match=r"(?i)pickl|load|index|stack|decode|input"):
            torch.load("run/last.ckpt", weights_only=weights_only)
    assert isinstance(trainer().strategy.checkpoint_io, type(theirs))


def only_reading():
    expected = torch.arange(32.0)
    tensorlift.save_state(
        {"state_dict": Model().state_dict() | {"head.bias": expected}}
        | {"pytorch-lightning_version": pl.__version__},
        "a.safetensors",
    )
    content = Path("a.safetensors").read_bytes()
    Path("a.ckpt").write_bytes(content)
    tensorlift.enable(checkpoints=True)
    for source in ("a.ckpt", Path("a.ckpt"), io.BytesIO(content)):
        same(Model.load_from_checkpoint(source).head.bias.data, expected)
    for where in ("meta", torch.device("meta"), {"cpu": "meta"}):
        assert plugin().load_checkpoint("a.ckpt", where)["state_dict"]["head.bias"].is_meta
    Path("a.ckpt").write_bytes(content[:-1] + bytes([content[-1] ^ 1]))
    with pytest.raises(tensorlift.ChecksumError, match=r"a\.ckpt"):
        Model.load_from_checkpoint("a.ckpt")
    with pytest.raises(FileNotFoundError, match="absent"):
        plugin().load_checkpoint("absent.ckpt")


def the_older_package():
    tensorlift.enable(checkpoints=True)
    import pytorch_lightning as old

    class Old(Training, old.LightningModule):
        def __init__(self):
            super().__init__()
            self.build()

    for folder, plugins in (("default", []), ("given", [plugin()])):
        callback = every_step(folder, old.callbacks.ModelCheckpoint, save_last="link")
        with slow_disk() as disk:
            disk.patience = 0
            trainer(2, old, callbacks=[callback], plugins=plugins).fit(model := Old())
        assert (disk.saves, is_ours(f"{folder}/last.ckpt")) == (2, True)
        same(
            Old.load_from_checkpoint(f"{folder}/last.ckpt", "cpu").state_dict(), model.state_dict()
        )


def command_line():
    from lightning.pytorch.cli import LightningCLI

    sys.argv[1:] = []
    common = ["fit", "--trainer.plugins=tensorlift.lightning.CheckpointIO"]
    options = {"trainer_defaults": QUIET | {"accelerator": "cpu"}, "save_config_callback": None}
    first = LightningCLI(
        Model, args=[*common, "--trainer.max_steps=2", "--model.width=7"], **options
    )
    path = first.trainer.checkpoint_callback.best_model_path
    assert is_ours(path)
    second = LightningCLI(
        Model, args=[*common, "--trainer.max_steps=3", "--ckpt_path", path], **options
    )
    assert second.model.hparams.width == Model.load_from_checkpoint(path).hparams.width == 7


def remote_files():
    with slow_disk() as disk:
        disk.patience = 0
        for steps in (2, 4):
            callback = every_step("memory://run", save_last=True)
            resume = "memory://run/last.ckpt" if steps == 4 else None
            model = fit(callback, steps=steps, plugins=[plugin()], resume=resume)
    names = fsspec.filesystem("memory").ls("run", detail=False)
    assert (sorted(names), disk.saves) == (["/run/epoch=0-step=4.ckpt", "/run/last.ckpt"], 4)
    loaded = Model.load_from_checkpoint("memory://run/last.ckpt", "cpu")
    same(loaded.state_dict(), model.state_dict())
    assert not list(Path(os.environ["TMPDIR"]).glob("tensorlift-*"))


def tuner():
    """It saves, loads and removes a checkpoint of its own."""
    run, model = trainer(plugins=[plugin()]), Model()
    model.lr, before = 0.1, {name: it.clone() for name, it in model.state_dict().items()}
    pl.pytorch.tuner.Tuner(run).lr_find(model, num_training=3)
    same(model.cpu().state_dict(), before)
    assert not list(Path().glob("*.ckpt"))


def on_one_fabric_rank(fabric):
    model = torch.nn.Linear(2, 2)
    model, optimizer = fabric.setup(model, torch.optim.Adam(model.parameters()))
    state = AttributeDict(model=model, optimizer=optimizer, step=0, mode=Mode.FAST)
    with slow_disk() as disk:
        for state.step in (1, 2):
            fabric.backward(model(torch.ones(2)).sum())
            optimizer.step()
            expected = model.weight.detach().clone(), state.step
            fabric.save("fabric/state.pt", state)
            model.weight.data.zero_()
            state.step = None
            fabric.load("fabric/state.pt", state)
            same((model.weight.data, state.step), expected)
    assert disk.waited == (2 if fabric.is_global_zero else 0)


def fabric_on_two_ranks():
    options = {"accelerator": "cpu", "strategy": "ddp_fork", "devices": 2}
    pl.Fabric(**options, plugins=[plugin()]).launch(on_one_fabric_rank)


def trainer_on_two_ranks():
    def load(trainer, model, *_):
        if trainer.global_step and trainer.global_rank == 1:
            same(Model.load_from_checkpoint("run/last.ckpt").state_dict(), model.state_dict())

    tensorlift.enable(checkpoints=True)
    callbacks = [every_step(save_last=True), LambdaCallback(on_train_batch_start=load)]
    with slow_disk():
        model = fit(*callbacks, steps=3, strategy="ddp_fork", devices=2)
    assert is_ours("run/last.ckpt")
    same(Model.load_from_checkpoint("run/last.ckpt").state_dict(), model.state_dict())


def spawned_ranks():
    """They have not called `enable`, and get their plugin by unpickling."""
    tensorlift.enable(checkpoints=True)
    model = fit(every_step(save_last="link"), steps=3, strategy="ddp_spawn", devices=2)
    assert is_ours("run/last.ckpt")
    same(Model.load_from_checkpoint("run/last.ckpt").state_dict(), model.state_dict())


def forked(work):
    if child := os.fork():
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    try:
        work()
        os._exit(0)
    except BaseException:
        traceback.print_exc()
        os._exit(1)


def kills(count, last):
    """Lightning saves no random state, so its own run is stopped at the same steps."""
    count, last = int(count), {"file": True, "link": "link"}[last]
    steps, chance = 8 + 4 * count, random.Random(count)

    def run(folder, *callbacks):
        saving = every_step(folder, every_n_train_steps=2, save_last=last)
        model = fit(saving, *callbacks, steps=steps, resume="last")
        torch.save(model.state_dict(), f"{folder}.pt")

    def at_step(step, fate):
        pending = [fate]

        def check(trainer, *_):
            if pending and trainer.global_step >= step:
                pending.pop()()
            if trainer.global_step == steps - 1:
                die()

        return LambdaCallback(on_train_batch_start=check)

    def ours(*callbacks):
        tensorlift.enable(checkpoints=True)
        run("run", *callbacks)

    def newest():
        lasts = list(Path("run").glob("last*.ckpt"))
        assert lasts
        assert all(it.exists() for it in lasts)
        return tensorlift.load_state([max(lasts, key=os.path.getmtime)], select=["global_step"])

    stops, in_a_save = [], 0
    for number in range(count):
        fate = [
            partial(die_at_file_operation, chance.randrange(30)) if number else die_in_a_save,
            partial(die_after, chance.uniform(0, 0.04)),
        ][number % 2]
        killing = at_step(4 * number + 5 + chance.randrange(4), fate)
        before = set(Path("run").glob(".tensorlift-*"))
        assert forked(partial(ours, killing)) == -signal.SIGKILL
        in_a_save += bool(set(Path("run").glob(".tensorlift-*")) - before)
        stops.append(newest()["global_step"])
    assert stops == sorted(stops)
    assert forked(ours) == 0
    for stop in dict.fromkeys(stops):
        assert forked(partial(run, "theirs", at_step(stop, die))) == -signal.SIGKILL
    assert forked(partial(run, "theirs")) == 0
    assert (is_ours("run/last.ckpt"), is_ours("theirs/last.ckpt")) == (True, False)
    same(torch.load("run.pt"), torch.load("theirs.pt"))
    assert not list(Path("run").glob(".*"))
    print(json.dumps({"in a save": in_a_save, "steps resumed from": len(set(stops))}))


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
