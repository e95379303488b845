"""The commands, and the other readers of plain bytes, on deltas."""

import json
import re
import shutil

import pytest
import torch
from support.chains import Chain, save_delta, save_trained, trained, weights
from support.damage import flip_bit
from support.files import assert_same

import tensorlift
import tensorlift.torch
from tensorlift._bench import disk
from tensorlift._cli import raw_checkpoint


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    """So that tensors are read in pieces, which the library does not check."""
    monkeypatch.setattr(raw_checkpoint, "_PIECE_VALUES", 1 << 15)


@pytest.fixture
def run(tmp_path):
    (tmp_path / "run").mkdir()
    return tmp_path / "run"


@pytest.fixture
def chain(run):
    return Chain(run, 2, checksums=True)


def test_inspect_shows_the_chain_as_far_as_it_goes(chain, cli):
    first, second, last = chain.paths
    shown = cli("inspect", last, "--json").json
    assert shown["tensors"]["matrix"]["shape"] == [300, 517]
    assert [(it["location"], it["state"], it["is_delta"]) for it in shown["delta"]["bases"]] == [
        (str(second), "same", True),
        (str(first), "same", False),
    ]
    first.unlink()
    result = cli("inspect", last)
    assert re.search("Delta: . changed, . unchanged, . whole", result.out)
    assert "on 0.safetensors: missing" in result.out
    assert f"{second} is missing" in result.err
    tensorlift.save(weights(5), first)
    save_delta(trained(weights(5), 1), second, first)
    result = cli("inspect", last)
    assert (": a delta" in result.out, "has been replaced" in result.err) == (True, True)


def test_a_moved_base_can_be_given(chain, cli, tmp_path):
    moved, out = chain.paths[0].rename(tmp_path / "moved.safetensors"), tmp_path / "o.safetensors"
    delta = chain.paths[1]
    assert "with --base" in cli("verify", delta, status=1).err
    assert "with --from-base" in cli("convert", delta, out, status=2).err
    assert "with --base-b" in cli("diff", moved, delta, status=2).err
    assert "as it was" in cli("inspect", delta, "--base", moved).out
    cli("verify", delta, "--base", moved)
    cli("convert", delta, out, "--from-base", moved)
    cli("diff", out, delta, "--base-b", moved)
    refusal = cli("convert", delta, moved, "--from-base", moved, "--force", status=2)
    assert "would no longer load" in refusal.err


@pytest.mark.parametrize("options", [{}, {"checksums": True}, {"pack": True}])
def test_damage_anywhere_is_named_and_never_converted(run, cli, tmp_path, options):
    chain, out = Chain(run, 2, **options), tmp_path / "out.safetensors"
    files = cli("verify", chain.last, "--json").json["files"]
    assert {it["file"]: it.get("hashed") for it in files} == {
        str(path): 8 if path == chain.last else None for path in chain.paths
    }
    for path in chain.paths:
        sound = path.read_bytes()
        flip_bit(path, "matrix")
        faults = cli("verify", chain.last, "--json", status=1).json["faults"]
        assert all(str(path) in it for it in faults)
        assert str(path) in cli("convert", chain.last, out, "--no-checksums", status=2).err
        assert str(path) in cli("diff", chain.last, chain.last, status=2).err
        assert not out.exists()
        path.write_bytes(sound)


def test_verify_a_history_with_its_side_deltas(run, cli, tmp_path):
    history, tensors = tensorlift.History(run, full_every=3, keep=4), weights()
    for step in range(8):
        history.save(tensors := trained(tensors, step), step)
    sides = sorted(run.glob("*/*.delta"))
    result = cli("verify", run, "--json").json
    rebuilt = {it["file"] for it in result["files"] if it.get("hashed")}
    assert len(result["files"]) == len(list(run.glob("*/model.*")))
    assert (str(sides[0]) in rebuilt, str(sides[1]) in rebuilt) == (False, True)  # One has no base.
    for path in (*sides, run / "step-00000004/model.safetensors"):
        sound = path.read_bytes()
        flip_bit(path, "matrix")
        faults = cli("verify", run, "--json", status=1).json["faults"]
        assert all(str(path) in it for it in faults)
        path.write_bytes(sound)
    cli("convert", sides[1].parent, tmp_path / "flat")
    assert [it.name for it in (tmp_path / "flat").iterdir()] == ["model.safetensors"]
    cli("convert", run / "step-00000007", tmp_path / "last")
    assert_same(tensorlift.load_state(tmp_path / "last"), tensors)
    shutil.copy(sides[0], sides[1])
    assert "the side delta of another save" in cli("verify", run).out


def test_verify_checks_a_base_once_under_a_relative_name(run, cli, monkeypatch):
    history = tensorlift.History(run, full_every=3, durable=False)
    for step in range(2):
        history.save(weights(), step)
    monkeypatch.chdir(run.parent)
    assert len(cli("verify", run.name, "--json").json["files"]) == 2


