"""`load_into`, against `load_state_dict`."""

import copy
import os

import numpy as np
import pytest
import safetensors.torch
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support.files import assert_same, random_tensor, write_file, write_sharded
from support.indices import shapes
from torch import nn

import tensorlift
import tensorlift.torch
from tensorlift import MismatchError, Part, load_into


def network(seed, tie=True):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Embedding(9, 4), nn.BatchNorm1d(4), nn.Linear(4, 9))
    model[1].running_mean.normal_()
    model[1].bias.requires_grad_(False)
    if tie:
        model[2].weight = model[0].weight
    return model


@pytest.fixture
def saved(tmp_path):
    tensorlift.save(network(0), tmp_path / "model.safetensors")
    return tmp_path / "model.safetensors"


def test_tensors_are_filled_in_place_through_the_pump(tmp_path, tensors, device, place, route):
    write_sharded(tmp_path, tensors)
    target = place({name: torch.zeros_like(tensor) for name, tensor in tensors.items()})
    with tensorlift.open(tmp_path) as checkpoint:
        assert checkpoint.load_into(target) == ([], [])
    assert checkpoint.report.route == route
    assert_same(target, tensors)


def test_contiguous_targets_take_no_gpu_memory(model_file, tensors, fake_gpu):
    target = {name: fake_gpu.empty(t.shape, t.dtype, len(name) % 2) for name, t in tensors.items()}
    fake_gpu.capacity = 0
    load_into(target, model_file)
    assert fake_gpu.count("copied_bytes") == sum(t.nbytes for t in tensors.values())
    assert_same(target, tensors)


@pytest.mark.parametrize("tie", [True, False])
def test_module_keeps_its_parameters_and_both_ties_are_filled(saved, tie):
    model = network(1, tie)
    before = list(model.parameters())
    result = load_into(model, saved)
    assert (result.missing_keys, result.unexpected_keys) == ([], [])
    assert all(a is b for a, b in zip(before, model.parameters(), strict=True))
    assert_same(model.state_dict(), network(0).state_dict())


def test_tie_that_only_the_target_has(tmp_path):
    state = {name: tensor.clone() for name, tensor in network(0).state_dict().items()}
    for left_out in ([], ["0.weight"], ["2.weight", "1.num_batches_tracked"]):
        stored = {name: tensor for name, tensor in state.items() if name not in left_out}
        ours, theirs = network(1), network(1)
        assert load_into(ours, write_file(tmp_path / "w", stored)) == ([], [])
        theirs.load_state_dict(stored, strict=False)
        assert_same(ours.state_dict(), theirs.state_dict())


@settings(max_examples=150)
@given(
    data=st.data(),
    shape=shapes,
    dtype=st.sampled_from([torch.float32, torch.half, torch.int64]),
    pump=st.booleans(),
)
def test_any_view_is_filled_and_nothing_beside_it(
    tmp_path, device, place, data, shape, dtype, pump
):
    stored = torch.randn(shape) * 100
    order = data.draw(st.permutations(range(len(shape))))
    steps = [data.draw(st.integers(1, 2)) for _ in shape]
    whole = torch.zeros([shape[d] * steps[d] + steps[d] - 1 for d in order], dtype=dtype)

    def view(tensor):
        unpermuted = tensor.permute([order.index(d) for d in range(len(shape))])
        return unpermuted[tuple(slice(step - 1, None, step) for step in steps)]

    target = place({"w": whole})["w"]
    path = write_file(tmp_path / "w", {"w": stored})
    load_into({"w": view(target)}, path, io=tensorlift.IO(pump=pump))
    view(whole).copy_(stored)
    assert_same({"w": target}, {"w": whole})


@pytest.mark.parametrize("dim", [0, 1])
def test_parts_into_views_of_a_fused_parameter(tmp_path, device, place, dim):
    stored = {name: random_tensor((1200, 2400), seed=ord(name)) for name in "qkv"}
    expected = torch.cat([stored[name].chunk(2, 1)[1] for name in "qkv"], dim)
    fused = nn.Parameter(place({"": torch.zeros_like(expected)})[""])
    views = dict(zip("qkv", fused.chunk(3, dim), strict=True))
    load_into(views, write_file(tmp_path / "w", stored), select=dict.fromkeys("qkv", Part(1, 1, 2)))
    assert_same({"w": fused}, {"w": expected})


