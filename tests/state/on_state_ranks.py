"""Saves FSDP2 state on two ranks and resumes on three and on one: on_state_ranks.py DEVICE FOLDER

The ranks are forks of this process. With a GPU there is one rank each time.
"""

import copy
import os
import random
import sys
import traceback
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
from support.states import Scaled, assert_same_tree
from torch.distributed.device_mesh import init_device_mesh

import tensorlift
from tensorlift import MismatchError, TransferError, distributed

DEVICE, FOLDER = sys.argv[1], Path(sys.argv[2])


class Average:
    def __init__(self, model):
        self.weights = [it.detach().clone() for it in model.parameters()]

    def state_dict(self):
        return {"weights": self.weights}

    def load_state_dict(self, state):
        self.weights = state["weights"]


def new_run(seed, device=DEVICE, ema=True):
    from support.sharding import fully_shard

    torch.manual_seed(seed)
    model = torch.nn.Sequential(torch.nn.Linear(5, 7), torch.nn.Linear(7, 2)).to(device)
    fully_shard(model, mesh=init_device_mesh(DEVICE, (dist.get_world_size(),)))
    optimizer = torch.optim.AdamW(model.parameters())
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    run = {"model": model, "optimizer": optimizer, "scheduler": scheduler}
    return run | ({"ema": Average(model)} if ema else {})


def train(run):
    from support.sharding import HAS_FSDP2

    run["optimizer"].zero_grad()
    if HAS_FSDP2:
        run["model"](torch.ones(3, 5, device=DEVICE)).square().sum().backward()
    else:
        for parameter in run["model"].parameters():
            parameter.grad = 2 * parameter.detach()
    run["optimizer"].step()
    run["scheduler"].step()


def whole(run):
    from support.sharding import DTensor

    trees = copy.deepcopy({name: it.state_dict() for name, it in run.items()})
    trees["model"] = dict(trees["model"])
    full = torch.utils._pytree.tree_map_only
    return full(DTensor, lambda it: it.full_tensor(), trees)


def draws():
    return [random.random(), np.random.rand(), torch.rand(1, device=DEVICE).item()]


def seed(own, shared):
    random.seed(own), np.random.seed(shared), torch.manual_seed(own)


def each_rank_keeps_its_random_state(rank, world):
    state = {"random": tensorlift.RandomState()}
    if not (FOLDER / "random").exists():
        seed(rank, 77)
        distributed.save_state(state, FOLDER / "random")
    seed(rank if rank < WORLDS[0] else 100, 77)
    expected = draws()
    seed(100, 100)
    distributed.load_state(FOLDER / "random", into=state)
    assert draws() == expected


def first(rank, world):
    each_rank_keeps_its_random_state(rank, world)
    train(run := new_run(0))
    own = {"seed": rank, "noise": torch.full((3,), rank), "array": np.arange(rank, dtype="u4")}
    shared = {"step": 1, "best": float("nan"), "same": np.ones(2), "ranks": {rank: own}}
    distributed.save_state(run | shared, FOLDER / "state", max_shard_bytes=200, checksums=True)
    before = whole(run)
    train(run)
    after = whole(run)
    if rank == 0:
        torch.save([before, after], FOLDER / "expected.pt")

    differing = [rank, 1.0 if rank else 1, torch.full((2,), rank), np.full(2, rank), [0] * rank]
    for value in differing if world > 1 else ():
        with pytest.raises(MismatchError, match=r"state\['a'\]\[0\]: it differs between rank 1"):
            distributed.save_state({"a": [value]}, FOLDER / "refused")
    if world > 1:
        with pytest.raises(MismatchError, match="same name"):
            distributed.save_state({"1" if rank else 1: torch.ones(1)}, FOLDER / "refused")
        with pytest.raises((TypeError, TransferError), match=r"rank 1 failed.*state\['a'\]"):
            distributed.save_state({"a": print if rank else 0}, FOLDER / "refused")
    if world > 1:
        stages(rank, world)
        buffers(rank)
        objects(rank)
        subclasses(rank)
    assert not (FOLDER / "refused").exists()


