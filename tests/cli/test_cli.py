"""inspect, verify, diff and doctor, and what all verbs share."""

import math
import os
import pty
import subprocess
import sys
import termios

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support.files import DTYPES, file_bytes, random_tensor, write_file, write_sharded

import tensorlift
from tensorlift._bench import disk

ESCAPE = "\x1b]0;x\x07\x9b2J\u202e[bold]\n"


def commands(source, output):
    yield from ([verb, source] for verb in ("inspect", "verify", "doctor"))
    yield ["diff", source, source]
    yield ["convert", source, output, "--force"]


def test_inspect_folds_layers_that_are_alike(tmp_path, cli):
    tensors = {"embed": torch.zeros(10, 4, dtype=torch.bfloat16), "embed.scale": torch.zeros(())}
    for layer in range(12):
        for expert in range(3 if layer != 4 else 0):
            tensors[f"layers.{layer}.experts.{expert}.w"] = torch.zeros(2, 5)
        tensors[f"layers.{layer}.norm"] = torch.zeros(4)
    path = write_file(tmp_path / "w.safetensors", tensors, metadata={"licence": "MIT"})
    assert cli("inspect", path).out.splitlines() == [
        "Name                   Dtype  Shape    Parameters     Size",
        "embed                  BF16   [10, 4]          41     84 B",
        "└─ scale               F32    []                1      4 B",
        "layers                                        378  1.51 kB",
        "├─ [0-3,5-11]                                 374  1.50 kB",
        "│  ├─ experts.[0-2].w  F32    [2, 5]          330  1.32 kB",
        "│  └─ norm             F32    [4]              44    176 B",
        "└─ 4.norm              F32    [4]               4     16 B",
        "",
        f"{path}: 47 tensors in 1 file, 419 parameters, 1.60 kB",
        "  F32: 46 tensors, 379 parameters, 1.52 kB",
        "  BF16: 1 tensor, 40 parameters, 80 B",
        "Metadata",
        "  licence: MIT",
    ]
    assert "layers.11.experts.2.w" in cli("inspect", path, "--flat").out


@settings(max_examples=50)
@given(st.dictionaries(st.text("ab.012", max_size=7), st.integers(1, 2), max_size=30))
def test_folded_tree_accounts_for_every_parameter(tmp_path, cli, sizes):
    tensors = {name: torch.zeros(size) for name, size in sizes.items()}
    lines = cli("inspect", write_file(tmp_path / "w", tensors)).out.partition("\n\n")[0]
    tops = [line for line in lines.splitlines()[1:] if not set(line) & set("├└")]
    assert sum(int(line.split()[-3]) for line in tops) == sum(sizes.values())


def test_inspect_takes_no_quantised_values_for_parameters(tmp_path, cli):
    tensors = {
        "up.weight": torch.zeros(64, 1, dtype=torch.uint8),
        "up.weight.absmax": torch.ones(2),
    }
    path = write_file(tmp_path / "w.safetensors", tensors)
    shown = cli("inspect", path).out
    assert "66 stored values" in shown
    assert "arameter" not in shown.replace(str(path), "")
    assert cli("inspect", path, "--json").json["quantised"]


def test_inspect_as_json(tmp_path, tensors, cli):
    write_sharded(tmp_path, tensors, variant=".fp16")
    shown = cli("inspect", tmp_path, "--variant", "fp16", "--json").json
    assert {n: it["shape"] for n, it in shown["tensors"].items()} == {
        name: list(tensor.shape) for name, tensor in tensors.items()
    }
    assert shown["parameters"] == sum(tensor.numel() for tensor in tensors.values())
    assert shown["metadata"] == {"format": "pt"}
    assert cli("inspect", *shown["files"], "--json").json["tensors"] == shown["tensors"]


