"""`get_slice` gives what indexing the whole tensor gives, and reads only that."""

import time

import numpy as np
import pytest
import safetensors
import safetensors.numpy
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support.files import DTYPES, FP4, assert_same, bytes_read_by_process, random_tensor, write_file
from support.indices import any_indices, shapes, valid_indices, wide_shapes
from support.versions import needs_fp4

import tensorlift

AS_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def indexed(tensor, index):
    return tensor.view(AS_INTEGERS[tensor.itemsize])[index].view(tensor.dtype)


def outcome(action):
    try:
        return action()
    except Exception as error:
        return type(error).__name__, str(error)


@pytest.mark.parametrize("backend", ["mmap", "pread"])
@settings(max_examples=200)
@given(data=st.data(), shape=shapes | wide_shapes, dtype=st.sampled_from(DTYPES))
def test_any_index_equals_indexing_the_whole(tmp_path, device, backend, data, shape, dtype):
    tensor = random_tensor(shape or (1,) * (dtype == FP4), dtype)
    index = data.draw(valid_indices(tensor.shape))
    (path := tmp_path / "w.safetensors").unlink(missing_ok=True)
    write_file(path, {"w": tensor}, shift=8 if backend == "mmap" else 3)
    found = tensorlift.safe_open(path, "pt", device, backend=backend).get_slice("w")[index]
    assert_same({"w": found}, {"w": indexed(tensor, index)})
    if (device, backend) != ("cpu", "mmap"):
        assert found.untyped_storage().nbytes() == found.nbytes


unusual = st.sampled_from(
    [
        None,
        True,
        False,
        [],
        [0],
        [1, -1, 1],
        [9],
        1.5,
        np.int64(1),
        np.array([1, 0]),
        np.array(1, np.uint8),
        [[0], [1]],
    ]
) | st.sampled_from([1, [0, 1], [[1]], [True, False]]).map(torch.tensor)


@pytest.mark.filterwarnings("ignore:Using a non-tuple sequence")
@settings(max_examples=600)
@given(shape=shapes | st.just((40, 2)), index=any_indices(unusual))
def test_unusual_and_bad_indices_get_torchs_verdict(tmp_path, device, shape, index):
    tensor = random_tensor(shape, torch.int16)
    path = write_file(tmp_path / "w.safetensors", {"w": tensor})
    part = tensorlift.safe_open(path, "pt", device, backend="pread").get_slice("w")
    found, expected = outcome(lambda: part[index]), outcome(lambda: tensor[index])
    if isinstance(expected, tuple):
        # With two ellipses, torch's own words change from call to call.
        words = 1 if str(index).count("Ellipsis") > 1 else 2
        assert found[:words] == expected[:words]
    else:
        assert_same({"w": found}, {"w": expected})


@settings(max_examples=800)
@given(shape=shapes, index=any_indices(st.sampled_from([None, [], [0], 1.5])))
def test_numpy_refuses_what_the_reference_means_to_refuse(tmp_path, shape, index):
    array = random_tensor(shape, torch.int16).numpy()
    safetensors.numpy.save_file({"w": array}, path := tmp_path / "w.safetensors")
    theirs = outcome(lambda: safetensors.safe_open(path, "np").get_slice("w")[index])
    ours = outcome(lambda: tensorlift.safe_open(path, "np").get_slice("w")[index])
    if isinstance(ours, np.ndarray):
        expected = array[slice(0, 0) if isinstance(index, list) else index]
        assert (ours.shape, ours.tobytes()) == (expected.shape, expected.tobytes())
    if isinstance(theirs, np.ndarray):
        assert (ours.shape, ours.tobytes()) == (theirs.shape, theirs.tobytes())
    elif theirs[0] == "SafetensorError" and 0 not in shape:
        assert ours == theirs


@pytest.mark.parametrize("index", [np.s_[-2:], np.s_[:, :-1], np.s_[2:1], np.s_[True]], ids=str)
def test_numpy_indices_on_which_the_reference_stumbles(tmp_path, index):
    array = np.arange(12).reshape(3, 4)
    safetensors.numpy.save_file({"w": array, "empty": array[:0]}, tmp_path / "w")
    with tensorlift.safe_open(tmp_path / "w", "np") as file:
        np.testing.assert_array_equal(file.get_slice("w")[index], array[index], strict=True)
        assert file.get_slice("empty")[...].shape == (0, 4)


@pytest.mark.parametrize(
    "index",
    [np.s_[:1], np.s_[100:228], np.s_[::16], np.s_[:, 1024:2048], np.s_[:, 5], [900, 3, 900]],
    ids=str,
)
def test_slice_reads_only_its_bytes(tmp_path, device, index):
    tensor = random_tensor((1024, 8192), torch.bfloat16)
    path = write_file(tmp_path / "w.safetensors", {"w": tensor})
    part = tensorlift.safe_open(path, "pt", device, backend="pread").get_slice("w")
    part[index]
    before = bytes_read_by_process()
    found = part[index]
    assert bytes_read_by_process() - before < found.nbytes + 4096
    assert_same({"w": found}, {"w": tensor[index]})


def test_only_the_slice_goes_through_the_ring(model_file, tensors, fake_gpu):
    with tensorlift.safe_open(model_file, "pt", "cuda") as file:
        part = file.get_slice("head")
    found = part[1::3, 100:300:2]
    assert fake_gpu.count("copied_bytes") == found.nbytes
    assert fake_gpu.count("unpinned_bytes") == 0
    assert_same({"w": found}, {"w": tensors["head"][1::3, 100:300:2]})


