"""The tests that test_without_native.py runs, in a process where the native module is hidden."""

import os
import shutil
import threading
import warnings
from pathlib import Path

import pytest
import safetensors.torch
import torch
from support.fake_gpu import FakeGpu
from support.files import assert_same, open_descriptors
from support.offloading import LAYER_BYTES, Stack, inputs, same_bits
from support.packed import StoredFile, packable_model

import tensorlift
import tensorlift.torch
from tensorlift import IO, Part
from tensorlift._pump.portable import job

NATIVE = Path(os.environ["SAVED_NATIVELY"])
PLAIN, PACKED = NATIVE / "plain.safetensors", NATIVE / "packed.safetensors"
MODEL = packable_model()
either_file = pytest.mark.parametrize("path", [PLAIN, PACKED], ids=["plain", "packed"])


@pytest.fixture
def movers(monkeypatch):
    """The threads that have moved a chunk of a portable job."""
    threads, move = set(), job.move_on_host

    def spy(*arguments):
        threads.add(threading.current_thread())
        return move(*arguments)

    monkeypatch.setattr(job, "move_on_host", spy)
    return threads


def test_load_takes_the_portable_threads_unless_the_pump_is_ruled_out(model_file, tensors, movers):
    with tensorlift.open(model_file, io=IO(pump=False)) as checkpoint:
        assert_same(checkpoint.load(), tensors)
    assert (checkpoint.report.route, movers) == ("framework", {threading.current_thread()})
    movers.clear()
    with tensorlift.open(model_file) as checkpoint:
        assert_same(checkpoint.load(), tensors)
    assert checkpoint.report.route == "host"
    assert movers - {threading.current_thread()}


@either_file
def test_saves_have_the_native_bytes(path, tmp_path):
    ours = tmp_path / "ours.safetensors"
    tensorlift.save(MODEL, ours, checksums=True, pack=path == PACKED)
    assert ours.read_bytes() == path.read_bytes()


@either_file
def test_loads_parts_casts_and_streams(path):
    assert_same(tensorlift.load(path, verify=True), MODEL)
    assert_same(dict(tensorlift.stream(path)), MODEL)
    assert_same(tensorlift.load(path.read_bytes()), MODEL)
    cast = tensorlift.load(path, select=["norm"], dtype=torch.float32)
    assert_same(cast, {"norm": MODEL["norm"].float()})
    part = tensorlift.load(path, select={"exact": Part(1, 1, 4)}, verify=True)
    assert_same(part, {"exact": MODEL["exact"].chunk(4, 1)[1]})
    targets = {name: torch.empty_like(tensor) for name, tensor in MODEL.items()}
    tensorlift.load_into(targets, path)
    assert_same(targets, MODEL)
    tensorlift.warm(path).result()


@either_file
def test_safetensors_calls_hold_no_descriptor_afterwards(path):
    before = open_descriptors()
    with tensorlift.safe_open(path, "pt") as file:
        found = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        sliced = file.get_slice("master")[1:4, ::2, 5:900]
    with tensorlift.safe_open(path, "np") as file:
        assert file.get_slice("half")[:, 7:9].tobytes() == MODEL["half"][:, 7:9].numpy().tobytes()
    assert open_descriptors() == before
    assert_same(found, MODEL)
    assert_same({"part": sliced}, {"part": MODEL["master"][1:4, ::2, 5:900]})
    assert tensorlift.torch.save(MODEL) == safetensors.torch.save(MODEL)


def test_damage_is_reported(tmp_path):
    stored = StoredFile(PACKED)
    stored.bytes_of("norm")[8] ^= 1
    with pytest.raises(tensorlift.FormatError, match="packed data of 'norm' is damaged"):
        tensorlift.load(stored.write(tmp_path / "damaged.safetensors"))
    path = Path(shutil.copy(PLAIN, tmp_path))
    path.write_bytes(path.read_bytes()[:-4] + b"oops")
    with pytest.raises(tensorlift.ChecksumError):
        tensorlift.load(path, verify=True)


def test_training_state_is_saved_in_the_background(tmp_path):
    history = tensorlift.History(tmp_path, pack=True)
    history.save({"model": MODEL, "step": 3}, 3, wait=False).result()
    state = history.load()
    assert state["step"] == 3
    assert_same(state["model"], MODEL)
    tensorlift.release()


def test_buckets(s3):
    tensorlift.save(MODEL, f"{s3.url}/model", checksums=True)
    assert_same(tensorlift.load(f"{s3.url}/model"), MODEL)
    assert_same(tensorlift.load(f"{s3.url}/model", verify=True), MODEL)


def test_command_line(cli, tmp_path):
    cli("convert", PACKED, tmp_path / "unpacked", "--unpack", "--checksums")
    cli("verify", tmp_path / "unpacked")
    cli("diff", PLAIN, tmp_path / "unpacked")
    found = cli("doctor", "--json").json
    assert not found["native_module"]
    assert any("install a C++17 compiler" in note for note in found["notes"])
    assert any("--no-binary tensorlift" in note for note in found["notes"])


def test_a_gpu_takes_the_portable_ring_with_one_warning(monkeypatch, tmp_path):
    gpu = FakeGpu(os.environ["FAKE_DRIVER"]).install(monkeypatch.setattr)
    with warnings.catch_warnings(record=True, action="always") as warned:
        with tensorlift.open(PACKED) as checkpoint:
            on_gpu = checkpoint.load(device="cuda")
        assert checkpoint.report.route == "framework"
        assert gpu.device_of(on_gpu["embedding"]).kind == "gpu"
        before = gpu.count("copied_bytes")
        assert_same(tensorlift.load(PLAIN, device="cuda", verify=True), MODEL)
        assert gpu.count("copied_bytes") - before == sum(it.nbytes for it in MODEL.values())
        tensorlift.save_state(on_gpu, tmp_path, wait=False).result()
        assert_same(tensorlift.load_state(tmp_path, device="cpu"), MODEL)
        model, x = Stack(), inputs()
        expected = model(x)
        with tensorlift.offload(model, "cuda", gpu_bytes=4 * LAYER_BYTES, pack=True) as offload:
            same_bits(model(x), expected)
            assert offload.streamed_bytes
            assert not offload.pinned_bytes
    [message] = [str(it.message) for it in warned if it.category is RuntimeWarning]
    assert "native module is not installed" in message
