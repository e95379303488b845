"""`tensorlift convert`."""

import json
import os
import signal
import subprocess
import sys
import time
import zipfile

import pytest
import safetensors
import torch
import torch.utils.serialization
from safetensors.torch import load_file
from support.files import (
    DTYPES,
    assert_same,
    random_tensor,
    read_as_transformers,
    write_file,
    write_sharded,
)

import tensorlift


def metadata_of(path):
    with safetensors.safe_open(path, "pt") as file:
        return file.metadata()


@pytest.mark.parametrize("pump", ["1", "0"])
def test_reshard_and_merge_keep_every_bit(tmp_path, tensors, cli, monkeypatch, pump):
    monkeypatch.setenv("TENSORLIFT_PUMP", pump)
    tensors = tensors | {str(dtype): random_tensor((5, 6), dtype) for dtype in DTYPES}
    source = write_file(tmp_path / "a.safetensors", tensors, metadata={"k": "v"})
    done = cli("convert", source, tmp_path / "shards", "--max-shard-size", "6.1 MiB", "--json").json
    assert done["files"] == len(list((tmp_path / "shards").glob("*.safetensors"))) > 2
    assert_same(read_as_transformers(tmp_path / "shards"), tensors)
    cli("convert", tmp_path / "shards", tmp_path / "b.safetensors")
    assert (tmp_path / "b.safetensors").read_bytes() == source.read_bytes()


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64"])
def test_cast_rounds_as_torch_does(tmp_path, cli, dtype):
    floats = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
    tensors = {str(it): random_tensor((300_001,), it).nan_to_num(0, 1, -1) for it in floats}
    tensors["near one"] = 1 + torch.rand(300_001, dtype=torch.float64)
    kept = {"i": torch.arange(3), "fp8": random_tensor((8,), torch.float8_e5m2)}
    source = write_file(tmp_path / "a", tensors | kept, shift=3)
    flags = ["--dtype", dtype, "--allow-overflow", "--cast-all"]
    warning = cli("convert", source, tmp_path / "b.safetensors", *flags).err
    expected = {name: tensor.to(getattr(torch, dtype)) for name, tensor in tensors.items()}
    assert_same(load_file(tmp_path / "b.safetensors"), expected | kept)
    assert ("became infinite" in warning) == (dtype != "float64")
    for name, tensor in expected.items():
        assert (repr(name) in warning) == bool(tensor.isinf().any())


def test_checksums_are_added_kept_and_never_vouch_for_damage(tmp_path, model_file, tensors, cli):
    summed, out = tmp_path / "summed.safetensors", tmp_path / "out"
    cli("convert", model_file, summed, "--checksums")
    cli("convert", summed, tmp_path / "cast", "--dtype", "fp32", "--max-shard-size", "4MB")
    assert tensorlift.load(tmp_path / "cast", verify=True).keys() == tensors.keys()
    summed.write_bytes(summed.read_bytes()[:-1] + b"\7")
    assert "'mask' does not match" in cli("convert", summed, out, status=2).err
    assert not list(out.glob("*"))
    cli("convert", summed, out, "--no-checksums")
    assert metadata_of(out / "model.safetensors") == {"format": "pt"}


def test_metadata_is_edited_and_never_lost(tmp_path, tensors, cli):
    source, out = write_sharded(tmp_path / "a", tensors), tmp_path / "b.safetensors"
    assert "different metadata for 'n'" in cli("convert", source, out, status=2).err
    cli("convert", source, out, "--unset", "n", "--set", "note=a=b")
    assert metadata_of(out) == {"format": "pt", "note": "a=b"}


def test_repair_drops_trailing_bytes_in_place(tmp_path, tensors, cli):
    path = write_file(tmp_path / "w.safetensors", tensors)
    clean = path.read_bytes()
    path.write_bytes(clean + bytes(16))
    assert "convert --repair" in cli("convert", path, path, "--force", status=2).err
    assert "dropped 16 bytes" in cli("convert", path, path, "--repair", "--force").err
    assert path.read_bytes() == clean
    path.write_bytes(clean[:-1])
    assert "cut short" in cli("convert", path, tmp_path / "out", "--repair", status=2).err


