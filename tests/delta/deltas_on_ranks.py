"""Deltas of DTensors, on forks of this process: deltas_on_ranks.py DEVICE

With a GPU there is one rank.
"""

import os
import signal
import sys
import traceback
from contextlib import closing
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from support.chains import trained, weights
from support.files import assert_same
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard

import tensorlift
from tensorlift import distributed
from tensorlift._distributed.group import Ranks
from tensorlift._encodings.delta import slabs
from tensorlift._integrations.trained import weights_in
from tensorlift._load.deltas.landing import DerivedCopies
from tensorlift._save.outcome import wait_for_saves
from tensorlift._storage.resolve import resolve

DEVICE = sys.argv[1]
torch.set_num_threads(1)  # A fork hangs once the threads have started.
slabs.SLAB_BYTES, slabs.HOST_BATCH_BYTES, slabs.GPU_BATCH_BYTES = 40_000, 100_000, 100_000
DIMS = {"matrix": 1, "cube": 0, "moment": 0, "wide": None}  # The rest are plain tensors.
VERSIONS = [weights()]
for step in range(1, 8):
    VERSIONS.append(trained(VERSIONS[-1], step))
NBYTES = sum(it.nbytes for it in VERSIONS[0].values())


def spread(tensors, mesh):
    result = {name: it.to(DEVICE, copy=True) for name, it in tensors.items()}
    for name, dim in DIMS.items():
        whole = result[name]
        own = whole if dim is None else whole.chunk(mesh.size(), dim)[mesh.get_rank()].contiguous()
        placement = Replicate() if dim is None else Shard(dim)
        result[name] = DTensor.from_local(
            own, mesh, [placement], shape=whole.shape, stride=whole.stride()
        )
    return result


def local(tensors):
    return {name: it.to_local() if name in DIMS else it for name, it in tensors.items()}


def saving(mesh):
    distributed.save(spread(VERSIONS[0], mesh), "0", pack=True, durable=False)
    for step, options in enumerate([{}, {"wait": False}, {"max_shard_bytes": 5000}], 1):
        with mock.patch.object(Ranks, "swap", autospec=True, side_effect=Ranks.swap) as swap:
            live = spread(VERSIONS[step], mesh)
            future = distributed.save(live, str(step), base=str(step - 1), **options)
            local(live)["moment"].zero_()
            assert not future or future.result() is None
        assert swap.called
        assert sum(sum(call.args[2]) for call in swap.call_args_list) < NBYTES / 10
        assert_same(tensorlift.load(str(step)), VERSIONS[step])
    assert_same(distributed.load("3", device=DEVICE), VERSIONS[3])
    distributed.load_into(served := spread(VERSIONS[1], mesh), "3")
    assert_same(local(served), local(spread(VERSIONS[3], mesh)))
    with pytest.raises((ValueError, tensorlift.TransferError), match="needs as its base"):
        distributed.save(live, "1", base="3")

    distributed.save(live := spread(VERSIONS[3], mesh), "cast-0", dtype="float16")
    local(live)["matrix"][0] = 1
    distributed.save(live, "cast-1", base="cast-0", dtype="float16")
    assert (tensorlift.load("cast-1")["matrix"][0] == 1).all()
    assert os.path.getsize("cast-1/model.safetensors") < 6000


def publishing(mesh):
    history = distributed.History("run", keep=2, full_every=3, max_shard_bytes=400_000)
    follower, served = distributed.History("run"), spread(weights(9), mesh)
    for step in range(6):
        history.save(spread(VERSIONS[step], mesh), step, wait=step in (1, 2))
        wait_for_saves()
        assert follower.wait(0) == step
        real = DerivedCopies._load_origins
        with mock.patch.object(
            DerivedCopies, "_load_origins", autospec=True, side_effect=real
        ) as it:
            follower.load(step, into=served)
        loaded_whole = {piece.read.name for call in it.call_args_list for piece, _ in call.args[1]}
        assert loaded_whole <= {"moment", "count"}, (step, loaded_whole)
        assert_same(local(served), local(spread(VERSIONS[step], mesh)))
    held = sum(it.nbytes for it in history._publisher.memory.copy._homes.values())
    dist.all_reduce(held := torch.tensor(held, device=DEVICE))
    assert held == NBYTES
    assert history.steps == [3, 4, 5]
    with closing(resolve("run/step-00000005")) as step:  # A server finds the DTensors in it.
        assert weights_in(step).keys() == VERSIONS[5].keys()


def going_back(mesh):
    history = distributed.History("run", full_every=3)
    history.load(3, into=spread(weights(9), mesh))
    history.save(spread(VERSIONS[7], mesh), 4, wait=False).result()
    assert os.path.getsize("run/step-00000004/model.safetensors") < NBYTES / 4
    for step, version in ((4, 7), (5, 5)):
        assert_same(tensorlift.History("run").load(step, device="cpu"), VERSIONS[version])


def on_ranks(world, *scenarios):
    forks = set()
    for rank in range(world):
        if fork := os.fork():
            forks.add(fork)
            continue
        try:
            torch.set_num_threads(1)
            store = dist.FileStore(f"meeting-{scenarios[0].__name__}", world)
            backend = "nccl" if DEVICE == "cuda" else "gloo"
            dist.init_process_group(backend, store=store, rank=rank, world_size=world)
            mesh = init_device_mesh(DEVICE, (world,))
            for scenario in scenarios:
                scenario(mesh)
            dist.barrier()
            os._exit(0)
        except BaseException:
            traceback.print_exc()
            os._exit(1)
    while forks:
        fork, status = os.wait()
        forks.remove(fork)
        for other in forks if status else ():
            os.kill(other, signal.SIGKILL)
        assert not status


on_ranks(1 if DEVICE == "cuda" else 2, saving, publishing)
on_ranks(1 if DEVICE == "cuda" else 3, going_back)
print("done")
