"""`load_into` reads only what its target lacks, and is right whatever the target holds."""

import os

import pytest
import torch
from support.chains import Chain, save_delta, weights
from support.deltas import stepped
from support.files import assert_same, random_tensor, raw

import tensorlift
from tensorlift import ChecksumError, Part

WHOLE = ["moment", "count"]  # It changes too much for a delta.


@pytest.fixture
def chain(tmp_path):
    return Chain(tmp_path, 3, checksums=True)


def update(target, path, **options):
    with tensorlift.open(path) as checkpoint:
        checkpoint.load_into(target, **options)
    return checkpoint.report


def stored_bytes(path, names=None):
    with tensorlift.open(path) as checkpoint:
        return sum(checkpoint[name].stored_nbytes for name in names or checkpoint)


@pytest.mark.usefixtures("in_place")
def test_the_next_version_takes_the_delta_alone(chain, place):
    target = place(chain.versions[2])
    addresses = [it.data_ptr() for it in target.values()]
    for path in chain.paths[:3]:
        os.remove(path)
    report = update(target, chain.last)
    assert_same(target, chain.values)
    assert [it.data_ptr() for it in target.values()] == addresses
    assert report.bytes_read == stored_bytes(chain.last)
    assert report.unchanged_bytes == sum(v.nbytes for k, v in target.items() if k not in WHOLE)

    again = update(target, chain.last)
    assert_same(target, chain.values)
    assert (again.bytes_read, again.unchanged_bytes) == (0, sum(v.nbytes for v in target.values()))


@pytest.mark.gpu
def test_a_cuda_graph_sees_the_update(chain):
    target = {name: it.cuda() for name, it in chain.versions[2].items()}
    seen, graph = torch.zeros_like(target["matrix"]), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        seen.copy_(target["matrix"])
    tensorlift.load_into(target, chain.last)
    graph.replay()
    assert raw(seen.cpu()) == raw(chain.values["matrix"])


def test_each_tensor_starts_from_what_it_holds(chain, place):
    held = {"matrix": 0, "cube": 2, "wide": 3, "bytes": 1}
    start = weights(seed=9) | {name: chain.versions[step][name] for name, step in held.items()}
    start["frozen"] = start["frozen"].flip(0)
    update(target := place(start), chain.last)
    assert_same(target, chain.values)
    update(target, chain.paths[1])
    assert_same(target, chain.versions[1])


def test_a_late_follower_reads_the_deltas_that_it_missed(chain):
    target = {"matrix": chain.versions[0]["matrix"].clone()}
    report = update(target, chain.last, select=["matrix"])
    assert_same(target, {"matrix": chain.values["matrix"]})
    assert report.bytes_read == sum(stored_bytes(it, ["matrix"]) for it in chain.paths[1:])


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_a_cast_tensor_is_loaded_whole(chain, place, dtype):
    # With the base's very bits, which must not pass for its values.
    start = chain.versions[2]["matrix"]
    target = place({"matrix": start.view(dtype) if dtype.itemsize == 2 else start.to(dtype)})
    assert update(target, chain.last, select=["matrix"]).unchanged_bytes == 0
    expected = chain.values["matrix"].to(dtype)
    torch.testing.assert_close(target["matrix"].cpu(), expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.native
@pytest.mark.parametrize("dim", [0, 1])
def test_a_part_is_remembered_until_it_is_changed(chain, place, dim):
    select = {"matrix": Part(dim, 1, 3)}
    parts = [{"matrix": it["matrix"].chunk(3, dim)[1].contiguous()} for it in chain.versions]
    target = place({"matrix": torch.zeros_like(parts[0]["matrix"])})
    update(target, chain.paths[0], select=select)
    for step in (1, 1, 2):
        assert update(target, chain.paths[step], select=select).unchanged_bytes
        assert_same(target, parts[step])
    target["matrix"].view(torch.int16)[0, 0] += 1
    assert not update(target, chain.last, select=select).unchanged_bytes
    assert_same(target, parts[3])


def test_tensors_that_share_memory_are_changed_once(chain):
    both = chain.versions[2]["matrix"].clone()
    update({"matrix": both, "twin": both}, chain.last, select=["matrix"], strict=False)
    assert raw(both) == raw(chain.values["matrix"])


@pytest.mark.parametrize("holds", [2, None])
def test_nothing_is_written_before_the_delta_is_checked(chain, place, holds):
    with tensorlift.open(chain.last) as checkpoint:
        assert list(checkpoint)[-1] == "wide"
    content = bytearray(chain.last.read_bytes())
    content[-1] ^= 1
    chain.last.write_bytes(content)
    start = weights(seed=9) if holds is None else chain.versions[holds]
    with pytest.raises(ChecksumError, match="changes to 'wide' are damaged") as raised:
        update(target := place(start), chain.last)
    assert_same(target, start)
    assert not raised.value.unreliable


@pytest.mark.usefixtures("in_place")
def test_an_interrupted_update_is_mended_by_the_next_call(chain, place, monkeypatch):
    from tensorlift._load.deltas import blocks

    apply = blocks._apply_fetched

    def half(patches, *rest):
        apply(patches[: len(patches) // 2], *rest)
        if patches:
            raise KeyboardInterrupt

    target = place(chain.versions[1])
    with monkeypatch.context() as patch:
        patch.setattr(blocks, "_apply_fetched", half)
        with pytest.raises(KeyboardInterrupt) as raised:
            update(target, chain.last)
    assert "matrix" in raised.value.unreliable
    assert "frozen" not in raised.value.unreliable
    update(target, chain.last)
    assert_same(target, chain.values)


def test_a_part_checks_the_blocks_that_it_reads(tmp_path):
    old = {"w": random_tensor((2, 1 << 22), torch.uint8)}
    new = {"w": stepped(old["w"], 0.001)}
    tensorlift.save(old, base := tmp_path / "a.safetensors", checksums=True, durable=False)
    save_delta(new, delta := tmp_path / "b.safetensors", base)
    content = bytearray(delta.read_bytes())
    content[-3] ^= 1
    delta.write_bytes(content)
    assert_same(tensorlift.load(delta, select={"w": 0}), {"w": new["w"][0]})
    with pytest.raises(ChecksumError, match="changes to 'w' are damaged"):
        tensorlift.load(delta, select={"w": 1})
