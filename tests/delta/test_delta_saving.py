"""`save(base=)`, `save_state(base=)` and `convert --base`."""

import io
import os
import shutil

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support.chains import trained, weights
from support.deltas import stepped
from support.files import assert_same, random_tensor

import tensorlift
from tensorlift import ChecksumError
from tensorlift._encodings.delta import slabs
from tensorlift._encodings.delta.codec import DeltaCodec
from tensorlift._plan import boxes
from tensorlift._save import base as saving_base
from tensorlift._save.snapshot import Snapshot


@pytest.fixture
def small_slabs(monkeypatch):
    for name, nbytes in (("SLAB", 40_000), ("GPU_BATCH", 100_000), ("HOST_BATCH", 100_000)):
        monkeypatch.setattr(slabs, f"{name}_BYTES", nbytes)


def stored_bytes(location, **options):
    with tensorlift.open(location, **options) as checkpoint:
        return {name: it.stored_nbytes for name, it in checkpoint.items()}


@pytest.mark.parametrize("wait", [True, False])
@pytest.mark.parametrize("kind", ["plain", "packed", "delta", "shards"])
def test_delta_holds_only_the_changes(tmp_path, place, route, small_slabs, monkeypatch, kind, wait):
    old, base = weights(), tmp_path / "base"
    tensorlift.save(trained(old, 9), tmp_path / "first", durable=False)
    options = {
        "packed": {"pack": True},
        "delta": {"base": tmp_path / "first"},
        "shards": {"max_shard_bytes": 100_000, "checksums": True},
    }
    tensorlift.save(old, base, durable=False, **options.get(kind, {}))
    new = trained(old, 1) | {"new": torch.ones(5), "wide": torch.ones(7, 3)}
    del new["bytes"]
    places, find, sizes, make = set(), DeltaCodec.find, [], Snapshot.__init__
    monkeypatch.setattr(DeltaCodec, "find", lambda *a: places.add(a[0]._where[0]) or find(*a))
    monkeypatch.setattr(Snapshot, "__init__", lambda *a: sizes.append(a[1]) or make(*a))
    tensorlift.release()

    live = place({name: it.clone() for name, it in new.items()})
    saving = tensorlift.save(live, tmp_path / "delta", base=base, wait=wait, max_shard_bytes=10**5)
    for tensor in live.values():
        tensor.zero_()
    assert wait or saving.result() is None

    assert_same(tensorlift.load(tmp_path / "delta"), new)
    stored = stored_bytes(tmp_path / "delta")
    assert stored["frozen"] == 0 < stored["matrix"] < new["matrix"].nbytes / 20
    assert all(stored[it] == new[it].nbytes for it in ("moment", "new", "wide", "count"))
    assert os.listdir(tmp_path / "delta") == ["model.safetensors"]
    assert places == {0 if route == "gpu" else -1}
    assert len(sizes) == (not wait)
    assert sum(sizes) < 12_000


def test_casts_views_and_ties(tmp_path, place, small_slabs):
    masters = torch.randn(300, 200)
    for step in range(2):
        masters += 1e-6
        tensors = place({"w": masters, "t": masters})
        tensors |= {"t": tensors["t"].T, "tied": tensors["w"]}
        base = tmp_path / "0.safetensors" if step else None
        tensorlift.save(tensors, tmp_path / f"{step}.safetensors", base=base, dtype="bfloat16")
    target = {"w": torch.zeros(300, 200).bfloat16(), "t": torch.zeros(200, 300).bfloat16()}
    tensorlift.load_into(target | {"tied": target["w"]}, tmp_path / "1.safetensors")
    assert_same(target, {"w": masters.bfloat16(), "t": masters.T.bfloat16().contiguous()})
    stored = stored_bytes(tmp_path / "1.safetensors")
    assert len(stored) == 2
    assert all(0 < it < 3000 for it in stored.values())


