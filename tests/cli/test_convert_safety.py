"""A conversion that is refused, killed or out of disk destroys nothing, and can be run again."""

import errno
import itertools
import json
import os
import shutil
import signal
import sys

import pytest
import torch
from support.files import assert_same, write_file
from support.proxy import deny_deleting
from support.repositories import snapshot

import tensorlift
from tensorlift._cli import main

pytestmark = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")

SMALL = {name: torch.full((4,), float(ord(name))) for name in "abcd"}
STEM = "diffusion_pytorch_model"
# Applied twice, the first would match nothing, and the second would give other names.
EDITS = ["--unset", "ss_*", "--rename", "=net.", "--dtype", "fp16"]


@pytest.fixture(autouse=True)
def no_waiting_for_the_disk(monkeypatch):
    """A kill loses no cached write."""
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)


def write_model(folder, shard_bytes=32, stem=STEM, tensors=SMALL, checksums=False):
    options = {"max_shard_bytes": shard_bytes, "stem": stem, "checksums": checksums}
    tensorlift.save(tensors, f"{folder}/", metadata={"ss_path": "/home"}, **options)
    (folder / "config.json").write_text('{"dtype": "float32"}')
    if (index := folder / f"{stem}.safetensors.index.json").exists():
        index.write_text(json.dumps(json.loads(index.read_text()) | {"licence": "mine"}))


def write_pipeline(folder, vae=SMALL, checksums=False):
    write_model(folder / "unet")
    write_model(folder / "vae", 1000, tensors=vae, checksums=checksums)
    (folder / "model_index.json").write_text("{}")


def write_odd_shards(folder, files):
    folder.mkdir()
    weight_map = dict(zip(SMALL, files * 2, strict=True))
    for file in files:
        own = {name: it for name, it in SMALL.items() if weight_map[name] == file}
        write_file(folder / file, own, metadata={"ss_path": "/home"})
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))


def write_pickle(folder):
    folder.mkdir()
    torch.save(SMALL, folder / "pytorch_model.bin")
    (folder / "config.json").write_text('{"dtype": "float32"}')


def strike_at(number, strike):
    """Just before the nth rename or removal of a file, but for the probes of the filesystem."""
    calls = itertools.count()

    def watch(event, arguments):
        if event in ("os.rename", "os.remove") and os.path.lexists(path := str(arguments[0])):
            is_counted = not path.endswith((".probe", ".lock", ".removed"))
            if is_counted and next(calls) == number:
                strike()

    sys.addaudithook(watch)


def kill():
    os.kill(os.getpid(), signal.SIGKILL)


def fill_disk():
    raise OSError(errno.ENOSPC, "No space left on device")


def cut_off(number, strike, command):
    """Whether the strike came before the command had ended."""
    if (child := os.fork()) == 0:
        struck = []
        try:
            sys.argv = ["tensorlift", *map(str, command)]
            strike_at(number, lambda: (struck.append(True), strike()))
            main()
        finally:
            os._exit(len(struck))
    return os.waitpid(child, 0)[1] != 0


def hidden_in(folder):
    return [it.name for it in folder.rglob(".*")]


@pytest.mark.parametrize("strike", [kill, fill_disk])
def test_new_folder_appears_whole_or_not_at_all(tmp_path, cli, strike):
    write_pipeline(source := tmp_path / "pipeline")
    out = tmp_path / "new" / "out"
    command = ["convert", source, out, *EDITS, "--max-shard-size", 16]
    cli(*command)
    expected = snapshot(out)
    for step in itertools.count():
        shutil.rmtree(out.parent)
        if not cut_off(step, strike, command):
            break
        if not out.parent.exists():
            assert strike is kill or not [it for it in tmp_path.glob(".*") if it.is_dir()]
            cli(*command)
            assert not hidden_in(tmp_path)
        assert snapshot(out) == expected
    assert step > 5


