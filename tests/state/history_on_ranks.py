"""`distributed.History` on forks of this process: history_on_ranks.py DEVICE SCENARIO [KILLS]

With a GPU there is one rank.
"""

import itertools
import json
import os
import random
import signal
import sys
import threading
import traceback
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from support.damage import flip_bit
from support.kills import die, die_after, die_at_file_operation, die_in_a_save
from torch.distributed.device_mesh import init_device_mesh

import tensorlift
from tensorlift import ChecksumError, TransferError, distributed
from tensorlift._save import background
from tensorlift._storage.series import Series

DEVICE, SCENARIO = sys.argv[1:3]
WORLD = 1 if DEVICE == "cuda" else 2
MEETINGS = itertools.count()


def on_ranks(work, world=WORLD):
    """Returns the exit codes. Once a rank has failed it ends the rest, as torchrun does."""
    meeting, forks = f"meeting-{next(MEETINGS)}", set()
    for rank in range(world):
        if fork := os.fork():
            forks.add(fork)
            continue
        try:
            torch.set_num_threads(1)
            backend = "nccl" if DEVICE == "cuda" else "gloo"
            store = dist.FileStore(meeting, world)
            dist.init_process_group(backend, store=store, rank=rank, world_size=world)
            work(rank)
            dist.barrier()
            os._exit(0)
        except BaseException:
            traceback.print_exc()
            os._exit(1)
    codes = []
    while forks:
        fork, status = os.wait()
        forks.remove(fork)
        codes.append(os.waitstatus_to_exitcode(status))
        for other in forks if codes[-1] else ():
            os.kill(other, signal.SIGKILL)
    return set(codes)


def new_run(rank):
    from support.sharding import fully_shard

    torch.manual_seed(0)
    model = torch.nn.Sequential(
        torch.nn.Embedding(64, 16),
        torch.nn.TransformerEncoderLayer(16, 2, 32, dropout=0.2, batch_first=True),
        torch.nn.Linear(16, 64),
    ).to(DEVICE)
    fully_shard(model, mesh=init_device_mesh(DEVICE, (dist.get_world_size(),)))
    torch.manual_seed(1 + rank)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.98)
    objects = {"model": model, "optimizer": optimizer, "scheduler": scheduler}
    return objects | {"random": tensorlift.RandomState()}


def train(run):
    tokens = torch.randint(64, (2, 8), device=DEVICE)
    loss = torch.nn.functional.cross_entropy(run["model"](tokens).flatten(0, 1), tokens.flatten())
    run["optimizer"].zero_grad()
    loss.backward()
    run["optimizer"].step()
    run["scheduler"].step()


def weights(run):
    return {name: it.full_tensor().cpu() for name, it in run["model"].state_dict().items()}


def assert_equal(ours, theirs):
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


def training_goes_on_during_a_save(rank):
    run, history = new_run(rank), distributed.History("run", keep=2, max_shard_bytes=20_000)
    assert (history.latest, history.steps) == (None, [])
    with pytest.raises(FileNotFoundError, match="holds no checkpoint"):
        history.load()
    go, finish, saved = threading.Event(), background.finish_save, {}
    with (
        mock.patch.object(background, "finish_save", lambda *it: go.wait() and finish(*it)),
        mock.patch.object(Series, "remove", autospec=True, side_effect=Series.remove) as remove,
    ):
        for step in range(5):
            go.clear()
            saving, saved[step] = history.save(run, step, wait=False), weights(run)
            train(run)
            assert history.latest == (step - 1 if step else None)
            go.set()
            # Until it has ended on all ranks, so its exchanges fall among the training's.
            done = torch.zeros(1, device=DEVICE)
            while not done:
                train(run)
                dist.all_reduce(done.fill_(saving.done()), dist.ReduceOp.MIN)
    assert remove.call_count == (0 if rank else 3)
    assert (history.latest, history.steps) == (4, [3, 4])
    assert sorted(os.listdir("run")) == ["step-00000003", "step-00000004"]
    for step in (3, None):
        history.load(step, into=run)
        assert_equal(weights(run), saved[step or 4])


def ranks_go_by_what_rank_0_sees(rank):
    history = distributed.History("lagging")
    with (
        mock.patch.object(Series, "listing", side_effect=AssertionError) if rank else nullcontext()
    ):
        history.save({"step": 9}, 9)
        history.save({"step": 2}, 2)
        assert (history.latest, history.steps, history.load()) == (2, [2, 9], {"step": 2})


def a_failure_stops_every_rank_once(rank):
    history = distributed.History("failing", keep=1)
    history.save({"step": 1}, 1)
    real = background.finish_save
    with mock.patch.object(
        background, "finish_save", side_effect=OSError("full") if rank else real
    ):
        saving = history.save({"step": 2}, 2, wait=False)
        history.load()
    if rank == 0:
        assert "full" in str(saving.exception())
    with pytest.raises((OSError, TransferError), match="full"):
        history.save({"step": 3}, 3, wait=False)
    assert history.steps == [1]
    history.save({"step": 3}, 3)
    assert history.steps == [3]


