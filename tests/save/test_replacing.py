"""A save destroys nothing but what it replaces, and leaves nothing that does not load."""

import io
import json
import os

import pytest
import safetensors.torch
import torch
from support.damage import edit_header
from support.files import assert_same, write_file

import tensorlift
import tensorlift.torch

WEIGHTS = {"a": torch.ones(4), "b": torch.zeros(4)}
STATE = {"model": WEIGHTS, "step": 3}
INDEX = "model.safetensors.index.json"
SIZES = pytest.mark.parametrize("size", [16, 1000], ids=["shards", "one file"])


def contents(folder):
    return {it.name: it.read_bytes() for it in folder.iterdir()}


def refused(kind):
    return pytest.raises(FileExistsError, match=f"It holds {kind}.*(stem=|another name)")


@SIZES
@pytest.mark.parametrize("new_size", [16, 1000])
def test_state_does_not_replace_weights(tmp_path, size, new_size):
    tensorlift.save(WEIGHTS, tmp_path, max_shard_bytes=size)
    before = contents(tmp_path)
    for location in (tmp_path, tmp_path / "model.safetensors"):
        for wait in (True, False):
            with refused("plain weights"):
                tensorlift.save_state(STATE, location, wait=wait, max_shard_bytes=new_size)
    assert contents(tmp_path) == before
    tensorlift.save_state(STATE, tmp_path, stem="state", max_shard_bytes=new_size)
    assert_same(tensorlift.load(tmp_path, stem="model"), WEIGHTS)
    assert tensorlift.load_state(tmp_path, stem="state")["step"] == 3


@SIZES
def test_weights_do_not_replace_a_state(tmp_path, size):
    for _ in range(2):
        tensorlift.save_state(STATE, tmp_path, max_shard_bytes=size)
    before = contents(tmp_path)
    for save in (
        lambda: tensorlift.save(WEIGHTS, tmp_path, max_shard_bytes=16),
        lambda: tensorlift.save(WEIGHTS, tmp_path, wait=False),
        lambda: tensorlift.Writer(tmp_path, {"a": ("F32", [4])}),
        lambda: tensorlift.torch.save_file(WEIGHTS, tmp_path / "model.safetensors"),
    ):
        with refused("a training state"):
            save()
    assert contents(tmp_path) == before


@SIZES
def test_bucket(s3, size):
    writer = tensorlift.Writer(s3.url, {}, max_shard_bytes=size)
    tensorlift.save_state(STATE, s3.url, max_shard_bytes=size)
    for save in (writer.close, lambda: tensorlift.save(WEIGHTS, s3.url, wait=False)):
        with refused("a training state"):
            save()
    assert tensorlift.load_state(s3.url)["step"] == 3
    tensorlift.save(WEIGHTS, file := f"{s3.url}/one.sft")
    with refused("plain weights"):
        tensorlift.save_state(STATE, file)
    assert_same(tensorlift.load([file]), WEIGHTS)


def test_save_that_is_still_in_the_background_counts(tmp_path):
    large = {"w": torch.ones(4 << 20)}
    saving = tensorlift.save(large, tmp_path / "new", wait=False)
    with refused("plain weights"):
        tensorlift.save_state(STATE, tmp_path / "new")
    saving.result()
    assert_same(tensorlift.load(tmp_path / "new"), large)


@pytest.mark.parametrize(
    "damage",
    [
        lambda folder, shard: os.truncate(shard, shard.stat().st_size - 1),
        lambda folder, shard: shard.unlink(),
        lambda folder, shard: shard.write_bytes(b""),
        lambda folder, shard: (folder / INDEX).write_text("{"),
        lambda folder, shard: shard.write_bytes(shard.read_bytes().replace(b".state", b".statd")),
    ],
)
def test_damaged_state_is_replaced_only_by_a_state(tmp_path, damage):
    tensorlift.save_state(STATE, tmp_path, max_shard_bytes=16)
    damage(tmp_path, tmp_path / "model-00001-of-00002.safetensors")
    with refused("a training state"):
        tensorlift.save(WEIGHTS, tmp_path, max_shard_bytes=16)
    tensorlift.save_state(STATE, tmp_path, max_shard_bytes=16)
    assert tensorlift.load_state(tmp_path)["step"] == 3


