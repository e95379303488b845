"""Loads and saves across ranks, and who reads what."""

import itertools
import random
import threading
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from setting import DEVICE, FOLDER, LOCATION, RANK, TENSORS, WORLD, everything, swapped
from support.damage import flip_bit
from support.files import assert_same, read_as_transformers
from support.packed import packable_model
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import tensorlift
from tensorlift import Part, distributed
from tensorlift._distributed.group import Ranks
from tensorlift._load.verify import Verifier


def columns():
    loaded = distributed.load(LOCATION, device=DEVICE, select={"embedding": Part(1, RANK, WORLD)})
    assert_same(loaded, {"embedding": TENSORS["embedding"].chunk(WORLD, 1)[RANK]})


def packed_file():
    model, swapped[:] = packable_model(), []
    assert_same(distributed.load(f"{LOCATION}/packed", device=DEVICE), model)
    assert swapped
    select = {"embedding": Part(1, RANK, WORLD)}
    loaded = distributed.load(f"{LOCATION}/packed", device=DEVICE, select=select)
    assert_same(loaded, {"embedding": model["embedding"].chunk(WORLD, 1)[RANK]})


def rows_need_no_exchange():
    swapped.clear()
    loaded = distributed.load(LOCATION, device=DEVICE, select={"head": Part(0, RANK, WORLD)})
    assert_same(loaded, {"head": TENSORS["head"].chunk(WORLD)[RANK]})
    assert not swapped


def cached_file_needs_no_exchange():
    swapped.clear()
    assert_same(distributed.load(FOLDER / "local", device=DEVICE), TENSORS)
    assert not swapped


def any_overlap():
    chance = random.Random(RANK)

    def cut(size):
        if size and chance.random() < 0.2:
            return chance.randrange(size)
        return slice(*sorted(chance.choices(range(size + 1), k=2)), chance.choice([1, 1, 2, 3]))

    for _ in range(8):
        names = chance.sample(["embedding", "head", "step", "nothing", "mask", "layer.4"], 4)
        select = {
            name: tuple(map(cut, TENSORS[name].shape[: chance.randrange(3)])) for name in names
        }
        loaded = distributed.load(LOCATION, device=DEVICE, select=select)
        assert_same(loaded, {name: TENSORS[name][index] for name, index in select.items()})


def subgroup():
    group = dist.new_group([0, WORLD - 1])
    if RANK in (0, WORLD - 1):
        assert_same(distributed.load(LOCATION, group=group), TENSORS)


def network(seed):
    torch.manual_seed(seed)
    sizes = {"a": (8, 1200), "b": (1200, 301), "c": (301, 2), "tied": (301, 2)}
    model = torch.nn.ModuleDict({name: torch.nn.Linear(*size) for name, size in sizes.items()})
    model.tied.weight = model.c.weight
    model.register_buffer("count", torch.tensor(seed, dtype=torch.int16))
    return model.to(DEVICE)


def sharded_networks():
    line = init_device_mesh(DEVICE, (WORLD,))
    plan = {"a": ColwiseParallel(), "b": RowwiseParallel()}
    model = network(1)
    for part in (model.a, model.b, [model.c, model.tied]):
        fully_shard(part, mesh=line)
    yield model
    yield parallelize_module(network(1), line, plan)
    if WORLD == 4:
        grid = init_device_mesh(DEVICE, (2, 2), mesh_dim_names=("data", "tensor"))
        model = parallelize_module(network(1), grid["tensor"], plan)
        for part in (model.a, model.b):
            fully_shard(part, mesh=grid["data"])
        yield model


def whole_state(model):
    state = model.state_dict().items()
    return {name: it.full_tensor() if isinstance(it, DTensor) else it for name, it in state}


def dtensors():
    expected = network(0).state_dict()
    options = {"max_shard_bytes": 40_000, "checksums": True}
    if RANK == 0:
        tensorlift.save(network(0), FOLDER / "plain", **options)
    dist.barrier()
    elsewhere = f"{LOCATION}-saved"
    for model in sharded_networks():
        assert tensorlift.load_into(model, FOLDER / "plain") == ([], [])
        assert_same(whole_state(model), expected)
        for location in (FOLDER / "sharded", elsewhere, f"{elsewhere}.safetensors"):
            distributed.save(model, location, **options)
            with torch.no_grad():
                for parameter in model.parameters():
                    parameter.zero_()
            assert distributed.load_into(model, location) == ([], [])
            assert_same(whole_state(model), expected)
            tensorlift.load(location, verify=True)
        for file in (FOLDER / "plain").iterdir():
            assert (FOLDER / "sharded" / file.name).read_bytes() == file.read_bytes()
        dist.barrier()


