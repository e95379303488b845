"""What a packed save writes, and what becomes of a packed file that is damaged."""

import hashlib
import io
import json

import numpy as np
import pytest
import safetensors.torch
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support.damage import edit_header
from support.files import assert_same, random_tensor, raw
from support.packed import FRAME, KEY, PACKED_NAMES, StoredFile, weights

import tensorlift
import tensorlift.torch
from tensorlift import FormatError


def saved(tensors, **options):
    tensorlift.save(tensors, file := io.BytesIO(), **options)
    return file.getvalue()


def test_a_reader_written_from_the_manual_gets_every_bit(packed_file, model):
    stored = StoredFile(packed_file)
    assert stored.record["tensors"].keys() == PACKED_NAMES
    for name in PACKED_NAMES:
        assert stored.decode(name) == raw(model[name])


def test_safetensors_sees_flat_bytes_and_the_plain_tensors(packed_file, model):
    for name, tensor in safetensors.torch.load_file(packed_file).items():
        if name in PACKED_NAMES:
            assert (tensor.dtype, tensor.ndim) == (torch.uint8, 1)
        else:
            assert_same({name: tensor}, {name: model[name]})


def test_the_bytes_of_version_1_never_change():
    number = np.arange(300_001, dtype=np.uint64)
    bits = (number * number * 2654435761 >> 7).astype(np.uint32) & 0x83FF_FFFF | 0x3C00_0000
    bits[::53] = number[::53] * 40503 << 9
    tensors = {"f32": torch.from_numpy(bits.view(np.float32))}
    tensors["bf16"] = torch.from_numpy((bits >> 16).astype(np.uint16)).view(torch.bfloat16)
    content = saved(tensors, pack=True, checksums=False)
    assert len(content) < 0.9 * 6 * len(bits)
    assert (
        hashlib.sha256(content).hexdigest()
        == "33c7ba9e34ec493b1e1e3d4a6846178577cc846d66aa96df4399e364a109434e"
    )


def test_every_bf16_bit_pattern_survives(device):
    tensor = weights(2 * FRAME).view(torch.int16)
    tensor[::8] = torch.arange(-(1 << 15), 1 << 15)
    tensors = {"w": tensor.view(torch.bfloat16)}
    content = saved(tensors, pack=True)
    assert len(content) < 0.8 * tensor.nbytes
    assert_same(tensorlift.load(content, device=device), tensors)


@settings(max_examples=30)
@given(
    near=st.sampled_from([0, 4096, 7 * 1024, FRAME, FRAME + 1024]),
    more=st.integers(0, 70),
    dtype=st.sampled_from([torch.bfloat16, torch.float32]),
    fill=st.sampled_from([None, 0.0, -0.0, float("nan"), float("inf"), 1e-39]),
)
def test_any_length_is_exact_and_never_larger(device, near, more, dtype, fill):
    tensors = {"w": weights(max(1, near + more - 35), dtype=dtype, seed=more)}
    if fill is not None:
        tensors["w"][more:] = fill
    content, plain = saved(tensors, pack=True, checksums=False), saved(tensors)
    assert len(content) < len(plain) if near >= FRAME else len(content) <= len(plain)
    assert_same(tensorlift.load(content, device=device), tensors)


def test_a_frame_of_escapes_among_others(device):
    tensors = {"w": weights(8, FRAME)}
    tensors["w"][3] = random_tensor((FRAME,), torch.bfloat16)
    content = saved(tensors, pack=True)
    assert len(content) < 0.8 * tensors["w"].nbytes
    assert_same(tensorlift.load(content, device=device), tensors)


def test_what_does_not_shrink_gives_the_plain_file(model):
    tensors = {name: it for name, it in model.items() if name not in PACKED_NAMES}
    assert saved(tensors, pack=True, checksums=False) == saved(tensors)


