"""Every reader sees the real tensors of a delta, and a wrong base is an error."""

import os
import shutil

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support.chains import Chain, save_delta, weights
from support.deltas import stepped
from support.files import assert_same, open_descriptors, random_tensor
from support.indices import valid_indices

import tensorlift
import tensorlift.numpy
import tensorlift.torch
from tensorlift import IO, ChecksumError, FormatError, Part
from tensorlift._record.recording import Recording


@pytest.fixture(scope="module", params=[{}, {"checksums": True}, {"pack": True}], ids=str)
def chain(request, tmp_path_factory):
    return Chain(tmp_path_factory.mktemp("chain"), 3, **request.param)


@pytest.fixture
def small_scratch(monkeypatch):
    monkeypatch.setattr("tensorlift._load.deltas.landing._SCRATCH_BYTES", 70_000)
    monkeypatch.setattr("tensorlift._load.deltas.blocks._BATCH_BYTES", 3000)


@pytest.mark.parametrize("io", [IO(), IO(pump=False)])
def test_load_follows_the_chain(chain, device, io, small_scratch):
    progress = []
    for path, version in zip(chain.paths, chain.versions, strict=True):
        options = {"device": device, "io": io, "progress": lambda *it: progress.append(it)}
        assert_same(tensorlift.load(path, **options), version)
        assert progress[-1][0] == progress[-1][1]


@pytest.mark.native
def test_changes_are_applied_on_the_gpu(chain, fake_gpu):
    tensorlift.load(chain.last, device="cuda")
    assert fake_gpu.count("tensorlift_delta")


def test_a_gpu_that_only_torch_reaches(chain, ring_copies):
    assert_same(tensorlift.load(chain.last, device="cuda"), chain.values)


def test_the_header_shows_the_real_tensors(chain):
    with tensorlift.open(chain.last) as checkpoint:
        assert checkpoint["matrix"].shape == tuple(chain.values["matrix"].shape)
        assert checkpoint["frozen"].stored_nbytes == 0
        assert not {"tensorlift.delta", "tensorlift.packed"} & checkpoint.metadata.keys()
        assert all(it.is_meta for it in checkpoint.load(device="meta").values())


@pytest.mark.parametrize("read_ahead", [0, 1 << 30])
def test_stream(chain, device, read_ahead):
    stream = tensorlift.stream(chain.last, device=device, read_ahead_bytes=read_ahead)
    assert_same(dict(stream), chain.values)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_casts(chain, device, dtype, small_scratch):
    found = tensorlift.load(chain.last, device=device, dtype=dtype, select=["matrix", "cube"])
    for name, tensor in found.items():
        expected = chain.values[name].to(dtype)
        torch.testing.assert_close(tensor.cpu(), expected, rtol=0, atol=0, equal_nan=True)


def test_any_part(chain, device, small_scratch):
    with tensorlift.open(chain.last) as checkpoint:

        @settings(max_examples=25, deadline=None)
        @given(st.data(), st.sampled_from(["cube", "wide", "matrix"]), st.booleans())
        def check(data, name, strided):
            index = data.draw(valid_indices(tuple(chain.values[name].shape)))
            expected = {name: chain.values[name][index]}
            assert_same(checkpoint.load(select={name: index}, device=device), expected)
            if strided and device == "cpu":
                target = torch.empty((*expected[name].shape, 2), dtype=expected[name].dtype)[..., 0]
                checkpoint.load_into({name: target}, select={name: index})
                assert_same({name: target}, expected)

        check()


def test_the_calls_of_safetensors(chain, device):
    assert_same(tensorlift.torch.load_file(chain.last, device=device), chain.values)
    with tensorlift.safe_open(chain.last, "pt", device=device) as file:
        assert_same({name: file.get_tensor(name) for name in file.keys()}, chain.values)  # noqa: SIM118
        assert_same(
            {"w": file.get_slice("matrix")[5:9, ::3]}, {"w": chain.values["matrix"][5:9, ::3]}
        )
    assert np.array_equal(tensorlift.numpy.load_file(chain.last)["wide"], chain.values["wide"])


def test_a_library_that_copies_from_stored_tensors(chain, place):
    wanted = {"matrix": chain.values["matrix"][:, 100:300], "cube": chain.values["cube"]}
    targets = place({name: torch.zeros(it.shape, dtype=it.dtype) for name, it in wanted.items()})
    with Recording() as recording:
        recording.open(files := [str(chain.last)])
        stored = dict(recording.tensors(files))
        targets["matrix"].copy_(stored["matrix"][:, 100:300])
        targets["cube"].copy_(stored["cube"])
    assert_same(targets, wanted)


