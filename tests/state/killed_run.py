"""Runs the manual's training loop in forks, kills them, and resumes: killed_run.py DEVICE KILLS

It prints what the kills hit, and fails unless the run ends as an unbroken one does.
"""

import json
import os
import random
import re
import signal
import sys
import traceback
from pathlib import Path

import safetensors.torch
import torch
from support.kills import die, die_after, die_at_file_operation, die_in_a_save
from torch.optim.optimizer import register_optimizer_step_post_hook

import tensorlift

DEVICE, KILLS = sys.argv[1], int(sys.argv[2])
MANUAL = (
    (Path(__file__).parents[2] / "docs/training.md").read_text().partition("## Your own loop")[2]
)
LOOP = re.search("```python\n(.*?)```", MANUAL, re.DOTALL)[1].replace('"cuda"', repr(DEVICE))
STEPS = int(re.search("steps = ([0-9]+)", LOOP)[1])


def run(folder, step=None, fate=None):
    """Returns the exit code of a fork. `fate` is called once that has reached `step`."""
    if child := os.fork():
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    try:
        os.makedirs(folder, exist_ok=True)
        os.chdir(folder)
        torch.set_num_threads(1)
        torch.use_deterministic_algorithms(True)
        names, pending = {}, [fate] if fate else []

        def after_step(*_):
            if pending and names["step"] >= step:
                pending.pop()()
            if fate and names["step"] == STEPS - 1:
                die()

        register_optimizer_step_post_hook(after_step)
        exec(LOOP, names)
        safetensors.torch.save_file(names["model"].state_dict(), "final.safetensors")
        assert names["history"].load()["step"] == STEPS - 1
        os._exit(0)
    except BaseException:
        traceback.print_exc()
        os._exit(1)


if DEVICE == "cpu":  # Or each fork would import it. It may start a GPU's driver, which none may.
    import torch._dynamo

assert run("unbroken") == 0
chance, history = random.Random(KILLS), tensorlift.History("killed/run")
resumed_from, in_a_save = set(), 0
for number, step in enumerate(sorted(chance.choices(range(STEPS - 10), k=KILLS))):
    fates = [
        (lambda: die_at_file_operation(chance.randrange(24))) if number else die_in_a_save,
        lambda: die_after(chance.uniform(0, 0.03)),
    ]
    chance.random()  # Each fork draws its own moment.
    before = set(Path("killed/run").glob(".tensorlift-*"))
    assert run("killed", step, fates[number % 2]) == -signal.SIGKILL
    in_a_save += bool(set(Path("killed/run").glob(".tensorlift-*")) - before)
    resumed_from.add(history.latest)
assert run("killed") == 0

final, expected = (Path(it, "final.safetensors").read_bytes() for it in ("killed", "unbroken"))
assert final == expected
files = [
    {it.relative_to(folder) for it in Path(folder).rglob("*") if it.is_file()}
    for folder in ("killed", "unbroken")
]
assert files[0] == files[1]
print(json.dumps({"in a save": in_a_save, "steps resumed from": len(resumed_from - {None})}))
