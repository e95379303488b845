"""What `enable(checkpoints=True)` promises. Each scenario runs in a fork of its own."""

import contextlib
import errno
import json
import os
import pickle
import shutil
import signal
import threading
import time
import warnings
import zipfile
from pathlib import Path
from unittest import mock

import accelerate
import pytest
import safetensors.torch
import torch
import transformers
from support.files import assert_same
from support.libraries import GPU, Meter, weight_bytes
from support.trainers import (
    Loop,
    in_forks,
    names_in,
    on,
    small_model,
    stop_at,
    trainer_for,
    weights,
)
from transformers import Trainer, integrations, trainer_utils

import tensorlift
from tensorlift._bench import training
from tensorlift._integrations.checkpoints import deferred, parts, ranks, staged
from tensorlift._save import background, snapshot

SCENARIOS = []
IS_OLDEST = transformers.__version__.startswith("4.")


def scenario(function=None, *, ranks=1):
    def register(function):
        SCENARIOS.append(function.__name__)
        return lambda folder: in_forks(function, folder, ranks=ranks)

    return register(function) if function else register


def checkpoints():
    return tensorlift.enable(checkpoints=True)


@contextlib.contextmanager
def before_each_write(action):
    """Yields, for each large file, whether a thread wrote it."""
    run_save, in_background = deferred.run_save, []

    def write(*arguments):
        in_background.append(threading.current_thread() is not threading.main_thread())
        action()
        run_save(*arguments)

    with mock.patch.object(deferred, "run_save", write):
        yield in_background


def slow_disk():
    return before_each_write(lambda: time.sleep(0.05))


def trained(folder, *callbacks, resume=None, **settings):
    trainer = trainer_for(folder, *callbacks, **settings)
    trainer.train(resume and str(resume))
    return weights(trainer.model)


def pickles_in(folder):
    return [it.name for it in folder.rglob("*") if it.is_file() and zipfile.is_zipfile(it)]


@scenario
def training_goes_on_while_the_library_s_own_files_are_written(folder):
    with tensorlift.enable():
        expected = trained(folder / "theirs")
    assert "optimizer.pt" in pickles_in(folder / "theirs")
    went_on = threading.Event()

    def look(state, _):
        if state.global_step == 3:
            assert not any((folder / "ours").glob("checkpoint-*"))
            went_on.set()

    with checkpoints(), before_each_write(lambda: went_on.wait(20)) as in_background:
        assert_same(trained(folder / "ours", on(step_end=look)), expected)
    assert in_background == [True] * 6
    assert names_in(folder / "ours") == ["checkpoint-2", "checkpoint-4"]
    ours, theirs = (folder / it / "checkpoint-2" for it in ("ours", "theirs"))
    assert names_in(ours) == sorted([*names_in(theirs), "training_state"])
    for name in ("model.safetensors", "config.json", "trainer_state.json"):
        assert (ours / name).read_bytes() == (theirs / name).read_bytes()
    assert pickles_in(ours) == ["training_args.bin"]
    transformers.AutoModelForCausalLM.from_pretrained(ours)

    expected = trained(folder / "a", resume=theirs)
    with pytest.raises(pickle.UnpicklingError):
        trained(folder / "b", resume=ours)
    with checkpoints():
        assert_same(trained(folder / "c", resume=theirs), expected)
        with mock.patch("torch.load", side_effect=AssertionError):
            assert_same(trained(folder / "d", resume=ours), expected)


@scenario
def a_folder_that_the_library_has_overwritten_resumes_from_its_state(folder):
    with checkpoints():
        trained(folder, learning_rate=0.5)
    expected = trained(folder)
    with checkpoints():
        assert_same(trained(folder, resume=folder / "checkpoint-2"), expected)
        assert_same(trained(folder), expected)
        assert_same(trained(folder, resume=folder / "checkpoint-2"), expected)