@pytest.mark.parametrize(
    ("existing", "destination"),
    [
        ("w.safetensors", "w.safetensors"),
        ("model.safetensors", "."),
        ("model.safetensors.index.json", "."),
        ("model-00001-of-00009.safetensors", "."),
    ],
)
def test_overwrites_only_with_force(tmp_path, model_file, tensors, cli, existing, destination):
    (out := tmp_path / "out").mkdir()
    (out / existing).write_text("precious")
    assert "--force" in cli("convert", model_file, out / destination, status=2).err
    assert [file.read_text() for file in out.iterdir()] == ["precious"]
    cli("convert", model_file, out / destination, "--force")
    assert_same(tensorlift.load(out / destination), tensors)


def test_folder_keeps_its_librarys_stem(tmp_path, cli):
    write_file(tmp_path / "diffusion_pytorch_model.safetensors", {"w": torch.ones(2)})
    cli("convert", tmp_path, tmp_path, "--dtype", "fp16", "--to-variant", "fp16")
    assert (tmp_path / "diffusion_pytorch_model.fp16.safetensors").exists()


def test_memory_does_not_grow_with_the_tensor(tmp_path, run_python):
    source = write_file(tmp_path / "a", {"w": torch.zeros(160 << 20)})
    script = """
        import atexit
        from tensorlift._cli import main
        peak = lambda: open("/proc/self/status").read().partition("VmHWM:")[2].split()[0]
        atexit.register(lambda: print(peak()))
        main()
    """
    out = tmp_path / "b.safetensors"
    for command in (
        ["convert", source, out, "--dtype", "bf16"],
        ["diff", source, out, "--tolerance", 0],
    ):
        assert int(run_python(script, *command).stdout.split()[-1]) < 450 << 10


def test_terminated_conversion_leaves_nothing(tmp_path):
    source = write_file(tmp_path / "a", {"w": torch.ones(64 << 20)})
    (out := tmp_path / "out").mkdir()
    command = [sys.executable, "-m", "tensorlift", "convert", source, out, "--dtype", "f64"]
    with subprocess.Popen(command, stderr=subprocess.PIPE) as process:
        while process.poll() is None and len(os.listdir(out)) < 2:
            time.sleep(0.002)
        process.terminate()
        assert (process.wait(), process.stderr.read()) == (128 + signal.SIGTERM, b"")
    assert os.listdir(out) == []


@pytest.mark.parametrize("name", ["w.bin", "w.pt", "w.pth", "w.ckpt"])
@pytest.mark.parametrize("zipped", [True, False])
def test_pickle_with_views_and_ties(tmp_path, tensors, cli, name, zipped):
    head = tensors["head"]
    state = tensors | {"tied": head, "view": head[3:].T, "p": torch.nn.Parameter(torch.ones(2))}
    torch.save(state, tmp_path / name, _use_new_zipfile_serialization=zipped)
    assert cli("convert", tmp_path / name, tmp_path / "w.safetensors").err == ""
    assert_same(load_file(tmp_path / "w.safetensors"), state)
    assert metadata_of(tmp_path / "w.safetensors") == {"format": "pt"}


def test_training_checkpoint_says_what_was_left_out(tmp_path, cli):
    weights, path = {"a": torch.ones(2)}, tmp_path / "last.ckpt"
    content = {"state_dict": weights, "epoch": 3, "ema": {"a": [torch.zeros(1)], "decay": 0.9}}
    torch.save(content, path)
    for flags, names, note in [
        ([], ["a"], "left 'epoch', 'ema'"),
        (["--key", "ema"], ["a.0"], "left out 'decay'"),
        (["--key", ""], ["ema.a.0", "state_dict.a"], "left out 'epoch', 'ema.decay'"),
    ]:
        assert note in cli("convert", path, tmp_path / "out", "--force", *flags).err
        assert sorted(read_as_transformers(tmp_path / "out")) == names
    torch.save(content | {"model": {"a": torch.ones(1)}}, path)
    assert "--key" in cli("convert", path, tmp_path / "new", status=2).err