def stages(rank, world):
    """In a pipeline, each stage has its own mesh, and each optimizer counts from 0."""
    from support.sharding import DTensor, Shard

    mesh = init_device_mesh(DEVICE, (world, 1), mesh_dim_names=("stage", "data"))["data"]

    def on_mesh(value):
        return DTensor.from_local(torch.full((4,), value), mesh, [Shard(0)])

    with pytest.raises(MismatchError, match=r"state\['moments'\]\[0\]: it differs between rank 1"):
        distributed.save_state({"moments": {0: on_mesh(rank)}}, FOLDER / "refused")
    own = f"stage{rank}"
    distributed.save_state({"replica": on_mesh(7), own: on_mesh(rank)}, FOLDER / "stages")
    into = {"replica": on_mesh(-1), own: on_mesh(-1)}
    distributed.load_state(FOLDER / "stages", into=into, select=list(into))
    assert [it.to_local().tolist() for it in into.values()] == [[7] * 4, [rank] * 4]


class Counting(torch.nn.Sequential):
    def __init__(self):
        super().__init__(torch.nn.Linear(3, 4), torch.nn.BatchNorm1d(4))
        self.register_buffer("seen", torch.zeros(()))

    def forward(self, inputs):
        self.seen += inputs.sum()
        return super().forward(inputs)


def buffers(rank):
    from support.sharding import HAS_FSDP2, fully_shard
    from torch.nn.parallel import DistributedDataParallel

    def of(model):
        found = {name.rpartition(".")[2]: it.tolist() for name, it in model.named_buffers()}
        return found["running_mean"], found["seen"]

    def sharded(model):
        fully_shard(model, mesh=init_device_mesh(DEVICE, (dist.get_world_size(),)))
        return model

    # Each with whether the first rank's buffers count: those of BatchNorm, and the other.
    ways = [
        (DistributedDataParallel, (True, True)),
        (lambda it: DistributedDataParallel(it, broadcast_buffers=False), (False, False)),
        *[(sharded, (True, False))] * HAS_FSDP2,
    ]
    for wrap, shared in ways:
        model = wrap(Counting())
        model(torch.arange(6.0).view(2, 3) + rank).sum().backward()
        first = [own := of(model)]
        dist.broadcast_object_list(first)
        distributed.save_state({"model": model}, FOLDER / "buffers")
        assert of(model) == own
        found = distributed.load_state(FOLDER / "buffers", into={"model": wrap(Counting())})
        assert of(found["model"]) == tuple(
            (first[0] if it else own)[n] for n, it in enumerate(shared)
        )
        assert tensorlift.load(FOLDER / "buffers").keys() >= {
            f"model.{it}" for it in model.state_dict()
        }
    norm = torch.nn.BatchNorm1d(1)
    norm.running_mean += rank
    distributed.save_state(norm.state_dict(), FOLDER / "norm")
    assert distributed.load_state(FOLDER / "norm")["running_mean"] == 0
    norm.weight.data += rank
    with pytest.raises(MismatchError, match=r"state\['weight'\]: it differs"):
        distributed.save_state(norm, FOLDER / "refused")


def objects(rank):
    def loader(files):
        made = Average(torch.nn.Identity())
        made.weights = files
        return made

    own = loader({f"file{rank}": 7})
    with pytest.raises(MismatchError, match=r"\['weights'\]\['file0'\]: it differs between rank 1"):
        distributed.save_state({"loader": own}, FOLDER / "refused")
    generator = torch.Generator().manual_seed(rank)
    with pytest.raises(MismatchError, match=r"state\['random'\]: it differs between rank 1"):
        distributed.save_state({"random": generator}, FOLDER / "refused")
    state = {"own": {rank: [own, generator]}, "merged": own.state_dict()}
    distributed.save_state(state, FOLDER / "loaders")
    into = [loader({}), torch.Generator()]
    distributed.load_state(FOLDER / "loaders", into={"own": {rank: into}})
    assert (into[0].weights, into[1].initial_seed()) == (own.weights, rank)
    with pytest.raises((MismatchError, TransferError), match="these were merged"):
        distributed.load_state(FOLDER / "loaders", into={"merged": loader({})})