@scenario
def the_best_is_recorded_kept_and_loaded(folder):
    def run(place, **settings):
        scores = iter([1, 3, 2, 2, 0])
        settings |= {"eval_strategy": "steps", "eval_steps": 1, "save_steps": 1, "max_steps": 5}
        trainer = trainer_for(place, metric_for_best_model="score", **settings)
        trainer.compute_metrics = lambda _: {"score": next(scores)}
        trainer.train()
        states = [json.loads(it.read_text()) for it in sorted(place.glob("*/trainer_state.json"))]
        bests = [os.path.relpath(it["best_model_checkpoint"], place) for it in states]
        return weights(trainer.model), names_in(place), bests

    for limit, load in ((1, False), (3, True)):
        settings = {"save_total_limit": limit, "load_best_model_at_end": load}
        expected = run(folder / f"theirs{limit}", **settings)
        with checkpoints(), slow_disk() as in_background:
            found = run(folder / f"ours{limit}", **settings)
        assert all(in_background)
        assert "checkpoint-2" in found[1]
        assert_same(found[0], expected[0])
        assert found[1:] == expected[1:]


@scenario(ranks=2)
def every_rank_finds_the_best_and_the_last(folder):
    settings = {"eval_strategy": "steps", "eval_steps": 2, "load_best_model_at_end": True}
    ended = on(train_end=lambda *_: (folder / "checkpoint-4" / "model.safetensors").stat())
    with checkpoints(), slow_disk():
        trainer = trainer_for(folder, ended, metric_for_best_model="step", **settings)
        trainer.compute_metrics = lambda _: {"step": trainer.state.global_step}
        trainer.train()
    best = Path(trainer.state.best_model_checkpoint)
    assert best == folder / "checkpoint-4"
    assert len(list(best.glob("training_state/rng_state_[01].*"))) == 2


@scenario
def a_callback_has_the_folder_and_is_part_of_the_checkpoint(folder):
    def add(state, _):
        checkpoint = folder / f"checkpoint-{state.global_step}"
        safetensors.torch.load_file(checkpoint / "model.safetensors")
        if state.global_step == 4:
            os.kill(os.getpid(), signal.SIGKILL)
        (checkpoint / "extra").touch()

    def run():
        with checkpoints(), slow_disk():
            trained(folder, on(save=add), save_total_limit=1)

    assert in_forks(run, may_be_killed=True)
    with checkpoints():
        assert trainer_utils.get_last_checkpoint(folder) == str(folder / "checkpoint-2")
        assert (folder / "checkpoint-2" / "extra").exists()
        trainer_for(folder, on(save=lambda *_: None), save_total_limit=1).train(True)
    assert names_in(folder) == ["checkpoint-4"]


@scenario
def a_folder_that_the_library_left_unfinished_is_passed_over(folder):
    expected = trained(folder)
    (folder / "checkpoint-4" / "trainer_state.json").unlink()
    (folder / "checkpoint-4" / "mine").touch()
    with checkpoints():
        (trainer := trainer_for(folder)).train(resume_from_checkpoint=True)
    assert_same(weights(trainer.model), expected)
    assert {"mine", "trainer_state.json"} <= set(names_in(folder / "checkpoint-4"))


@scenario
def only_loggers_that_upload_make_a_save_wait(folder):
    def logger(kind, **attributes):
        """It has the real `on_save`, and no client."""
        callback = type("Logger", (transformers.TrainerCallback,), {"on_save": kind.on_save})()
        vars(callback).update(attributes, _initialized=False)
        return callback

    wandb, mlflow = integrations.WandbCallback, integrations.MLflowCallback
    quiet = [logger(wandb, _log_model="end"), logger(mlflow, _log_artifacts=False)]
    for loggers in (quiet, [logger(wandb, _log_model="checkpoint")], [logger(mlflow)]):
        with checkpoints(), before_each_write(int) as in_background:
            trained(folder, *loggers, max_steps=1)
        assert set(in_background) == {loggers is quiet}


@scenario
def a_push_finds_the_folder(folder):
    pushed = []
    with checkpoints(), slow_disk():
        trainer = trainer_for(folder)
        trainer.args.push_to_hub = True  # Only now, so that it makes no repository.
        trainer._push_from_checkpoint = lambda it: pushed.append((it, names_in(it)))
        trainer.train()
    assert pushed == [(str(it), names_in(it)) for it in sorted(folder.iterdir())]


@scenario
def a_subclass_may_swap_weights_and_use_the_folder(folder):
    class Swapping(Trainer):
        def save_model(self, *arguments, **options):
            bias = self.model.transformer.ln_f.bias.data
            kept = bias.clone()
            bias.fill_(7)
            super().save_model(*arguments, **options)
            bias.copy_(kept)

    class Using(Trainer):
        def _save_checkpoint(self, model, trial):
            super()._save_checkpoint(model, trial)
            (folder / f"checkpoint-{self.state.global_step}" / "model.safetensors").stat()

    with checkpoints(), slow_disk():
        trained(folder, kind=Using, max_steps=1)
        trained(folder, kind=Swapping, max_steps=2)
    assert tensorlift.load(folder / "checkpoint-2")["transformer.ln_f.bias"].eq(7).all()


