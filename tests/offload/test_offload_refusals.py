"""What cannot work raises a clear error, and leaves the model usable."""

import copy

import pytest
import torch
from support.offloading import (
    EVERYTHING,
    LAYER_BYTES,
    REAL,
    Stack,
    inputs,
    least,
    resident,
    same_bits,
)
from torch import nn

import tensorlift


class Opaque(torch.Tensor):
    """A subclass that does not say what it consists of."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, like):
        made = torch.Tensor._make_wrapper_subclass(cls, like.shape)
        made._is_param = True
        return made

    @classmethod
    def __torch_dispatch__(cls, *_, **__):
        raise NotImplementedError


class MovesItself(nn.Module):
    def __init__(self):
        super().__init__()
        self.packed = nn.Parameter(torch.ones(4, dtype=torch.uint8), requires_grad=False)

    def to(self, device):
        raise NotImplementedError


def with_layer(make):
    return lambda model: model.layers.__setitem__(7, make())


def with_accelerate(model):
    import accelerate

    accelerate.cpu_offload(model, "cpu")


def with_diffusers(model):
    from diffusers.hooks import apply_group_offloading

    apply_group_offloading(model, "cpu", offload_type="leaf_level")


def replacing(make):
    return lambda model: setattr(model.layers[7], "weight", make(torch.ones(4, 4)))


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda model: model.layers[7].to("meta"), r"'layers.7.weight'.*meta device"),
        (replacing(Opaque), r"'layers.7.weight'.*Opaque"),
        (with_layer(MovesItself), r"'layers.7'.*MovesItself"),
        (with_layer(lambda: nn.LazyLinear(4)), r"'layers.7.weight'.*not made yet"),
        (with_layer(lambda: torch.ao.nn.quantized.Linear(4, 4)), r"'layers.7'.*only on the CPU"),
        (replacing(lambda it: nn.Parameter(it.to_sparse())), r"'layers.7.weight'.*sparse"),
        (with_accelerate, "accelerate or diffusers"),
        (with_diffusers, "accelerate or diffusers"),
    ],
)
def test_model_that_cannot_move_is_left_alone(cuda, spoil, words):
    spoil(model := Stack())
    parameters = list(map(id, model.parameters()))
    with pytest.raises(ValueError, match=words):
        tensorlift.offload(model, cuda)
    assert list(map(id, model.parameters())) == parameters


def test_model_that_is_on_the_gpu_or_offloaded_already(cuda):
    with pytest.raises(ValueError, match="Move the model to the CPU"):
        tensorlift.offload(tensorlift.move(Stack(), cuda), cuda)
    model = Stack()
    for budget in (0, EVERYTHING):
        with (
            tensorlift.offload(model, cuda, gpu_bytes=budget),
            pytest.raises(ValueError, match="already offloaded"),
        ):
            tensorlift.offload(model.layers[2], cuda)


def test_least_budget_is_named_and_works(cuda):
    model = Stack()
    model.register_buffer("table", torch.zeros(128))
    expected = resident(model)(inputs())
    assert least(model) == LAYER_BYTES + 512
    with tensorlift.offload(model, cuda, gpu_bytes=least(model)) as offload:
        with pytest.raises(ValueError, match="262,656"):
            offload.resize(LAYER_BYTES + 511)
        same_bits(model(inputs()), expected)


@pytest.mark.parametrize(
    ("arguments", "error", "words"),
    [
        ({"model": {}}, TypeError, "module or a diffusers pipeline"),
        ({"gpu_bytes": 0.5}, TypeError, "gpu_bytes takes a whole number"),
        ({"gpu_bytes": "8GB"}, TypeError, "gpu_bytes takes a whole number"),
        ({"host_bytes": -1}, ValueError, "host_bytes cannot be negative"),
        ({"device": "meta"}, ValueError, "needs an NVIDIA GPU"),
    ],
)
def test_bad_argument(arguments, error, words):
    with pytest.raises(error, match=words):
        tensorlift.offload(**{"model": Stack(1), "device": "cpu"} | arguments)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda model: model.half(), "cannot move, cast or replace"),
        (lambda model: setattr(model.layers[0].weight, "data", inputs()), "cannot move, cast"),
        (copy.deepcopy, "cannot copy or pickle"),
    ],
)
@pytest.mark.parametrize("budget", [LAYER_BYTES, EVERYTHING])
def test_change_that_would_be_lost(cuda, change, words, budget):
    model = Stack()
    expected = resident(model)(inputs())
    with tensorlift.offload(model, cuda, gpu_bytes=budget):
        with pytest.raises((RuntimeError, TypeError), match=words):
            change(model)
        same_bits(model(inputs()), expected)


def test_streamed_weight_has_no_address_and_keeps_its_shape(cuda):
    model = Stack()
    with tensorlift.offload(model, cuda, gpu_bytes=LAYER_BYTES):
        with pytest.raises(RuntimeError, match="has no address"):
            model.layers[0].weight.data_ptr()
        with pytest.raises(RuntimeError, match=r"cannot apply aten\.t_"):
            model.layers[0].weight.t_()


@pytest.mark.parametrize("kind", [KeyboardInterrupt, ValueError, torch.cuda.OutOfMemoryError])
def test_error_in_a_pass(cuda, kind):
    model, x = Stack(), inputs()
    expected = resident(model)(x)

    def fail(*_):
        raise kind("stop.")

    with tensorlift.offload(model, cuda, gpu_bytes=6 * LAYER_BYTES):
        model(x), model(x)
        with model.layers[5].register_forward_hook(fail), pytest.raises(kind) as raised:
            model(x)
        advice = [str(raised.value).count(word) for word in ("gpu_bytes", "resize")]
        assert advice == [kind is torch.cuda.OutOfMemoryError] * 2
        with pytest.raises(RuntimeError, match="shapes"):
            model(x[:, :5])
        same_bits(model(x), expected)


@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
@pytest.mark.parametrize("budget", [LAYER_BYTES, EVERYTHING])
def test_graph_capture(cuda, request, budget):
    model, x = Stack(), inputs()
    expected = resident(model)(x)
    refused = pytest.raises(RuntimeError, match="CUDA graph")
    with tensorlift.offload(model, cuda, gpu_bytes=budget):
        if REAL:
            with torch.cuda.graph(torch.cuda.CUDAGraph()), refused:
                model(x)
        else:
            gpu = request.getfixturevalue("fake_gpu")
            gpu.use_new_stream()
            gpu.driver.fake_set_capturing(gpu.stream, True)
            with refused:
                model(x)
            gpu.driver.fake_set_capturing(gpu.stream, False)
        same_bits(model(x), expected)
