"""Saves FSDP2 state on two ranks and resumes on three and on one: on_state_ranks.py DEVICE FOLDER

The ranks are forks of this process. With a GPU there is one rank each time.
"""

import copy
import os
import sys
import traceback
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist
from support.states import assert_same_tree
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


def new_run(seed):
    from support.sharding import fully_shard

    torch.manual_seed(seed)
    model = torch.nn.Sequential(torch.nn.Linear(5, 7), torch.nn.Linear(7, 2)).to(DEVICE)
    fully_shard(model, mesh=init_device_mesh(DEVICE, (dist.get_world_size(),)))
    optimizer = torch.optim.AdamW(model.parameters())
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    return {"model": model, "optimizer": optimizer, "scheduler": scheduler, "ema": Average(model)}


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


def first(rank, world):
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
    with pytest.raises(ValueError, match="background"):
        distributed.save_state({}, FOLDER / "refused", wait=False)
    if world > 1:
        stages(rank, world)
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


def resumed(rank, world):
    run, (before, after) = new_run(1), torch.load(FOLDER / "expected.pt")
    untouched = whole(run)
    with pytest.raises((MismatchError, TransferError), match=r"state\['absent'\]"):
        distributed.load_state(
            FOLDER / "state", into=run | ({} if rank else {"absent": run["ema"]})
        )
    assert_same_tree(whole(run), untouched)

    saved = distributed.load_state(FOLDER / "state", into=run)
    assert_same_tree(whole(run), before)
    assert_same_tree(saved["same"], np.ones(2))
    for number, own in saved["ranks"].items():
        assert_same_tree(list(own.values()), [number, torch.full((3,), number), own["array"]])
        assert_same_tree(own["array"], np.arange(number, dtype="u4"))
    assert list(saved["ranks"]) == list(range(WORLDS[0]))
    train(run)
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
