"""Checksums cover a header's entries and our records, and show which shards belong together."""

import hashlib
import io
import json
import shutil
from pathlib import Path

import pytest
import safetensors.torch
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support.damage import edit_header
from support.files import assert_same, split_file
from support.packed import weights

import tensorlift
from tensorlift import ChecksumError, SafetensorError

SEAL = "tensorlift.seal"
INDEX = "model.safetensors.index.json"
RELEASED = Path(__file__).parents[1] / "released" / "0d6580e"


def layers(*values):
    return {f"layer.{n}": torch.full((2, 3), float(value)) for n, value in enumerate(values)}


def save_shards(folder, tensors, checksums=True):
    tensorlift.save(tensors, folder, max_shard_bytes=24, checksums=checksums, durable=False)
    return sorted(folder.glob("*.safetensors"))


def as_the_manual_says(content):
    """A file's digest and its seal, by docs/saving.md and nothing else."""
    header = json.loads(split_file(content)[0])
    metadata = header.pop("__metadata__")
    seal = json.loads(metadata.pop(SEAL))
    tensors = [[name, header[name]["dtype"], header[name]["shape"]] for name in sorted(header)]
    keys = {key for key in metadata if key.startswith("tensorlift.")} | set(seal["ties"])
    records = [[key, metadata.get(key)] for key in sorted(keys)]
    text = json.dumps([tensors, records], ensure_ascii=False, separators=(",", ":"))
    return hashlib.sha256(text.encode()).hexdigest()[:16], seal


def test_the_manuals_example():
    tensors = {"w": torch.tensor(list(b"123456789"), dtype=torch.uint8)}
    tensorlift.save(tensors, file := io.BytesIO(), checksums=True)
    manual = (Path(__file__).parents[2] / "docs" / "saving.md").read_text(encoding="utf-8")
    assert f"\n{tensorlift.open(file.getvalue()).metadata[SEAL]}\n" in manual


@settings(max_examples=30)
@given(names=st.lists(st.text(min_size=1), min_size=2, max_size=4, unique=True), text=st.text())
def test_seal_is_as_the_manual_says(tmp_path_factory, names, text):
    tensors = {f"t{name}": weights(4096, seed=n) for n, name in enumerate(names)}
    tensors["u\x1f\x7f\u2028\n"] = tensors[f"t{names[0]}"]
    metadata = {"tensorlift.own": f"x{text}", "other": f"x{text}"}
    folder = tmp_path_factory.mktemp("seal")
    options = {"max_shard_bytes": 1, "checksums": True, "pack": True, "durable": False}
    tensorlift.save(tensors, folder, metadata=metadata, **options)
    found = [as_the_manual_says(it.read_bytes()) for it in sorted(folder.glob("*.safetensors"))]
    expected = {"version": 1, "digests": [it for it, _ in found], "ties": ["u\x1f\x7f\u2028\n"]}
    assert [seal for _, seal in found] == [expected] * len(names)


def test_no_flipped_bit_of_a_header_gives_another_state():
    tied = torch.arange(6, dtype=torch.int32).view(2, 3)
    state = {"lr": 0.001, "a": tied, "b": tied, "c": -tied}
    tensorlift.save_state(state, file := io.BytesIO())
    content = bytearray(file.getvalue())
    for at in range(8 + len(split_file(content)[0])):
        for bit in range(8):
            content[at] ^= 1 << bit
            with pytest.raises(SafetensorError):
                tensorlift.load(content, framework="numpy")
            content[at] ^= 1 << bit
    assert tensorlift.load_state(content)["lr"] == 0.001


@pytest.mark.parametrize(
    "edit",
    [
        lambda it: it["a"].update(dtype="I32"),
        lambda it: it["a"].update(shape=[3, 2]),
        lambda it: it.update(z=it.pop("a")),
        lambda it: it["__metadata__"].pop("b"),
        lambda it: it["__metadata__"].update(b="c"),
        lambda it: it["__metadata__"].pop("tensorlift.packed"),
        lambda it: it["__metadata__"].pop("tensorlift.crc32c"),
        lambda it: it["__metadata__"].update({"tensorlift.step": "7"}),
    ],
)
def test_changed_entry_or_record_stops_every_reader(tmp_path, cli, edit):
    tied, path = torch.ones(2, 3), tmp_path / "m.safetensors"
    tensorlift.save({"a": tied, "b": tied, "c": weights(4096)}, path, checksums=True, pack=True)
    edit_header(path, edit)
    kept = next(it for it in tensorlift.open(path) if it != "c")
    for read in (
        lambda: tensorlift.load(path, select={"c": slice(5)}),
        lambda: tensorlift.stream(path),
        lambda: tensorlift.load_into({"a": tied}, path),
        lambda: tensorlift.safe_open(path, "pt", backend="pread").get_tensor("c"),
        lambda: tensorlift.safe_open(path, "np").get_slice(kept)[:1],
        lambda: tensorlift.deserialize(path.read_bytes()),
    ):
        with pytest.raises(ChecksumError, match=r": its header does not match"):
            read()
    assert "c" in tensorlift.load(path, verify=False)
    assert "header does not match" in cli("verify", path, status=1).err
    assert "header does not match" in cli("inspect", path).err


