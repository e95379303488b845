"""A module whose kernels need addresses, or that is compiled, gets real tensors for its call."""

import copy
import gc

import pytest
import torch
from support.files import assert_same
from support.offloading import (
    EVERYTHING,
    LAYER_BYTES,
    REAL,
    WIDTH,
    Stack,
    inputs,
    least,
    resident,
    same_bits,
)
from torch import nn

import tensorlift

pytestmark = pytest.mark.skipif(
    not hasattr(torch._C, "_storage_Use_Count"), reason="older torch has it only in builds for CUDA"
)


class Extension(nn.Module):
    """Reaches its weight by the address, and does `also` with itself in each call."""

    def __init__(self, also=None):
        super().__init__()
        self.weight, self.also = nn.Parameter(torch.randn(WIDTH, WIDTH) / 16, False), also

    def forward(self, x):
        if self.also:
            self.also(self)
        return x @ torch.from_dlpack(self.weight)


def extended(kind=Extension, *arguments):
    model = Stack(6)
    model.layers = nn.ModuleList(kind(*arguments) for _ in model.layers)
    return model


@pytest.mark.parametrize("host_bytes", [None, 0])
def test_kernel_gets_an_address(cuda, weight_bytes, host_bytes):
    model, x = extended(), inputs()
    expected = resident(model)
    assert least(model) == 2 * LAYER_BYTES
    with tensorlift.offload(model, cuda, gpu_bytes=0, host_bytes=host_bytes) as offload:
        for layers in (2, 5, 6):
            offload.resize(layers * LAYER_BYTES)
            for order in (None, None, [4, 1, 1, 0]):
                same_bits(model(x, order), expected(x, order))
            assert weight_bytes() == layers * LAYER_BYTES
    assert not any("forward" in vars(it) for it in model.modules())


@pytest.mark.gpu
def test_triton_kernel():
    import triton
    import triton.language as tl

    @triton.jit
    def add(x, weight):
        at = tl.program_id(0) * 256 + tl.arange(0, 256)
        tl.store(x + at, tl.load(x + at) + tl.load(weight + at))

    class Adding(Extension):
        def forward(self, x):
            add[(WIDTH,)](x := x.clone(), self.weight)
            return x

    model, x = extended(Adding), inputs(WIDTH, WIDTH)
    expected = resident(model)(x)
    with tensorlift.offload(model, gpu_bytes=least(model)):
        for _ in range(3):
            same_bits(model(x), expected)


def halve_as_new(module):
    module.weight.data = module.weight.data / 2


@pytest.mark.parametrize("layers", [2, 5])
@pytest.mark.parametrize(
    "write",
    [
        lambda it: it.weight.mul_(0.5),
        lambda it: it.weight[3:].data.neg_(),
        lambda it: setattr(it, "weight", nn.Parameter(it.weight.t(), False)),
        lambda it: setattr(it.weight, "data", it.weight.data.t()),
        halve_as_new,
    ],
)
def test_write_in_a_call_is_kept(cuda, layers, write):
    model, x = extended(Extension, write), inputs()
    expected = resident(model)
    with tensorlift.offload(model, cuda, gpu_bytes=layers * LAYER_BYTES):
        for _ in range(3):
            same_bits(model(x), expected(x))
    assert_same(model.state_dict(), expected.state_dict())


def test_result_that_is_a_view_of_a_weight(cuda):
    class Table(Extension):
        def forward(self, x):
            return {"rows": self.weight[:3]}

    model = extended(Table)
    expected = resident(model)
    with tensorlift.offload(model, cuda, gpu_bytes=2 * LAYER_BYTES):
        found = [it(None)["rows"] for it in model.layers]
    same_bits(torch.cat(found), torch.cat([it(None)["rows"] for it in expected.layers]))


@pytest.mark.parametrize("view", [torch.t, lambda it: it])
def test_view_that_is_kept_holds_its_weight_until_it_goes(cuda, weight_bytes, view):
    model, views = extended(), []
    expected = resident(model)
    with tensorlift.offload(model, cuda, gpu_bytes=2 * LAYER_BYTES):
        model.layers[1].also = lambda it: views.append(view(it.weight))
        model(inputs())
        assert weight_bytes() == 3 * LAYER_BYTES
        same_bits(views.pop().clone(), view(expected.layers[1].weight))
        model.layers[1].also = None
        model(inputs()), weight_bytes(), model(inputs())
        assert weight_bytes() == 2 * LAYER_BYTES


@pytest.mark.parametrize("error", [KeyboardInterrupt, ValueError])
def test_error_in_a_call_leaves_stand_ins(cuda, error):
    model, x = extended(), inputs()
    expected = resident(model)

    def fail(_):
        raise error

    with tensorlift.offload(model, cuda, gpu_bytes=2 * LAYER_BYTES):
        model.layers[2].also = fail
        with pytest.raises(error):
            model(x)
        model.layers[2].also = None
        for it in (model, expected):
            it.layers[2].weight.mul_(2)
        same_bits(model(x), expected(x))


def test_copy_of_a_module_runs_on_its_own_weights(cuda):
    model, x = extended(), inputs()
    with tensorlift.offload(model, cuda, gpu_bytes=2 * LAYER_BYTES):
        twin = copy.deepcopy(model.layers[2])
        twin.weight.neg_()
        same_bits(twin(x), -model.layers[2](x))


def test_model_with_loans_goes_without_a_collection(gpu_bytes, cuda):
    model, x = extended(), inputs()
    resident(model)(x)
    before = gpu_bytes()
    tensorlift.offload(model, cuda, gpu_bytes=3 * LAYER_BYTES)
    model(x)
    gc.disable()
    try:
        del model
        assert gpu_bytes() == before
    finally:
        gc.enable()


def test_few_rows_of_an_embedding_are_all_that_moves(cuda, sent):
    model = nn.Sequential(nn.Embedding(WIDTH, WIDTH), Stack(3))
    expected = resident(model)
    with tensorlift.offload(model, cuda, gpu_bytes=LAYER_BYTES):
        for count, units in ((5, 3), (100, 4)):
            tokens = inputs(2, count).abs().mul(30).long()
            sent.clear()
            same_bits(model(tokens), expected(tokens))
            assert len(sent) == units


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        return self.down(self.up(x).sin())


def by_method(model, **options):
    for block in model.layers:
        block.compile(**options)


def by_wrapping(model, **options):
    for number, block in enumerate(model.layers):
        model.layers[number] = torch.compile(block, **options)


@pytest.mark.parametrize("compile_blocks", [by_method, by_wrapping])
@pytest.mark.parametrize("when", ["before", "after"])
def test_blocks_are_compiled_whole_and_once(cuda, weight_bytes, compile_blocks, when):
    model, x, graphs = extended(Block), inputs(), []
    expected = resident(model)(x)

    def backend(graph, _):
        graphs.append(graph)
        return graph.forward

    torch.compiler.reset()
    if when == "before":
        compile_blocks(model, backend=backend, fullgraph=True)
    with tensorlift.offload(model, cuda, gpu_bytes=10 * LAYER_BYTES) as offload:
        if when == "after":
            model(x)
            compile_blocks(model, backend=backend, fullgraph=True)
        for layers in (10, 4):
            for _ in range(3):
                same_bits(model(x), expected)
            assert offload.streamed_bytes
            assert weight_bytes() <= 10 * LAYER_BYTES
            offload.resize(layers * LAYER_BYTES)
        assert len(graphs) == 1
        offload.resize(EVERYTHING)
        same_bits(model(x), expected)
    if not REAL:
        same_bits(model(x), expected)
    torch.compiler.reset()
