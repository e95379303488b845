"""The safetensors-style calls behave as safetensors' do."""

import errno
import pickle
from unittest import mock

import pytest
import safetensors
import safetensors.torch
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support.files import (
    assert_same,
    open_descriptors,
    pump_threads,
    random_tensor,
    raw,
    write_file,
)

import tensorlift
import tensorlift.torch
from tensorlift._pump import open_pump_job


@pytest.mark.parametrize("backend", ["mmap", "pread"])
def test_load_file_matches_the_reference(model_file, device, backend):
    expected = safetensors.torch.load_file(model_file)
    loaded = tensorlift.torch.load_file(model_file, device, backend=backend)
    assert_same(loaded, expected)
    assert list(loaded) == list(expected)
    assert all(t.untyped_storage().nbytes() == t.nbytes for t in loaded.values())


def test_handle_matches_the_reference(model_file, device):
    theirs = safetensors.safe_open(model_file, "pt")
    with tensorlift.safe_open(model_file, framework="pt", device=device) as ours:
        assert ours.keys() == theirs.keys()
        assert ours.offset_keys() == theirs.offset_keys()
        assert ours.metadata() == theirs.metadata()
        names = ours.keys()
        assert_same({name: ours.get_tensor(name) for name in names}, theirs.get_tensors())
    with pytest.raises(tensorlift.SafetensorError, match="File is closed"):
        ours.keys()


@pytest.mark.parametrize(("nbytes", "jobs"), [(1, 0), (256 << 10, 0), ((256 << 10) + 1, 1)])
def test_small_read_into_host_memory_opens_no_job(tmp_path, nbytes, jobs):
    tensors = {"w": torch.arange(1, nbytes + 1).to(torch.uint8)}
    with (
        tensorlift.safe_open(write_file(tmp_path / "w", tensors), "np") as file,
        mock.patch("tensorlift._load.settings.open_pump_job", wraps=open_pump_job) as open_job,
    ):
        assert_same({"w": torch.from_numpy(file.get_tensor("w"))}, tensors)
    assert open_job.call_count == jobs


def test_gpu_calls_go_through_the_ring_and_move_only_what_is_asked(model_file, tensors, fake_gpu):
    with tensorlift.safe_open(model_file, "pt", device="cuda") as file:
        assert fake_gpu.count("copied_bytes") == 0
        file.get_tensor("head")
    assert fake_gpu.count("copied_bytes") == tensors["head"].nbytes
    fake_gpu.reset()
    tensorlift.torch.load_file(model_file, device="cuda:1")
    assert fake_gpu.count("copied_bytes") == sum(t.nbytes for t in tensors.values())
    assert fake_gpu.count("unpinned_bytes") == 0


def test_cpu_tensors_are_a_private_mapping(model_file, tensors):
    before = model_file.read_bytes()
    descriptors = open_descriptors()
    with tensorlift.safe_open(model_file, "pt") as file:
        first, second = file.get_tensor("head"), file.get_tensor("head")
    assert open_descriptors() == descriptors
    assert first.data_ptr() == second.data_ptr()
    assert raw(first) == raw(tensors["head"])
    first.zero_()
    assert model_file.read_bytes() == before


def test_numpy_handle(model_file, tensors):
    with tensorlift.safe_open(model_file, "np") as file:
        assert raw(file.get_tensor("embedding")) == raw(tensors["embedding"])


@pytest.mark.parametrize("device", [None, "cpu:0", torch.device("cpu")], ids=repr)
def test_every_spelling_of_the_cpu(model_file, tensors, device):
    assert_same(tensorlift.torch.load_file(model_file, device), tensors)


@pytest.mark.parametrize(
    "options",
    [
        {"framework": "x"},
        {"framework": "pt", "backend": "x"},
        {"framework": "pt", "device": "gpu"},
        {"framework": "pt", "device": "0"},
        {"framework": "pt", "device": -1},
        {"framework": "pt", "device": "cuda:x"},
        {"framework": "np", "device": "cuda"},
    ],
    ids=str,
)
def test_bad_arguments_get_the_references_words(model_file, options):
    with pytest.raises((safetensors.SafetensorError, ValueError)) as theirs:
        safetensors.safe_open(model_file, **options)
    with pytest.raises((tensorlift.SafetensorError, ValueError)) as ours:
        tensorlift.safe_open(model_file, **options)
    assert (ours.typename, str(ours.value)) == (theirs.typename, str(theirs.value))


def test_missing_file_and_missing_tensor(model_file, tmp_path):
    with pytest.raises(FileNotFoundError) as caught:
        tensorlift.safe_open(tmp_path / "absent", "pt")
    assert str(caught.value) == f"No such file or directory: {tmp_path / 'absent'}"
    assert (caught.value.errno, caught.value.args) == (errno.ENOENT, (str(caught.value),))
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)
    with pytest.raises(tensorlift.SafetensorError, match=r"^File does not contain tensor x$"):
        tensorlift.safe_open(model_file, "pt").get_tensor("x")


@pytest.mark.timeout(30)
@settings(max_examples=40)
@given(
    steps=st.lists(st.sampled_from(["next", "next", "jump", "other load", "release"]), max_size=12)
)
def test_reading_ahead_never_changes_a_result(tmp_path, cuda, steps):
    tensors = {
        f"t{n}": random_tensor((n % 3 * 1_100_001 + n % 2,), torch.uint8, n) for n in range(7)
    }
    path = write_file(tmp_path / "model.safetensors", tensors, shift=1)
    position = -1
    with tensorlift.safe_open(path, "pt", device=cuda) as file:
        for step in steps:
            if step == "release":
                tensorlift.release()
                assert pump_threads() == 0
            elif step == "other load":
                assert_same(tensorlift.load(path, device=cuda), tensors)
            else:
                position = (position + (1 if step == "next" else 3)) % len(tensors)
                name = f"t{position}"
                assert_same({name: file.get_tensor(name)}, {name: tensors[name]})


@pytest.mark.parametrize(("capacity", "tensors_ahead"), [(1 << 40, 12), (1 << 30, 0)])
def test_large_tensors_load_ahead_only_with_room_to_spare(
    tmp_path, fake_gpu, capacity, tensors_ahead
):
    size, fake_gpu.capacity = 20 << 20, capacity
    tensors = {f"layer.{n:02}": torch.full((size,), n, dtype=torch.uint8) for n in range(18)}
    live, held = fake_gpu.count("live_bytes"), []
    with tensorlift.safe_open(write_file(tmp_path / "w", tensors), "pt", "cuda") as file:
        for name, tensor in tensors.items():
            assert torch.equal(file.get_tensor(name), tensor)
            held.append(fake_gpu.count("live_bytes") - live)
    assert max(held) == tensors_ahead * size