def test_tools_may_edit_other_metadata_and_move_the_data(tmp_path):
    first, _ = save_shards(tmp_path, tensors := layers(1, 2))
    metadata = safetensors.safe_open(first, "pt").metadata() | {"format": "np", "note": "new"}
    safetensors.torch.save_file(safetensors.torch.load(first.read_bytes()), first, metadata)
    assert_same(tensorlift.load(tmp_path, verify=True), tensors)

    tensorlift.save(tensors, path := tmp_path / "one.safetensors", checksums=True)
    edit_header(path, lambda it: it["layer.0"].update(data_offsets=[24, 48]))
    edit_header(path, lambda it: it["layer.1"].update(data_offsets=[0, 24]))
    with pytest.raises(ChecksumError, match="the data of"):
        tensorlift.load(path)
    content = path.read_bytes()
    path.write_bytes(content[:-48] + content[-24:] + content[-48:-24])
    assert_same(tensorlift.load(path, verify=True), tensors)


@pytest.mark.parametrize("new", [layers(1), layers(1, 2, 3), layers(1, 5), {"x": torch.ones(1)}])
def test_checksums_that_a_tool_carried_over_are_named_with_the_way_out(tmp_path, cli, new):
    tensorlift.save(layers(1, 2), path := tmp_path / "m.safetensors", checksums=True)
    safetensors.torch.save_file(new, path, safetensors.safe_open(path, "pt").metadata())
    with pytest.raises(ChecksumError, match=r"kept the old checksums.*convert --no-checksums"):
        tensorlift.load(path)
    cli("convert", path, path, "--force", "--no-checksums")
    assert_same(tensorlift.load(path), new)


@pytest.mark.parametrize("odd", range(3))
@pytest.mark.parametrize("kind", ["sealed", "plain", "unsealed"])
def test_shard_of_another_save_is_named(tmp_path, cli, odd, kind):
    shards = save_shards(folder := tmp_path / "a", layers(1, 2, 3))
    stranger = save_shards(tmp_path / "b", layers(4, 5, 6), checksums=kind != "plain")[odd]
    if kind == "unsealed":  # As earlier releases wrote it.
        edit_header(stranger, lambda it: it["__metadata__"].pop(SEAL))
    shutil.copy(stranger, shards[odd])
    for location in (folder, shards):
        with pytest.raises(ChecksumError, match="not from the same save") as raised:
            tensorlift.load(location, select={"layer.0": 0})
        assert str(raised.value).startswith(str(shards[odd]))
    assert f"{shards[odd]}: by the checksums" in cli("verify", folder, status=1).err
    assert len(tensorlift.load(folder, verify=False)) == 3
    assert len(tensorlift.load(shards[odd])) == 1


def test_one_sealed_shard_among_older_ones_is_noticed(tmp_path):
    shards = save_shards(tmp_path / "a", layers(1, 2, 3), checksums=False)
    shutil.copy(save_shards(tmp_path / "b", layers(4, 5, 6))[1], shards[1])
    with pytest.raises(ChecksumError, match=r"00001-of.*same save as 'model-00002.*'model-00003"):
        tensorlift.load(tmp_path / "a")


def test_shard_that_is_equal_in_both_saves_belongs_to_both(tmp_path):
    shards = save_shards(tmp_path / "a", tensors := layers(1, 2, 3))
    shutil.copy(save_shards(tmp_path / "b", layers(1, 5, 6))[0], shards[0])
    assert_same(tensorlift.load(tmp_path / "a"), tensors)


def test_index_may_gain_a_file_but_not_lose_a_shard(tmp_path):
    shards = save_shards(tmp_path, layers(1, 2, 3))
    tensorlift.save({"x": torch.ones(1)}, extra := tmp_path / "x.safetensors", checksums=True)
    assert list(tensorlift.load([shards[2], extra, shards[0]])) == ["layer.2", "x", "layer.0"]
    index = json.loads((tmp_path / INDEX).read_text())
    index["weight_map"]["x"] = extra.name
    (tmp_path / INDEX).write_text(json.dumps(index))
    assert len(tensorlift.load(tmp_path / INDEX)) == 4
    del index["weight_map"]["layer.1"], index["weight_map"]["x"]
    (tmp_path / INDEX).write_text(json.dumps(index))
    with pytest.raises(ChecksumError, match=r"index\.json: it names 2 of the 3 shards"):
        tensorlift.load(tmp_path / INDEX)


def test_seal_of_a_later_version_is_not_passed_over(tmp_path):
    tensorlift.save(layers(1), path := tmp_path / "m.safetensors", checksums=True)
    edit_header(path, lambda it: it["__metadata__"].update({SEAL: '{"version":2}'}))
    with pytest.raises(ChecksumError, match="newer tensorlift"):
        tensorlift.load(path)


def test_commands_say_what_the_checksums_cover(tmp_path, cli):
    save_shards(tmp_path, layers(1, 2))
    shown = cli("inspect", tmp_path).out
    assert "2 files, of the data and the headers" in shown
    assert SEAL not in shown
    assert "of the data alone" in cli("inspect", RELEASED / "checksums").out
    for name in ("checksums", "packed-checksums", "state-checksums", "state.safetensors"):
        cli("verify", RELEASED / name)