def test_overlapping_targets_are_filled_in_their_own_order(tmp_path, device, place):
    path = write_file(tmp_path / "w", {"all": torch.ones(3 << 20), "end": torch.full((5,), 2.0)})
    flat = place({"": torch.zeros(3 << 20)})[""]
    views = {"all": flat, "end": flat[-5:]}
    assert load_into(views | {"inside": flat[3:9]}, path) == ([], [])
    assert flat[-6:].tolist() == [1, 2, 2, 2, 2, 2]
    load_into(dict(reversed(views.items())), path)
    assert flat[-6:].tolist() == [1] * 6


def test_numpy_arrays(tmp_path):
    path = write_file(tmp_path / "w", {name: torch.arange(6.0).view(2, 3) for name in "abc"})
    target = {
        "a": np.zeros((2, 3), "f4"),
        "b": np.zeros((3, 2), ">f8").T,
        "c": np.zeros((2, 3))[::-1],
    }
    load_into(target, path)
    assert [array.tolist() for array in target.values()] == [[[0, 1, 2], [3, 4, 5]]] * 3


def test_meta_module_gets_new_parameters(saved, device):
    with torch.device("meta"):
        model = network(1).to(torch.float64)
    with pytest.raises(MismatchError, match="pass device="):
        load_into(model, saved)
    model[2].bias.mine = "kept"
    load_into(model, saved, device={"": device, "1": "cpu"})
    assert_same(model.state_dict(), network(0).double().state_dict())
    assert model[2].weight is model[0].weight
    assert (type(model[2].bias), model[2].bias.mine) == (nn.Parameter, "kept")
    assert [p.requires_grad for p in model[1].parameters()] == [True, False]
    assert model[1].running_mean.is_cpu


def test_every_mismatch_is_listed_and_nothing_is_written(tmp_path):
    model = network(1)
    state = network(0).state_dict() | {"2.bias": torch.ones(8), "extra": torch.ones(1)}
    state["2.weight"] = state["2.weight"].clone()
    state["1.bias"] = torch.ones(4, dtype=torch.complex64)
    del state["1.weight"]
    path = write_file(tmp_path / "w.safetensors", state)
    for strict in (True, False):
        with pytest.raises(MismatchError) as caught:
            load_into(model, path, strict=strict)
        assert str(caught.value).split("\n  ") == [
            f"{path}: it does not fit the target, which is unchanged.",
            "'1.bias': complex64 cannot be cast to float32.",
            "'2.bias': the checkpoint gives shape [8], and the target has [9].",
            *["Missing from the checkpoint: '1.weight'.", "Not in the target: 'extra'."] * strict,
        ]
        assert_same(model.state_dict(), network(1).state_dict())


def test_missing_and_unexpected_names_are_torchs(tmp_path):
    state = {"1.weight": torch.ones(4), "extra": torch.ones(1)}
    ours = load_into(network(1), write_file(tmp_path / "w", state), strict=False)
    assert ours == network(1).load_state_dict(state, strict=False)


def test_rename(saved):
    model = nn.ModuleDict({"body": network(1, tie=False)})
    load_into(model, saved, rename=lambda name: f"body.{name}")
    assert_same(model.body.state_dict(), network(0).state_dict())

    target = {"b": torch.zeros(9)}
    load_into(target, saved, select=["2.bias", "1.bias"], rename={"2.bias": "b", "1.bias": None})
    assert torch.equal(target["b"], network(0)[2].bias)
    with pytest.raises(MismatchError, match=r"both .* are renamed to it"):
        load_into(target, saved, rename=lambda name: "b")


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        (torch.zeros(1).expand(3), "share one place"),
        (torch.zeros(3).to_sparse(), "sparse"),
        (np.broadcast_to(np.zeros(3), 3), "read-only"),
        ([0, 0, 0], "it is a list"),
        (nn.UninitializedParameter(), "not initialised"),
    ],
    ids=range(5),
)
def test_what_cannot_be_filled(tmp_path, value, cause):
    with pytest.raises(MismatchError, match=f"'w': .*{cause}"):
        load_into({"w": value}, write_file(tmp_path / "w", {"w": torch.ones(3)}))