def packed_cast_and_background_saves():
    for number, (pack, dtype) in enumerate([(True, None), (False, "bfloat16"), (True, "bfloat16")]):
        options = {"max_shard_bytes": 40_000, "pack": pack, "dtype": dtype}
        plain, sharded = FOLDER / f"whole-{number}", FOLDER / f"by-ranks-{number}"
        if RANK == 0:
            tensorlift.save(network(1), plain, **options)
        for model, wait in itertools.product(list(sharded_networks())[-2:], (True, False)):
            if future := distributed.save(model, sharded, wait=wait, **options):
                future.result()
            for file in plain.iterdir():
                assert (sharded / file.name).read_bytes() == file.read_bytes()
            dist.barrier()
    with tensorlift.open(sharded) as checkpoint:
        weight = checkpoint["b.weight"]
        assert (weight.dtype, weight.stored_nbytes < weight.nbytes) == ("BF16", True)
    distributed.save(model, f"{LOCATION}-later", wait=False, **options).result()
    assert_same(tensorlift.load(f"{LOCATION}-later", verify=True), tensorlift.load(plain))


def background_save_leaves_the_group_to_the_training():
    model, allowed, swap = next(sharded_networks()), threading.Event(), Ranks.swap
    state, expected = {"model": model, "scale": torch.tensor(1.001)}, whole_state(model)
    halved = {
        name: it.bfloat16() if it.is_floating_point() else it for name, it in expected.items()
    }

    def swap_later(ranks, *arguments):
        assert threading.current_thread() is not threading.main_thread()
        assert ranks._group is not dist.group.WORLD
        allowed.wait()
        return swap(ranks, *arguments)

    groups = dist.get_pg_count()
    with mock.patch.object(Ranks, "swap", swap_later):
        options = {"max_shard_bytes": 40_000, "dtype": "bfloat16"}
        future = distributed.save_state(state, FOLDER / "training", wait=False, **options)
        with torch.no_grad():
            for parameter in model.parameters():
                parameter.zero_()
        assert not future.done()
        allowed.set()
        total = torch.ones(1, device=DEVICE)
        while total.item():  # The training's collectives go on until the save has ended everywhere.
            dist.all_reduce(total.fill_(not future.done()))
    future.result()
    assert dist.get_pg_count() == groups
    found = tensorlift.load_state(FOLDER / "training", device=DEVICE)
    assert_same(dict(found["model"]), halved)
    assert found["scale"] == state["scale"]


def background_save_outlives_the_program():
    """The last scenario: its bytes travel only once the groups are destroyed and Python exits."""
    swap = Ranks.swap

    def swap_at_exit(*arguments):
        threading.main_thread().join()
        assert not dist.is_initialized()
        return swap(*arguments)

    Ranks.swap = swap_at_exit
    distributed.save({f"stage.{RANK}": TENSORS["head"]}, FOLDER / "outliving", wait=False)


def dtensors_on_the_meta_device():
    distributed.save(network(0), path := FOLDER / "for-meta", checksums=True)
    model, line = network(1).to("meta"), init_device_mesh(DEVICE, (WORLD,))
    for part in (model.a, model.b, [model.c, model.tied]):
        fully_shard(part, mesh=line)
    distributed.load_into(model, path, device=DEVICE)
    assert_same(whole_state(model), network(0).state_dict())


def names_on_some_ranks_only():
    own = {f"stage.{RANK}": TENSORS["head"].to(DEVICE)[RANK:], "nothing": torch.ones(0)}
    distributed.save(own, FOLDER / "stages", max_shard_bytes=1 << 20)
    expected = {f"stage.{rank}": TENSORS["head"][rank:] for rank in range(WORLD)}
    assert_same(read_as_transformers(FOLDER / "stages"), expected | {"nothing": torch.ones(0)})


def progress_takes_a_function():
    calls = []
    options = {"progress": lambda *numbers: calls.append(numbers)}
    distributed.save(TENSORS, FOLDER / "progress", max_shard_bytes=1 << 20, **options)
    assert calls[-1][0] == calls[-1][1] > 0
    distributed.load(FOLDER / "progress", io=tensorlift.IO(cache="bypass"), **options)
    assert calls[-1] == (sum(it.nbytes for it in TENSORS.values()),) * 2


def save_to_sequential_mounts():
    options = {"max_shard_bytes": 1 << 20, "checksums": True}
    for mount in Path(LOCATION).glob("*/mount"):
        distributed.save(TENSORS, mount / "model", **options)
        assert_same(tensorlift.load(mount / "model", verify=True), TENSORS)


def files_with_equal_headers_are_not_mixed():
    own = {name: torch.full((1 << 18,), RANK) for name in "abcd"}
    tensorlift.save(own, path := FOLDER / f"step-{RANK}.safetensors")
    assert_same(distributed.load(path, io=tensorlift.IO(cache="bypass")), own)
    swapped.clear()
    assert_same(distributed.load(FOLDER / "local", io=tensorlift.IO(cache="bypass")), TENSORS)
    assert swapped


