"""Forks the example's trainer and follower, and kills each at random: killed_pair.py KILLS URL

With a URL the history is in that bucket.
"""

import json
import os
import random
import runpy
import signal
import sys
import traceback
import warnings
from functools import partial
from pathlib import Path

import torch
from support.kills import die_after, die_at_file_operation

import tensorlift
from tensorlift._load.deltas.landing import DerivedCopies

KILLS, URL = int(sys.argv[1]), sys.argv[2]
REAL = tensorlift.History
warnings.simplefilter("error", UserWarning)  # Such as of a damaged step.


def weights(model):
    return torch.cat([it.flatten().bfloat16() for it in model.state_dict().values()]).cpu()


class Watched(REAL):
    """Compares every update with what the trainer held, by files of its own."""

    fate = None

    def __init__(self, location, **options):
        super().__init__(URL or location, **options)

    def save(self, state, step, **options):
        torch.save(weights(state["model"]), f"{step}.pt")
        self.meet_fate()
        return super().save(state, step, **options)

    def load(self, step=None, *, into):
        state = super().load(step, into=into)
        expected = torch.load(f"{state['step']}.pt")
        assert torch.equal(weights(into["model"]).view(torch.int16), expected.view(torch.int16))
        if step is not None:
            note("updates")
            self.meet_fate()
        return state

    def meet_fate(self):
        self.calls_left -= 1
        if self.calls_left == 0 and self.fate:
            self.fate()


def note(event):
    with open("events", "a") as events:
        print(event, file=events)


def start(role, last_step, fate=None, calls=0):
    if fork := os.fork():
        return fork
    try:
        torch.set_num_threads(1)
        torch.manual_seed(chance.getstate()[1][-1])
        tensorlift.History, Watched.fate, Watched.calls_left = Watched, staticmethod(fate), calls
        trace = DerivedCopies._trace

        def tracing(self, *arguments):
            trace(self, *arguments)
            if self._plan.tally.unchanged_bytes:
                note("in place")

        DerivedCopies._trace = tracing
        runpy.run_path(Path(__file__).parents[2] / "examples/follow_training.py")[role](last_step)
        tensorlift._save.outcome.wait_for_saves()
        os._exit(0)
    except BaseException:
        traceback.print_exc()
        os._exit(1)


def start_doomed(role):
    fates = [partial(die_after, chance.uniform(0, 0.05))]
    if not URL:
        fates.append(partial(die_at_file_operation, chance.randrange(30), "/weights"))
    return start(role, 10**6, chance.choice(fates), chance.randint(2, 7))


def end(fork):
    os.kill(fork, signal.SIGKILL)
    assert os.waitstatus_to_exitcode(os.waitpid(fork, 0)[1]) == -signal.SIGKILL


chance, kills = random.Random(0), {"train": 0, "follow": 0}
running = {start_doomed(role): role for role in kills}
try:
    while min(kills.values()) < KILLS:
        fork, status = os.wait()
        role = running.pop(fork)
        assert os.waitstatus_to_exitcode(status) == -signal.SIGKILL, role
        kills[role] += 1
        running[start_doomed(role)] = role
finally:
    for fork in running:
        end(fork)

last_step = max(int(it.stem) for it in Path().glob("*.pt")) + 6
for fork in [start(role, last_step) for role in kills]:
    assert os.waitpid(fork, 0)[1] == 0
history = REAL(URL or "weights/")
assert 4 <= len(history.steps) < 9
assert all(history.load(step, device="cpu")["step"] == step for step in history.steps)
events = Path("events").read_text()
print(json.dumps({it: events.count(it) for it in ("updates", "in place")}))
