"""Unusual things that programs do with an offloaded model's weights work or raise."""

import gc

import numpy as np
import pytest
import torch
from support.files import assert_same
from support.offloading import (
    EVERYTHING,
    INPUTS,
    LAYER_BYTES,
    WIDTH,
    Shifted,
    Stack,
    inputs,
    resident,
    same_bits,
)
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef

import tensorlift
from tensorlift._offload import weights

each_budget = pytest.mark.parametrize("budget", [2 * LAYER_BYTES, EVERYTHING])


@each_budget
@pytest.mark.parametrize("view", [torch.Tensor.t, torch.Tensor.detach])
def test_parameter_that_is_made_from_a_weight(cuda, budget, view):
    model, x = Stack(4), inputs()
    expected = resident(model)
    with tensorlift.offload(model, cuda, gpu_bytes=budget) as offload:
        for it in (model, expected):
            it.layers[1].weight = nn.Parameter(view(it.layers[0].weight))
        offload.resize(3 * LAYER_BYTES)
        for it in (model, expected):
            it.layers[1].weight[:9].mul_(2)
        same_bits(model(x), expected(x))
    assert all(type(it) is nn.Parameter and it.is_cpu for it in model.parameters())
    assert_same(model.state_dict(), expected.state_dict())
    model.layers[1].weight.zero_()


@each_budget
def test_module_that_is_taken_out_gets_its_parameters_back(cuda, budget):
    model, expected = Stack(4), Stack(4)
    with tensorlift.offload(model, cuda, gpu_bytes=budget):
        taken = model.layers.pop(3)
        taken.weight.mul_(2)
    assert type(taken.weight) is nn.Parameter
    same_bits(taken.weight, expected.layers[3].weight * 2)


@each_budget
def test_state_of_a_module_that_is_added_follows_it(cuda, budget):
    model = Stack(4)
    with tensorlift.offload(model, cuda, gpu_bytes=budget) as offload:
        model.added = nn.Linear(2, 2, bias=False)
        state = model.state_dict()
        for later in (EVERYTHING, 0, 3 * LAYER_BYTES):
            offload.resize(later)
            state["added.weight"].fill_(later)
            assert model.added.weight.unique().tolist() == [later]
    assert model.added.weight.data_ptr() == state["added.weight"].data_ptr()


@each_budget
def test_write_undoes_none_into_a_weight_that_shared_its_memory(cuda, budget):
    model, first = Stack(4), Stack(4).layers[0].weight
    model.layers[1].weight = nn.Parameter(model.layers[0].weight.t())
    with tensorlift.offload(model, cuda, gpu_bytes=budget, host_bytes=0):
        model.layers[0].weight.mul_(2)
        model.layers[1].weight.neg_()
    same_bits(model.layers[0].weight, first * 2)
    same_bits(model.layers[1].weight, -first.t())


@each_budget
def test_extension_that_does_not_declare_its_write(cuda, budget):
    def double(tensor):
        tensor.mul_(2)

    library = torch.library.Library("offload_test", "DEF")
    library.define("double(Tensor x) -> ()")
    for key in ("CPU", "CUDA"):
        library.impl("double", double, key)
    model, expected = Stack(4), Stack(4)
    try:
        with tensorlift.offload(model, cuda, gpu_bytes=budget):
            torch.ops.offload_test.double(model.layers[2].weight)
    finally:
        library._destroy()
    same_bits(model.layers[2].weight, expected.layers[2].weight * 2)


def test_collective_on_a_streamed_weight_raises(cuda, tmp_path, monkeypatch):
    dist, model = torch.distributed, Stack(4)
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        with tensorlift.offload(model, cuda, gpu_bytes=LAYER_BYTES):
            with pytest.raises(RuntimeError, match="state_dict"):
                dist.broadcast(model.layers[0].weight.data, 0)
            dist.broadcast(model.state_dict()["layers.0.weight"], 0)
    finally:
        dist.destroy_process_group()


@each_budget
@pytest.mark.parametrize("name", ["layers.0.weight", "shift"])
def test_dlpack_keeps_its_memory_after_remove(gpu_bytes, cuda, budget, name):
    model = Shifted()
    with tensorlift.offload(model, cuda, gpu_bytes=budget):
        entry = model.state_dict()[name]
        exported, memory = torch.from_dlpack(entry), StorageWeakRef(entry.untyped_storage())
        del entry
    gc.collect(1)
    assert not memory.expired()
    same_bits(exported.cpu(), Shifted().state_dict()[name])


def test_parked_buffer_that_numpy_shares_stops_a_resize(cuda):
    model = Shifted()
    with tensorlift.offload(model, cuda, gpu_bytes=0) as offload:
        array = np.asarray(model.shift)
        with pytest.raises(RuntimeError, match=r"'shift'.*NumPy"):
            offload.resize(EVERYTHING)
        array[:] = 7
        del array
        offload.resize(EVERYTHING)
        assert model.shift.unique().tolist() == [7]