def test_folder_that_exists_fails_verify_until_it_is_whole(tmp_path, cli):
    write_pipeline(source := tmp_path / "pipeline")
    cli(*(command := ["convert", source, out := tmp_path / "out", *EDITS]))
    expected, refusals = snapshot(out), 0
    for step in itertools.count():
        shutil.rmtree(out)
        out.mkdir()
        if not cut_off(step, kill, command):
            break
        if (out / "unet").exists():
            assert "Run the same command again" in cli("verify", out, status=1).err
            refusals += "cut off" in cli("convert", out, tmp_path / "copy", status=2).err
        cli(*command)
        assert snapshot(out) == expected
    assert refusals > 2


IN_PLACE = {
    "shards to one file": (write_model, ".", "1MB"),
    "shards to shards": (write_model, ".", 16),
    "one file to shards": (lambda it: write_model(it, 1000, "model"), ".", 16),
    "by its index": (write_model, f"{STEM}.safetensors.index.json", "1MB"),
    "pickle": (write_pickle, ".", "1MB"),
    "pipeline": (write_pipeline, ".", "1MB"),
    "odd shards": (lambda it: write_odd_shards(it, ["x.safetensors", "y.sft"]), ".", "1MB"),
    "a shard has the new name": (
        lambda it: write_odd_shards(it, ["model.safetensors", "extra.safetensors"]),
        ".",
        "1MB",
    ),
    "a shard would hide the new index": (
        lambda it: write_odd_shards(it, ["model.safetensors", "extra.safetensors"]),
        ".",
        16,
    ),
}


@pytest.mark.parametrize("case", IN_PLACE)
def test_killed_in_place_finishes_when_run_again(tmp_path, cli, case):
    write, source, size = IN_PLACE[case]
    write(original := tmp_path / "original")
    shutil.copytree(original, folder := tmp_path / "model")
    edits = EDITS[2:] if case == "pickle" else EDITS
    command = ["convert", folder / source, folder, "--force", *edits, "--max-shard-size", size]
    cli(*command)
    expected = snapshot(folder)
    assert not hidden_in(folder)
    for step in itertools.count():
        shutil.rmtree(folder)
        shutil.copytree(original, folder)
        if not cut_off(step, kill, command):
            break
        cli(*command)
        assert snapshot(folder) == expected, step
    assert step > 2


def test_weights_that_came_after_a_kill_are_converted_and_not_taken_for_the_result(tmp_path, cli):
    write_pipeline(folder := tmp_path / "model")
    command = ["convert", folder, folder, "--force", *EDITS]
    for step in itertools.count():
        if (
            cut_off(step, kill, command)
            and not (folder / f"unet/{STEM}.safetensors.index.json").exists()
        ):
            break
    shutil.rmtree(folder / "unet")
    write_model(folder / "unet", 1000)
    cli(*command)
    for part in ("unet", "vae"):
        assert list(tensorlift.load(folder / part)) == [f"net.{name}" for name in SMALL]


@pytest.mark.parametrize("place", ["in place", "new", "empty", "bucket"])
def test_overflow_in_a_later_component_is_refused_before_any_write(tmp_path, cli, request, place):
    write_pipeline(source := tmp_path / "pipeline", vae=SMALL | {"d": torch.tensor([1e5])})
    (tmp_path / "empty").mkdir()
    s3 = place == "bucket" and request.getfixturevalue("s3")
    out = s3.url if s3 else source if place == "in place" else tmp_path / place
    before, command = snapshot(tmp_path), ["convert", source, out, "--force", "--dtype", "fp16"]
    assert "'d' are too large for float16" in cli(*command, status=2).err
    assert snapshot(tmp_path) == before
    assert not (s3.names() if s3 else (tmp_path / "new").exists())
    assert "became infinite" in cli(*command, "--allow-overflow").err
    assert tensorlift.load(f"{out}/vae")["d"].isinf()


