"""Saving and loading through safetensors' own names, against safetensors."""

import errno
import importlib
import inspect
import re

import ml_dtypes
import numpy as np
import pytest
import safetensors
import safetensors.numpy
import safetensors.torch
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support.files import DTYPE_NAMES, DTYPES, FP4, assert_same, random_tensor
from support.versions import needs_fp4

import tensorlift
import tensorlift.numpy
import tensorlift.torch

names = st.text(max_size=5).filter(lambda name: name != "__metadata__")
shapes = st.lists(st.integers(0, 4), min_size=1, max_size=3)
one_key = st.none() | st.dictionaries(
    st.text(max_size=3), st.text(max_size=3), min_size=1, max_size=1
)


def parameters(function):
    found = inspect.signature(function).parameters.values()
    return [(parameter.name, parameter.kind, parameter.default) for parameter in found]


@pytest.mark.parametrize(
    ("module", "functions"),
    [
        ("", "serialize serialize_file deserialize TensorSpec"),
        (".numpy", "save save_file load load_file"),
        (
            ".torch",
            "save save_file load load_file save_model load_model storage_ptr storage_size "
            "_getdtype _to_ndarray _find_shared_tensors _remove_duplicate_names _end_ptr",
        ),
    ],
)
def test_signatures_are_the_references(module, functions):
    ours, theirs = (importlib.import_module(top + module) for top in ("tensorlift", "safetensors"))
    for name in functions.split():
        assert parameters(getattr(ours, name)) == parameters(getattr(theirs, name)), name
    assert ours.safe_open is tensorlift.safe_open


@given(st.dictionaries(names, st.tuples(shapes, st.sampled_from(DTYPES)), max_size=5), one_key)
def test_each_reads_what_the_other_writes(tmp_path, device, place, specs, metadata):
    tensors = {name: random_tensor(shape, dtype) for name, (shape, dtype) in specs.items()}
    content = safetensors.torch.save(tensors, metadata)
    assert tensorlift.torch.save(place(tensors), metadata) == content
    tensorlift.torch.save_file(place(tensors), path := tmp_path / "any name", metadata)
    assert path.read_bytes() == content
    assert_same(safetensors.torch.load_file(path), tensors)
    assert_same(tensorlift.torch.load(content), tensors)
    for backend in ("mmap", "pread"):
        assert_same(tensorlift.torch.load_file(path, device, backend=backend), tensors)
    assert dict(tensorlift.deserialize(content)) == dict(safetensors.deserialize(content))


NUMPY_DTYPES = [getattr(ml_dtypes, n, n) for n in DTYPE_NAMES.split() if "float4" not in n]


@settings(max_examples=60)
@given(st.dictionaries(names, st.tuples(shapes, st.sampled_from(NUMPY_DTYPES)), max_size=5))
def test_whatever_numpy_saves_it_loads(tmp_path, specs):
    arrays = {n: np.arange(np.prod(s)).reshape(s).astype(dtype) for n, (s, dtype) in specs.items()}
    content = tensorlift.numpy.save(arrays)
    assert content == safetensors.numpy.save(arrays)
    tensorlift.numpy.save_file(arrays, tmp_path / "w")
    for loaded in (tensorlift.numpy.load(content), tensorlift.numpy.load_file(tmp_path / "w")):
        assert_same(loaded, arrays)
        assert all(array.flags.writeable for array in loaded.values())


def test_save_file_takes_the_ring(tmp_path, tensors, fake_gpu):
    on_gpu = {name: fake_gpu.put(tensor) for name, tensor in tensors.items()}
    tensorlift.torch.save_file(on_gpu, tmp_path / "w")
    assert fake_gpu.count("copied_bytes") == sum(t.nbytes for t in tensors.values())


def test_bare_addresses(tmp_path):
    memory = np.arange(6, dtype=np.uint8)
    options = {"dtype": "float4_e2m1fn_x2", "shape": (2, 3), "data_ptr": memory.ctypes.data}
    ours, theirs = (top.TensorSpec(**options, data_len=6) for top in (tensorlift, safetensors))
    assert repr(ours) == repr(theirs)
    with pytest.raises(AttributeError):
        ours.dtype = "U8"
    tensorlift.serialize_file({"w": ours}, tmp_path / "w", {"k": "v"})
    expected = safetensors.serialize({"w": theirs}, {"k": "v"})
    assert (
        tensorlift.serialize({"w": ours}, {"k": "v"}) == (tmp_path / "w").read_bytes() == expected
    )


BASE = torch.zeros(4, 4)


def spec(top, **changes):
    usual = {"dtype": "float32", "shape": [16], "data_ptr": BASE.data_ptr(), "data_len": 64}
    return top.TensorSpec(**usual | changes)