def test_every_dtype(tmp_path, place, small_slabs):
    names = ["bool", "uint8", "float8_e5m2", "float16", "float64", "complex64", "float4_e2m1fn_x2"]
    dtypes = [getattr(torch, name) for name in names if hasattr(torch, name)]
    old = {str(it): random_tensor((300, 168), torch.uint8).view(it) for it in dtypes}
    for step in range(3):
        old = {name: stepped(it, 0.01, step) for name, it in old.items()}
        base = tmp_path / str(step - 1) if step else None
        live = {
            name: place({"": it.view(torch.uint8)})[""].view(it.dtype) for name, it in old.items()
        }
        tensorlift.save(live, tmp_path / str(step), base=base, durable=False)
    assert_same(tensorlift.load(tmp_path / "2"), old)
    assert max(stored_bytes(tmp_path / "2").values()) < 3000


@pytest.mark.parametrize("framework", ["numpy", "jax"])
def test_other_frameworks(tmp_path, framework):
    make = np.array if framework == "numpy" else pytest.importorskip("jax.numpy").array
    values = np.arange(5000, dtype=np.float32)
    tensorlift.save({"w": make(values)}, tmp_path / "a.safetensors")
    values[7] = -1
    tensorlift.save({"w": make(values)}, tmp_path / "b", base=tmp_path / "a.safetensors")
    assert np.array_equal(tensorlift.load(tmp_path / "b", framework="numpy")["w"], values)
    assert stored_bytes(tmp_path / "b")["w"] < 40


def test_gpu_that_only_torch_reaches(tmp_path, ring_copies, small_slabs):
    tensorlift.save(weights(), tmp_path / "a")
    tensorlift.save(new := trained(weights(), 1), tmp_path / "plain")
    live = tensorlift.load(tmp_path / "plain", device="cuda")
    ring_copies.clear()
    tensorlift.save(live, tmp_path / "b", base=tmp_path / "a")
    assert ring_copies
    assert_same(tensorlift.load(tmp_path / "b"), new)


def test_tensor_whose_blocks_would_be_larger_is_whole(tmp_path):
    tensorlift.save({"w": torch.zeros(4, dtype=torch.uint8)}, tmp_path / "a")
    new = {"w": torch.tensor([0, 0, 0, 1], dtype=torch.uint8)}
    tensorlift.save(new, tmp_path / "b", base=tmp_path / "a")
    assert stored_bytes(tmp_path / "b") == {"w": 4}


@pytest.mark.parametrize(
    ("base", "delta"),
    [
        ("a.safetensors", "b.safetensors"),
        ("a.safetensors", "b"),
        ("a", "b.safetensors"),
        ("a", "b/"),
        ("a/model.safetensors", "b/model.safetensors"),
        ("a/v1.5.safetensors", "b"),
        ("a/other.safetensors", "a"),
    ],
)
def test_base_is_found_after_both_have_moved(tmp_path, monkeypatch, base, delta):
    (tmp_path / "run").mkdir()
    monkeypatch.chdir(tmp_path / "run")
    for it in (base, delta):
        os.makedirs(os.path.dirname(it) or ".", exist_ok=True)
    tensorlift.save(weights(), base)
    tensorlift.save(new := trained(weights(), 1), delta, base=base)
    monkeypatch.chdir(tmp_path)
    shutil.move("run", "moved")
    delta += "/model.safetensors" * (delta == "a")
    assert_same(tensorlift.load(f"moved/{delta}"), new)


def test_base_elsewhere_needs_base_to_load(tmp_path):
    base, content = tmp_path / "far" / "away", io.BytesIO()
    tensorlift.save(weights(), base)
    for location in (tmp_path / "model.safetensors", content):
        tensorlift.save(new := trained(weights(), 1), location, base=base / "model.safetensors")
    for location in (tmp_path / "model.safetensors", content.getvalue()):
        assert_same(tensorlift.load(location, base=base), new)
        with pytest.raises(FileNotFoundError, match="base="):
            tensorlift.load(location)


