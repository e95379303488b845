"""Offloading with `pack=True`."""

import weakref
from unittest.mock import Mock

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from support.files import assert_same
from support.offloading import EVERYTHING, LAYER_BYTES, Stack, inputs, resident, same_bits

import tensorlift
import tensorlift.torch
from tensorlift._encodings import PACKED
from tensorlift._offload.weights import Weight

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize(("dtype", "share"), [(torch.bfloat16, 0.72), (torch.float32, 0.87)])
@pytest.mark.native
def test_fewer_bytes_give_the_same_bits(gpu_bytes, cuda, mode, dtype, share):
    model, x = Stack().to(dtype), inputs().to(dtype)
    expected, layer_bytes = resident(model), model.layers[0].weight.nbytes
    storages = [weakref.ref(it.untyped_storage()) for it in model.parameters()]
    expected(x)
    before = gpu_bytes()
    with mode(), tensorlift.offload(model, cuda, gpu_bytes=2 * layer_bytes, pack=True) as offload:
        assert 0.6 < offload.pinned_bytes / offload.streamed_bytes < share
        assert not any(it() for it in storages)
        for layers in (2, 7, 0, 13, 0, 3):
            offload.resize(layers * layer_bytes)
            assert gpu_bytes() - before == layers * layer_bytes
            for order in [None, None, [3, 3, 9, 0]] if layers else ():
                same_bits(model(x, order), expected(x, order))
    assert_same(model.state_dict(), expected.cpu().state_dict())


def test_only_packed_bytes_cross_the_link(fake_gpu):
    model, x = Stack().bfloat16(), inputs().bfloat16()
    with tensorlift.offload(model, "cuda", gpu_bytes=LAYER_BYTES, pack=True) as offload:
        before = fake_gpu.count("copied_bytes")
        model(x)
        assert 0 < fake_gpu.count("copied_bytes") - before <= offload.pinned_bytes


def test_weights_of_several_spans_and_those_that_do_not_shrink(cuda):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Embedding(4200, 4099), torch.nn.Linear(4099, 64))
    model = model.append(torch.nn.Linear(64, 8)).bfloat16()
    model[0].weight[4090:].view(torch.int16).random_(0x7F00)
    expected, tokens = resident(model), inputs(3).long().new_tensor([0, 4089, 4199])
    with tensorlift.offload(model, cuda, gpu_bytes=0, pack=True) as offload:
        offload.resize(EVERYTHING)
        assert offload.pinned_bytes < 0.75 * offload.resident_bytes
        same_bits(model[0].weight, expected[0].weight)
        same_bits(model(tokens), expected(tokens))
    assert_same(model.state_dict(), expected.cpu().state_dict())


@pytest.mark.native
def test_host_bytes_count_the_packed_size(cuda):
    model, limit = Stack().bfloat16(), 4 * LAYER_BYTES  # Eight of its layers, were they plain.
    options = {"gpu_bytes": LAYER_BYTES, "host_bytes": limit, "pack": True}
    with tensorlift.offload(model, cuda, **options) as offload:
        assert limit - LAYER_BYTES // 2 < offload.pinned_bytes <= limit


@pytest.mark.native
def test_writes_and_saves(cuda, tmp_path):
    model, x = Stack(), inputs()
    expected, taken_before = resident(model), model.layers[7].weight
    with tensorlift.offload(model, cuda, gpu_bytes=3 * LAYER_BYTES, pack=True) as offload:
        for layer, budget in enumerate((3 * LAYER_BYTES, EVERYTHING, 2 * LAYER_BYTES)):
            offload.resize(budget)
            for it in (model, expected):
                it.layers[layer].weight.mul_(2)
            same_bits(model(x), expected(x))
        taken_before.zero_()
        with pytest.warns(RuntimeWarning, match="had no effect"):
            same_bits(model(x), expected(x))
        tensorlift.save(model, tmp_path / "saved.safetensors")
    assert_same(tensorlift.load(tmp_path / "saved.safetensors"), expected.cpu().state_dict())
    assert_same(model.state_dict(), expected.state_dict())


