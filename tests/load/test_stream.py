"""`stream`."""

import os
import time

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support.files import assert_same, open_descriptors, random_tensor, write_file, write_sharded

import tensorlift

MIB = 1 << 20


@pytest.fixture
def layers():
    return {f"layer.{n:02}": random_tensor((MIB,), torch.uint8, n) for n in range(20)}


@pytest.fixture
def path(tmp_path, layers):
    return write_file(tmp_path / "model.safetensors", layers)


def test_every_tensor_in_the_order_of_load(tmp_path, tensors, device, route):
    write_sharded(tmp_path, tensors)
    with tensorlift.open(tmp_path) as checkpoint:
        iterator = checkpoint.stream(device=device)
    streamed = dict(iterator)
    assert list(streamed) == list(checkpoint)
    assert_same(streamed, tensors)
    assert all(tensor.untyped_storage().nbytes() == tensor.nbytes for tensor in streamed.values())
    assert checkpoint.report.route == route


@settings(max_examples=30)
@given(
    order=st.permutations(range(4)),
    read_ahead=st.sampled_from([0, 1000, 20 * MIB, 1 << 40]),
    dtype=st.sampled_from([None, torch.half]),
    pump=st.booleans(),
)
def test_any_order_read_ahead_and_cast(tmp_path, device, order, read_ahead, dtype, pump):
    tensors = {
        "0": torch.arange(9_000_000) % 1000 / 8,
        "1": torch.arange(5),
        "2": torch.ones(3),
        "3": torch.ones(0),
    }
    if not (path := tmp_path / "w.safetensors").exists():
        tensorlift.save(tensors, path, checksums=True)
    names = list(map(str, order))
    options = {"device": device, "dtype": dtype, "verify": True, "io": tensorlift.IO(pump=pump)}
    streamed = dict(tensorlift.stream(path, select=names, read_ahead_bytes=read_ahead, **options))
    assert list(streamed) == names
    assert_same(streamed, {n: t if n == "1" else t.to(dtype) for n, t in tensors.items()})


@pytest.mark.timeout(60)
def test_later_tensors_load_meanwhile_within_the_read_ahead(path, fake_gpu):
    live = fake_gpu.count("live_bytes")
    iterator = tensorlift.stream(path, device="cuda", read_ahead_bytes=4 * MIB)
    for taken in range(1, 21):
        next(iterator)
        while fake_gpu.count("copied_bytes") < min(taken + 4, 20) * MIB:
            time.sleep(0.002)
        assert fake_gpu.count("live_bytes") - live == min(4, 20 - taken) * MIB


@pytest.mark.parametrize("dtype", [None, torch.half])
def test_tensor_above_the_read_ahead_has_the_memory_to_itself(tmp_path, fake_gpu, dtype):
    sizes = [8, 8, 1, 1, 8, 1]
    tensors = {f"t{n}": torch.ones(size * MIB // 2).bfloat16() for n, size in enumerate(sizes)}
    path, live, peaks = write_file(tmp_path / "w", tensors), fake_gpu.count("live_bytes"), []
    fake_gpu.on_allocate = lambda *_: peaks.append(fake_gpu.count("live_bytes") - live)
    for name, tensor in tensorlift.stream(
        path, device="cuda", dtype=dtype, read_ahead_bytes=4 * MIB
    ):
        assert torch.equal(tensor, tensors[name].to(dtype))
        del tensor
    assert peaks == [size * MIB for size in (8, 8, 1, 2, 8, 1)]


def test_leaving_the_loop_stops_the_work(path, layers, fake_gpu):
    fake_gpu.slow_down(2000)
    live, descriptors = fake_gpu.count("live_bytes"), open_descriptors()
    for name, tensor in tensorlift.stream(path, device="cuda", read_ahead_bytes=8 * MIB):
        assert_same({name: tensor}, {name: layers[name]})
        break
    assert fake_gpu.count("pending_copies") == 0
    assert fake_gpu.count("copied_bytes") <= 9 * MIB
    assert (fake_gpu.count("live_bytes") - live, open_descriptors()) == (MIB, descriptors)


def test_file_cut_short_gives_right_tensors_and_then_an_error(path, layers, device):
    iterator = tensorlift.stream(path, device=device, read_ahead_bytes=2 * MIB)
    streamed = dict([next(iterator)])
    os.truncate(path, 10 * MIB)
    with pytest.raises(tensorlift.TransferError, match=r"model\.safetensors"):
        streamed.update(iterator)
    assert_same(streamed, {name: layers[name] for name in streamed})
    assert next(iterator, None) is None


def test_damaged_tensor_is_never_yielded(tmp_path, layers):
    tensorlift.save(layers, path := tmp_path / "w.safetensors", checksums=True)
    content, seen = bytearray(path.read_bytes()), {}
    content[-MIB - 1] ^= 1
    with pytest.raises(tensorlift.ChecksumError, match=r"layer\.18"):
        seen.update(tensorlift.stream(content, verify=True, read_ahead_bytes=0))
    assert list(seen) == list(layers)[:18]


def test_bad_arguments_raise_at_the_call(path):
    with pytest.raises(tensorlift.MismatchError):
        tensorlift.stream(path, select=["absent"])
    with pytest.raises(ValueError, match="read_ahead_bytes"):
        tensorlift.stream(path, read_ahead_bytes=-1)


def test_exit_in_the_middle_of_a_stream(path, run_python):
    script = """
        import tensorlift
        iterator = tensorlift.stream(sys.argv[1], device="cuda", read_ahead_bytes=8 << 20)
        print(next(iterator)[0])
    """
    result = run_python(script, path, cuda=True)
    assert (result.stdout, result.stderr) == ("layer.00\n", "")


@pytest.mark.timeout(20)
def test_reading_ahead_goes_on_once_the_consumers_kernels_end(path, fake_gpu):
    fake_gpu.use_new_stream()
    iterator = tensorlift.stream(path, device="cuda", read_ahead_bytes=MIB)
    next(iterator)
    fake_gpu.driver.fake_fill_later(fake_gpu.stream, None, 0, 100)
    next(iterator)
    while fake_gpu.count("copied_bytes") < 3 * MIB:
        time.sleep(0.01)
    assert next(iterator)[0] == "layer.02"


def test_meta_tensors_come_once_each(path, layers):
    assert [name for name, _ in tensorlift.stream(path, device="meta")] == list(layers)
