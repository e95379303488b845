"""Loads give safetensors' bytes, on the route that they should take."""

import math
import sys

import ml_dtypes
import numpy as np
import pytest
import safetensors.torch
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support.files import (
    DTYPES,
    FP4,
    assert_same,
    file_bytes,
    random_tensor,
    raw,
    write_file,
    write_sharded,
)
from support.versions import needs_fp4

import tensorlift
from tensorlift import IO


def test_model_loads_through_the_pump(model_file, device, route):
    expected = safetensors.torch.load_file(model_file)
    with tensorlift.open(model_file) as checkpoint:
        assert checkpoint.report is None
        loaded = checkpoint.load(device=device)
    assert_same(loaded, expected)
    assert list(loaded) == list(expected)
    assert checkpoint.report.route == route
    assert checkpoint.report.bytes_read == sum(t.nbytes for t in expected.values())
    assert checkpoint.report.seconds > 0


@pytest.mark.parametrize("io", [IO(), IO(pump=False), IO(cache="bypass")], ids=repr)
def test_every_dtype_rank_and_empty_shape(tmp_path, device, io):
    shapes = [(), (0,), (3, 0, 2), (1,), (5, 3), (2, 1, 3, 2)]
    tensors = {
        f"{dtype} {shape}": random_tensor(shape, dtype, seed)
        for seed, dtype in enumerate(DTYPES)
        for shape in shapes
        if shape or dtype != FP4
    }
    path = write_file(tmp_path / "all.safetensors", tensors, shift=1)
    assert_same(tensorlift.load(path, device=device, io=io), tensors)


@settings(max_examples=60)
@given(
    layouts=st.lists(
        st.tuples(
            st.sampled_from(DTYPES),
            st.lists(st.sampled_from([0, 1, 2, 7, 128, 515]), min_size=1, max_size=3).filter(
                lambda shape: math.prod(shape) < 300_000
            ),
            st.booleans(),
        ),
        max_size=12,
    ),
    shift=st.integers(0, 4100),
    io=st.builds(
        IO,
        threads=st.none() | st.integers(1, 5),
        chunk_bytes=st.sampled_from([None, 65_536, 100_001]),
        cache=st.sampled_from(["auto", "keep", "bypass"]),
    ),
)
def test_any_selection_at_any_offset_with_any_tuning(tmp_path, device, layouts, shift, io):
    tensors = {f"t{n}": random_tensor(s, dtype, n) for n, (dtype, s, _) in enumerate(layouts)}
    chosen = [name for name, (*_, wanted) in zip(tensors, layouts, strict=True) if wanted]
    path = write_file(tmp_path / "any.safetensors", tensors, shift=shift)
    with tensorlift.open(path, io=io) as checkpoint:
        assert_same(checkpoint.load(device=device), tensors)
        assert_same(checkpoint.load(device=device, select=chosen), {n: tensors[n] for n in chosen})


def test_each_tensor_owns_aligned_storage(model_file, device, tmp_path):
    loaded = tensorlift.load(model_file, device=device)
    for tensor in loaded.values():
        assert tensor.untyped_storage().nbytes() == tensor.nbytes
        assert tensor.data_ptr() % 64 == 0
    safetensors.torch.save_file(loaded, tmp_path / "refused-if-shared.safetensors")


def test_tensors_outlive_their_file(model_file, tensors):
    loaded = tensorlift.load(model_file)
    model_file.write_bytes(b"")
    assert_same(loaded, tensors)


def test_numpy_gets_every_dtype_that_it_can_hold(tmp_path):
    dtypes = [dtype for dtype in DTYPES if dtype != FP4]
    tensors = {str(d).removeprefix("torch."): random_tensor((3, 5), d) for d in dtypes}
    path = write_file(tmp_path / "all.safetensors", tensors, shift=5)
    for io in (IO(), IO(pump=False)):
        for name, array in tensorlift.load(path, framework="numpy", io=io).items():
            assert array.dtype == np.dtype(getattr(ml_dtypes, name, name))
            assert (array.shape, raw(array)) == ((3, 5), raw(tensors[name]))
            assert array.flags.owndata
            assert array.flags.aligned


