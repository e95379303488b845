"""Files that change or cannot be read, and devices that are not there."""

import os
import pickle

import pytest
import torch
from support.files import assert_same, model_like, open_descriptors, write_file

import tensorlift
from tensorlift import IO
from tensorlift._bench import disk

EVERY_ROUTE = [IO(), IO(cache="bypass"), IO(pump=False)]


@pytest.mark.parametrize("io", EVERY_ROUTE, ids=repr)
@pytest.mark.parametrize("cached", [True, False])
def test_file_cut_short_after_open(model_file, tensors, device, io, cached):
    content = model_file.read_bytes()
    tensorlift.load(model_file, device=device)  # The driver opens descriptors when it starts.
    before = open_descriptors()
    with tensorlift.open(model_file, io=io) as checkpoint:
        os.truncate(model_file, 1 << 20)
        if not cached:
            disk.evict([model_file])
        with pytest.raises(
            tensorlift.TransferError, match=r"model\.safetensors.*'head'.*cut short"
        ):
            checkpoint.load(device=device, select=["head"])
    assert open_descriptors() == before
    model_file.write_bytes(content)
    assert_same(tensorlift.load(model_file, device=device, io=io), tensors)


def test_file_that_shrinks_during_the_load(model_file, fake_gpu):
    def shrink_once_copies_run(address, size):
        if size == 7:
            os.truncate(model_file, 100_000)

    fake_gpu.on_allocate = shrink_once_copies_run
    # A read may miss its bytes first, or a step that has landed may find the new size first.
    with pytest.raises(tensorlift.TransferError, match=r"cut short|and has 100,000"):
        tensorlift.load(model_file, device="cuda")


@pytest.mark.parametrize(
    ("lost", "cause"), [(12_000_000, "'head'.*cut short"), (1, "changed after it was opened")]
)
def test_file_that_shrinks_as_the_load_begins(model_file, fake_gpu, lost, cause):
    """The last byte is another tensor's, so no read misses it."""
    left = model_file.stat().st_size - lost
    fake_gpu.on_allocate = lambda address, size: os.truncate(model_file, left)
    with pytest.raises(tensorlift.TransferError, match=rf"model\.safetensors.*{cause}"):
        tensorlift.load(model_file, device="cuda", select=["head"])


@pytest.mark.parametrize("backend", ["mmap", "pread"])
def test_handle_on_a_file_cut_short_raises(model_file, device, backend):
    with tensorlift.safe_open(model_file, "pt", device, backend=backend) as file:
        os.truncate(model_file, 1024)
        with pytest.raises(tensorlift.TransferError, match=r"model\.safetensors"):
            file.get_tensor("head")


def test_file_overwritten_in_place_is_not_trusted(model_file, device):
    os.utime(model_file, (1, 1))
    with tensorlift.open(model_file) as checkpoint:
        write_file(model_file, model_like(seed=9), shift=3, metadata={"format": "pt"})
        with pytest.raises(tensorlift.TransferError, match="changed after it was opened"):
            checkpoint.load(device=device)


@pytest.mark.parametrize("io", EVERY_ROUTE, ids=repr)
def test_file_replaced_after_open_still_gives_the_opened_one(model_file, tensors, tmp_path, io):
    with tensorlift.open(model_file, io=io) as checkpoint:
        write_file(tmp_path / "new", {"w": torch.ones(3)}).replace(model_file)
        assert_same(checkpoint.load(), tensors)


def test_absent_gpu_names_the_file(model_file):
    with pytest.raises(tensorlift.TransferError, match=r"model\.safetensors.*'cuda:99'") as caught:
        tensorlift.load(model_file, device="cuda:99")
    assert isinstance(caught.value, RuntimeError | AssertionError)
    copy = pickle.loads(pickle.dumps(caught.value))
    assert (type(copy), str(copy)) == (type(caught.value), str(caught.value))


def test_absent_device_of_another_kind_names_the_file(model_file):
    with pytest.raises(tensorlift.TransferError, match=r"model\.safetensors.*hpu"):
        tensorlift.load(model_file, device="hpu")


def test_no_permission(model_file, run_python):
    script = """
        import os, tensorlift
        os.chdir(os.path.dirname(sys.argv[1]))
        os.chmod(".", 0o755)
        os.chmod(sys.argv[1], 0)
        if os.getuid() == 0:
            os.setuid(65534)
        try:
            tensorlift.open("model.safetensors")
        except PermissionError as error:
            print(error.filename)
    """
    assert run_python(script, model_file).stdout == "model.safetensors\n"


def test_failed_read_is_an_oserror_with_its_errno(model_file, tmp_path, device):
    with tensorlift.open(model_file) as checkpoint:
        links = (int(name) for name in os.listdir("/proc/self/fd"))
        ours = next(n for n in links if os.path.realpath(f"/proc/self/fd/{n}") == str(model_file))
        folder = os.open(tmp_path, os.O_RDONLY)
        os.dup2(folder, ours)  # From now on the kernel really fails each read.
        os.close(folder)
        with pytest.raises(IsADirectoryError, match="'head'") as caught:
            checkpoint.load(device=device, select=["head"])
    assert isinstance(caught.value, tensorlift.TransferError)
    copy = pickle.loads(pickle.dumps(caught.value))
    assert (copy.errno, copy.filename) == (21, str(model_file))