@pytest.mark.timeout(30)
def test_habitual_loop_is_loaded_ahead_in_bounded_memory(tmp_path, fake_gpu):
    tensors = {f"layer.{n:03}": random_tensor((2, 1 << 20), torch.uint8, n) for n in range(90)}
    path, live = write_file(tmp_path / "w", tensors), fake_gpu.count("live_bytes")
    with tensorlift.safe_open(path, "pt", "cuda") as file:
        for number, (name, tensor) in enumerate(list(tensors.items())[:20]):
            assert_same({name: file.get_slice(name)[1:]}, {name: tensor[1:]})
            assert fake_gpu.count("live_bytes") - live <= 64 << 20
            while number == 3 and fake_gpu.count("copied_bytes") < 50 << 20:
                time.sleep(0.01)
    assert fake_gpu.count("live_bytes") == live


def test_loading_ahead_gives_way_on_a_full_gpu(tmp_path, fake_gpu):
    tensors = {f"layer.{n:02}": random_tensor((1 << 20,), torch.uint8, n) for n in range(30)}
    fake_gpu.capacity = fake_gpu.count("live_bytes") + (1 << 20)
    with tensorlift.safe_open(write_file(tmp_path / "w", tensors), "pt", "cuda") as file:
        for name, tensor in tensors.items():
            assert_same({name: file.get_tensor(name)}, {name: tensor})


@settings(max_examples=40)
@given(
    habit=st.integers(0, 3),
    changes=st.dictionaries(st.integers(0, 13), st.integers(0, 4), max_size=4),
)
def test_reading_ahead_never_changes_a_slice(tmp_path, cuda, habit, changes):
    indices = [..., np.s_[:, :1000], np.s_[:, 1000:2000], np.s_[100:], None]
    tensors = {f"layer.{n:02}": random_tensor((160, 7001), torch.uint8, n) for n in range(14)}
    with tensorlift.safe_open(write_file(tmp_path / "w", tensors), "pt", cuda) as file:
        for number, (name, tensor) in enumerate(tensors.items()):
            if (index := indices[changes.get(number, habit)]) is not None:
                assert_same({name: file.get_slice(name)[index]}, {name: tensor[index]})


def test_slices_without_the_pump(model_file, tensors, device, monkeypatch):
    monkeypatch.setenv("TENSORLIFT_PUMP", "0")
    monkeypatch.setattr("tensorlift._pump._native.Job", None)
    part = tensorlift.safe_open(model_file, "pt", device, backend="pread").get_slice("head")
    for index in (np.s_[3:, ::2], np.s_[::9], [5, 1]):
        assert_same({"w": part[index]}, {"w": tensors["head"][index]})


@pytest.mark.parametrize("backend", ["mmap", "pread"])
def test_slices_ignore_torchs_default_device(model_file, tensors, backend):
    with torch.device("meta"), tensorlift.safe_open(model_file, "pt", backend=backend) as file:
        found = [file.get_slice("head")[index] for index in (np.s_[:0], np.s_[1:3], [1, 2])]
    assert [tensor.device.type for tensor in found] == ["cpu"] * 3
    assert_same({"w": found[2]}, {"w": tensors["head"][1:3]})


@needs_fp4
def test_slice_describes_its_tensor_as_the_header_does(tmp_path):
    path = write_file(tmp_path / "w", {"w": random_tensor((3, 4), FP4)})
    part = tensorlift.safe_open(path, "pt").get_slice("w")
    assert (part.get_shape(), part.get_dtype()) == ([3, 8], "F4")
    assert isinstance(part, tensorlift.PySafeSlice)


def start_a_habit(file):
    for name in file.keys()[:5]:
        part = file.get_slice(name)
        part[:]
    return part


@pytest.fixture
def layers(tmp_path):
    tensors = {f"layer.{n:02}": random_tensor((4 << 20,), torch.uint8, n) for n in range(24)}
    return write_file(tmp_path / "layers", tensors)


def test_loading_ahead_is_bounded_for_the_process_and_ends_with_its_handle(layers, fake_gpu):
    live = fake_gpu.count("live_bytes")
    files = [tensorlift.safe_open(layers, "pt", "cuda") for _ in range(3)]
    parts = list(map(start_a_habit, files))
    assert 0 < fake_gpu.count("live_bytes") - live <= 64 << 20
    files[-1].__exit__(None, None, None)
    assert fake_gpu.count("live_bytes") == live
    assert parts[-1][:].nbytes == 4 << 20


def test_another_handle_gets_the_memory_that_was_loaded_ahead(layers, model_file, fake_gpu):
    with tensorlift.safe_open(layers, "pt", "cuda") as idle:
        start_a_habit(idle)
        fake_gpu.capacity = fake_gpu.count("live_bytes")
        assert tensorlift.safe_open(model_file, "pt", "cuda").get_tensor("head").nbytes == 6 << 20


def test_loading_ahead_does_not_carry_inference_mode_over(layers, cuda):
    with tensorlift.safe_open(layers, "pt", cuda) as file:
        with torch.inference_mode():
            start_a_habit(file)
        assert not file.get_tensor("layer.05").is_inference()