LAYERS = st.integers(0, 5)
STEPS = st.one_of(
    st.tuples(st.just("resize"), st.sampled_from([2, 4, 7])),
    st.tuples(st.sampled_from(["park", "write", "write to state", "interrupt"]), LAYERS),
)


@settings(
    max_examples=20,
    derandomize=True,
    deadline=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)
@given(steps=st.lists(STEPS, max_size=8), host_layers=st.sampled_from([2, 9]))
def test_any_steps_keep_the_model_right(cuda, steps, host_layers):
    model, x = Stack(6), inputs()
    expected = resident(model)
    options = {"gpu_bytes": 3 * LAYER_BYTES, "host_bytes": host_layers * LAYER_BYTES, "pack": True}
    with tensorlift.offload(model, cuda, **options) as offload:
        for step, number in steps:
            if step == "resize":
                offload.resize(number * LAYER_BYTES)
            elif step == "park":
                offload.resize(0)
                offload.resize((number + 2) * LAYER_BYTES)
            elif step == "interrupt":
                hook = Mock(side_effect=KeyboardInterrupt)
                with (
                    model.layers[number].register_forward_hook(hook),
                    pytest.raises(KeyboardInterrupt),
                ):
                    model(x)
            else:
                for it in (model, expected):
                    layer = it.layers[number]
                    (layer.weight if step == "write" else layer.state_dict()["weight"]).neg_()
            same_bits(model(x), expected(x))
    assert_same(model.state_dict(), expected.cpu().state_dict())


def test_resize_packs_written_weights_again(fake_gpu):
    model, x = Stack().bfloat16(), inputs().bfloat16()
    expected = resident(model)
    with tensorlift.offload(model, "cuda", gpu_bytes=LAYER_BYTES, pack=True) as offload:
        for it in (*model.parameters(), *expected.parameters()):
            it.mul_(2)
        offload.resize(LAYER_BYTES)
        before = fake_gpu.count("copied_bytes")
        same_bits(model(x), expected(x))
        assert fake_gpu.count("copied_bytes") - before < 0.8 * offload.streamed_bytes
    assert_same(model.state_dict(), expected.state_dict())


@pytest.mark.native
def test_ctrl_c_while_an_original_is_freed_loses_nothing(cuda, monkeypatch):
    model = Stack()
    expected, real = Stack().state_dict(), Weight._point_at

    def interrupted(weight, host):
        real(weight, host)
        if weight.unit == 3 and not host.numel():
            raise KeyboardInterrupt

    monkeypatch.setattr(Weight, "_point_at", interrupted)
    with pytest.raises(KeyboardInterrupt):
        tensorlift.offload(model, cuda, gpu_bytes=3 * LAYER_BYTES, pack=True)
    assert_same(model.state_dict(), expected)


@pytest.mark.parametrize("error", [KeyboardInterrupt, MemoryError])
@pytest.mark.native
def test_remove_that_cannot_unpack_leaves_the_model_parked(cuda, monkeypatch, error):
    model, x = Stack(), inputs()
    expected = resident(model)
    offload = tensorlift.offload(model, cuda, gpu_bytes=3 * LAYER_BYTES, pack=True)
    with monkeypatch.context() as patch:
        patch.setattr(PACKED.codec, "decode", Mock(side_effect=error))
        with pytest.raises(error):
            offload.remove()
    assert_same(model.state_dict(), Stack().state_dict())
    with pytest.raises(RuntimeError, match="parked"):
        model(x)
    offload.resize(3 * LAYER_BYTES)
    same_bits(model(x), expected(x))
    offload.remove()


@pytest.mark.native
def test_mapped_weights_keep_their_mapping(cuda, tmp_path):
    tensorlift.save(model := Stack(), path := tmp_path / "model.safetensors")
    expected, x = resident(model), inputs()
    model.load_state_dict(mapped := tensorlift.torch.load_file(path), assign=True)
    with tensorlift.offload(model, cuda, gpu_bytes=3 * LAYER_BYTES, pack=True) as offload:
        assert 0 < offload.pinned_bytes < offload.streamed_bytes
        same_bits(model(x), expected(x))
    assert all(it.data_ptr() == mapped[name].data_ptr() for name, it in model.named_parameters())
