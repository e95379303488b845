"""Checksums are standard CRC32C, and find damage."""

import io
import json

import pytest
import safetensors.torch
import torch
from fastcrc.crc32 import iscsi as crc32c
from hypothesis import given, settings
from hypothesis import strategies as st
from support.damage import flip_bit
from support.files import assert_same, random_tensor, raw, write_file
from support.packed import weights

import tensorlift
import tensorlift.numpy
import tensorlift.torch
from tensorlift import IO, ChecksumError, Part
from tensorlift._load.verify import Verifier

KEY = "tensorlift.crc32c"
ROUTES = [IO(), IO(cache="bypass"), IO(pump=False), IO(chunk_bytes=1 << 16)]


def test_stored_format_is_fixed():
    tensors = {"b": torch.tensor(list(b"123456789"), dtype=torch.uint8), "é": torch.ones(0)}
    tensorlift.save(tensors, file := io.BytesIO(), checksums=True)
    assert tensorlift.open(file.getvalue()).metadata[KEY] == '{"b":"e3069283","é":"00000000"}'
    assert_same(safetensors.torch.load(file.getvalue()), tensors)


@settings(max_examples=25)
@given(
    sizes=st.lists(
        st.integers(0, 40) | st.integers(6000, 6200) | st.integers(0, 5 << 20), max_size=4
    ),
    io=st.sampled_from(ROUTES),
)
def test_any_size_agrees_with_another_implementation(tmp_path, device, place, sizes, io):
    tensors = {f"t{n}": random_tensor((size,), torch.uint8, n) for n, size in enumerate(sizes)}
    tensorlift.save(place(tensors), tmp_path, checksums=True, durable=False, io=io)
    stored = json.loads(tensorlift.open(tmp_path).metadata[KEY])
    assert stored == {name: f"{crc32c(raw(t)):08x}" for name, t in tensors.items()}
    assert_same(tensorlift.load(tmp_path, device=device, verify=True, io=io), tensors)


@pytest.mark.parametrize("io", ROUTES, ids=repr)
def test_one_flipped_bit_names_its_tensor(tmp_path, tensors, device, io):
    tensorlift.save(tensors, tmp_path, checksums=True, max_shard_bytes=7_000_000, durable=False)
    with open(shard := tensorlift.open(tmp_path)["head"].file, "r+b") as file:
        file.seek(3_000_000)
        byte = file.read(1)[0]
        file.seek(3_000_000)
        file.write(bytes([byte ^ 4]))
    with pytest.raises(tensorlift.ChecksumError, match=f"{shard}: the data of 'head' does not"):
        tensorlift.load(tmp_path, device=device, verify=True, io=io)
    others = {name: tensor for name, tensor in tensors.items() if name != "head"}
    assert_same(
        tensorlift.load(tmp_path, device=device, select=list(others), verify=True, io=io), others
    )


@pytest.mark.native
def test_verifying_reads_each_byte_once(tmp_path, tensors, fake_gpu):
    tensorlift.save(tensors, tmp_path, checksums=True)
    with tensorlift.open(tmp_path) as checkpoint:
        checkpoint.load(device="cuda", verify=True)
    assert checkpoint.report.route == "gpu"
    assert fake_gpu.count("copied_bytes") == checkpoint.report.bytes_read


@pytest.mark.parametrize(
    ("stored", "cause"),
    [(None, "no checksums"), ("[", "damaged"), ("{}", "for 'w'"), ('{"w":5}', "for 'w'")],
)
def test_absent_checksum_is_an_error(tmp_path, stored, cause):
    path = write_file(tmp_path / "m", {"w": torch.ones(1)}, metadata=stored and {KEY: stored})
    with pytest.raises(tensorlift.ChecksumError, match=cause):
        tensorlift.load(path, verify=True)


def test_stale_checksums_are_never_carried_forward(tmp_path):
    tensorlift.save({"w": torch.ones(3)}, tmp_path, checksums=True)
    metadata = tensorlift.open(tmp_path).metadata
    tensorlift.save({"w": torch.zeros(3)}, tmp_path, metadata=metadata)
    assert tensorlift.open(tmp_path).metadata == {"format": "pt"}
    tensorlift.save({"w": torch.zeros(3)}, tmp_path, metadata=metadata, checksums=True)
    assert_same(tensorlift.load(tmp_path, verify=True), {"w": torch.zeros(3)})


LAYERS = {f"layer.{n}": weights(64, 4096 if n % 2 else 64, seed=n) for n in range(8)}


def opened(path, device):
    return tensorlift.safe_open(path, "pt", device, backend="pread")


def in_a_loop(path, name, device):
    with opened(path, device) as file:
        for other in file.offset_keys():
            file.get_tensor(other)


WHOLE_READS = {
    "load": lambda path, name, device: tensorlift.load(path, device=device),
    "cast": lambda path, name, device: tensorlift.load(path, device=device, dtype="float32"),
    "cast in place": lambda path, name, device: tensorlift.load(path, device=device, dtype="F16"),
    "only part": lambda path, name, device: tensorlift.load(path, select={name: Part(1, 0, 1)}),
    "new axis": lambda path, name, device: tensorlift.load(path, select={name: (None, ...)}),
    "stream": lambda path, name, device: list(tensorlift.stream(path, device=device)),
    "load_into": lambda path, name, device: tensorlift.load_into(
        {name: torch.empty(LAYERS[name].shape[::-1]).T}, path, select=[name]
    ),
    "get_tensor": lambda path, name, device: opened(path, device).get_tensor(name),
    "get_slice": lambda path, name, device: opened(path, device).get_slice(name)[:],
    "get_tensors": lambda path, name, device: opened(path, device).get_tensors(),
    "loop": in_a_loop,
    "numpy": lambda path, name, device: tensorlift.numpy.load_file(path),
    "bytes": lambda path, name, device: tensorlift.torch.load(path.read_bytes()),
    "deserialize": lambda path, name, device: tensorlift.deserialize(path.read_bytes()),
}