@scenario
def what_a_subclass_or_a_hook_saves_beside_the_folder_is_kept(folder):
    def save_beside(to):
        os.makedirs(f"{to}-ema", exist_ok=True)
        Path(f"{to}-ema", "weights").touch()
        Path(to).with_name("latest").write_text(Path(to).name)

    class Averaging(Trainer):
        def save_model(self, output_dir, **options):
            super().save_model(output_dir, **options)
            save_beside(output_dir)

    accelerator = Loop().accelerator
    accelerator.register_save_state_pre_hook(lambda _, __, to: save_beside(to))
    with checkpoints():
        trained(folder, kind=Averaging, max_steps=1)
        (folder / "last").mkdir()  # So the save is staged inside it.
        accelerator.save_state(folder / "last")
    assert names_in(folder) == ["checkpoint-1", "checkpoint-1-ema", "last", "last-ema", "latest"]
    assert len(list(folder.glob("*-ema/weights"))) == 2
    assert (folder / "latest").read_text() == "last"


@scenario
def a_callback_that_fails_costs_no_older_checkpoint(folder):
    failing = on(save=lambda state, _: 1 / (4 - state.global_step))
    with checkpoints(), pytest.raises(ZeroDivisionError):
        trained(folder, failing, save_total_limit=1)
    assert names_in(folder) == ["checkpoint-2", "checkpoint-4"]


@scenario
def a_save_on_sigterm_is_complete_when_it_returns(folder):
    def terminate(state, _):
        if state.global_step == 3:
            signal.raise_signal(signal.SIGTERM)
            if not IS_OLDEST:
                manager.kill_wait, manager.is_checkpoint_requested = 0, True
                manager.execute_jit_checkpoint()
            assert names_in(folder) == ["checkpoint-3"]
            assert "checkpoint-is-incomplete.txt" not in names_in(folder / "checkpoint-3")
            tensorlift.load_state(folder / "checkpoint-3/training_state/optimizer.safetensors")
            seen.append(state.global_step)

    seen = []
    with checkpoints(), slow_disk():
        trainer = trainer_for(folder, on(step_end=terminate), save_total_limit=1)
        signal.signal(signal.SIGTERM, lambda *_: trainer._save_checkpoint(trainer.model, None))
        if not IS_OLDEST:
            from transformers.trainer_jit_checkpoint import CheckpointManager

            manager = CheckpointManager(trainer)
        trainer.train()
    assert seen == [3]


@scenario
def a_failed_save_stops_the_run_and_removes_nothing(folder):
    def fill_the_disk():
        if (folder / "checkpoint-2").exists():
            raise OSError(errno.ENOSPC, "No space left on device")

    for steps in (4, 8):
        shutil.rmtree(folder)
        with checkpoints(), before_each_write(fill_the_disk):
            trainer = trainer_for(folder, save_total_limit=1, max_steps=steps)
            with pytest.raises(OSError, match="checkpoint-4"):
                trainer.train()
        assert names_in(folder) == ["checkpoint-2"]
        assert trainer.state.global_step <= 6


@scenario
def without_room_for_a_snapshot_the_save_waits(folder):
    with (
        checkpoints(),
        mock.patch.object(snapshot, "available_memory", return_value=1000),
        before_each_write(lambda: (folder / "checkpoint-4").exists() and 1 / 0) as in_background,
        pytest.warns(RuntimeWarning, match="does not fit"),
    ):
        expected = trained(folder)
    assert in_background == [False] * 6
    with checkpoints():
        assert_same(trained(folder, resume=folder / "checkpoint-2"), expected)


@scenario
def one_snapshot_serves_every_save_and_goes_with_the_run(folder):
    allocate = mock.Mock(wraps=snapshot.memory.allocate)
    with checkpoints(), mock.patch.object(snapshot.memory, "allocate", allocate):
        trained(folder, save_steps=1)
    assert not background._saver._idle
    sizes = [it.args[0] for it in allocate.call_args_list]
    assert len(sizes) == 1
    assert 3 <= sizes[0] / weight_bytes(small_model()) < 3.3


