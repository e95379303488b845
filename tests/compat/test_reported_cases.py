"""Small inputs on which people have seen safetensors fail."""

import io
import os
import re

import ml_dtypes
import numpy as np
import pytest
import safetensors.torch
import torch
from support.files import (
    FP4,
    assert_same,
    bytes_read_by_process,
    file_bytes,
    random_tensor,
    write_file,
)
from support.versions import needs_e8m0, needs_fp4

import tensorlift
import tensorlift.numpy
from tensorlift import SafetensorError, safe_open
from tensorlift.torch import load, load_file, load_model, save, save_file, save_model

ROWS = {"w": torch.arange(12.0).reshape(3, 4)}
both_backends = pytest.mark.parametrize("backend", ["mmap", "pread"])


@pytest.fixture
def path(tmp_path):
    return write_file(tmp_path / "model.safetensors", ROWS)


def test_fortran_order():
    content = tensorlift.numpy.save({"w": np.asfortranarray(np.arange(6).reshape(2, 3))})
    assert tensorlift.numpy.load(content)["w"].tolist() == [[0, 1, 2], [3, 4, 5]]


def test_umask(tmp_path):
    previous = os.umask(0o022)
    try:
        save_file(ROWS, tmp_path / "new")
    finally:
        os.umask(previous)
    assert (tmp_path / "new").stat().st_mode & 0o777 == 0o644


def test_metadata_has_one_order():
    keys = list("abcdefgh")
    orders = (keys[turn:] + keys[:turn] for turn in range(10))
    assert len({save(ROWS, dict.fromkeys(order, "v")) for order in orders}) == 1


@needs_e8m0
def test_e8m0_from_bytes():
    tensors = {"w": random_tensor((5,), torch.float8_e8m0fnu)}
    assert_same(load(save(tensors)), tensors)


@both_backends
@needs_fp4
def test_slice_of_packed_fp4(path, backend, device):
    write_file(path, {"w": random_tensor((3, 4), FP4)})
    with safe_open(path, "pt", device, backend=backend) as file:
        assert_same({"w": file.get_slice("w")[...]}, {"w": file.get_tensor("w")})


@both_backends
@pytest.mark.parametrize("index", [np.s_[1:99], np.s_[0, :], ()], ids=str)
def test_plain_slices(path, backend, index):
    found = safe_open(path, "pt", backend=backend).get_slice("w")[index]
    assert torch.equal(found, ROWS["w"][index])


def test_one_row_of_a_large_tensor(path):
    write_file(path, {"w": torch.ones(4096, 4096)})
    part = safe_open(path, "pt", backend="pread").get_slice("w")
    before = bytes_read_by_process()
    assert part[:1].sum() == 4096
    assert bytes_read_by_process() - before < 64 << 10


def test_saving_what_was_loaded_to_the_same_path(path):
    save_file(loaded := load_file(path), path)
    assert_same(loaded, ROWS)
    assert_same(load_file(path), ROWS)


@pytest.mark.parametrize("dim", [0, 1])
def test_parameters_that_are_views_of_one_buffer(path, dim):
    def model_over(buffer):
        a, b = map(torch.nn.Parameter, buffer.chunk(2, dim))
        return torch.nn.ParameterDict({"a": a, "b": b, "same_as_a": a})

    save_model(model_over(buffer := torch.arange(16.0).view(4, 4)), path)
    assert_same(
        safetensors.torch.load_file(path), dict(zip("ab", buffer.chunk(2, dim), strict=True))
    )
    assert load_model(model_over(other := torch.zeros(4, 4)), path) == (set(), [])
    assert torch.equal(other, buffer)


def test_device_object(path):
    assert_same(load_file(path, device=torch.device("cpu")), ROWS)


def test_bf16_into_numpy(path):
    write_file(path, {"w": torch.tensor([1.5], dtype=torch.bfloat16)})
    array = tensorlift.numpy.load_file(path)["w"]
    assert (array.dtype, array.tolist()) == (ml_dtypes.bfloat16, [1.5])


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda whole: whole[:-5], "describes 120 bytes but it has 115.*cut short"),
        (lambda whole: whole + bytes(16), "16 extra bytes"),
        (lambda _: b"version https://git-lfs.github.com/spec/v1\nsize 9\n", "git-lfs pointer"),
    ],
)
def test_damaged_download(path, damage, cause):
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(safetensors.SafetensorError) as theirs:
        safetensors.torch.load_file(path)
    start = re.escape(f"{theirs.value}: {path}: ")
    with pytest.raises(SafetensorError, match=f"^{start}.*{cause}"):
        load_file(path)


def test_no_permission(path, run_python):
    script = """
        import os, tensorlift
        os.chdir(os.path.dirname(sys.argv[1]))
        os.chmod(".", 0o755)
        os.chmod(sys.argv[1], 0)
        if os.getuid() == 0:
            os.setuid(65534)
        try:
            tensorlift.safe_open("model.safetensors", "np")
        except PermissionError as error:
            print(error)
    """
    assert re.search("right to read.*'model.safetensors'", run_python(script, path).stdout)


def test_folder_in_place_of_a_file(tmp_path):
    with pytest.raises(IsADirectoryError, match="Is a folder"):
        load_file(tmp_path)


def test_misaligned_data(path, device):
    write_file(path, ROWS, shift=2)
    assert load_file(path, device, backend="pread")["w"].data_ptr() % 16 == 0
    assert load_file(path)["w"].data_ptr() % 4 == 2


@pytest.mark.parametrize("metadata", [None, {}])
def test_empty_metadata(path, metadata):
    save_file({}, path, metadata)
    assert (
        safetensors.safe_open(path, "pt").metadata() == safe_open(path, "pt").metadata() == metadata
    )


def test_sparse_file_larger_than_memory(path):
    size = 1 << 40
    start = file_bytes({"w": {"dtype": "U8", "shape": [size], "data_offsets": [0, size]}})
    path.write_bytes(start)
    os.truncate(path, len(start) + size)
    for backend in ("mmap", "pread"):
        with safe_open(path, "pt", backend=backend) as file:
            assert file.keys() == ["w"]
            assert file.get_slice("w")[:: size // 4].tolist() == [0] * 4
    path.unlink()


@pytest.mark.parametrize("index", [..., np.s_[:, ::2]], ids=str)
@pytest.mark.parametrize("framework", ["pt", "np"])
@both_backends
def test_file_that_shrinks(path, framework, backend, index):
    part = safe_open(path, framework, backend=backend).get_slice("w")
    os.truncate(path, 80)
    with pytest.raises(SafetensorError, match=re.escape(str(path))):
        part[index]


def test_saving_to_a_file_object_and_reading_metadata_from_bytes():
    tensorlift.save(ROWS, content := io.BytesIO(), metadata={"k": "v"})
    assert tensorlift.open(content.getvalue()).metadata == {"k": "v"}
