"""Saves hold the logical values, in safetensors' bytes."""

import io
import json
import os
import stat

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy
import safetensors.torch
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support.files import DTYPES, FP4, assert_same, random_tensor, raw, read_as_transformers
from support.systems import needs_posix
from support.versions import needs_fp4

import tensorlift
import tensorlift.torch
from tensorlift import IO


def saved(tensors, **options):
    file = io.BytesIO()
    tensorlift.save(tensors, file, **options)
    return file.getvalue()


def listing(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize("options", [{}, {"durable": False}, {"io": IO(pump=False)}], ids=str)
def test_one_file_has_the_references_bytes(tmp_path, tensors, place, options):
    path = tmp_path / "model.safetensors"
    tensorlift.save(place(tensors), path, metadata={"k": "v"}, **options)
    assert listing(tmp_path) == {path.name: safetensors.torch.save(tensors, {"k": "v"})}


@settings(max_examples=80)
@given(
    layouts=st.dictionaries(
        st.text(max_size=4),
        st.tuples(st.sampled_from(DTYPES), st.lists(st.integers(0, 4), min_size=1, max_size=3)),
        min_size=1,
        max_size=6,
    ),
    metadata=st.none() | st.dictionaries(st.text(max_size=4), st.text(max_size=9), max_size=1),
)
def test_any_names_and_dtypes_give_the_references_bytes(layouts, metadata, place):
    tensors = {name: random_tensor(shape, dtype) for name, (dtype, shape) in layouts.items()}
    assert saved(place(tensors), metadata=metadata) == safetensors.torch.save(tensors, metadata)


def test_gpu_tensors_go_through_the_ring_beside_cpu_and_numpy_ones(tmp_path, tensors, fake_gpu):
    on_gpu = {"head": fake_gpu.put(tensors["head"]), "step": fake_gpu.put(tensors["step"], 1)}
    mixed = tensors | on_gpu | {"embedding": tensors["embedding"].numpy()}
    tensorlift.save(mixed, tmp_path, max_shard_bytes=7_000_000)
    assert_same(read_as_transformers(tmp_path), tensors)
    assert fake_gpu.count("copied_bytes") == sum(tensor.nbytes for tensor in on_gpu.values())
    assert fake_gpu.count("unpinned_bytes") == 0


def test_save_waits_for_work_queued_on_the_callers_stream(fake_gpu):
    tensor = fake_gpu.put(torch.zeros(1000, dtype=torch.uint8))
    fake_gpu.use_new_stream()
    fake_gpu.driver.fake_fill_later(fake_gpu.stream, tensor.data_ptr(), 1000, 100)
    assert saved({"w": tensor}).endswith(b"\x5a" * 1000)


VIEWS = {
    "transposed": lambda t: t.T,
    "strided": lambda t: t[::2, 1::3],
    "rows of a buffer": lambda t: t[3:5],
    "column": lambda t: t[:, 2],
    "scalar": lambda t: t[1, 1],
    "broadcast": lambda t: t[:1].expand(3, 9, -1),
    "conjugated": lambda t: t.conj(),
    "negated": lambda t: t.conj().imag,
    "negated scalar": lambda t: t[0, 0].conj().imag,
    "parameter": lambda t: torch.nn.Parameter(t.T),
}


@pytest.mark.parametrize("view", VIEWS)
def test_torch_views_are_saved_by_value(view, place):
    base = torch.complex(torch.arange(48.0), torch.arange(48.0) + 100).reshape(6, 8)
    expected = VIEWS[view](base).resolve_conj().resolve_neg()
    content = saved({"v": VIEWS[view](place({"base": base})["base"])})
    assert_same(safetensors.torch.load(content), {"v": expected})


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_dtype_keeps_its_bits_when_transposed(dtype, place):
    base = random_tensor((64, 64), dtype)
    expected = np.frombuffer(raw(base), f"u{dtype.itemsize}").reshape(64, 64).T.tobytes()
    assert saved({"v": place({"base": base})["base"].T}).endswith(expected)


@pytest.mark.parametrize(
    "array",
    [
        np.asfortranarray(np.arange(6).reshape(2, 3)),
        np.arange(20.0)[::-3],
        np.broadcast_to(np.arange(3, dtype=np.int16), (3000, 1000, 3)),
        np.arange(6, dtype=">f4").reshape(2, 3),
        (np.arange(6) * 1j).astype(">c8")[::2],
        np.array(7, dtype=">i2"),
        np.float32(1.5),
        np.arange(6).astype(ml_dtypes.bfloat16).reshape(2, 3).T,
        np.frombuffer(bytes(range(17)), np.float32, offset=1),
    ],
    ids=lambda array: f"{array.dtype} {array.strides}",
)
def test_numpy_views_are_saved_by_value(array):
    loaded = tensorlift.load(saved({"v": array}), framework="numpy")["v"]
    assert (loaded.dtype.name, loaded.shape) == (array.dtype.name, array.shape)
    assert np.array_equal(loaded, array)


def test_large_view_takes_bounded_scratch(tmp_path, fake_gpu):
    base = random_tensor((3, 3000, 3000), torch.float32)
    view = fake_gpu.put(base).permute(0, 2, 1)
    fake_gpu.capacity = fake_gpu.count("live_bytes") + (80 << 20)
    tensorlift.save({"v": view}, tmp_path, checksums=True)
    assert_same(tensorlift.load(tmp_path, verify=True), {"v": base.permute(0, 2, 1)})


def tied_model():
    model = torch.nn.Sequential(torch.nn.Embedding(5, 4), torch.nn.Linear(4, 5))
    model[1].weight = model[0].weight
    return model


def test_ties_are_stored_once_as_save_model_stores_them(tmp_path):
    model = tied_model()
    safetensors.torch.save_model(model, tmp_path / "theirs.safetensors")
    assert (
        saved(model) == saved(model.state_dict()) == (tmp_path / "theirs.safetensors").read_bytes()
    )
    tensorlift.save(model, tmp_path / "sharded", max_shard_bytes=1)
    assert tensorlift.open(tmp_path / "sharded").metadata == {
        "1.weight": "0.weight",
        "format": "pt",
    }


def test_state_dict_of_a_tied_language_model_keeps_its_embedding(tmp_path):
    transformers = pytest.importorskip("transformers")

    config = transformers.GPT2Config(vocab_size=8, n_embd=8, n_layer=1, n_head=1)
    model = transformers.GPT2LMHeadModel(config)
    tensorlift.save(model.state_dict(), tmp_path)
    base = transformers.GPT2Model.from_pretrained(tmp_path, config=config)
    assert_same(base.state_dict(), model.transformer.state_dict())


def test_other_views_of_one_buffer_are_each_stored():
    buffer = torch.arange(16.0).reshape(4, 4)
    views = {"all": buffer, "t": buffer.T, "top": buffer[:2], "bits": buffer.view(torch.int32)}
    assert_same(tensorlift.load(saved(views)), views)
    twice = {"a": buffer, "b": buffer}
    assert_same(tensorlift.load(saved(twice, metadata={"b": "in use"})), twice)


def test_same_input_gives_the_same_files_and_arguments_stay(tmp_path, tensors):
    metadata = {f"key{n}": str(n) for n in range(8)}
    given = dict(tensors, twin=tensors["head"])
    before = (dict(given), dict(metadata))
    options = {"max_shard_bytes": 100_000, "checksums": True}
    tensorlift.save(given, tmp_path / "a", metadata=metadata, **options)
    backwards = dict(reversed(given.items())), dict(reversed(metadata.items()))
    for _ in range(2):
        tensorlift.save(backwards[0], tmp_path / "b", metadata=backwards[1], **options)
        assert listing(tmp_path / "a") == listing(tmp_path / "b")
    assert metadata == before[1]
    assert all(given[name] is tensor for name, tensor in before[0].items())


def test_folder_has_the_usual_names(tmp_path):
    tensors = {f"layer.{n}": torch.ones(100) for n in (1, 2, 10)}
    tensorlift.save(
        tensors, tmp_path / "new/folder", max_shard_bytes=800, stem="unet", variant="fp16"
    )
    first, second = (f"unet.fp16-0000{n}-of-00002.safetensors" for n in (1, 2))
    files = listing(tmp_path / "new/folder")
    assert json.loads(files.pop("unet.safetensors.index.fp16.json")) == {
        "metadata": {"total_size": 1200},
        "weight_map": {"layer.1": first, "layer.2": first, "layer.10": second},
    }
    assert sorted(files) == [first, second]
    assert_same(tensorlift.load(tmp_path / "new/folder", variant="fp16"), tensors)


@pytest.mark.parametrize("metadata", [None, {}])
def test_nothing_saves_and_loads(metadata):
    content = saved({}, metadata=metadata)
    assert safetensors.numpy.load(content) == {}
    assert tensorlift.open(content).metadata == metadata


class Sip(io.RawIOBase):
    """Cannot seek, and takes a little at a time."""

    def __init__(self):
        self.parts = []

    def write(self, content):
        self.parts.append(content[:3_000_000])
        return len(self.parts[-1])


@pytest.mark.parametrize("wait", [True, False])
def test_file_object_that_cannot_seek_gets_the_same_bytes(tmp_path, tensors, place, wait):
    tensors = place(tensors | {"large": random_tensor((5_000_000,))})
    tensors["view"] = tensors["head"].T
    tensorlift.save(tensors, tmp_path / "model.safetensors", checksums=True)
    future = tensorlift.save(tensors, sip := Sip(), checksums=True, wait=wait)
    assert future is None if wait else future.result() is None
    identical = b"".join(sip.parts) == (tmp_path / "model.safetensors").read_bytes()
    assert identical


@needs_posix
def test_saving_over_the_file_that_the_tensors_are_mapped_from(model_file, tensors):
    mapped = tensorlift.torch.load_file(model_file)
    tensorlift.save(mapped | {"first": torch.ones(9, dtype=torch.int64)}, model_file)
    assert_same(mapped, tensors)
    assert_same(tensorlift.load(model_file, select=list(tensors)), tensors)


def modes(folder):
    return {stat.S_IMODE(path.stat().st_mode) for path in folder.iterdir()}


@needs_posix
def test_files_obey_the_umask_and_keep_an_existing_mode(tmp_path):
    tensors = {"a": torch.ones(2), "b": torch.ones(2)}
    previous = os.umask(0o027)
    try:
        tensorlift.save(tensors, tmp_path)
        assert modes(tmp_path) == {0o640}
        (tmp_path / "model.safetensors").chmod(0o604)
        for limit in (100, 1, 1, 100):
            tensorlift.save(tensors, tmp_path, max_shard_bytes=limit)
            assert modes(tmp_path) == {0o604}
    finally:
        os.umask(previous)


def test_symlink_is_replaced_and_a_special_file_is_not(tmp_path):
    (tmp_path / "blob").write_bytes(b"shared")
    (link := tmp_path / "link.safetensors").symlink_to("blob")
    tensorlift.save({"w": torch.ones(1)}, link)
    assert not link.is_symlink()
    assert (tmp_path / "blob").read_bytes() == b"shared"

    os.mkfifo(pipe := tmp_path / "model.safetensors")
    for location in (pipe, tmp_path):
        with pytest.raises(FileExistsError, match="special file"):
            tensorlift.save({"a": torch.ones(1), "b": torch.ones(1)}, location, max_shard_bytes=1)
    assert pipe.is_fifo()
    assert len(os.listdir(tmp_path)) == 3


def freed():
    tensor = torch.ones(4)
    tensor.untyped_storage().resize_(0)
    return tensor


@pytest.mark.parametrize(
    ("make", "error", "cause"),
    [
        (lambda: [1.0], TypeError, "it is a list"),
        (lambda: torch.ones(2, dtype=torch.complex128), ValueError, "no dtype for"),
        (lambda: np.array(["text"]), ValueError, "no dtype for"),
        (lambda: torch.ones(2).to_sparse(), ValueError, "sparse"),
        (lambda: torch.ones(2, device="meta"), ValueError, "meta"),
        (lambda: np.ma.array([1, 2], mask=[0, 1]), ValueError, "mask"),
        pytest.param(
            lambda: torch.empty((), dtype=FP4), ValueError, "one dimension", marks=needs_fp4
        ),
        (freed, ValueError, "freed"),
    ],
)
def test_value_that_cannot_be_saved_is_named_and_nothing_is_made(tmp_path, make, error, cause):
    with pytest.raises(error, match=f"out: cannot save tensor 'bad'.*{cause}"):
        tensorlift.save({"good": torch.ones(1), "bad": make()}, tmp_path / "out")
    assert not os.listdir(tmp_path)


@pytest.mark.parametrize(
    ("options", "error", "cause"),
    [
        ({"tensors": {"__metadata__": torch.ones(1)}}, ValueError, "cannot be named"),
        ({"tensors": {1: torch.ones(1)}}, TypeError, "name must be a str"),
        ({"tensors": {"\ud800": torch.ones(1)}}, ValueError, "not Unicode"),
        ({"tensors": torch.ones(1)}, TypeError, "mapping"),
        ({"metadata": {"step": 3}}, TypeError, "'step' must be a str"),
        ({"metadata": {"k": "x" * 10**8}}, tensorlift.FormatError, "header too large"),
        ({"max_shard_bytes": "5GB"}, ValueError, "max_shard_bytes"),
        ({"stem": "../up"}, ValueError, "stem"),
        ({"variant": "a/b"}, ValueError, "variant"),
        ({"location": "ftp://127.0.0.1/model"}, ValueError, "not a known scheme"),
        ({"location": "absent/model.safetensors"}, FileNotFoundError, "absent/model"),
        ({"location": __file__}, NotADirectoryError, "ends in .safetensors"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_arguments_change_nothing(tmp_path, monkeypatch, options, error, cause):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(error, match=cause):
        tensorlift.save(**{"tensors": {"w": torch.ones(1)}, "location": "out", **options})
    assert not os.listdir(tmp_path)


def test_progress_counts_every_byte(tmp_path, tensors, capsys):
    for location in (tmp_path, io.BytesIO()):
        tensorlift.save(tensors, location, progress=True, checksums=True)
        assert "100%" in capsys.readouterr().err


def test_subclasses_of_str_are_text():
    content = saved({np.str_("w"): torch.ones(1)}, metadata={np.str_("torch"): torch.__version__})
    assert content == safetensors.torch.save({"w": torch.ones(1)}, {"torch": torch.__version__})


def test_ties_inside_a_transformers_submodule_keep_its_name():
    inner = tied_model()
    inner._tied_weights_keys = ["0.weight"]
    assert tensorlift.open(saved(torch.nn.Sequential(inner))).metadata == {
        "0.0.weight": "0.1.weight"
    }