@scenario
def other_optimizers_schedulers_and_the_scaler(folder):
    def run(place, *callbacks, resume=None, **settings):
        trainer = trainer_for(folder / place, *callbacks, max_steps=3, **settings)
        trainer.accelerator.scaler = torch.amp.GradScaler("cpu", growth_interval=1)
        trainer.train(resume)
        return weights(trainer.model) | {"scale": trainer.accelerator.scaler._scale}

    settings = {"optim": "adafactor", "lr_scheduler_type": "cosine", "warmup_steps": 1}
    run("theirs", stop_at(2), **settings)
    expected = run("theirs", resume=True, **settings)
    with checkpoints():
        run("ours", stop_at(2), **settings)
        assert_same(run("ours", resume=True, **settings), expected)
    assert (folder / "ours/checkpoint-2/training_state/scaler.safetensors").exists()


@scenario
def a_state_that_cannot_be_stored_stays_a_pickle(folder):
    def run(resume=None):
        model = small_model()
        trainer = trainer_for(folder, model=model)
        trainer.optimizer = torch.optim.AdamW(model.parameters())
        trainer.lr_scheduler = torch.optim.lr_scheduler.StepLR(trainer.optimizer, 1, 0.5)
        trainer.lr_scheduler.extra = 1j
        trainer.train(resume)
        return weights(model)

    with checkpoints(), pytest.warns(RuntimeWarning, match="scheduler.pt stays a pickle") as said:
        assert_same(run(), run(str(folder / "checkpoint-2")))
    assert sum("pickle" in str(it.message) for it in said) == 1


@scenario
def a_sharded_run_keeps_the_library_s_saving(folder):
    trainer = trainer_for(folder)
    trainer.args.fsdp = ["full_shard"]
    with checkpoints(), pytest.warns(RuntimeWarning, match="its own checkpoints") as said:
        trainer.train()
    assert sum("tensorlift" in str(it.message) for it in said) == 1
    assert "optimizer.pt" in pickles_in(folder / "checkpoint-2")


@scenario
def the_switch_is_undone_and_checks_what_it_patches(folder):
    def patched():
        return (
            dict(vars(Trainer)),
            dict(vars(accelerate.Accelerator)),
            (safetensors.torch.save_file, safetensors.torch.load_file),
            trainer_utils.get_last_checkpoint,
        )

    before = patched()
    with tensorlift.enable():
        plain = patched()
        with checkpoints():
            tensorlift.enable()
            assert all(a != b for a, b in zip(patched(), plain, strict=True))
        assert patched() == plain
    with checkpoints():
        pass
    assert patched() == before
    Trainer._save_scaler = lambda self, elsewhere: None
    with pytest.warns(RuntimeWarning, match="_save_scaler"):
        enabled = checkpoints()
    assert "transformers" in enabled.hosts
    assert Trainer.train is before[0]["train"]


@scenario
def a_mount_that_renames_no_folders(folder):
    rename = os.rename

    def only_files(source, target):
        if os.path.isdir(source):
            raise OSError(errno.ENOSYS, "Function not implemented")
        rename(source, target)

    with checkpoints(), mock.patch("os.rename", only_files):
        expected = trained(folder, save_steps=1, save_total_limit=2)
        assert names_in(folder) == ["checkpoint-3", "checkpoint-4"]
        assert_same(trained(folder, resume=folder / "checkpoint-3"), expected)


@scenario
def gpu_tensors_take_the_pump_both_ways(folder):
    """On the fake GPU, only the model lies there."""
    with checkpoints():
        first, second = (tensorlift.move(small_model(), GPU) for _ in range(2))
        with Meter() as saving:
            expected = trained(folder, model=first, save_steps=1)
        with Meter() as resuming:
            found = trained(
                folder, model=second, resume=folder / "checkpoint-2", save_strategy="no"
            )
    assert_same(found, expected)
    size = weight_bytes(first)
    assert size <= saving.bytes < 1.5 * size  # Later saves go straight to pinned memory.
    assert resuming.bytes >= size


@scenario
def the_benchmark_times_both_and_notices_a_lost_optimizer(folder):
    def rows(pattern):
        jobs = training.run({"a": (64, 32), "b": (7,)}, folder, [pattern], 1, str)["jobs"]
        return [(it["bytes_correct"], len(it["seconds"])) for job in jobs for it in job["rows"]]

    with before_each_write(int) as in_background:
        assert rows("trainer") == [(True, 1)] * 4
    assert in_background == [True] * 6
    with mock.patch.object(parts, "restore"):
        assert rows("tensorlift.enable") == [(False, 1)] * 2