@pytest.mark.parametrize(
    "call",
    [
        lambda top: top.torch.save([BASE]),
        lambda top: top.torch.save({"a": 1}),
        lambda top: top.torch.save({"a": BASE.to_sparse()}),
        lambda top: top.torch.save({"a": BASE.t()}),
        lambda top: top.torch.save({"a": BASE, "b": BASE[1]}),
        pytest.param(lambda top: top.torch.save({"a": random_tensor((), FP4)}), marks=needs_fp4),
        lambda top: top.numpy.save({"a": np.zeros(1, complex)}),
        lambda top: top.serialize({"a": spec(top, data_len=63)}),
        lambda top: spec(top, dtype="F32"),
    ],
)
def test_deliberate_refusals_keep_their_type_and_text(call):
    def refusal(top):
        with pytest.raises((ValueError, RuntimeError, top.SafetensorError)) as caught:
            call(top)
        return caught.typename, str(caught.value).replace("'b', 'a'", "'a', 'b'")

    assert refusal(tensorlift) == refusal(safetensors)


@pytest.mark.parametrize(
    ("call", "kind"),
    [
        (lambda top: top.torch.save({"a": BASE.to(torch.complex128)}), KeyError),
        (lambda top: top.torch.save({"a": BASE.to("meta")}), NotImplementedError),
        (lambda top: top.torch.save({"a": BASE}, {"k": 1}), TypeError),
        (lambda top: top.torch.save({1: BASE}), TypeError),
        (lambda top: top.torch.save_file({"a": BASE}, None), TypeError),
        (lambda top: top.torch.load("model.safetensors"), TypeError),
        (lambda top: top.numpy.save({"a": [1]}), AttributeError),
        (lambda top: top.serialize({"a": {}}), TypeError),
        (lambda top: spec(top, shape=[-1]), OverflowError),
    ],
)
def test_other_refusals_keep_their_type(call, kind):
    for top in (safetensors, tensorlift):
        with pytest.raises(kind):
            call(top)


def test_failed_write_is_both_the_references_error_and_an_oserror(tmp_path):
    path = tmp_path / "absent" / "w.safetensors"
    words = re.escape("Error while serializing: I/O error: No such file or directory (os error 2)")
    for top in (safetensors, tensorlift):
        with pytest.raises(top.SafetensorError, match=f"^{words}") as caught:
            top.torch.save_file({"a": BASE}, path)
    assert isinstance(caught.value, FileNotFoundError)
    assert (caught.value.errno, caught.value.filename) == (errno.ENOENT, str(path))
    assert str(path) in str(caught.value)


def test_second_view_inside_a_third_tensor_is_seen():
    flat = BASE.view(-1)
    views = {"all": flat[:12], "a": flat[1:2], "b": flat[5:6], "rest": flat[12:]}
    assert tensorlift.torch._find_shared_tensors(views) == [{"all", "a", "b"}, {"rest"}]
    with pytest.raises(RuntimeError, match="share memory"):
        tensorlift.torch.save({"a": BASE, "b": BASE.t()})


def tied(seed):
    torch.manual_seed(seed)
    model = torch.nn.ModuleDict({name: torch.nn.Linear(3, 3) for name in "ab"})
    model.b.weight = model.a.weight
    return model


def test_tied_model_is_saved_and_loaded_as_the_reference_does(tmp_path):
    metadata, model = {"b.weight": "mine"}, tied(0)
    for given_metadata in (metadata, None):
        tensorlift.torch.save_model(model, tmp_path / "ours", given_metadata)
        safetensors.torch.save_model(model, tmp_path / "theirs", given_metadata and dict(metadata))
        assert (tmp_path / "ours").read_bytes() == (tmp_path / "theirs").read_bytes()
    other = tied(1)
    assert tensorlift.torch.load_model(other, tmp_path / "theirs") == (set(), [])
    assert_same(other.state_dict(), model.state_dict())

    tensorlift.torch.save_model(model, tmp_path / "ours", untouched := {})
    assert untouched == {}


def test_load_model_reports_mismatches_as_the_reference_does(tmp_path):
    state = {"a.weight": torch.ones(3, 3), "b.weight": torch.ones(3, 3), "x": torch.ones(1)}
    safetensors.torch.save_file(state, path := tmp_path / "w")
    results = []
    for top in (safetensors, tensorlift):
        with pytest.raises(RuntimeError) as caught:
            top.torch.load_model(tied(0), path)
        results.append((str(caught.value), top.torch.load_model(tied(0), path, strict=False)))
    assert results[0] == results[1]


def test_private_helpers_agree_with_the_reference():
    state = tied(0).state_dict()
    for options in ({}, {"preferred_names": ["b.weight"]}, {"discard_names": ["a.weight"]}):
        found = tensorlift.torch._remove_duplicate_names(state, **options)
        assert found == safetensors.torch._remove_duplicate_names(state, **options)
    for tensor in (BASE, BASE[1], random_tensor((), torch.bfloat16)):
        for name in ("storage_ptr", "storage_size", "_end_ptr", "_is_complete"):
            assert getattr(tensorlift.torch, name)(tensor) == getattr(safetensors.torch, name)(
                tensor
            )
        ours, theirs = (top.torch._to_ndarray(tensor)[0] for top in (tensorlift, safetensors))
        np.testing.assert_array_equal(ours, theirs, strict=True)
    assert safetensors.torch._TYPES.items() <= tensorlift.torch._TYPES.items()
    assert tensorlift.torch._getdtype("F8_E4M3") == torch.float8_e4m3fn
    assert tensorlift.torch._TYPES.get("F8_E8M0") == getattr(torch, "float8_e8m0fnu", None)