def test_copy_made_by_a_state_dict_hook_is_refused(saved):
    model = network(1)
    model._register_state_dict_hook(
        lambda module, state, *_: state.update({"2.bias": state["2.bias"] * 1})
    )
    with pytest.raises(MismatchError, match=r"'2\.bias': .* makes a copy"):
        load_into(model, saved)


def test_autograd_notices_the_write(saved):
    model = network(1)
    loss = (model[2].bias ** 2).sum()
    load_into(model, saved)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_inference_tensors(saved):
    with torch.inference_mode():
        model = network(1).double()
    load_into(model, saved)
    assert_same(model.state_dict(), network(0).double().state_dict())


def test_failure_midway_lists_the_unreliable_tensors(tmp_path, fake_gpu):
    stored = {f"t{n}": random_tensor((9 << 20,), torch.uint8, n) for n in range(8)}
    target = {name: fake_gpu.put(torch.zeros_like(tensor)) for name, tensor in stored.items()}
    fake_gpu.fail("cuMemcpyHtoDAsync_v2", after=20)
    with pytest.raises(tensorlift.TransferError, match="now unreliable: 't") as caught:
        load_into(target, write_file(tmp_path / "w", stored), io=tensorlift.IO(direct=False))
    assert "t7" in caught.value.unreliable
    for name in stored.keys() - caught.value.unreliable:
        assert torch.equal(target[name], stored[name]) or not target[name].any()


def test_damaged_or_shrunk_file_marks_tied_names_too(tmp_path):
    tensorlift.save(network(0), path := tmp_path / "w.safetensors", checksums=True)
    content = bytearray(path.read_bytes())
    content[content.find(network(0)[0].weight.detach().numpy().tobytes())] ^= 1
    with pytest.raises(tensorlift.ChecksumError) as caught:
        load_into(network(1), content, verify=True)
    assert caught.value.unreliable == ["0.weight", "2.weight"]

    model = network(1).to("meta")
    with tensorlift.open(path) as checkpoint:
        os.truncate(path, len(content) - 1)
        with pytest.raises(tensorlift.TransferError):
            checkpoint.load_into(model, device="cpu")
    assert all(parameter.is_meta for parameter in model.parameters())


def test_views_of_a_damaged_tensor_are_unreliable_too(tmp_path):
    tensorlift.save({"all": torch.ones(4)}, path := tmp_path / "w.safetensors", checksums=True)
    flat = torch.zeros(5)
    target = {"all": flat[:4], "inside": flat[2:3], "beside": flat[4:]}
    with pytest.raises(tensorlift.ChecksumError) as caught:
        load_into(target, path.read_bytes()[:-1] + b"x", verify=True, strict=False)
    assert caught.value.unreliable == ["all", "inside"]


def test_only_identical_views_are_filled_from_a_recorded_tie(tmp_path):
    square = torch.arange(16.0).view(4, 4)
    views = {"a": square, "turned": square.T, "top": square[:2]}
    tensorlift.torch.save_model(nn.ParameterDict(views), tmp_path / "w")
    target = {name: torch.zeros(view.shape) for name, view in views.items()}
    assert load_into(target, tmp_path / "w", strict=False) == (["top"], [])
    assert torch.equal(target["turned"], square.T)


def test_meta_mapping_keeps_its_ties_and_reports_what_stays_on_meta(tmp_path):
    stored = network(0).state_dict()
    del stored["2.weight"], stored["1.num_batches_tracked"]
    with torch.device("meta"):
        state = network(1).state_dict()
    result = load_into(state, write_file(tmp_path / "w", stored), device="cpu", strict=False)
    assert result == (["1.num_batches_tracked"], [])
    assert state["2.weight"].data_ptr() == state["0.weight"].data_ptr() != 0


def test_inside_init_empty_weights(saved):
    from accelerate import init_empty_weights

    with init_empty_weights():
        model = network(1)
        load_into(model, saved, device="cpu")
    assert_same(model.state_dict(), network(0).state_dict())


def test_weights_that_are_mapped_from_a_file(saved):
    mapped, before = safetensors.torch.load_file(saved), saved.read_bytes()
    other = {name: tensor + 1 for name, tensor in copy.deepcopy(mapped).items()}
    load_into(mapped, safetensors.torch.save(other))
    assert_same(mapped, other)
    assert saved.read_bytes() == before
