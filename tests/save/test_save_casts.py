"""`save(dtype=)`: the file of a model that was cast, with no copy of the model."""

import io

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support.files import assert_same
from support.packed import packable_model

import tensorlift
from tensorlift._pump.blocks import BlockWriter

FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]


def saved(tensors, **options):
    if future := tensorlift.save(tensors, file := io.BytesIO(), **options):
        future.result()
    return file.getvalue()


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@settings(max_examples=25)
@given(
    dtype=st.sampled_from(FLOATS),
    new=st.sampled_from([*FLOATS, torch.float8_e4m3fn]),
    shape=st.lists(st.integers(0, 40), max_size=3),
    turned=st.booleans(),
)
def test_values_are_those_of_a_load_that_casts(dtype, new, shape, turned):
    values = torch.randn(shape, generator=torch.manual_seed(0), dtype=torch.float64).exp() ** 9
    values = values.to(dtype).permute(list(range(len(shape)))[:: -1 if turned else 1])
    assert saved({"w": values}, dtype=new) == saved({"w": values.to(new)})
    arrays = tensorlift.load(plain := saved({"w": values}), framework="numpy")
    expected = tensorlift.load(plain, framework="numpy", dtype=new)
    assert saved(arrays, dtype=new) == saved(expected)


@pytest.mark.parametrize("pack", [False, True])
@pytest.mark.parametrize("wait", [True, False])
def test_files_are_those_of_the_cast_model(tmp_path, place, monkeypatch, pack, wait):
    monkeypatch.setattr("tensorlift._frameworks.torch.saving.WINDOW_BYTES", 700_000)
    model = {n: it.float() if it.dtype in FLOATS else it for n, it in packable_model().items()}
    tensors = place(model)
    halved = {n: it.bfloat16() if it.dtype in FLOATS else it for n, it in tensors.items()}
    options = {"pack": pack, "checksums": True, "max_shard_bytes": 1 << 20, "durable": False}
    tensorlift.save(halved, tmp_path / "expected", **options)
    if future := tensorlift.save(tensors, tmp_path / "cast", dtype="BF16", wait=wait, **options):
        future.result()
    assert contents(tmp_path / "cast") == contents(tmp_path / "expected")
    assert saved(tensors, dtype="BF16", pack=pack, wait=wait) == saved(halved, pack=pack)
    assert_same(tensors, model)


def test_scales_and_ties_stay(tmp_path):
    tensors = {
        "l.weight": torch.ones(8, 8).to(torch.float8_e4m3fn),
        "l.weight_scale": torch.rand(8),
        "embed.weight": (tied := torch.rand(9, 9)),
        "lm_head.weight": tied,
        "count": torch.tensor(3),
    }
    content = saved(tensors, dtype=torch.bfloat16)
    assert_same(tensorlift.load(content), tensorlift.load(saved(tensors), dtype=torch.bfloat16))
    with tensorlift.open(content) as checkpoint:
        assert checkpoint.metadata == {"lm_head.weight": "embed.weight"}
        assert [checkpoint[it].dtype for it in ("l.weight_scale", "embed.weight")] == [
            "F32",
            "BF16",
        ]


def test_gpu_casts_through_bounded_scratch_and_fills_shards_side_by_side(
    tmp_path, fake_gpu, monkeypatch
):
    monkeypatch.setattr("tensorlift._frameworks.torch.saving.WINDOW_BYTES", 1 << 18)
    monkeypatch.setattr("tensorlift._pump.blocks._MOST_SCRATCH_BYTES", 1 << 19)
    tensors = {name: fake_gpu.put(torch.rand(1 << 20)) for name in "ab"}
    before, live, order, put = fake_gpu.count("live_bytes"), [], [], BlockWriter.put
    fake_gpu.on_allocate = lambda *_: live.append(fake_gpu.count("live_bytes") - before)

    def watch(writer, file, offset, name, block):
        order.extend([name] * (block.gpu is not None))
        put(writer, file, offset, name, block)

    monkeypatch.setattr(BlockWriter, "put", watch)
    tensorlift.save(tensors, tmp_path, dtype="bfloat16", max_shard_bytes=1)
    assert order == ["a", "b"] * 16
    assert 0 < max(live) < 3 << 19
    assert_same(tensorlift.load(tmp_path), {name: it.bfloat16() for name, it in tensors.items()})


def test_dtype_that_is_no_float_is_refused(tmp_path):
    with pytest.raises(ValueError, match="dtype= takes a floating type"):
        tensorlift.save({"w": np.ones(2)}, tmp_path / "out", dtype="int8")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("wait", [True, False])
def test_state_has_only_its_weights_cast(tmp_path, wait):
    model, other = torch.nn.Linear(4, 4), torch.nn.Linear(4, 4)
    optimizer = torch.optim.AdamW(model.parameters())
    model(torch.ones(4)).sum().backward()
    optimizer.step()
    state = {"model": model, "other": other.state_dict(), "optimizer": optimizer}
    state |= {"alias": model.weight.detach(), "loss": torch.rand(3)}
    state["free"] = torch.nn.Parameter(torch.rand(3))
    history = tensorlift.History(tmp_path, dtype="bfloat16")
    history.save(state, 1, wait=wait)
    found = history.load()
    for name, module in (("model", model), ("other", other)):
        assert_same(dict(found[name]), {n: it.bfloat16() for n, it in module.state_dict().items()})
    assert found["alias"].dtype == found["free"].dtype == torch.bfloat16
    assert_same(found["optimizer"]["state"][0], optimizer.state_dict()["state"][0])
    assert found["loss"].equal(state["loss"])
    history.load(into={"model": model, "optimizer": optimizer})
    assert model.weight.equal(found["model"]["weight"].float())
    with pytest.raises(ValueError, match="this one has none"):
        history.save({"optimizer": optimizer}, 2)
