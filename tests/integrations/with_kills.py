"""Runs that are killed at random moments end as the library's own do when they stop and resume."""

import os
import random
from functools import partial

import torch
from support.files import assert_same
from support.trainers import (
    Loop,
    in_forks,
    kill_after,
    names_in,
    on,
    stop_at,
    trainer_for,
    weights,
)
from support.trainers import small_model as build
from transformers import trainer_utils

import tensorlift

KILLS = int(os.environ.get("TENSORLIFT_TEST_KILLS", 2))
STEPS = 4 * KILLS + 2


class TrainerRun:
    def __init__(self, lora=False):
        self.lora = lora

    def train(self, folder, at_step, stop=None):
        """`at_step` is told of the step that it resumes from, and of each later one."""
        callbacks = [stop_at(stop), on(train_begin=(tell := lambda s, _: at_step(s.global_step)))]
        trainer = trainer_for(
            folder,
            *callbacks,
            on(step_end=tell),
            model=build(self.lora),
            max_steps=STEPS,
            save_steps=1 if stop is None else STEPS,
            save_total_limit=2,
        )
        trainer.train(trainer_utils.get_last_checkpoint(folder))
        return trainer.model

    def check(self, folder, ranks):
        for checkpoint in folder.glob("checkpoint-*"):
            model = "adapter_model" if self.lora else "model"
            assert {"trainer_state.json", f"{model}.safetensors"} <= set(names_in(checkpoint))
            states = list(checkpoint.glob("training_state/*"))
            assert len(states) == 2 + ranks
            for file in [*states, *checkpoint.glob("*.safetensors")]:
                tensorlift.load(file)
            assert (checkpoint / "model.safetensors").exists() != self.lora


class AccelerateRun:
    def __init__(self, numbered):
        self.numbered = numbered

    def train(self, folder, at_step, stop=None):
        loop = Loop(folder, automatic_checkpoint_naming=self.numbered, total_limit=1)
        place = None if self.numbered else str(folder / "latest")
        if any(folder.glob("checkpoints/checkpoint_*")) or (folder / "latest").exists():
            loop.accelerator.load_state(place)
        at_step(loop.progress.step)
        while loop.progress.step < (stop or STEPS):
            loop.step()
            at_step(loop.progress.step)
            if stop in (None, loop.progress.step):
                loop.accelerator.project_configuration.iteration = loop.progress.step
                loop.accelerator.save_state(place)
        return loop.model

    def check(self, folder, ranks):
        for checkpoint in folder.glob("checkpoints/checkpoint_*"):
            states = list(checkpoint.glob("training_state/*"))
            assert len(states) == 3 + ranks
            for file in [*states, checkpoint / "model.safetensors"]:
                tensorlift.load(file)


def killed_and_resumed(run, ranks, folder):
    ours, theirs, log = folder / "ours", folder / "theirs", folder / "resumed at"
    ours.mkdir()
    theirs.mkdir()
    chance = random.Random(os.environ.get("TRAINER_SEED", "0"))

    def keep(model, name):
        torch.save(weights(model), folder / f"{name}{os.environ.get('RANK', 0)}")

    def attempt(victim, steps, share):
        """It dies so many steps on, after a share of the time that one step and its save take."""
        tensorlift.enable(checkpoints=True)
        seen = []

        def at_step(step):
            seen.append(os.times().elapsed)
            if len(seen) == 1:
                with log.open("a") as file:
                    print(step, file=file)
            if int(os.environ.get("RANK", 0)) == victim and len(seen) == steps + 1:
                kill_after(share * max(0.02, seen[-1] - seen[-2]))
            if victim is not None and len(seen) == steps + 3:
                kill_after(0)
                while True:
                    os.sched_yield()

        keep(run.train(ours, at_step), "ours")

    in_saves = 0
    for _ in range(KILLS):
        moment = chance.randrange(ranks), 2, chance.random() * 1.5
        assert in_forks(attempt, *moment, ranks=ranks, may_be_killed=True)
        in_saves += any(ours.rglob("_tensorlift-*"))
        run.check(ours, ranks)
    in_forks(attempt, None, 0, 0, ranks=ranks)
    assert not any(ours.rglob("_tensorlift-*"))

    stops = sorted({*map(int, log.read_text().split()), STEPS} - {0})
    assert len(stops) > KILLS // 3
    for stop in stops:
        in_forks(lambda at=stop: keep(run.train(theirs, int, at), "theirs"), ranks=ranks)
    for rank in range(ranks):
        assert_same(*(torch.load(folder / f"{name}{rank}") for name in ("ours", "theirs")))
    print(f"{folder.name}: {KILLS} kills, {in_saves} in saves, resumed at {stops[:-1]}")


trainer = partial(killed_and_resumed, TrainerRun(), 1)
lora = partial(killed_and_resumed, TrainerRun(lora=True), 1)
trainer_on_two_ranks = partial(killed_and_resumed, TrainerRun(), 2)
accelerate = partial(killed_and_resumed, AccelerateRun(numbered=True), 1)
accelerate_in_one_folder = partial(killed_and_resumed, AccelerateRun(numbered=False), 1)
accelerate_on_two_ranks = partial(killed_and_resumed, AccelerateRun(numbered=False), 2)

SCENARIOS = ["trainer", "lora", "trainer_on_two_ranks"]
SCENARIOS += ["accelerate", "accelerate_in_one_folder", "accelerate_on_two_ranks"]