def test_a_flipped_bit_is_found_by_default(tmp_path, model, cli):
    tensorlift.save(model, plain := tmp_path / "plain.safetensors")
    tensorlift.save(model, by_save := tmp_path / "saved.safetensors", pack=True)
    cli("convert", "--pack", plain, by_convert := tmp_path / "converted.safetensors")
    for path in (by_save, by_convert):
        stored = StoredFile(path)
        stored.bytes_of("embedding")[5000] ^= 1
        with pytest.raises(tensorlift.ChecksumError, match="'embedding'"):
            tensorlift.load(stored.write(path))


def test_normal_weights_take_71_percent():
    tensor = (0.02 * torch.randn(1000, 1000)).bfloat16()
    assert len(saved({"w": tensor}, pack=True)) <= 0.71 * tensor.nbytes


def test_equal_values_give_equal_bytes_from_anywhere(place, tmp_path, model, monkeypatch):
    expected = saved(model, pack=True, checksums=True)
    monkeypatch.setattr("tensorlift._encodings.packed.supply._WINDOW_BYTES", 4 * FRAME)
    monkeypatch.setattr("tensorlift._frameworks.torch.saving.WINDOW_BYTES", 700_000)
    tensors = place(model)
    tensors["embedding"] = place({"w": model["embedding"].T.contiguous()})["w"].T
    for options in ({}, {"io": tensorlift.IO(threads=5)}, {"wait": False}):
        path = tmp_path / "w.safetensors"
        if future := tensorlift.save(tensors, path, pack=True, checksums=True, **options):
            future.result()
        assert path.read_bytes() == expected


def test_values_that_change_during_the_save_leave_the_old_file(packed_file):
    before, tensor = packed_file.read_bytes(), weights(FRAME)
    with pytest.raises(tensorlift.TransferError, match="'w': its values changed"):
        tensorlift.save({"w": tensor}, packed_file, pack=True, progress=lambda *_: tensor.zero_())
    assert packed_file.read_bytes() == before


def test_the_key_is_neither_shown_nor_carried_over(packed_file, model):
    with safetensors.safe_open(packed_file, "pt") as file:
        metadata = file.metadata()
    assert KEY in metadata
    assert KEY not in tensorlift.open(packed_file).metadata
    assert KEY.encode() not in saved(model, metadata=metadata)
    assert KEY.encode() not in tensorlift.torch.save(model, metadata)


def move_bytes(frames, nbytes):
    frames[0] -= nbytes
    frames[1] += nbytes


@pytest.mark.parametrize(
    ("edit", "words"),
    [
        (lambda it, _: it.update(version=2, tensors=5), "Upgrade tensorlift"),
        (lambda it, _: it.update(version=0), "no version 0"),
        (lambda it, _: it.update(more=1), "unknown field"),
        (lambda it, w: it["tensors"].update(absent=w), "'absent'"),
        (lambda it, w: it["tensors"].update(half=w), "'half'"),
        (lambda _, w: w.update(dtype="F16"), "'F16'"),
        (lambda _, w: w.update(dtype="F32"), "impossible size"),
        (lambda _, w: w.update(shape=[1 << 62, 1 << 62]), "do not match"),
        (lambda _, w: w.update(shape=[5 * FRAME]), "impossible size"),
        (lambda _, w: w.update(shape=[0], frames=[]), "not valid"),
        (lambda _, w: w["frames"].pop(), "do not match"),
        (lambda _, w: move_bytes(w["frames"], 8), "impossible size"),
        (lambda _, w: move_bytes(w["frames"], 160_000), "impossible size"),
        (lambda _, w: move_bytes(w["frames"], 1 << 20), "not valid"),
    ],
)
def test_a_wrong_record_is_refused_on_opening(packed_file, edit, words):
    stored = StoredFile(packed_file)
    edit(stored.record, stored.record["tensors"]["embedding"])
    with pytest.raises(FormatError, match=f"packed.safetensors.*{words}"):
        tensorlift.open(stored.write(packed_file))


@pytest.mark.parametrize("text", ["", "[]", "{}", '{"version":1,"x":' + "[" * 100_000], ids=len)
def test_a_record_that_is_none_is_refused(packed_file, text):
    stored = StoredFile(packed_file)
    stored.record = text
    with pytest.raises(FormatError, match="is not valid"):
        tensorlift.open(stored.write(packed_file))