def test_refusals_write_nothing(tmp_path, monkeypatch):
    tensors, a, b = weights(), tmp_path / "a", tmp_path / "b.safetensors"
    tensorlift.save(tensors, a, max_shard_bytes=100_000)
    tensorlift.save(tensors, b, base=a)
    before = {it: it.stat().st_mtime_ns for it in tmp_path.rglob("*")}
    for location in (a, b, next(a.glob("*1-of*")), a / ".." / "a"):
        with pytest.raises(ValueError, match="needs as its base"):
            tensorlift.save(tensors, location, base=b)
    with pytest.raises(ValueError, match="cannot be packed"):
        tensorlift.save(tensors, tmp_path / "c", base=b, pack=True)
    with pytest.raises(ValueError, match="always has checksums"):
        tensorlift.save(tensors, tmp_path / "c", base=b, checksums=False)
    with pytest.raises(FileNotFoundError):
        tensorlift.save(tensors, tmp_path / "c", base=tmp_path / "none", wait=False)
    monkeypatch.setattr(saving_base, "MAX_CHAIN", 1)
    with pytest.raises(ValueError, match="which is the limit"):
        tensorlift.save(tensors, tmp_path / "c", base=b)
    assert before == {it: it.stat().st_mtime_ns for it in tmp_path.rglob("*")}
    tensorlift.save(tensors, tmp_path / "c", base=a)


@pytest.mark.parametrize("base", ["a.safetensors", "b.safetensors"])
def test_damaged_base_is_refused(tmp_path, small_slabs, base):
    tensors = {"w": torch.ones(50_000)}
    tensorlift.save(tensors, path := tmp_path / "a.safetensors", checksums=True)
    tensorlift.save(tensors, tmp_path / "b.safetensors", base=path)
    path.write_bytes(path.read_bytes()[:-1] + b"\x55")
    with pytest.raises(ChecksumError, match="'w'"):
        tensorlift.save(tensors, tmp_path / "c", base=tmp_path / base)


def test_state_takes_the_base_of_its_own_stem(tmp_path):
    state = {"model": torch.nn.Linear(100, 100), "step": 1}
    tensorlift.save(state["model"], tmp_path / "a")
    saving = tensorlift.save_state(state, tmp_path / "a", stem="state", wait=False)
    tensorlift.save_state(state | {"step": 2}, tmp_path / "b", stem="state", base=tmp_path / "a")
    assert saving.result() is None
    assert set(stored_bytes(tmp_path / "b").values()) == {0}
    assert tensorlift.load_state(tmp_path / "b")["step"] == 2


def test_bucket(s3):
    tensorlift.save(weights(), f"{s3.url}/a", max_shard_bytes=100_000)
    new = trained(weights(), 1)
    tensorlift.save(new, f"{s3.url}/b", base=f"{s3.url}/a", wait=False).result()
    assert_same(tensorlift.load(f"{s3.url}/b"), new)
    assert stored_bytes(f"{s3.url}/b")["frozen"] == 0
    with pytest.raises(ValueError, match="needs as its base"):
        tensorlift.save(new, f"{s3.url}/a/", base=f"{s3.url}/b")


def test_convert_makes_a_delta(tmp_path, cli, small_slabs):
    tensorlift.save(weights(), base := tmp_path / "a.safetensors")
    tensorlift.save(new := trained(weights(), 1), source := tmp_path / "new", pack=True)
    cli("convert", source, tmp_path / "b", "--base", base)
    assert_same(tensorlift.load(tmp_path / "b"), new)
    assert stored_bytes(tmp_path / "b")["frozen"] == 0
    cli("convert", source, base, "--base", tmp_path / "b", "--force", status=2)
    assert_same(tensorlift.load(base), weights())


@settings(max_examples=100, derandomize=True, deadline=None)
@given(st.lists(st.integers(1, 4), min_size=1, max_size=4), st.data())
def test_boxes_between_cover_exactly_those_items(shape, data):
    values = np.arange(np.prod(np.add(shape, 1))).reshape(np.add(shape, 1))
    box = tuple(range(1, size + 1) for size in shape)
    start, stop = sorted(data.draw(st.tuples(*[st.integers(0, boxes.items_in(box))] * 2)))
    found = [x for it in boxes.between(box, start, stop) for x in values[boxes.index_of(it)].flat]
    assert found == list(values[boxes.index_of(box)].flat[start:stop])
