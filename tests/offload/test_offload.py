"""An offloaded model behaves like one on the GPU."""

import copy
import io
from concurrent.futures import ThreadPoolExecutor

import pytest
import safetensors.torch
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support.files import assert_same
from support.offloading import (
    EVERYTHING,
    INPUTS,
    LAYER_BYTES,
    WIDTH,
    Stack,
    inputs,
    least,
    resident,
    same_bits,
    total_bytes,
)
from torch import nn

import tensorlift
import tensorlift.torch

MODES = [torch.no_grad, torch.inference_mode, torch.enable_grad]


@pytest.mark.parametrize("host_bytes", [None, 3 * LAYER_BYTES, 0])
@settings(max_examples=15)
@given(
    layers=st.integers(1, 12),
    orders=st.lists(st.lists(st.integers(0, 11), max_size=14), min_size=1, max_size=3),
)
def test_passes_in_any_order_give_the_same_bits(cuda, host_bytes, layers, orders):
    model, x = Stack(), inputs()
    expected = resident(model)
    with tensorlift.offload(model, cuda, gpu_bytes=layers * LAYER_BYTES, host_bytes=host_bytes):
        for order in [None, None, *orders, *orders[-1:] * 2, None]:
            same_bits(model(x, order), expected(x, order))


class Reader(nn.Module):
    """Reads its children's weights without calling them."""

    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(WIDTH, WIDTH)
        self.q, self.k, self.v = (nn.Linear(WIDTH, WIDTH) for _ in range(3))
        self.attention = nn.MultiheadAttention(WIDTH, 4, batch_first=True)
        self.encoder = nn.TransformerEncoderLayer(WIDTH, 4, 64, batch_first=True)
        self.lstm = nn.LSTM(WIDTH, WIDTH // 2, batch_first=True, bidirectional=True)
        self.conv = nn.Conv2d(4, 4, 3, padding=1).to(memory_format=torch.channels_last)
        self.normed = nn.utils.parametrizations.weight_norm(nn.Linear(WIDTH, WIDTH))
        self.spectrum = nn.Parameter(torch.randn(WIDTH, dtype=torch.complex64))
        self.scale, self.nothing = nn.Parameter(torch.tensor(0.5)), nn.Parameter(torch.empty(0))
        self.head = nn.Linear(WIDTH, WIDTH, bias=False)
        self.head.weight = self.embedding.weight

    def forward(self, x):
        # These are used long after the arena has moved on.
        rows, flat = self.embedding.weight[3:7], self.q.weight.reshape(-1).to(x.dtype)
        conjugate, halves = self.spectrum.conj(), self.k.weight.T.chunk(2)
        x = x @ torch.cat([self.q.weight, self.k.weight, self.v.weight]).t()[:, ::3]
        x = self.encoder(self.attention(x, x, x, need_weights=False)[0])
        x = self.normed(self.lstm(x)[0]) * self.scale + self.nothing.sum()
        x = self.conv(x.view(2, 4, 16, 16)).reshape(2, 4, WIDTH)
        x = x + rows + flat[5 : 5 + WIDTH] + (conjugate * 2j).real + halves[1][7]
        return self.head(x.transpose(0, 1))


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("share", [0, 0.8, 2])
def test_parent_may_read_any_weight_at_any_time(cuda, mode, share):
    model, x = Reader().eval(), inputs(2, 4, WIDTH)
    expected, budget = resident(model), max(least(model), int(share * total_bytes(model)))
    with mode(), tensorlift.offload(model, cuda, gpu_bytes=budget) as offload:
        assert bool(offload.streamed_bytes) == (share < 1)
        assert model.head.weight is model.embedding.weight
        for _ in range(3):
            same_bits(model(x), expected(x))


def test_model_that_was_made_in_inference_mode(cuda):
    with torch.inference_mode():
        model = nn.Sequential(Stack(), nn.BatchNorm1d(WIDTH)).eval()
        expected = resident(model)(inputs())
    with tensorlift.offload(model, cuda, gpu_bytes=7 * LAYER_BYTES):
        same_bits(model(inputs()), expected)
    assert model(inputs().cpu()).isfinite().all()


def test_autocast_keeps_no_cast_weights(cuda):
    model, x = Stack(), inputs()
    with torch.autocast(INPUTS, torch.bfloat16):
        expected = resident(model)(x)
    with tensorlift.offload(model, cuda, gpu_bytes=6 * LAYER_BYTES):
        with torch.autocast(INPUTS, torch.bfloat16):
            same_bits(model(x), expected)
            assert not torch.is_autocast_cache_enabled()
        assert torch.is_autocast_cache_enabled()


def test_parameters_look_as_they_would_on_the_gpu(cuda):
    model = Stack()
    model.layers[0].weight.requires_grad_(False).note = "kept"
    expected = resident(model)
    with tensorlift.offload(model, cuda, gpu_bytes=6 * LAYER_BYTES):
        assert model.to(INPUTS) is model
        assert model.layers[0].weight.note == "kept"
        for found, wanted in zip(model.parameters(), expected.parameters(), strict=True):
            assert isinstance(found, nn.Parameter)
            for name in ("shape", "dtype", "device", "requires_grad", "is_leaf"):
                assert getattr(found, name) == getattr(wanted, name)
            assert found[0].tolist() == wanted[0].tolist()
            assert str(wanted[0, :3].cpu().detach())[:30] in repr(found[0, :3])
            same_bits(copy.deepcopy(found), wanted)


@pytest.mark.parametrize("budget", [6 * LAYER_BYTES, EVERYTHING, 0])
def test_state_can_be_saved(cuda, tmp_path, budget):
    model = Stack()
    model.layers[5].weight = model.layers[2].weight
    tensorlift.save(model, tmp_path / "before.safetensors")
    expected = copy.deepcopy(model.state_dict())
    with tensorlift.offload(model, cuda, gpu_bytes=budget):
        assert_same(model.state_dict(), expected)
        tensorlift.save(model, tmp_path / "after.safetensors")
        torch.save(model.state_dict(), pickled := io.BytesIO())
    files = (tmp_path / f"{it}.safetensors" for it in ("before", "after"))
    assert_same(*map(safetensors.torch.load_file, files))
    assert_same(torch.load(io.BytesIO(pickled.getvalue())), expected)


def test_remove_gives_the_same_cpu_model_back(gpu_bytes, cuda):
    model = nn.Sequential(Stack(), nn.BatchNorm1d(WIDTH)).eval()
    layers = model[0].layers
    layers[1].weight, layers[3].weight.data = layers[0].weight, layers[2].weight.data
    members, state = [*model.parameters(), *model.buffers()], copy.deepcopy(model.state_dict())
    resident(model)(inputs())
    expected, before = model(inputs().cpu()), gpu_bytes()
    with tensorlift.offload(model, cuda, gpu_bytes=6 * LAYER_BYTES) as offload:
        model(inputs())
        held = list(model.parameters())
    assert gpu_bytes() == before
    assert list(map(id, members)) == list(map(id, [*model.parameters(), *model.buffers()]))
    assert all(it.is_cpu and not it.is_pinned() for it in members)
    assert layers[3].weight.data_ptr() == layers[2].weight.data_ptr()
    assert_same(copy.deepcopy(model).state_dict(), state)
    same_bits(model(inputs().cpu()), expected)
    with pytest.raises(RuntimeError, match="removed"):
        [it.sum() for it in held]
    with pytest.raises(RuntimeError, match="removed"):
        offload.resize(None)
    offload.remove()


def test_buffers_change_and_are_replaced(cuda):
    model = nn.Sequential(Stack(), nn.BatchNorm1d(WIDTH))
    expected = resident(model)
    with tensorlift.offload(model, cuda, gpu_bytes=6 * LAYER_BYTES) as offload:
        for it in (model, expected):
            it(inputs())
            it[1].running_var = it[1].running_var * 2
        offload.resize(0)
        offload.resize(3 * LAYER_BYTES)
        same_bits(model(inputs()), expected(inputs()))
    assert all(it.is_cpu for it in model.buffers())
    assert_same(model.state_dict(), expected.state_dict())


WRITES = {
    "in place": lambda model: [it.mul_(2) for it in model.parameters()],
    "through data": lambda model: [it.data[3:9].zero_() for it in model.parameters()],
    "data +=": lambda model: [setattr(it, "data", it.data.add_(1)) for it in model.parameters()],
    "out": lambda model: [torch.neg(it, out=it.data) for it in model.parameters()],
    "all at once": lambda model: torch._foreach_mul_(list(model.parameters()), 0.5),
    "state_dict": lambda model: [it.mul_(2) for it in model.state_dict().values()],
    "load_state_dict": lambda model: model.load_state_dict(Stack(seed=5).state_dict()),
    "new parameter": lambda model: setattr(
        model.layers[0], "weight", nn.Parameter(inputs(256, 256))
    ),
}


@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
@pytest.mark.parametrize("mode", MODES[:2])
@pytest.mark.parametrize("host_bytes", [None, 0])
def test_write_into_weights_is_kept(cuda, write, mode, host_bytes):
    model, x = Stack(), inputs()
    expected = resident(model)
    with tensorlift.offload(model, cuda, gpu_bytes=8 * LAYER_BYTES, host_bytes=host_bytes) as it:
        for _ in range(2):  # The first layers of the next pass are then in the arena.
            model(x).cpu()
        with mode():
            write(model), write(expected)
        same_bits(model(x), expected(x))
        it.resize(2 * LAYER_BYTES)
        same_bits(model(x), expected(x))
    assert_same(model.state_dict(), expected.state_dict())


def test_write_through_a_parameter_from_before_is_seen(cuda):
    model, x = Stack(), inputs()
    expected, parameters = resident(model), list(model.parameters())
    with tensorlift.offload(model, cuda, gpu_bytes=8 * LAYER_BYTES):
        model(x), model(x).cpu()
        for it in (*parameters, *expected.parameters()):
            it.mul_(2)
        same_bits(model(x), expected(x))


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("pack", [False, True])
def test_write_into_weights_that_were_cut_from_one_tensor(cuda, pack):
    """Such parameters come from a checkpoint with fused projections, and share a write count."""
    model, x = Stack(), inputs()
    expected, fused = resident(model), torch.cat(list(model.parameters()))
    for layer, part in zip(model.layers, fused.chunk(12), strict=True):
        layer.weight = nn.Parameter(part)
    with tensorlift.offload(model, cuda, gpu_bytes=8 * LAYER_BYTES, pack=pack):
        for it in (model, expected):
            it.load_state_dict(Stack(seed=5).state_dict())
        same_bits(model(x), expected(x))
    assert_same(model.state_dict(), expected.state_dict())


def test_write_through_a_parameter_from_before_undoes_no_other(cuda):
    model, x = Stack(count=2), inputs()
    expected, fused = resident(model), torch.cat(list(model.parameters()))
    for layer, part in zip(model.layers, fused.chunk(2), strict=True):
        layer.weight = taken_before = nn.Parameter(part)
    with tensorlift.offload(model, cuda, gpu_bytes=EVERYTHING):
        for it in (model.layers[0].weight, taken_before, *expected.parameters()):
            it.mul_(2)
        same_bits(model(x), expected(x))


def test_gradient_of_an_input_is_right_and_that_of_a_weight_is_refused(cuda):
    model, x = Stack(), inputs().requires_grad_()
    expected = resident(model)
    with torch.enable_grad(), tensorlift.offload(model, cuda, gpu_bytes=6 * LAYER_BYTES):
        same_bits(*(torch.autograd.grad(it(x).sum(), x)[0] for it in (model, expected)))
        for number in range(12):
            with pytest.raises(RuntimeError, match="cannot be trained"):
                model(x, [number]).sum().backward()


def test_two_threads_share_a_model(cuda):
    model, x = Stack(), inputs()
    expected = resident(model)
    orders = [range(12), range(11, -1, -1)] * 6
    with tensorlift.offload(model, cuda, gpu_bytes=5 * LAYER_BYTES), ThreadPoolExecutor(2) as pool:
        for order, found in zip(orders, pool.map(lambda it: model(x, it), orders), strict=True):
            same_bits(found, expected(x, order))


@pytest.mark.parametrize("budget", [6 * LAYER_BYTES, EVERYTHING])
def test_compiled_model_is_right(cuda, budget):
    model, x = Stack(), inputs()
    expected = resident(model)(x)
    with tensorlift.offload(model, cuda, gpu_bytes=budget) as offload:
        compiled = torch.compile(model, backend="aot_eager")
        for budget in (4 * LAYER_BYTES, EVERYTHING, 0):
            torch.testing.assert_close(compiled(x), expected)
            offload.resize(budget)
    torch.compiler.reset()


def test_weights_may_stay_in_their_mapped_file(cuda, tmp_path):
    model = Stack()
    expected = resident(model)
    tensorlift.save(model, tmp_path / "model.safetensors")
    model.load_state_dict(tensorlift.torch.load_file(tmp_path / "model.safetensors"), assign=True)
    addresses = [it.data_ptr() for it in model.parameters()]
    with tensorlift.offload(model, cuda, gpu_bytes=6 * LAYER_BYTES, host_bytes=0) as offload:
        for _ in range(3):
            same_bits(model(inputs()), expected(inputs()))
        assert offload.pinned_bytes == 0
    assert [it.data_ptr() for it in model.parameters()] == addresses


def test_on_the_cpu_nothing_changes():
    model = Stack()
    parameters = list(map(id, model.parameters()))
    with tensorlift.offload(model, "cpu", gpu_bytes=1) as offload:
        offload.resize(0)
        assert model(inputs().cpu()).is_cpu
        assert list(map(id, model.parameters())) == parameters
        assert (offload.resident_bytes, offload.streamed_bytes, offload.pinned_bytes) == (0, 0, 0)
        assert "on the CPU" in str(offload)
