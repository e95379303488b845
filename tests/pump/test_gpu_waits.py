"""No call returns or raises while the GPU still has some of its casts or copies to run.

The fake GPU runs those only when something waits for them, so each missing wait shows here.
"""

import time

import pytest
import torch
from support.files import assert_same

import tensorlift
from tensorlift._pump.blocks import BlockWriter

# float32 goes through scratch memory on its way to bfloat16, and float16 is cast where it lands.
STORED = [torch.float32, torch.float16]


@pytest.fixture(params=STORED, ids=str)
def cast_file(request, tmp_path):
    """A file, and its tensors as bfloat16."""
    tensors = {name: torch.rand(300, 1000).to(request.param) for name in "abc"}
    tensorlift.save(tensors, path := tmp_path / "model.safetensors", durable=False)
    return path, {name: it.bfloat16() for name, it in tensors.items()}


@pytest.fixture
def pinned(fake_gpu, monkeypatch):
    """A tensor that the GPU reads by itself."""
    tensor = torch.rand(300, 1000)
    monkeypatch.setattr(torch.Tensor, "is_pinned", lambda it: it.data_ptr() == tensor.data_ptr())
    return tensor


@pytest.fixture
def save_later(fake_gpu, tmp_path):
    """Saves a tensor of the GPU through a snapshot that is already pinned."""

    def save(tensor):
        tensorlift.save_state({"w": tensor}, tmp_path, wait=False, durable=False).result()

    tensorlift.release()
    save(fake_gpu.put(torch.zeros(300, 1000)))
    yield save
    tensorlift.release()


def test_load_waits_for_its_casts(fake_gpu, cast_file):
    path, expected = cast_file
    assert_same(tensorlift.load(path, device="cuda", dtype="bfloat16"), expected)
    assert fake_gpu.ever_queued


def test_stream_waits_for_the_cast_of_each_tensor(fake_gpu, cast_file):
    path, expected = cast_file
    found = tensorlift.stream(path, device="cuda", dtype="bfloat16")
    assert_same({name: it.clone() for name, it in found}, expected)
    assert fake_gpu.ever_queued


def test_failed_load_waits_for_its_casts(fake_gpu, cast_file):
    def stop():
        raise KeyboardInterrupt

    fake_gpu.on_queue = stop
    with pytest.raises(KeyboardInterrupt):
        tensorlift.load(cast_file[0], device="cuda", dtype="bfloat16")
    assert not fake_gpu.queued


def test_background_save_waits_for_its_snapshot(fake_gpu, save_later, tmp_path):
    save_later(fake_gpu.put(expected := torch.rand(300, 1000)))
    assert fake_gpu.ever_queued
    assert_same(tensorlift.load_state(tmp_path, device="cpu"), {"w": expected})


def test_failed_background_save_waits_for_its_snapshot(fake_gpu, save_later, monkeypatch):
    def stop(_):
        raise KeyboardInterrupt

    monkeypatch.setattr(BlockWriter, "run", stop)
    with pytest.raises(KeyboardInterrupt):
        save_later(fake_gpu.put(torch.rand(300, 1000)))
    assert fake_gpu.ever_queued
    assert not fake_gpu.queued


def test_move_waits_before_a_module_sees_its_copies(fake_gpu, pinned):
    seen = {}

    class Looks(torch.nn.Module):
        def to(self, device):
            super().to(device)
            seen.update((name, it.clone()) for name, it in self.named_buffers())

    expected, model = {"pinned": pinned, "plain": torch.rand(300, 1000)}, Looks()
    for name, tensor in expected.items():
        model.register_buffer(name, tensor)
    fake_gpu.slow_down(50_000)
    tensorlift.move(model, "cuda")
    assert fake_gpu.ever_queued
    assert_same(seen, expected)


def test_failed_move_waits_for_its_copies(fake_gpu, pinned):
    fake_gpu.capacity = fake_gpu.count("live_bytes") + pinned.nbytes
    with pytest.raises(torch.OutOfMemoryError):
        tensorlift.move({"pinned": pinned, "plain": torch.rand(300, 1000)}, "cuda")
    assert fake_gpu.ever_queued
    assert not fake_gpu.queued


def test_failed_move_waits_for_the_pump(fake_gpu):
    tensors = {name: torch.rand(4 << 20) for name in "abc"}

    def fail_while_copying(address, size):
        if len(fake_gpu.blocks) == before + len(tensors):
            deadline = time.monotonic() + 30
            while not fake_gpu.count("copied_bytes"):
                assert time.monotonic() < deadline
                time.sleep(0.001)
            raise torch.OutOfMemoryError

    before, fake_gpu.on_allocate = len(fake_gpu.blocks), fail_while_copying
    fake_gpu.slow_down(50_000)
    with pytest.raises(torch.OutOfMemoryError) as failure:
        tensorlift.move(tensors, "cuda")
    assert (fake_gpu.count("pending_copies"), len(fake_gpu.blocks)) == (0, before), failure