def in_parts(value):
    from support.sharding import DTensor, Shard

    local = Scaled(torch.full((4,), value), torch.tensor(value / 2), 8)
    return DTensor.from_local(local, init_device_mesh(DEVICE, (dist.get_world_size(),)), [Shard(0)])


def subclasses(rank):
    def holder(value):
        made = Average(torch.nn.Identity())
        made.weights = [in_parts(value)]
        return made

    distributed.save_state({"w": in_parts(rank), "ema": holder(rank)}, FOLDER / "subclass")
    found = distributed.load_state(FOLDER / "subclass", into={"w": in_parts(9), "ema": holder(9)})
    for it in (found["w"], found["ema"].weights[0]):
        assert_same_tree(it._local_tensor, in_parts(rank)._local_tensor)


def resumed(rank, world):
    each_rank_keeps_its_random_state(rank, world)
    if world != WORLDS[0]:
        with pytest.raises((MismatchError, TransferError), match="same number of ranks"):
            distributed.load_state(FOLDER / "subclass", into={"w": in_parts(9)})
        assert (
            distributed.load_state(FOLDER / "buffers", into={"model": Counting()})["model"].seen
            == 15
        )
    run, (before, after) = new_run(1), torch.load(FOLDER / "expected.pt")
    untouched = whole(run)
    with pytest.raises((MismatchError, TransferError), match=r"state\['absent'\]"):
        distributed.load_state(
            FOLDER / "state", into=run | ({} if rank else {"absent": run["ema"]})
        )
    assert_same_tree(whole(run), untouched)

    with mock.patch.object(torch, "empty_like", side_effect=AssertionError("a second copy")):
        distributed.load_state(FOLDER / "state", into=run, select=["model"])
    saved = distributed.load_state(FOLDER / "state", into=run)
    assert_same_tree(whole(run), before)
    assert_same_tree(saved["same"], np.ones(2))
    for number, own in saved["ranks"].items():
        assert_same_tree(list(own.values()), [number, torch.full((3,), number), own["array"]])
        assert_same_tree(own["array"], np.arange(number, dtype="u4"))
    assert list(saved["ranks"]) == list(range(WORLDS[0]))
    train(run)
    on_meta = distributed.load_state(FOLDER / "state", into=new_run(2, "meta", ema=False))
    train(on_meta := {name: on_meta[name] for name in ("model", "optimizer", "scheduler")})
    assert_same_tree(whole(on_meta)["model"], whole(run)["model"])
    torch.testing.assert_close(whole(run)["model"], after["model"])
    plain = tensorlift.load_state(FOLDER / "state", select=["optimizer"], verify=True)
    assert_same_tree(plain["optimizer"], before["optimizer"])


def on_ranks(work, world, meeting):
    for rank in range(world):
        if not os.fork():
            try:
                store = dist.FileStore(str(FOLDER / meeting), world)
                backend = "nccl" if DEVICE == "cuda" else "gloo"
                dist.init_process_group(backend, store=store, rank=rank, world_size=world)
                work(rank, world)
                dist.barrier()
                os._exit(0)
            except BaseException:
                traceback.print_exc()
                os._exit(1)
    assert [os.wait()[1] for _ in range(world)] == [0] * world


WORLDS = [1, 1] if DEVICE == "cuda" else [2, 3, 1]
if DEVICE == "cpu":  # Or each fork would import them. They may start a GPU's driver.
    import support.sharding  # noqa: F401
    import torch._dynamo
for number, world in enumerate(WORLDS):
    on_ranks(resumed if number else first, world, f"meeting-{number}")
print("done")