@pytest.mark.parametrize("pack", [False, True])
@pytest.mark.parametrize("name", ["layer.6", "layer.7"])
def test_every_whole_read_is_checked_by_default(tmp_path, device, pack, name, monkeypatch):
    monkeypatch.setattr(Verifier, "_read", None)  # No byte may be read twice.
    path = tmp_path / "m.safetensors"
    tensorlift.save(LAYERS, path, checksums=True, pack=pack, durable=False)
    for read in WHOLE_READS.values():
        read(path, name, device)
    flip_bit(path, name)
    for read in WHOLE_READS.values():
        with pytest.raises(ChecksumError, match=f"the data of '{name}' does not match"):
            read(path, name, device)

    rows = {name: LAYERS[name][32:]}
    for part in (
        lambda: tensorlift.load(path, device=device, select={name: Part(0, 1, 2)}),
        lambda: {name: opened(path, device).get_slice(name)[32:]},
    ):
        if pack:  # Its one frame is read whole.
            with pytest.raises(ChecksumError):
                part()
        else:
            assert_same(part(), rows)
    assert tensorlift.load(path, device="meta")[name].is_meta
    assert raw(tensorlift.load(path, verify=False)[name]) != raw(LAYERS[name])


def test_prefetch_is_checked_and_a_lazy_mapping_is_not(tmp_path, cuda):
    tensorlift.save(LAYERS, path := tmp_path / "m.safetensors", checksums=True)
    flip_bit(path, "layer.7")
    with pytest.raises(ChecksumError, match=r"'layer\.7'"):
        dict(tensorlift.safe_open(path, "pt", cuda).prefetch())
    assert tensorlift.torch.load_file(path).keys() == LAYERS.keys()


def test_load_model_is_checked_although_it_maps_the_file(tmp_path):
    model = torch.nn.Linear(3, 3)
    tensorlift.save(model, path := tmp_path / "m.safetensors", checksums=True)
    assert tensorlift.torch.load_model(model, path) == (set(), [])
    flip_bit(path, "bias")
    with pytest.raises(ChecksumError, match="'bias'"):
        tensorlift.torch.load_model(model, path)


def test_cast_of_a_large_packed_tensor_is_checked_in_one_pass(tmp_path, monkeypatch):
    """Its spans end inside frames, which are therefore read for two of them."""
    monkeypatch.setattr(Verifier, "_read", None)
    monkeypatch.setattr("tensorlift._encodings.spans.SPAN_BYTES", 700_000)
    tensors = {"w": weights(1100, 1021)}
    tensorlift.save(tensors, tmp_path, checksums=True, pack=True)
    with tensorlift.open(tmp_path) as checkpoint:
        assert_same(checkpoint.load(dtype="float32"), {"w": tensors["w"].float()})
        assert checkpoint.report.bytes_read > checkpoint["w"].stored_nbytes


def test_a_bucket_gets_the_same_files_and_its_loads_are_checked(tmp_path, s3):
    for location in (s3.url, tmp_path):
        tensorlift.save(LAYERS, location, checksums=True, max_shard_bytes=1 << 20)
    local, remote = (list(tensorlift.open(it).files.values()) for it in (tmp_path, s3.url))
    assert local == remote
    assert len(local) > 1
    flip_bit(tensorlift.open(tmp_path)["layer.7"].file, "layer.7")
    s3.upload(tmp_path)
    with pytest.raises(ChecksumError, match=r"'layer\.7'"):
        tensorlift.load(s3.url)


def test_tensor_that_changes_between_the_two_passes_fails_the_save(s3):
    tensorlift.save({"w": torch.zeros(1)}, s3.url, checksums=True)
    tensors = {"w": torch.zeros(5 << 20)}

    def change(done, total):
        tensors["w"][-1] += done > 0

    for location in (s3.url, io.BytesIO()):
        with pytest.raises(tensorlift.TransferError, match="'w' changed during the save"):
            tensorlift.save(tensors, location, checksums=True, progress=change)
    assert_same(tensorlift.load(s3.url), {"w": torch.zeros(1)})


def test_every_way_to_save_gives_the_same_bytes(tmp_path):
    tensorlift.save(LAYERS, expected := io.BytesIO(), checksums=True, metadata={"a": "", "b": ""})
    backwards, path = dict(reversed(LAYERS.items())), tmp_path / "m.safetensors"
    options = {"checksums": True, "metadata": {"b": "", "a": ""}, "durable": False}

    def write():
        declared = {name: (it.dtype, it.shape) for name, it in backwards.items()}
        with tensorlift.Writer(path, declared, **options) as writer:
            for name, tensor in backwards.items():
                writer.write(name, tensor.T.contiguous().T)

    for save in (
        lambda: tensorlift.save(backwards, path, **options),
        lambda: tensorlift.save(backwards, path, wait=False, **options).result(),
        write,
    ):
        save()
        assert path.read_bytes() == expected.getvalue()
        path.unlink()


def test_only_a_training_state_has_checksums_by_default(tmp_path):
    def has_them(save, **options):
        save({"w": torch.ones(1)}, file := io.BytesIO(), **options)
        return KEY in (tensorlift.open(file.getvalue()).metadata or {})

    assert has_them(tensorlift.save_state)
    assert not has_them(tensorlift.save_state, checksums=False)
    assert not has_them(tensorlift.save)