@pytest.mark.parametrize(
    "content", [b"", bytes(64), b"version https://git-lfs", b"\x09" + bytes(7) + b"{"]
)
def test_file_that_holds_no_checkpoint_is_replaced(tmp_path, content):
    (path := tmp_path / "model.safetensors").write_bytes(content)
    tensorlift.save_state(STATE, path)
    assert tensorlift.load_state(path)["step"] == 3


def test_shards_of_another_index_are_not_overwritten(tmp_path):
    tensorlift.save(WEIGHTS, tmp_path, max_shard_bytes=16)
    (tmp_path / INDEX).rename(tmp_path / "best.safetensors.index.json")
    before = contents(tmp_path)
    with pytest.raises(FileExistsError, match=r"another checkpoint, that of 'best\."):
        tensorlift.save(WEIGHTS, tmp_path, max_shard_bytes=16)
    assert contents(tmp_path) == before


def test_main_checkpoint_stays_where_a_variants_index_names_it(tmp_path):
    write_file(tmp_path / "model.safetensors", WEIGHTS)
    index = {"weight_map": dict.fromkeys(WEIGHTS, "model.safetensors")}
    (tmp_path / "model.safetensors.index.fp16.json").write_text(json.dumps(index))
    tensorlift.save({"a": torch.ones(1)}, tmp_path, variant="fp16")
    assert_same(tensorlift.load(tmp_path), WEIGHTS)


def test_state_is_not_saved_again_without_its_tensors(tmp_path):
    tensorlift.save_state(STATE | {"tied": WEIGHTS["a"], "text": '{"tensor":"x"}'}, tmp_path)
    tensors, metadata = tensorlift.load(tmp_path), tensorlift.open(tmp_path).metadata
    tensorlift.save(tensors, tmp_path, metadata=metadata)
    before = contents(tmp_path)
    for dropped, lost in (("model.b", r"'model\.b',"), ("model.a", r"'model\.a', 'tied',")):
        rest = {name: it for name, it in tensors.items() if name != dropped}
        for location in (tmp_path, io.BytesIO()):
            with pytest.raises(ValueError, match=f"training state with {lost}"):
                tensorlift.save(rest, location, metadata=metadata)
    assert contents(tmp_path) == before
    assert_same(tensorlift.load_state(tmp_path, verify=True)["model"], WEIGHTS)


def test_verify_fails_a_state_that_does_not_load(tmp_path, cli):
    tensorlift.save_state(STATE, tmp_path, max_shard_bytes=16, checksums=False)
    shard = tmp_path / "model-00001-of-00002.safetensors"
    cli("verify", tmp_path)
    assert "pass its folder" in cli("verify", shard).out

    metadata = safetensors.safe_open(shard, "pt").metadata()
    safetensors.torch.save_file({}, lacking := tmp_path / "lacking.safetensors", metadata)
    assert "'model.a' is missing" in cli("verify", lacking, status=1).err
    for path, cause in ((lacking, "cannot read its state"), (shard, "disagree on the training")):
        edit_header(path, lambda it: it["__metadata__"].update({"tensorlift.state": "{"}))
        assert cause in cli("verify", tmp_path, status=1).err


def test_short_suffix_names_a_file_unless_it_is_a_folder_already(tmp_path):
    (tmp_path / "old.sft").mkdir()
    for name in ("new.sft", "old.sft"):
        tensorlift.save(WEIGHTS, tmp_path / name)
        assert_same(tensorlift.load(tmp_path / name), WEIGHTS)
    assert (tmp_path / "new.sft").is_file()
    assert (tmp_path / "old.sft").is_dir()
