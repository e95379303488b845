"""Checksums are standard CRC32C, and find damage."""

import io
import json

import crc32c
import pytest
import safetensors.torch
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support.files import assert_same, random_tensor, raw, write_file

import tensorlift
from tensorlift import IO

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
    assert stored == {name: f"{crc32c.crc32c(raw(t)):08x}" for name, t in tensors.items()}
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