def tie_on_a_later_rank_drops_nothing():
    ones = torch.ones(3)
    own = {"a": ones, "running_var": ones if RANK else 2 * ones}
    distributed.save(own, FOLDER / "ties")
    assert_same(tensorlift.load(FOLDER / "ties"), {"a": ones, "running_var": 2 * ones})


def only_buffers_may_differ_between_ranks():
    model = network(0)
    model.count += RANK
    model.norm = torch.nn.BatchNorm1d(3)
    model.norm.running_mean += RANK
    with pytest.warns(UserWarning, match="the buffers 'count', and only the first rank's"):
        distributed.save(model, FOLDER / "copies")
    model.a.bias.data[7] += RANK
    with pytest.raises(tensorlift.MismatchError, match=r"'a\.bias': ranks 0 and 1 hold different"):
        distributed.save(model, FOLDER / "copies")
    assert_same(tensorlift.load(FOLDER / "copies", select=["count"]), {"count": network(0).count})


def save_replaces_only_its_own_kind():
    for location in (FOLDER / "kind", f"{LOCATION}-kind"):
        distributed.save(TENSORS, location, max_shard_bytes=1 << 20)
        with pytest.raises(tensorlift.TransferError, match="holds plain weights"):
            distributed.save_state({"step": 1}, location)
        assert_same(tensorlift.load(location), TENSORS)


def shared_reads_are_checked():
    model, io = packable_model(), tensorlift.IO(cache="bypass")
    for pack in (False, True):
        path = FOLDER / f"summed-{pack}.safetensors"
        if RANK == 0:
            tensorlift.save(model, path, checksums=True, pack=pack)
        dist.barrier()
        swapped.clear()
        with mock.patch.object(Verifier, "_read", side_effect=AssertionError("read twice")):
            assert_same(distributed.load(path, device=DEVICE, io=io), model)
        assert swapped
        if RANK == 0:
            flip_bit(path, "embedding")
        dist.barrier()
        with pytest.raises(tensorlift.SafetensorError, match="'embedding' does not match"):
            distributed.load(path, select={"embedding": Part(0, 0, RANK + 1)}, io=io)


def parts_are_checked_where_the_ranks_read_all_of_them():
    whole = packable_model()["embedding"]
    own = Part(0, RANK, WORLD)

    def load(part, **options):
        with mock.patch.object(Verifier, "_read", None):  # No byte may be read for a check.
            return distributed.load(path, select={"w": part}, io=io, **options)

    for pack, cache in itertools.product((False, True), ("auto", "bypass")):
        path, io = FOLDER / f"parts-{pack}-{cache}.safetensors", tensorlift.IO(cache=cache)
        if RANK == 0:
            tensorlift.save({"w": whole}, path, checksums=True, pack=pack)
        dist.barrier()
        assert_same(load(own, dtype="float32"), {"w": whole.chunk(WORLD)[RANK].float()})
        if RANK == 0:
            flip_bit(path, "w")
        dist.barrier()
        with pytest.raises(tensorlift.SafetensorError, match="'w' does not match"):
            load(own)
        load(own, verify=False)
        load(Part(0, RANK, 2 * WORLD))


def sharded_resume_is_checked():
    model = next(sharded_networks())
    distributed.save_state({"model": model}, path := FOLDER / "resumed.safetensors")
    distributed.load_state(path, into={"model": model})
    if RANK == 0:
        flip_bit(path, "model.a.weight")
    dist.barrier()
    with pytest.raises(tensorlift.SafetensorError, match=r"'model\.a\.weight' does not match"):
        distributed.load_state(path, into={"model": model})


def save_to_different_places_changes_nothing():
    from obstore.store import from_url

    with pytest.raises(Exception, match="differ in their location"):
        distributed.save(TENSORS, LOCATION + "x" * RANK, max_shard_bytes=1 << 20)
    store = from_url(LOCATION + "x" * RANK, client_options={"allow_http": True})
    with pytest.raises(tensorlift.TransferError, match="same bucket"):
        distributed.save(TENSORS, "", store=store, max_shard_bytes=1 << 20)
    everything()


def download_folders():
    """First each rank is a machine of its own, of which one has all, and then they share one."""
    own = tensorlift.IO(download_dir=FOLDER / f"kept by {RANK}")
    if RANK == 1:
        tensorlift.load(LOCATION, io=own)
    shared = tensorlift.IO(download_dir=FOLDER / "kept by all")
    for io in (own, own, shared, shared):
        assert_same(distributed.load(LOCATION, device=DEVICE, io=io), TENSORS)