def ranks_that_differ_are_refused(rank):
    history = distributed.History("lagging")
    with pytest.raises(ValueError, match=r"different steps: \[2, 9\]"):
        history.load([2, 9][rank])
    with pytest.raises(ValueError, match="differ in their location"):
        history.save({}, 10 + rank)
    with pytest.raises(TransferError, match="rank 0 sees step 2, and this rank does not"):
        distributed.History("elsewhere" if rank else "lagging").load()


def damage_that_one_rank_reads_is_known_to_all(rank):
    history, state = distributed.History("damaged"), {rank: torch.arange(9.0)}
    history.save(state, 1)
    history.save(state, 2)
    if rank == 0:
        flip_bit(Path("damaged/step-00000002/model.safetensors"), "1")
    with pytest.raises(ChecksumError, match="Step 2 is damaged"):
        history.load(select=[rank], into=state)
    history.load(1, select=[rank], into=state)
    assert_equal(state[rank], torch.arange(9.0))


def followers_get_the_same_step(rank):
    history = distributed.History("followed")
    assert history.wait(0.05 * rank) is None
    if rank == 0:
        threading.Timer(0.1, tensorlift.History("followed").save, [{"step": 7}, 7]).start()
    assert history.wait() == 7
    assert history.load(7, into={}) == {"step": 7}
    assert history.wait(0) is None


def a_group_without_the_first_rank(rank):
    group = dist.new_group([1])
    if rank == 1:
        history = distributed.History("group", group=group, keep=1)
        for step in (1, 2):
            history.save({"random": tensorlift.RandomState()}, step, wait=False)
        expected = torch.rand(3)
        history.load(into={"random": tensorlift.RandomState()})
        assert_equal(torch.rand(3), expected)
        assert history.steps == [2]


def behaviour():
    def all_of_them(rank):
        training_goes_on_during_a_save(rank)
        followers_get_the_same_step(rank)
        if WORLD > 1:
            ranks_go_by_what_rank_0_sees(rank)
            ranks_that_differ_are_refused(rank)
            a_failure_stops_every_rank_once(rank)
            damage_that_one_rank_reads_is_known_to_all(rank)
            a_group_without_the_first_rank(rank)

    assert on_ranks(all_of_them) == {0}
    print("done")


def bucket():
    def save_and_resume(rank):
        run, history = new_run(rank), distributed.History(sys.argv[3], keep=2)
        for step in range(3):
            train(run)
            history.save(run, step, wait=False)
        train(run)
        expected = weights(run)
        history.load(into=(run := new_run(rank)))
        train(run)
        assert_equal(weights(run), expected)
        assert history.steps == [1, 2]

    assert on_ranks(save_and_resume) == {0}


def kills():
    count = int(sys.argv[3])
    steps, chance = 12 + 4 * count, random.Random(count)

    def unbroken(rank):
        run = new_run(rank)
        for _ in range(steps):
            train(run)
        torch.save(weights(run), f"expected-{rank}.pt")

    def resuming(rank, victim=None, at=None, fate=None):
        run, history = new_run(rank), distributed.History("run", keep=2, max_shard_bytes=20_000)
        start = 0 if history.latest is None else history.load(into=run)["step"] + 1
        for step in range(start, steps):
            train(run)
            if rank == victim and step == max(at, start):
                fate()
            if rank == victim and step == steps - 1:
                die()
            if step % 2:
                history.save(run | {"step": step}, step, wait=False)
        assert history.load(select=["step"]) == {"step": steps - 1}
        assert_equal(weights(run), torch.load(f"expected-{rank}.pt"))

    assert on_ranks(unbroken) == {0}
    resumed_from, in_a_save = set(), 0
    for number in range(count):
        at = 4 * (number + 1) + chance.randrange(4)
        victim = chance.randrange(WORLD) if number else 0
        fate = [
            partial(die_at_file_operation, chance.randrange(12)) if number else die_in_a_save,
            partial(die_after, chance.uniform(0, 0.05)),
        ][number % 2]
        before = set(Path("run").glob(".tensorlift-*"))
        codes = on_ranks(partial(resuming, victim=victim, at=at, fate=fate))
        assert -signal.SIGKILL in codes
        in_a_save += bool(set(Path("run").glob(".tensorlift-*")) - before)
        resumed_from.add(tensorlift.History("run").latest)
    assert on_ranks(resuming) == {0}
    assert sorted(os.listdir("run")) == [f"step-{it:08}" for it in (steps - 3, steps - 1)]
    print(json.dumps({"in a save": in_a_save, "steps resumed from": len(resumed_from - {None})}))


if DEVICE == "cpu":  # Or each fork would import them. They may start a GPU's driver.
    import support.sharding  # noqa: F401
    import torch._dynamo
globals()[SCENARIO]()