def test_a_part_reads_only_its_blocks(tmp_path):
    old = {"w": random_tensor((3, 1 << 22), torch.uint8)}
    new = {"w": stepped(old["w"], 0.01)}
    tensorlift.save(old, base := tmp_path / "a.safetensors", checksums=True, durable=False)
    save_delta(new, delta := tmp_path / "b.safetensors", base)
    with tensorlift.open(delta) as checkpoint:
        assert_same(checkpoint.load(select={"w": Part(0, 1, 3)}), {"w": new["w"][1:2]})
        changes = checkpoint.report.bytes_read - (1 << 22)
        assert 0 < changes < 0.4 * checkpoint["w"].stored_nbytes


def test_closing_closes_the_chain(chain):
    before = open_descriptors()
    with tensorlift.open(chain.last) as checkpoint:
        checkpoint.load()
    assert open_descriptors() == before


def test_a_missing_base_is_named_and_may_be_given(tmp_path):
    chain = Chain(tmp_path, 2)
    (elsewhere := tmp_path / "elsewhere").mkdir()
    moved = shutil.move(chain.last, elsewhere)
    with pytest.raises(FileNotFoundError, match=r"base of the delta .* is missing.*1\.safetensors"):
        tensorlift.load(moved)
    assert_same(tensorlift.load(moved, base=chain.paths[1]), chain.values)
    with open(moved, "rb") as file:
        assert_same(tensorlift.load(file.read(), base=chain.paths[1]), chain.values)


def test_the_base_is_found_through_a_link_and_from_another_folder(tmp_path, monkeypatch):
    (folder := tmp_path / "run").mkdir()
    chain = Chain(folder, 1)
    os.symlink(chain.last, tmp_path / "latest.safetensors")
    assert_same(tensorlift.load(tmp_path / "latest.safetensors"), chain.values)
    monkeypatch.chdir(folder)
    with tensorlift.open(chain.last.name) as checkpoint:
        monkeypatch.chdir(tmp_path)
        assert_same(checkpoint.load(), chain.values)


@pytest.mark.parametrize("select", [["matrix"], {"matrix": Part(0, 0, 2)}])
@pytest.mark.parametrize("options", [{}, {"checksums": True}])
@pytest.mark.parametrize("dtype", [None, torch.float32])
def test_a_replaced_base_is_an_error(tmp_path, device, select, options, dtype):
    chain = Chain(tmp_path, 2, **options)
    other = chain.versions[0] | {"matrix": chain.versions[0]["matrix"].clone()}
    other["matrix"].view(torch.int16)[-1, -1] ^= 1  # Outside of the part.
    tensorlift.save(other, chain.paths[0], durable=False, **options)
    with pytest.raises(ChecksumError, match=r"1\.safetensors: its base, .*0\.safe.*'matrix'"):
        tensorlift.load(chain.last, device=device, select=select, dtype=dtype, verify=False)


def test_a_replaced_delta_or_shape_in_the_chain_is_an_error(tmp_path):
    chain = Chain(tmp_path, 2)
    save_delta(weights(seed=5), chain.paths[1], chain.paths[0])
    with pytest.raises(ChecksumError, match="has been replaced"):
        tensorlift.load(chain.last)
    tensorlift.save({"matrix": torch.ones(2)}, chain.paths[1], durable=False)
    with pytest.raises(ChecksumError, match="has been replaced"):
        tensorlift.load(chain.last)


def test_a_base_with_the_same_values_serves(tmp_path):
    chain = Chain(tmp_path, 2, checksums=True)
    tensorlift.save(chain.versions[1], chain.paths[1], pack=True, durable=False)
    assert_same(tensorlift.load(chain.last), chain.values)
    part = tensorlift.load(chain.last, select={"matrix": Part(1, 1, 2)})
    assert_same(part, {"matrix": chain.values["matrix"].chunk(2, 1)[1]})


def test_a_circle_and_too_long_a_chain_are_refused(tmp_path, monkeypatch):
    chain = Chain(tmp_path, 3)
    with monkeypatch.context() as patch:
        patch.setattr("tensorlift._storage.chain.MAX_CHAIN", 2)
        assert_same(tensorlift.load(chain.paths[2]), chain.versions[2])
        with pytest.raises(FormatError, match="more than 2 deltas"):
            tensorlift.load(chain.last)
    same = chain.values
    save_delta(same, tmp_path / "4.safetensors", chain.last)
    shutil.copy(tmp_path / "4.safetensors", chain.last)
    with pytest.raises(FormatError, match="its own base"):
        tensorlift.load(tmp_path / "4.safetensors")


def test_any_flipped_bit_is_an_error(tmp_path):
    chain = Chain(tmp_path, 1)
    content = chain.last.read_bytes()

    @settings(max_examples=60, deadline=None)
    @given(st.integers(0, 8 * len(content) - 1))
    def check(bit):
        damaged = bytearray(content)
        damaged[bit // 8] ^= 1 << bit % 8
        try:
            found = tensorlift.load(damaged, base=chain.paths[0])
        except tensorlift.SafetensorError:
            return
        assert_same(found, chain.values)  # The bit was in the header's padding, or the like.

    check()
