"""Quantised models give the bits of the same model on the GPU, within the budget."""

import copy

import pytest
import torch
from support.files import assert_same
from support.offloading import EVERYTHING, INPUTS, least, same_bits
from support.quantised import MAKERS, on_gpu, run

import tensorlift

for library in ("bitsandbytes", "compressed_tensors", "diffusers", "gguf", "torchao"):
    pytest.importorskip(library)

pytestmark = pytest.mark.usefixtures("fp8_kernel")


def stored(model):
    """Its state as plain tensors."""
    state = {}
    for name, it in model.state_dict().items():
        inner = it.__tensor_flatten__()[0] if hasattr(it, "__tensor_flatten__") else ()
        state |= {f"{name}.{key}": getattr(it, key) for key in inner} or {name: it}
    return {name: it.as_subclass(torch.Tensor) for name, it in state.items()}


@pytest.mark.parametrize("kind", MAKERS)
def test_every_budget(cuda, tmp_path, weight_bytes, sent, kind):
    model, expected = MAKERS[kind](tmp_path / "a"), on_gpu(MAKERS[kind](tmp_path / "b"))
    output = run(expected)
    with tensorlift.offload(model, cuda, gpu_bytes=EVERYTHING) as offload:
        whole = offload.resident_bytes
        same_bits(run(model), output)
        offload.resize(0)
        assert_same(stored(model), stored(expected))
        for budget, mode in [
            (whole * 3 // 5, torch.inference_mode),
            (whole * 2 // 5, torch.no_grad),
        ]:
            offload.resize(budget)
            weight_bytes()
            with mode():
                for _ in range(3):
                    sent.clear()
                    same_bits(run(model), output)
            assert 0.75 < sum(sent) / offload.streamed_bytes < 1.25
            assert weight_bytes() <= budget
            assert_same(stored(model), stored(expected))
            assert model.to(INPUTS) is model
        classes = [[type(it).__name__ for it in m.parameters()] for m in (model, expected)]
        assert all(a == b or b == "Parameter" for a, b in zip(*classes, strict=True))
    assert [type(it) for it in model.parameters()] == [type(it) for it in expected.parameters()]
    assert all(it.is_cpu for it in stored(model).values())
    same_bits(run(on_gpu(model)), output)


@pytest.mark.parametrize("kind", ["nf4", "int8", "torchao int8"])
def test_least_budget_and_packing(cuda, tmp_path, weight_bytes, kind):
    model, expected = MAKERS[kind](tmp_path / "a"), on_gpu(MAKERS[kind](tmp_path / "b"))
    with tensorlift.offload(model, cuda, gpu_bytes=(budget := least(model))):
        same_bits(run(model), run(expected))
        assert weight_bytes() <= budget
    with tensorlift.offload(model, cuda, gpu_bytes=2 * budget, pack=True):
        same_bits(run(model), run(expected))


def test_too_small_a_budget_quantises_nothing(cuda, tmp_path):
    model = MAKERS["4 bits on arrival"](tmp_path)
    before = copy.deepcopy(model.state_dict())
    least(model)
    assert_same(model.state_dict(), before)


def test_saved_model_is_the_same(cuda, tmp_path):
    model = MAKERS["nested fp4"](tmp_path)
    model.save_pretrained(tmp_path / "before")
    with tensorlift.offload(model, cuda, gpu_bytes=2 * least(model)):
        run(model)
        model.save_pretrained(tmp_path / "after")
        with pytest.raises(TypeError, match="cannot copy"):
            copy.deepcopy(model.model.layers[0].mlp)
    assert_same(tensorlift.load(tmp_path / "after"), tensorlift.load(tmp_path / "before"))