def test_verify_finite_and_diff_see_the_real_values(run, cli):
    old = {"w": torch.ones(100_000), "f4": torch.ones(99_999, dtype=torch.uint8)}
    new = {name: it.clone() for name, it in old.items()}
    new["w"][77_777], new["f4"][-1] = torch.inf, 3
    for tensors in (old, new):
        tensors["f4"] = tensors["f4"].view(torch.float4_e2m1fn_x2)
    tensorlift.save(old, base := run / "old.safetensors")
    tensorlift.save(new, whole := run / "whole.safetensors")
    save_delta(new, delta := run / "new.safetensors", base)
    assert "w: 0 NaN, 1 infinite" in cli("verify", delta, "--finite", status=1).out
    assert "2 tensors identical" in cli("diff", delta, whole).out
    assert "differs in 1 of 100,000" in cli("diff", base, delta, status=1).out


@pytest.mark.parametrize("options", [[], ["--pack"], ["--max-shard-size", "200kB"]])
def test_convert_flattens(chain, cli, tmp_path, options):
    cli("convert", chain.last, tmp_path / "flat", *options)
    cli("convert", chain.last, tmp_path / "cast", "--dtype", "float64", *options)
    shutil.rmtree(chain.last.parent)
    assert_same(tensorlift.load(tmp_path / "flat", verify=True), chain.values)
    cast = tensorlift.load(tmp_path / "cast")["matrix"]
    torch.testing.assert_close(
        cast, chain.values["matrix"].double(), rtol=0, atol=0, equal_nan=True
    )


def test_convert_in_place_breaks_no_delta(chain, cli):
    first, second, last = chain.paths
    for path, dependant in ((first, second), (second, last)):
        for edit in (["--dtype", "float64"], ["--exclude", "cube"], ["--rename", "cube=c"]):
            assert (
                f"the delta {dependant}"
                in cli("convert", path, path, "--force", *edit, status=2).err
            )
    assert f"the delta {last}" in cli("convert", last, second, "--force", status=2).err
    cli("convert", first, first, "--force", "--pack")
    cli("convert", second, second, "--force", "--exclude", "moment")
    first.unlink()
    assert_same(tensorlift.load(last), chain.values)


def test_convert_a_folder_of_bases_and_deltas(run, cli):
    tensorlift.save({"w": torch.rand(300, 200).bfloat16()}, run / "a")
    save_trained(run / "a", run / "b")
    expected = tensorlift.load(run / "b", dtype=torch.float32)
    refusal = cli("convert", run / "a", run / "a", "--force", "--dtype", "float32", status=2)
    assert f"the delta {run / 'b'}" in refusal.err
    cli("convert", run / "a", run / "a", "--force", "--pack")
    (run / "model_index.json").write_text("{}")  # Which makes both folders parts of one model.
    cli("convert", run, run, "--force", "--dtype", "float32")
    shutil.rmtree(run / "a")
    assert_same(tensorlift.load(run / "b"), expected)


def test_a_delta_that_holds_no_bytes(run, cli):
    tensorlift.save(tensors := {"w": torch.ones(9999, dtype=torch.uint8)}, run / "a.safetensors")
    save_delta(tensors, delta := run / "b.safetensors", run / "a.safetensors")
    assert "0 changed, 1 unchanged, 0 whole, so the files hold 0 B" in cli("inspect", delta).out
    assert "1 tensor rebuilt" in cli("verify", delta).out
    cli("doctor", delta)


def test_convert_copies_no_delta_away_from_its_base(run, cli, tmp_path):
    tensorlift.save(weights(), run)
    save_delta(trained(weights(), 1), run / "next.safetensors", run / "model.safetensors")
    assert "did not convert 'next.safetensors'" in cli("convert", run, tmp_path / "out").err
    assert [it.name for it in (tmp_path / "out").iterdir()] == ["model.safetensors"]


def test_two_shards_that_differ_only_in_their_hashes_are_not_equal_copies(run):
    for name, value in (("a", 1.0), ("b", 2.0)):
        tensors = {"w": torch.full((9,), value), name: torch.ones(1)}
        tensorlift.save(tensors, base := run / f"base-{name}.safetensors")
        save_delta(tensors, run / f"{name}.safetensors", base)
    index = run / "model.safetensors.index.json"
    index.write_text(json.dumps({"weight_map": {it: f"{it}.safetensors" for it in "ab"}}))
    with pytest.raises(tensorlift.SafetensorError, match="'w'"):
        tensorlift.open(index)


def test_the_bytes_of_a_delta_are_refused_clearly(chain):
    for parse in (tensorlift.deserialize, tensorlift.torch.load):
        with pytest.raises(tensorlift.SafetensorError, match=r"a delta.*'1.safetensors'"):
            parse(chain.last.read_bytes())


def test_warm_fills_the_cache_with_the_chain(chain):
    disk.evict(files := list(map(str, chain.paths)))
    if disk.cached_share(files) != 0:
        pytest.skip("the files stay cached here")
    tensorlift.warm(chain.last).result()
    assert disk.cached_share(files) == 1


def test_warm_downloads_the_chain(chain, s3, tmp_path):
    s3.upload(chain.last.parent)
    url = f"{s3.url}/{chain.last.name}"
    tensorlift.warm(url, io=tensorlift.IO(download_dir=tmp_path / "kept")).result()
    s3.proxy.requests.clear()
    assert_same(tensorlift.load(url), chain.values)
    assert s3.proxy.fetched < 50_000