@pytest.mark.parametrize(
    ("dtype", "shape", "framework", "cause"),
    [
        ("F6_E2M3", [4], "torch", "no dtype for F6_E2M3"),
        pytest.param("F4", [2, 3], "torch", "last dimension is odd", marks=needs_fp4),
        ("F4", [6], "numpy", "no dtype for packed F4"),
    ],
)
def test_dtype_that_the_framework_lacks_opens_but_does_not_load(dtype, shape, framework, cause):
    content = file_bytes({"w": {"dtype": dtype, "shape": shape, "data_offsets": [0, 3]}}, b"abc")
    with tensorlift.open(content) as checkpoint:
        assert checkpoint["w"].shape == tuple(shape)
        with pytest.raises(tensorlift.MismatchError, match=f"'w'.*{cause}"):
            checkpoint.load(framework=framework)


def test_select_reads_only_what_it_names(tmp_path, tensors, device):
    write_sharded(tmp_path, tensors)
    names = ["layer.9", "step", "layer.10"]
    with tensorlift.open(tmp_path) as checkpoint:
        for select in (names, iter(names + names), dict.fromkeys(names, ...)):
            loaded = checkpoint.load(device=device, select=select)
            assert list(loaded) == names
            assert_same(loaded, {name: tensors[name] for name in names})
            assert checkpoint.report.bytes_read == sum(tensors[name].nbytes for name in names)
        assert list(checkpoint.load(device=device, select="step")) == ["step"]
        assert checkpoint.load(device=device, select=[]) == {}


def test_unknown_names_are_all_listed(model_file):
    with pytest.raises(tensorlift.MismatchError, match=r"model\.safetensors.*'x', 'y'"):
        tensorlift.load(model_file, select=["x", "step", "y"])


def test_checkpoint_describes_its_tensors(model_file, tensors):
    with tensorlift.open(model_file) as checkpoint:
        assert checkpoint.keys() == tensors.keys()
        assert checkpoint["step"] == tensorlift.TensorInfo("step", "I64", (), 8, str(model_file))
        assert checkpoint.metadata == {"format": "pt"}
        assert checkpoint.files == {str(model_file): {"format": "pt"}}
        assert "absent" not in checkpoint
    with pytest.raises(tensorlift.SafetensorError, match="File is closed"):
        checkpoint.load()


def test_progress_counts_every_byte(model_file, device, capsys):
    for io in (IO(), IO(pump=False)):
        tensorlift.load(model_file, device=device, progress=True, io=io)
        assert "100%" in capsys.readouterr().err
    tensorlift.load(model_file, device=device)
    assert capsys.readouterr().err == ""


def test_pump_can_be_ruled_out(tmp_path, device, monkeypatch):
    tensors = {"large": random_tensor((9_000_001,)), "small": random_tensor((3,))}
    path = write_file(tmp_path / "large.safetensors", tensors)
    monkeypatch.setenv("TENSORLIFT_PUMP", "0")
    monkeypatch.setattr("tensorlift._pump._native.Job", None)
    with tensorlift.open(path) as checkpoint:
        assert_same(checkpoint.load(device=device), tensors)
    assert checkpoint.report.route == "framework"


def test_device_argument_wins_over_torchs_default(model_file, tensors):
    with torch.device("meta"):
        loaded = tensorlift.load(model_file)
    assert_same(loaded, tensors)


def test_meta_device_reads_nothing(model_file, tensors):
    with tensorlift.open(model_file) as checkpoint:
        loaded = checkpoint.load(device="meta")
    assert loaded["head"].is_meta
    assert loaded["head"].shape == tensors["head"].shape
    assert checkpoint.report.bytes_read == 0


@pytest.mark.parametrize(
    "options",
    [{"threads": 0}, {"threads": 1.5}, {"chunk_bytes": 1}, {"cache": "on"}, {"pump": "no"}],
    ids=str,
)
def test_bad_tuning_is_refused(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        IO(**options)


def test_bad_framework_is_refused(model_file, monkeypatch):
    with pytest.raises(ValueError, match="framework must be"):
        tensorlift.load(model_file, framework="os")
    with pytest.raises(ValueError, match="live on the CPU"):
        tensorlift.load(model_file, framework="numpy", device="cuda")
    monkeypatch.setitem(sys.modules, "torch", None)
    monkeypatch.delitem(sys.modules, "tensorlift._frameworks.torch", raising=False)
    with pytest.raises(ModuleNotFoundError, match="pip install torch"):
        tensorlift.load(model_file)