def test_no_verb_but_bench_needs_torch(model_file, tmp_path, run_python):
    script = """
        sys.modules["torch"] = None
        from tensorlift._cli import main
        main()
    """
    for command in commands(model_file, tmp_path / "out"):
        assert run_python(script, *command).stdout
    torch.save({}, tmp_path / "w.pt")
    refused = run_python(script, "convert", tmp_path / "w.pt", tmp_path / "new", check=False)
    assert "pip install 'torch>=" in refused.stderr


def test_help_imports_nothing_slow(run_python):
    script = """
        import atexit, runpy
        atexit.register(lambda: print({"numpy", "torch", "rich", "tqdm"} & set(sys.modules)))
        runpy.run_module("tensorlift", run_name="__main__")
    """
    shown = run_python(script, "--help").stdout
    assert "convert" in shown
    assert shown.endswith("set()\n")


def test_verify_names_damaged_tensors(tmp_path, tensors, cli):
    tensorlift.save(tensors, path := tmp_path / "w.safetensors", checksums=True)
    assert f"{len(tensors)} matching checksums" in cli("verify", path).out
    content = bytearray(path.read_bytes())
    content[len(content) // 4] ^= 1
    path.write_bytes(content)
    result = cli("verify", path, "--json", status=1)
    assert result.json["files"][0]["damaged"] == ["embedding"]
    assert f"{path}: the data of 'embedding'" in result.err


def test_verify_checks_the_index_and_says_what_it_could_not(tmp_path, tensors, cli):
    write_sharded(tmp_path, tensors)
    assert cli("verify", tmp_path).out.count("no checksums") == 3
    write_file(tmp_path / "model-00002-of-00003.safetensors", {"other": torch.ones(1)})
    assert "disagrees with its shards" in cli("verify", tmp_path, "--json", status=1).err
    (tmp_path / "model-00002-of-00003.safetensors").unlink()
    assert "missing" in cli("verify", tmp_path, "--json", status=1).json["faults"][0]
    assert "no variant" in cli("verify", tmp_path, "--variant", "typo", status=2).err


def test_finite_counts_as_torch_does(tmp_path, cli):
    tensors = {str(dtype): random_tensor((3 << 20,), dtype) for dtype in DTYPES}
    expected = {}
    for name, tensor in tensors.items():
        if (tensor.is_floating_point() or tensor.is_complex()) and "float4" not in name:
            values = tensor if tensor.itemsize > 1 else tensor.float()
            nan = int(values.isnan().sum())
            expected[name] = {"nan": nan, "infinite": int((~values.isfinite()).sum()) - nan}
    path = write_file(tmp_path / "w", tensors | {"fine": torch.ones(9).half()}, shift=1)
    assert (
        cli("verify", path, "--finite", "--json", status=1).json["files"][0]["non_finite"]
        == expected
    )
    cli("verify", path)


def test_diff_reports_each_kind_of_difference(tmp_path, tensors, cli):
    a = tensors | {"gone": torch.ones(1), "cast": torch.ones(3), "grown": torch.ones(2)}
    b = tensors | {"new": torch.ones(1), "cast": torch.ones(3).half(), "grown": torch.ones(1, 2)}
    a["large"], b["large"] = torch.zeros(5 << 20), torch.zeros(5 << 20)
    b["large"][[7, -1]] = torch.tensor([0.5, -2.0])
    first, second = write_file(tmp_path / "a", a), write_sharded(tmp_path / "b", b)
    result = cli("diff", first, second, status=1)
    assert sorted(result.out.splitlines()) == [
        f"{len(tensors)} tensors identical",
        "Largest difference: 2, in large",
        "The metadata differs in 'format'",
        "cast   dtype F32 -> F16",
        "gone   only in A",
        "grown  shape [2] -> [1, 2]",
        "large  differs in 2 of 5,242,880 values, by up to 2",
        "new    only in B",
    ]
    assert result.err == f"tensorlift: {first} and {second} differ in 5 tensors.\n"
    lenient = cli("diff", first, second, "--tolerance", 2, status=1)
    assert "in 3 tensors" in lenient.err
    accepted = [row.split()[0] for row in lenient.out.splitlines() if row.endswith(", accepted")]
    assert sorted(accepted) == ["cast", "large"]
    assert cli("diff", write_file(first, b), second, "--json").json["same"]


@pytest.mark.parametrize(
    ("a", "b", "differing", "largest"),
    [
        (([2**62 + 1], torch.int64), ([2**62], torch.int64), 1, 1),
        (([-128], torch.int8), ([127], torch.int8), 1, 255),
        (([2**64 - 1], torch.uint64), ([-1], torch.int64), 1, 2**64),
        (([math.nan, math.inf], torch.float32), ([math.nan, math.inf], torch.bfloat16), 0, 0),
        (([math.nan, 1], torch.half), ([1, 1], torch.half), 1, "inf"),
        (([0.0], torch.float32), ([-0.0], torch.float32), 1, 0),
        (([3 + 4j], torch.complex64), ([0], torch.complex64), 1, 5),
        (([True], torch.bool), ([1.5], torch.float8_e4m3fn), 1, 0.5),
        (([0x70], torch.float4_e2m1fn_x2), ([0x10], torch.float4_e2m1fn_x2), 1, 5.5),
    ],
)
def test_largest_difference(tmp_path, cli, a, b, differing, largest):
    for name, (values, dtype) in {"a": a, "b": b}.items():
        stored = torch.uint8 if dtype == torch.float4_e2m1fn_x2 else dtype
        write_file(tmp_path / name, {"w": torch.tensor(values, dtype=stored).view(dtype)})
    change = cli("diff", tmp_path / "a", tmp_path / "b", "--json", status=1).json["changed"]["w"]
    assert (change["differing_values"], change["largest_difference"]) == (differing, largest)


def test_diff_between_every_two_dtypes(tmp_path, cli):
    dtypes = [it for it in DTYPES if it not in (torch.float4_e2m1fn_x2, torch.bool)]
    pairs = {f"{a} {b}": (a, b) for a in dtypes for b in dtypes}
    for side, last in enumerate([2.0, 4.0]):
        tensors = {name: torch.tensor([1, last]).to(it[side]) for name, it in pairs.items()}
        write_file(tmp_path / str(side), tensors)
    changed = cli("diff", tmp_path / "0", tmp_path / "1", "--tolerance", 2, "--json").json[
        "changed"
    ]
    found = {
        name: (it["differing_values"], it["largest_difference"]) for name, it in changed.items()
    }
    assert found == dict.fromkeys(pairs, (1, 2))


def test_dtype_that_no_framework_holds(tmp_path, cli):
    header = {"w": {"dtype": "F6_E2M3", "shape": [4], "data_offsets": [0, 3]}}
    for name in "ab":
        (tmp_path / name).write_bytes(file_bytes(header, name.encode() * 3))
    assert "other bytes" in cli("diff", tmp_path / "a", tmp_path / "b", status=1).out
    cli("convert", tmp_path / "a", tmp_path / "c", "--dtype", "bf16", "--checksums")
    cli("verify", tmp_path / "c", "--finite")
    cli("diff", tmp_path / "a", tmp_path / "c")


def test_doctor_names_the_route_and_leaves_the_cache(tmp_path, cli, monkeypatch):
    path = write_file(tmp_path / "w", {"w": torch.zeros(80 << 20, dtype=torch.uint8)})
    found = cli("doctor", path, "--json").json
    assert found["route"] == ("gpu" if torch.cuda.is_available() else "host")
    assert found["storage"]["read_bytes_per_second"] > 0
    assert found["limit"] in ("reading with these CPUs", "the link")
    disk.evict([path])
    if disk.cached_share([path]) == 0:
        storage = cli("doctor", path, "--json").json["storage"]
        assert (storage["cache"], storage["read_bytes_per_second"]) == ("filled", None)
        assert disk.cached_share([path]) < 0.1
    monkeypatch.setenv("TENSORLIFT_PUMP", "0")
    assert "TENSORLIFT_PUMP=0" in cli("doctor", path).out


@pytest.mark.skipif(torch.cuda.is_available(), reason="it would examine that GPU")
def test_doctor_finds_a_gpu_that_is_not_cuda(model_file, cli, monkeypatch):
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    found = cli("doctor", model_file, "--json").json
    assert (found["gpu"], found["route"]) == ("mps", "framework")
    assert found["limit"] == "the framework's own copies"
    assert "without CUDA" not in cli("doctor").out


@pytest.mark.gpu
def test_doctor_measures_the_link(cli):
    found = cli("doctor", "--json").json
    assert (found["route"], found["gpu"]) == ("gpu", torch.cuda.get_device_name())
    assert found["driver"]
    assert found["link_bytes_per_second"] > 0


def test_every_verb_takes_a_url(tmp_path, s3, tensors, model_file, cli):
    cli("convert", model_file, s3.url, "--max-shard-size", "7MB", "--checksums")
    assert "already" in cli("convert", model_file, s3.url, status=2).err
    for command in commands(s3.url, s3.url):
        assert s3.url in cli(*command, "--json").out
    cli("diff", s3.url, model_file)
    options = ["--json", "--repeats", 1, "--scratch", tmp_path]
    (job,) = cli("bench", s3.url, *options).json["jobs"]
    assert (job["job"], job["rows"][-1]["bytes_correct"]) == ("remote", True)


def test_text_from_a_file_cannot_steer_the_terminal(tmp_path, cli):
    tensors = {ESCAPE: torch.tensor([math.nan])}
    path = write_file(tmp_path / ESCAPE, tensors, metadata={ESCAPE: ESCAPE})
    empty = write_file(tmp_path / "empty", {})
    runs = [(command, 0) for command in commands(path, tmp_path / f"{ESCAPE}out")]
    runs += [(["verify", path, "--finite"], 1), (["diff", path, empty], 1)]
    runs += [(["inspect", f"{path}absent"], 2)]
    for command, status in runs:
        for flags in ([], ["--json"]):
            result = cli(*command, *flags, status=status)
            assert (result.out + result.err).replace("\n", "").isprintable()
            assert result.err.count("\n") == bool(status)
    assert cli("inspect", path).out.count("[bold]") == 4


@pytest.mark.parametrize("content", [None, b"", b"<html>", b"\x08\0\0\0\0\0\0\0{}"])
def test_bad_file_gets_one_line_that_names_it(tmp_path, cli, content):
    path = tmp_path / "bad.safetensors"
    if content is not None:
        path.write_bytes(content)
    for command in commands(path, tmp_path / "out"):
        result = cli(*command, status=1 if command[0] == "verify" and content is not None else 2)
        assert (result.out, result.err.count("\n")) == ("", 1)
        assert str(path) in result.err
    assert not (tmp_path / "out").exists()


def test_progress_shows_on_a_terminal_only(model_file):
    command = [sys.executable, "-m", "tensorlift", "diff", model_file, model_file]
    assert subprocess.run(command, capture_output=True).stderr == b""
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (24, 80))
    subprocess.run(command, stdout=subprocess.DEVNULL, stderr=theirs, check=True)
    assert b"Comparing" in os.read(ours, 4096)
    os.close(ours)
    os.close(theirs)


def test_ascii_terminal_and_closed_pipe(tmp_path):
    path = write_file(tmp_path / "w", {f"重.{n}": torch.zeros(n) for n in range(3000)})
    command = f"{sys.executable} -m tensorlift inspect {path} | head -2"
    environment = os.environ | {"PYTHONIOENCODING": "ascii"}
    result = subprocess.run(command, shell=True, capture_output=True, env=environment)
    assert (b"\\u91cd" in result.stdout, result.stderr) == (True, b"")