@pytest.mark.parametrize("dtype", [None, torch.float64])
@pytest.mark.parametrize(
    ("at", "word"),
    [(8, 0xFFFF_FFFF), (8, 0), (8 + 4 * 100, 1 << 31), (8 + 4 * 255, 1 << 20), (1040, 0)],
)
def test_damaged_counts_are_an_error(packed_file, device, dtype, at, word):
    stored = StoredFile(packed_file)
    frame = stored.bytes_of("exact")[stored.record["tensors"]["exact"]["frames"][0] :]
    for plane in range(3 if at == 1040 else 1):
        frame[at + 128 * plane :][:4].view("<u4")[0] = word
    with pytest.raises(FormatError, match=r"packed.safetensors: the packed data of 'exact'"):
        tensorlift.load(stored.write(packed_file), device=device, dtype=dtype)
    assert tensorlift.load(packed_file, device=device, select={"exact": 0})["exact"].numel()


@pytest.mark.native
def test_frames_of_random_bytes_are_an_error_and_touch_nothing_else(packed_file, place, model):
    stored = StoredFile(packed_file)
    for name in sorted(PACKED_NAMES):
        stored.bytes_of(name)[:] = random_tensor(stored.bytes_of(name).shape, torch.uint8).numpy()
        around = place({"w": torch.ones(3, *model[name].shape, dtype=model[name].dtype)})["w"]
        with pytest.raises(FormatError, match=name) as raised:
            tensorlift.load_into({name: around[1]}, stored.write(packed_file), select=[name])
        assert raised.value.unreliable == [name]
        assert (around[::2] == 1).all()


def test_checksums_cover_the_stored_bytes(packed_file, device, model, cli, tmp_path):
    assert_same(tensorlift.load(packed_file, device=device, verify=True), model)
    stored = StoredFile(packed_file)
    sums = json.loads(stored.header["__metadata__"]["tensorlift.crc32c"])
    assert int(sums["norm"], 16) == tensorlift._pump.crc32c(stored.bytes_of("norm").data)
    stored.bytes_of("embedding")[1040 + 500] ^= 1  # A mantissa, which no count depends on.
    stored.write(packed_file)
    for options in ({}, {"select": {"embedding": -1}}, {"dtype": torch.float32}):
        with pytest.raises(tensorlift.ChecksumError, match="'embedding'"):
            tensorlift.load(packed_file, device=device, verify=True, **options)
    done = cli("verify", packed_file, status=1)
    assert "'embedding' does not match" in done.out + done.err
    assert (
        "'embedding' does not"
        in cli("convert", "--unpack", packed_file, tmp_path / "a", status=2).err
    )


@pytest.mark.parametrize("name", sorted(PACKED_NAMES))
def test_commands_recognise_a_packed_file_that_lost_its_record(tmp_path, model, cli, name):
    tensorlift.save({name: model[name]}, path := tmp_path / "m.safetensors", pack=True)
    assert not cli("inspect", path).err
    edit_header(path, lambda it: it.update(__metadata__={"format": "pt"}))
    for done in (cli("verify", path, status=1), cli("inspect", path)):
        assert "probably a packed file" in done.err
        assert repr(name) in done.err


def test_ordinary_flat_bytes_are_not_taken_for_packed(tmp_path, cli):
    start = torch.zeros(5056, dtype=torch.uint8)
    start[:8] = torch.arange(8)
    flat = {"zeros": start * 0, "noise": random_tensor((1 << 16,), torch.uint8), "start": start}
    tensorlift.save(flat | {"random state": torch.get_rng_state()}, tmp_path)
    cli("verify", tmp_path)


def test_broken_frame_is_a_checksum_error_too(packed_file):
    stored = StoredFile(packed_file)
    stored.bytes_of("norm")[8] ^= 1
    with pytest.raises(tensorlift.ChecksumError, match="'norm'"):
        tensorlift.load(stored.write(packed_file))