@pytest.mark.parametrize(("value", "dtype"), [(1e5, "fp16"), (torch.finfo().min, "bf16")])
def test_only_copy_does_not_overflow(tmp_path, cli, value, dtype):
    path = write_file(tmp_path / "a.safetensors", {"w": torch.tensor([torch.inf, value])})
    before = snapshot(tmp_path)
    for flags in ([], ["--pack"]):
        refusal = cli("convert", path, path, "--force", "--dtype", dtype, *flags, status=2).err
        assert "--allow-overflow" in refusal
    assert snapshot(tmp_path) == before


def test_damage_in_a_later_component_is_found_before_any_write(tmp_path, cli):
    write_pipeline(folder := tmp_path / "pipeline", checksums=True)
    damaged = folder / f"vae/{STEM}.safetensors"
    damaged.write_bytes(damaged.read_bytes()[:-1] + b"\7")
    before = snapshot(folder)
    assert "checksum" in cli("convert", folder, folder, "--force", *EDITS, status=2).err
    assert snapshot(folder) == before


def test_bucket_that_allows_no_removal(tmp_path, s3, cli):
    write_pipeline(source := tmp_path / "pipeline")
    s3.proxy.fault = deny_deleting
    cli("convert", source, s3.url)
    cli("verify", s3.url)
    assert_same(tensorlift.load(f"{s3.url}/unet"), SMALL)


def test_bucket_that_failed_half_way_is_finished_in_place(tmp_path, s3, cli):
    write_pipeline(source := tmp_path / "pipeline")
    cli("convert", source, s3.url)
    command = ["convert", s3.url, s3.url, "--force", *EDITS]
    s3.proxy.fault = lambda it: it.method == "PUT" and "vae" in it.path and 403
    cli(*command, status=2)
    assert "Run the same command again" in cli("verify", s3.url, status=1).err
    s3.proxy.fault = lambda request: None
    cli(*command)
    cli("convert", source, expected := tmp_path / "expected", *EDITS)
    cli("convert", s3.url, found := tmp_path / "found")
    assert snapshot(found) == snapshot(expected)
    assert len(s3.names()) == len(snapshot(expected))


def test_force_replaces_no_checkpoint_of_the_other_kind(tmp_path, cli):
    tensorlift.save_state({"model": SMALL}, state := f"{tmp_path}/state/")
    tensorlift.save(SMALL, weights := f"{tmp_path}/weights/")
    before = snapshot(tmp_path)
    for paths in ([state, weights], [weights, state], [state, state, "--unset=tensorlift.state"]):
        assert "would destroy" in cli("convert", *paths, "--force", status=2).err
    assert snapshot(tmp_path) == before
    cli("convert", state, weights, "--stem", "state")


def test_checksums_that_a_tool_carried_over_are_dropped_or_made_anew(tmp_path, cli):
    tensorlift.save(SMALL, f"{tmp_path}/", max_shard_bytes=32, checksums=True)
    shard = min(tmp_path.glob("*.safetensors"))
    before = snapshot(tmp_path)
    assert "Pass the folder" in cli("convert", shard, shard, "--force", "--set=k=v", status=2).err
    assert snapshot(tmp_path) == before
    cli("convert", tmp_path, tmp_path, "--force", "--max-shard-size", 16, "--rename", "a=z")
    assert list(tensorlift.load(tmp_path, verify=True)) == list("bcdz")

    shard = max(tmp_path.glob("*.safetensors"))
    write_file(shard, new := {"z": torch.ones(7)}, metadata=tensorlift.open(shard).metadata)
    assert "--no-checksums" in cli("convert", tmp_path, tmp_path, "--force", status=2).err
    cli("convert", tmp_path, tmp_path, "--force", "--no-checksums")
    assert_same(tensorlift.load(tmp_path, select=["z"]), new)
    assert tensorlift.open(tmp_path).metadata == {"format": "pt"}
