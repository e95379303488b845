"""Stopping and resuming on a real GPU, with its generator, a fused optimizer and a scaler.

A fork cannot use the GPU, so these share one process.
"""

import contextlib

import torch
from integrations.with_checkpoints import before_each_write, checkpoints, stepped
from support.files import assert_same
from support.trainers import Loop, small_model, stop_at, trainer_for, weights

SCENARIOS = ["accelerate", "trainer", "lora"]
GPU = torch.cuda.is_available()

torch.use_deterministic_algorithms(True)


def accelerate(folder):
    with checkpoints():
        stepped(loop := Loop(cpu=not GPU))
        loop.accelerator.save_state(folder)
        expected = stepped(loop)
        (loop := Loop(cpu=not GPU)).accelerator.load_state(folder)
    assert_same(stepped(loop), expected)
    assert next(loop.model.parameters()).is_cuda == GPU
    assert (folder / "training_state/optimizer.safetensors").exists()


def trainer(folder, lora=False):
    def stop_and_resume(place, switch):
        settings = {"use_cpu": not GPU, "fp16": GPU, "save_steps": 1, "max_steps": 6}
        with switch:
            trainer_for(place, stop_at(3), model=small_model(lora), **settings).train()
            (resumed := trainer_for(place, model=small_model(lora), **settings)).train(True)
        assert next(resumed.model.parameters()).is_cuda == GPU
        return weights(resumed.model)

    expected = stop_and_resume(folder / "theirs", contextlib.nullcontext())
    with before_each_write(int) as in_background:
        assert_same(stop_and_resume(folder / "ours", checkpoints()), expected)
    assert in_background == [True] * 6 * (3 + GPU)


def lora(folder):
    trainer(folder, lora=True)