def stepped(loop, steps=2):
    for _ in range(steps):
        loop.step()
    return weights(loop.model)


@scenario
def accelerate_resumes_both_kinds_and_fails_alone(folder):
    stepped(loop := Loop())
    loop.accelerator.save_state(folder / "theirs")
    loop.accelerator.register_save_state_pre_hook(lambda _, __, to: Path(to, "hook").touch())
    with checkpoints():
        assert loop.accelerator.save_state(folder / "ours") == folder / "ours"
    expected = stepped(loop)
    assert names_in(folder) == ["ours", "theirs"]
    assert not pickles_in(folder / "ours")
    assert {*names_in(folder / "ours")} == {*names_in(folder / "theirs"), "hook", "training_state"}
    assert len({it.read_bytes() for it in folder.glob("*/model.safetensors")}) == 1
    with checkpoints():
        (loop := Loop()).accelerator.load_state(folder / "theirs")
        assert_same(stepped(loop), expected)
        with mock.patch("torch.load", side_effect=FileNotFoundError) as unpickle:
            (loop := Loop()).accelerator.load_state(folder / "ours")
        assert not any(os.path.exists(it.args[0]) for it in unpickle.call_args_list)
        assert_same(stepped(loop), expected)
    assert loop.progress.step == 4
    with pytest.raises(pickle.UnpicklingError):
        Loop().accelerator.load_state(folder / "ours")


@scenario
def accelerate_removes_nothing_before_the_new_one_is_durable(folder):
    loop = Loop(folder, automatic_checkpoint_naming=True, total_limit=1)
    with checkpoints():
        loop.accelerator.save_state()
        with before_each_write(lambda: 1 / 0), pytest.raises(ZeroDivisionError):
            loop.accelerator.save_state()
        assert names_in(folder / "checkpoints") == ["checkpoint_0"]
        assert names_in(saved := loop.accelerator.save_state())
    assert list((folder / "checkpoints").iterdir()) == [saved]


@scenario
def a_kill_between_two_renames_in_a_folder_that_exists(folder):
    def save_and_die(after):
        replace = staged.replace

        def counted(*paths):
            replace(*paths)
            if next(left, None) is None:
                os.kill(os.getpid(), signal.SIGKILL)

        left, staged.replace = iter(range(after)), counted
        loop.accelerator.save_state(folder)

    (folder / "mine").touch()
    with checkpoints():
        (loop := Loop()).accelerator.save_state(folder)
        names = names_in(folder)
        for after in (0, 4):
            stepped(loop)
            assert in_forks(save_and_die, after, may_be_killed=True)
            expected = stepped(loop)
            (loop := Loop()).accelerator.load_state(folder)
            assert_same(stepped(loop), expected)
        loop.accelerator.save_state(folder)
    assert names_in(folder) == names
    assert "mine" in names


@scenario(ranks=2)
def accelerate_saves_on_the_first_rank_alone_too(folder):
    ranks.PATIENCE_SECONDS = 0.2
    accelerator = (loop := Loop()).accelerator
    with checkpoints():
        stepped(loop)
        if accelerator.is_main_process:
            accelerator.save_state(folder / "alone")
        stepped(loop)
        accelerator.load_state(folder / "alone")
    assert loop.progress.step == 2
    assert names_in(folder) == ["alone"]


@scenario(ranks=2)
def accelerate_asks_each_rank_for_a_state_once_and_only_to_save(folder):
    """A `state_dict` may gather from the ranks, or start a data loader, which draws a seed."""
    accelerator = Loop().accelerator
    objects = [mock.Mock(["state_dict", "load_state_dict"]) for _ in range(2)]
    for it, value in zip(objects, (1, 1j), strict=True):  # The second stays a pickle.
        it.state_dict.return_value = {"value": value}
    accelerator.register_for_checkpointing(*objects)
    warnings.filterwarnings("ignore", ".*stays a pickle")
    with checkpoints():
        accelerator.save_state(folder)
        assert [it.state_dict.call_count for it in objects] == [1, 1]
        accelerator.load_state(folder)
    for it in objects:
        it.state_dict.assert_called_once()
        it.load_state_dict.assert_called_once_with(it.state_dict.return_value)