@each_budget
@pytest.mark.filterwarnings("ignore:An output with one or more elements was resized")
@pytest.mark.parametrize("through_state", [False, True])
@pytest.mark.parametrize(
    "grow",
    [
        lambda it: it.resize_(4 * WIDTH, WIDTH),
        lambda it: torch.neg(torch.ones(4 * WIDTH, WIDTH, device=it.device), out=it),
    ],
)
def test_weight_cannot_grow(cuda, budget, through_state, grow):
    model, x = Stack(4), inputs()
    expected = resident(model)
    with tensorlift.offload(model, cuda, gpu_bytes=budget) as offload:
        grown = model.state_dict(keep_vars=not through_state)["layers.0.weight"]
        with pytest.raises(RuntimeError, match=r"resiz|offloaded weight"):
            grow(grown)
        for later in (0, EVERYTHING):
            offload.resize(later)
        same_bits(model(x), expected(x))
    assert_same(model.state_dict(), expected.state_dict())


def test_model_that_returns_unchanged_is_read_only_as_it_leaves(cuda, monkeypatch):
    model, taken, real = Stack(4), [], weights.fingerprint
    monkeypatch.setattr(weights, "fingerprint", lambda it: taken.append(1) or real(it))
    with tensorlift.offload(model, cuda, gpu_bytes=EVERYTHING) as offload:
        offload.resize(0), offload.resize(EVERYTHING)
        assert len(taken) == 4


@pytest.mark.parametrize("through_state", [False, True])
def test_write_that_restores_earlier_values_is_kept(cuda, through_state):
    model = Stack(4)
    with tensorlift.offload(model, cuda, gpu_bytes=EVERYTHING) as offload:
        offload.resize(LAYER_BYTES)
        model.state_dict(keep_vars=not through_state)["layers.0.weight"].data.neg_()
        offload.resize(EVERYTHING)
        model.layers[0].weight.data.neg_()
    assert_same(model.state_dict(), Stack(4).state_dict())


def test_nothing_done_with_a_weight_crashes(run_python, cuda):
    """Calls every method of a tensor that takes no argument, or another tensor."""
    script = f"""
        import copy, pickle, warnings, numpy, torch, tensorlift
        from support.offloading import LAYER_BYTES, Shifted, inputs

        def attempt(call):
            try:
                result = call()
                if isinstance(result, torch.UntypedStorage | torch.TypedStorage):
                    result.fill_(0)
                    result.resize_(0)
                elif isinstance(result, torch.Tensor):
                    (result + 0).cpu()
            except Exception:
                pass

        def as_data(weight):
            plain = torch.ones(1, device="{INPUTS}")
            plain.data = weight.data
            return plain

        def swapped(weight):
            torch.utils.swap_tensors(plain := torch.ones(1, device="{INPUTS}"), weight.data)
            return plain

        uses = [
            as_data, swapped, copy.copy, copy.deepcopy, pickle.dumps, numpy.asarray,
            torch.from_dlpack, torch.nn.Parameter, torch.autograd.Variable, torch.as_tensor,
            lambda it: torch.from_dlpack(torch.utils.dlpack.to_dlpack(it.detach())),
            lambda it: torch.Tensor._make_subclass(torch.nn.Parameter, it),
            lambda it: it.as_subclass(torch.Tensor),
            lambda it: it.new_empty(0).set_(it),
            lambda it: it.as_strided((1 << 30,), (1,)),
            lambda it: it.apply_(abs),
            lambda it: torch.tensor([it[0, 0]]),
            lambda it: torch.neg(inputs(1024, 1024), out=it.data),
            lambda it: copy.deepcopy(model.layers[0]).weight,
            lambda it: pickle.loads(pickle.dumps(model.layers[0])).weight,
        ]
        warnings.simplefilter("ignore")
        torch.set_grad_enabled(False)
        model = Shifted()
        with tensorlift.offload(model, "cuda", gpu_bytes=0) as offload:
            for budget in (2 * LAYER_BYTES, 0, 1 << 30):
                offload.resize(budget)
                for use in uses:
                    attempt(lambda: use(model.layers[0].weight))
                for name in dir(torch.Tensor):
                    if budget == 1 << 30 and "storage" not in name:
                        continue
                    if "bernoulli" in name:  # A negative chance stops a real GPU.
                        continue
                    print(budget, name, flush=True)
                    part = lambda: model.layers[0].weight[:2, :2]
                    attempt(lambda: getattr(part(), name)())
                    attempt(lambda: getattr(part(), name)(inputs(2, 2)))
                    attempt(lambda: getattr(inputs(2, 2), name)(part()))
            offload.resize(2 * LAYER_BYTES)
            model(inputs()).cpu()
        print("survived")
    """
    result = run_python(script, cuda=True, forked=True, check=False)
    assert result.stdout.endswith("survived\n"), result.stdout[-100:] + result.stderr
