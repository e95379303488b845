"""safetensors 0.9's additions."""

import gc
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.files import assert_same

import tensorlift
from tensorlift import SafetensorError


def test_each_tensor_is_handed_out_once(model_file, tensors, cuda):
    with tensorlift.safe_open(model_file, "pt", cuda) as file:
        loader, order = file.prefetch(), file.offset_keys()
    with loader:
        assert (loader.names(), len(loader)) == (order, len(tensors))
        taken = {"head": loader.take("head")}
        with pytest.raises(SafetensorError, match="already delivered"):
            loader.take("head")
        rest = dict(loader)
        assert list(loader) == []
    assert "head" not in rest
    assert_same(taken | rest, tensors)
    assert all(tensor.untyped_storage().nbytes() == tensor.nbytes for tensor in rest.values())
    with pytest.raises(SafetensorError, match="closed"):
        loader.take("mask")


def test_plan_of_rows_from_several_threads(model_file, tensors, cuda):
    plan = {"head": slice(10, -10), "step": None, "embedding": slice(3, 3), "layer.4": slice(2)}
    loader = tensorlift.safe_open(model_file, "pt").prefetch(plan, device=cuda, threads=2)
    with ThreadPoolExecutor(4) as pool:
        found = dict(zip(plan, pool.map(loader.take, plan), strict=True))
    assert_same(found, {name: tensors[name][rows or ...] for name, rows in plan.items()})
    with pytest.raises(SafetensorError, match="not in the prefetch plan"):
        loader.take("mask")


@pytest.mark.timeout(30)
def test_load_runs_unasked_and_closing_frees_the_rest(model_file, tensors, fake_gpu):
    live = fake_gpu.count("live_bytes")
    loader = tensorlift.safe_open(model_file, "pt", "cuda").prefetch()
    while fake_gpu.count("copied_bytes") < sum(t.nbytes for t in tensors.values()):
        time.sleep(0.01)
    loader.take("mask")
    loader.close()
    gc.collect()
    assert fake_gpu.count("live_bytes") == live


@pytest.mark.parametrize(
    ("framework", "options", "message"),
    [
        ("np", {}, 'framework="pt"'),
        ("pt", {"device": "cpu"}, "cuda devices, not cpu"),
        ("pt", {"plan": {"x": None}}, "does not contain tensor x"),
        ("pt", {"plan": {}}, "selects no tensors"),
        ("pt", {"plan": {"head": 1}}, "None or a slice"),
        ("pt", {"plan": {"head": slice(0, 4, 2)}}, "step 1"),
        ("pt", {"plan": {"head": slice(0, 4, 0)}}, "invalid prefetch plan slice"),
        ("pt", {"plan": {"head": slice(10**6)}}, "out of range"),
        ("pt", {"plan": {"step": slice(1)}}, "0-d"),
    ],
)
def test_refusals(model_file, framework, options, message):
    with pytest.raises(SafetensorError, match=message):
        tensorlift.safe_open(model_file, framework).prefetch(**{"device": "cuda"} | options)


def test_tensor_meta_through_a_file_object(model_file):
    with model_file.open("rb") as opened, tensorlift._safe_open_handle(opened, "pt") as file:
        meta = file.get_tensor_meta("step")
    assert (meta.dtype, meta.shape, meta.data_offsets) == ("I64", [], (0, 8))
    assert isinstance(meta, tensorlift.TensorMeta)