def test_folder_of_sharded_pickles_local_and_remote(tmp_path, tensors, s3, cli):
    (folder := tmp_path / "old").mkdir()
    files = {name: f"pytorch_model-{n % 2}.bin" for n, name in enumerate(tensors)}
    for file in set(files.values()):
        torch.save({name: it for name, it in tensors.items() if files[name] == file}, folder / file)
    (folder / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": files}))
    s3.upload(folder)
    for source in ([folder], sorted(folder.glob("*.bin")), [s3.url]):
        cli("convert", *source, tmp_path / "new", "--force")
        assert_same(read_as_transformers(tmp_path / "new"), tensors)


class Touches:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_pickle_never_runs_code(tmp_path, cli, monkeypatch):
    monkeypatch.setenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")
    torch.save({"w": torch.ones(1), "x": Touches(tmp_path / "ran")}, path := tmp_path / "w.pt")
    refusal = cli("convert", path, tmp_path / "out", status=2).err
    assert f"{path}: " in refusal
    assert "mkdir" in refusal
    assert "weights_only=False" not in refusal
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize("version", ["2.5.1", "2.9.1+cu128", "2.10.0a0+git1234"])
def test_old_torch_is_refused(tmp_path, cli, monkeypatch, version):
    torch.save({"w": torch.ones(1)}, tmp_path / "w.pt")
    monkeypatch.setattr(torch, "__version__", type(torch.__version__)(version))
    monkeypatch.setattr(torch, "load", None)
    assert "Upgrade" in cli("convert", tmp_path / "w.pt", tmp_path / "out", status=2).err


def test_files_that_only_look_like_pickles(tmp_path, model_file, cli):
    path, out = tmp_path / "w.bin", tmp_path / "out"
    torch.save({"w": torch.ones(900)}, path)
    for content, cause in [
        (path.read_bytes()[:-200], "cut short"),
        (b"version https://git-lfs.github.com/spec/v1", "git lfs pull"),
    ]:
        path.write_bytes(content)
        assert cause in cli("convert", path, out, status=2).err
    cli("convert", model_file.rename(path), out)


@pytest.mark.parametrize("stem", ["consolidated", "diffusion_pytorch_model"])
def test_in_place_replaces_its_source_and_no_other(tmp_path, cli, stem):
    full = write_file(tmp_path / f"{stem}.safetensors", {"w": torch.ones(2)})
    half = write_file(tmp_path / f"{stem}.fp16.safetensors", {"w": torch.ones(2).half()})
    before, in_place = full.read_bytes(), ["convert", tmp_path, tmp_path, "--checksums", "--force"]
    assert "--to-variant" in cli(*in_place, "--variant", "fp16", status=2).err
    cli(*in_place, "--variant", "fp16", "--to-variant", "fp16")
    assert full.read_bytes() == before
    cli(*in_place)
    assert sorted(tmp_path.iterdir()) == [half, full]
    assert [tensorlift.load(it, verify=True)["w"].itemsize for it in (half, full)] == [2, 4]


def test_shards_that_were_not_read_are_not_replaced(tmp_path, tensors, model_file, cli):
    folder = write_sharded(tmp_path / "shards", tensors).parent
    shards = sorted(folder.glob("*.safetensors"))
    for forgetful in (shards, [shards[0], folder]):
        assert "not being read" in cli("convert", *forgetful, "--force", status=2).err
    assert "--force" in cli("convert", model_file, folder / "model.safetensors", status=2).err
    cli("convert", shards[0], shards[0], "--checksums", "--force")
    cli("convert", folder, folder, "--unset", "n", "--force")
    assert_same(read_as_transformers(folder), tensors)


def test_compressed_or_damaged_archive(tmp_path, cli):
    state, out = {"w": random_tensor((99_000,), torch.uint8)}, tmp_path / "w.safetensors"
    torch.save({"model": {"module": state}, "ema": state}, path := tmp_path / "best.pth.tar")
    with (
        zipfile.ZipFile(path) as old,
        zipfile.ZipFile(tmp_path / "z.pt", "w", zipfile.ZIP_DEFLATED) as new,
    ):
        for name in old.namelist():
            new.writestr(name, old.read(name))
    cli("convert", tmp_path / "z.pt", out, "--key", "")
    assert_same(load_file(out), {"model.module.w": state["w"], "ema.w": state["w"]})
    content = bytearray(path.read_bytes())
    content[50_000] ^= 1
    path.write_bytes(content)
    assert "checksum" in cli("convert", path, out, "--force", status=2).err
    cli("convert", path, out, "--force", "--no-checksums", "--key", "model.module")
    assert (load_file(out)["w"] != state["w"]).sum() == 1


def test_pickle_without_sums_and_one_that_explodes(tmp_path, cli):
    with torch.utils.serialization.config.patch({"save.compute_crc32": False}):
        torch.save({"w": torch.ones(900)}, tmp_path / "w.pt")
    cli("convert", tmp_path / "w.pt", tmp_path / "w.safetensors")
    nested = [0]
    for _ in range(40):
        nested = [nested, nested]
    torch.save(nested, tmp_path / "w.pt")
    assert "--key" in cli("convert", tmp_path / "w.pt", tmp_path / "out", status=2).err
