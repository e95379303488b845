"""Small training runs for the scenarios of `enable(checkpoints=True)`, and forks to kill."""

import multiprocessing.connection
import os
import random
import signal
import socket
import threading
import warnings
from pathlib import Path

import accelerate
import numpy
import torch
import transformers
from transformers import Trainer, TrainerCallback, TrainingArguments

TOKENS = torch.randint(500, (28, 16), generator=torch.Generator().manual_seed(0))
DATA = [{"input_ids": it, "labels": it} for it in TOKENS]


def small_model(lora=False):
    """GPT-2 has dropout, and a head that is tied."""
    transformers.set_seed(0)
    config = transformers.GPT2Config(
        vocab_size=500, n_positions=16, n_embd=64, n_layer=1, n_head=2, bos_token_id=0
    )
    config.eos_token_id = 0
    model = transformers.GPT2LMHeadModel(config)
    if lora:
        import peft

        adapter = peft.LoraConfig(task_type="CAUSAL_LM", lora_dropout=0.2, fan_in_fan_out=True)
        return peft.get_peft_model(model, adapter)
    return model


def on(**events):
    """A callback whose functions get the Trainer's state and control."""

    def method(function):
        def event(self, args, state, control, **_):
            function(state, control)

        return event

    return type("On", (TrainerCallback,), {f"on_{k}": method(v) for k, v in events.items()})()


def stop_at(step):
    def stop(state, control):
        if state.global_step == step:
            control.should_save = control.should_training_stop = True

    return on(step_end=stop)


def trainer_for(folder, *callbacks, model=None, kind=Trainer, **settings):
    usual = {"max_steps": 4, "save_steps": 2, "learning_rate": 1e-2, "report_to": []}
    usual |= {"per_device_train_batch_size": 2, "disable_tqdm": True, "use_cpu": True}
    usual |= {"ddp_find_unused_parameters": False, "logging_strategy": "no"}
    arguments = TrainingArguments(str(folder), **usual | settings)
    trainer = kind(
        model or small_model(),
        arguments,
        train_dataset=DATA,
        eval_dataset=DATA[:2],
        callbacks=list(callbacks),
    )
    # Or every rank would have the same generators, and could take another's.
    transformers.set_seed(arguments.process_index)
    return trainer


class Progress:
    step = 0

    def state_dict(self):
        return {"step": self.step}

    def load_state_dict(self, state):
        self.step = state["step"]


class Loop:
    """A run with accelerate, which uses every generator."""

    def __init__(self, folder=None, cpu=True, **project):
        project = accelerate.utils.ProjectConfiguration(folder and str(folder), **project)
        self.accelerator = accelerate.Accelerator(cpu=cpu, project_config=project)
        model = small_model().train()
        optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
        schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.99)
        self.model, self.optimizer, self.schedule = self.accelerator.prepare(
            model, optimizer, schedule
        )
        self.progress = Progress()
        self.accelerator.register_for_checkpointing(self.progress)
        transformers.set_seed(self.accelerator.process_index)

    def step(self):
        batch = TOKENS[[random.randrange(28), numpy.random.randint(28)]].to(self.accelerator.device)
        self.accelerator.backward(self.model(batch, labels=batch).loss)
        self.optimizer.step()
        self.schedule.step()
        self.optimizer.zero_grad()
        self.progress.step += 1


def weights(model):
    return {name: it.detach().clone() for name, it in model.state_dict().items()}


def names_in(folder):
    return sorted(it.name for it in Path(folder).iterdir())


def kill_after(seconds):
    timer = threading.Timer(seconds, os.kill, (os.getpid(), signal.SIGKILL))
    timer.daemon = True
    timer.start()


def in_forks(function, *arguments, ranks=1, may_be_killed=False):
    """Returns whether it was killed. When one rank fails, so do the others, as under torchrun."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]

    python_state = random.getstate()

    def run(rank):
        random.setstate(python_state)  # A fork seeds it anew.
        if ranks > 1:
            os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), MASTER_PORT=str(port))
            os.environ.update(WORLD_SIZE=str(ranks), LOCAL_WORLD_SIZE=str(ranks))
            os.environ.update(MASTER_ADDR="127.0.0.1", GLOO_SOCKET_IFNAME=socket.if_indextoname(1))
            torch.distributed.init_process_group("gloo")
        warnings.filterwarnings("error", ".*tensorlift")
        function(*arguments)
        if ranks > 1:
            torch.distributed.barrier()

    fork = multiprocessing.get_context("fork").Process
    forks = [fork(target=run, args=(rank,)) for rank in range(ranks)]
    for it in forks:
        it.start()
    while (alive := [it for it in forks if it.exitcode is None]) and not any(
        it.exitcode for it in forks
    ):
        assert multiprocessing.connection.wait([it.sentinel for it in alive], 200), "it hangs"
    codes = [it.exitcode for it in forks]
    for it in forks:
        it.kill()
        it.join()
    killed = -signal.SIGKILL in codes
    assert (killed and may_be_killed) or not any(codes), (function.__name__, codes)
    return killed
