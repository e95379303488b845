"""The commands on whole folders, with transformers and diffusers reading the results."""

import json
import os
import shutil

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from support.files import assert_same, file_bytes, write_file, write_sharded
from support.repositories import llama, snapshot, unet, write_pipeline, write_sentence_transformer

import tensorlift

SMALL = {name: torch.full((4,), float(ord(name))) for name in "abcd"}
UNET, VQVAE = (f"{it}/diffusion_pytorch_model.safetensors" for it in ("unet", "vqvae"))


def halved(tensors):
    return {name: it.half() if it.is_floating_point() else it for name, it in tensors.items()}


def metadata_of(path):
    with safe_open(path, "pt") as file:
        return file.metadata()


def cut_short(path):
    path.write_bytes(path.read_bytes()[:-4])


def test_pipeline_is_covered_by_every_verb(tmp_path, cli):
    pipeline = write_pipeline(source := tmp_path / "pipeline")
    shown = cli("inspect", source, "--json").json
    assert list(shown["checkpoints"]) == [UNET, VQVAE]
    assert shown["parameters"] == pipeline.unet.num_parameters() + pipeline.vqvae.num_parameters()
    assert "2 checkpoints" in cli("inspect", source).out
    assert len(cli("verify", source, "--json").json["files"]) == 2

    cli("convert", source, out := tmp_path / "out", "--dtype", "fp16", "--max-shard-size", "2kB")
    loaded = type(pipeline).from_pretrained(out, dtype=torch.half)
    for part in ("unet", "vqvae"):
        expected = halved(getattr(pipeline, part).state_dict())
        assert_same(getattr(loaded, part).state_dict(), expected)
    assert "unet/conv_in.weight" in cli("diff", source, out, "--json", status=1).json["changed"]
    cli("diff", source, out, "--tolerance", 0.01)
    shutil.rmtree(out / "vqvae")
    alone = cli("diff", source, out, "--tolerance", 0.01, "--json", status=1).json["only_in_a"]
    assert sorted(alone) == sorted(f"vqvae/{name}" for name in pipeline.vqvae.state_dict())
    assert "Pass the folder of one" in cli("diff", source, source / UNET, status=2).err
    assert "need a folder" in cli("convert", source, tmp_path / "one.safetensors", status=2).err


def test_pipeline_in_a_bucket(tmp_path, s3, cli):
    write_pipeline(source := tmp_path / "pipeline")
    cli("convert", source, s3.url)
    assert s3.names() == sorted(snapshot(source))
    assert list(cli("inspect", s3.url, "--json").json["checkpoints"]) == [UNET, VQVAE]
    cli("verify", s3.url)
    cli("diff", s3.url, source)
    cli("convert", s3.url, tmp_path / "back")
    assert snapshot(tmp_path / "back") == snapshot(source)


def test_variants_and_pickles_in_a_pipeline(tmp_path, cli):
    pipeline = write_pipeline(source := tmp_path / "pipeline")
    half = halved(pipeline.unet.state_dict())
    save_file(half, variant := source / UNET.replace(".safe", ".fp16.safe"))
    (source / VQVAE).unlink()
    torch.save(pipeline.vqvae.state_dict(), source / "vqvae/diffusion_pytorch_model.bin")
    assert "skipped the pickle" in cli("verify", source).out

    cli("convert", source, out := tmp_path / "all")
    assert_same(load_file(out / variant.relative_to(source)), half)
    loaded = type(pipeline).from_pretrained(out, use_safetensors=True)
    assert_same(loaded.vqvae.state_dict(), pipeline.vqvae.state_dict())
    assert variant.name in cli("convert", source, tmp_path / "bf16", "--dtype", "bf16").err
    cli("convert", out, picked := tmp_path / "picked", "--variant", "fp16")
    assert_same(load_file(picked / UNET), half)
    assert_same(load_file(picked / VQVAE), pipeline.vqvae.state_dict())
    for verb in (["verify", out], ["inspect", out], ["convert", out, tmp_path / "none"]):
        assert "no variant 'typo'" in cli(*verb, "--variant", "typo", status=2).err
    cut_short(variant)
    assert variant.name in cli("verify", source, status=1).err


def test_sentence_transformer(tmp_path, cli):
    write_sentence_transformer(source := tmp_path / "st")
    alone = cli("inspect", source / "model.safetensors", "--json").json
    shown = cli("inspect", source, "--json").json
    assert list(shown.pop("checkpoints")) == ["model.safetensors", "2_Dense/model.safetensors"]
    assert shown == alone

    dense = "2_Dense/model.safetensors"
    cli("convert", source, out := tmp_path / "out", "--dtype", "fp16", "--max-shard-size", 300)
    assert_same(load_file(out / dense), halved(load_file(source / dense)))
    assert (out / "1_Pooling/config.json").exists()
    assert "2_Dense/linear.bias" in cli("diff", source, out, status=1).out
    cut_short(source / dense)
    assert dense in cli("verify", source, status=1).err
    assert dense in cli("convert", source, tmp_path / "new", status=2).err
    assert not (tmp_path / "new").exists()


def test_shards_that_diffusers_saved_over_a_single_file(tmp_path, cli):
    write_pipeline(source := tmp_path / "pipeline")
    (newer := unet(1)).save_pretrained(source / "unet", max_shard_size="6kB")
    before, out, cause = snapshot(source), tmp_path / "out", "which diffusers prefers"
    for paths in ([source, out], [source, source], [source / "unet", source / "unet"]):
        assert cause in cli("convert", *paths, "--force", status=2).err
    assert snapshot(source) == before
    assert not out.exists()
    assert cause in cli("diff", source, source).err
    assert cause in cli("verify", source).out
    assert cause in cli("convert", source / "unet", out).err
    assert_same(type(newer).from_pretrained(out).state_dict(), newer.state_dict())
    cli("convert", source / f"{UNET}.index.json", source / "unet", "--force")
    assert_same(type(newer).from_pretrained(source / "unet").state_dict(), newer.state_dict())


def test_folder_of_separate_models_is_not_cast_in_place(tmp_path, cli):
    for name in ("checkpoint-500", "backup"):
        tensorlift.save(SMALL, f"{tmp_path}/run/{name}/")
    before = snapshot(run := tmp_path / "run")
    assert "pass that" in cli("convert", run, run, "--dtype", "fp16", "--force", status=2).err
    assert snapshot(run) == before
    cli("convert", run, tmp_path / "half", "--dtype", "fp16")
    assert_same(tensorlift.load(tmp_path / "half/checkpoint-500"), halved(SMALL))


def test_damaged_backup_does_not_stop_the_conversion_of_its_model(tmp_path, cli):
    for folder in ("model", "model/backup"):
        tensorlift.save(SMALL, f"{tmp_path}/{folder}/")
    cut_short(tmp_path / "model/backup/model.safetensors")
    (tmp_path / "model/older").mkdir()
    (tmp_path / "model/older/pytorch_model.bin").write_bytes(b"no pickle")
    said = cli("convert", tmp_path / "model", tmp_path / "out").err
    assert "did not convert 'backup'" in said
    assert "did not convert 'older'" in said
    assert_same(tensorlift.load(tmp_path / "out"), SMALL)


def test_config_forgets_the_cast_of_weights_that_are_replaced(tmp_path, cli):
    (model := llama()).save_pretrained(source := tmp_path / "model")
    cli("convert", source, out := tmp_path / "out", "--dtype", "fp16")
    cli("convert", source, out, "--force")
    assert_same(type(model).from_pretrained(out).state_dict(), model.state_dict())


def test_component_without_its_weights(tmp_path, cli):
    write_pipeline(source := tmp_path / "pipeline")
    (source / UNET).unlink()
    cause = "unet: it has a model's config.json but no weights"
    assert cause in cli("verify", source, status=1).err
    assert cause in cli("convert", source, tmp_path / "out").err
    (source / "unet/model.onnx").touch()
    cli("verify", source)


def test_adapter_beside_its_model_is_converted_too(tmp_path, cli):
    import peft

    llama().save_pretrained(source := tmp_path / "model")
    lora = peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False)
    peft.get_peft_model(model := llama(), lora).save_pretrained(source)
    cli("convert", source, out := tmp_path / "out", "--max-shard-size", "1kB")
    expected, loaded = (type(model).from_pretrained(it).state_dict() for it in (source, out))
    assert any("lora_A" in name for name in expected)
    assert_same(loaded, expected)


def test_two_checkpoints_in_one_folder(tmp_path, cli):
    (folder := tmp_path / "sd").mkdir()
    write_file(folder / "sd_v1.safetensors", SMALL)
    other = write_file(folder / "sd_v1.5.safetensors", {"z": torch.ones(2)})
    assert list(cli("inspect", folder, "--stem", "sd_v1.5", "--json").json["tensors"]) == ["z"]
    assert "--stem-a 'sd_v1.5'" in cli("diff", folder, other, status=1).err
    cli("diff", other, folder, "--stem-b", "sd_v1.5")
    assert "--from-stem 'sd_v1.5'" in cli("convert", folder, tmp_path / "first").err
    cli("convert", folder, tmp_path / "second", "--from-stem", "sd_v1.5", "--stem", "new")
    assert list(load_file(tmp_path / "second/new.safetensors")) == ["z"]
    second = tmp_path / "second"
    assert "must choose" in cli("convert", second, second, "--stem", "newer").err
    found = cli("doctor", folder, "--stem", "sd_v1.5", "--json").json
    assert found["storage"]["location"] == str(other)
    cut_short(other)
    assert other.name in cli("verify", folder, status=1).err
    cli("verify", folder, "--stem", "sd_v1")
    other.rename(folder / "other.safetensors")
    assert "or --from-stem." in cli("convert", folder, tmp_path / "third", status=2).err


@pytest.mark.parametrize("in_place", [False, True])
def test_converted_folder_loads_in_its_new_dtype(tmp_path, cli, in_place):
    (model := llama()).save_pretrained(source := tmp_path / "model", max_shard_size="6kB")
    model.save_pretrained(source / "checkpoint-500")
    (source / "onnx").mkdir()
    copied = ["tokenizer.model", "training_args.bin", "onnx/config.json"]
    weights = ["pytorch_model.bin", "pytorch_model.bin.index.json", "tf_model.h5", "q4.gguf"]
    for name in [*copied, *weights, "onnx/model.onnx", "onnx/model.onnx_data", ".gitattributes"]:
        (source / name).write_text(name)
    before, out = snapshot(source), source if in_place else source / "half"
    for _ in range(2):
        cli("convert", source, out, "--dtype", "float16", "--force")
    assert_same(type(model).from_pretrained(out).state_dict(), halved(model.state_dict()))
    after = snapshot(out)
    assert after.pop("config.json") == before["config.json"].replace(b"float32", b"float16")
    del after["model.safetensors"]
    kept = [it for it in before if not it.startswith(("model", "config.json"))]
    assert after == {
        it: before[it] for it in (kept if in_place else [*copied, "generation_config.json"])
    }


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_only_the_dtype_of_a_config_changes(tmp_path, cli, encoding):
    text = """{ "note": "é \\"dtype\\": \\"float32\\" {", "eps": 1E-05,\r
        "quantization_config": {"dtype": "float32"}, "ssm": [{"dtype": "float32"}],\r
        "text_config": {"torch_dtype" :"X"}, "dtype":\t"X", "state_dtype": "float32"}"""
    write_file(tmp_path / "model.safetensors", SMALL)
    (config := tmp_path / "config.json").write_bytes(text.replace("X", "float32").encode(encoding))
    cli("convert", tmp_path, tmp_path, "--dtype", "fp16", "--to-variant", "fp16")
    assert config.read_bytes() == text.replace("X", "float32").encode(encoding)
    cli("convert", tmp_path, tmp_path, "--dtype", "bf16", "--force")
    assert config.read_bytes() == text.replace("X", "bfloat16").encode(encoding)


def test_config_that_names_the_weights_follows_them(tmp_path, cli):
    (model := llama()).save_pretrained(source := tmp_path / "model")
    (source / "model.safetensors").rename(source / "best.safetensors")
    config = json.loads((source / "config.json").read_text())
    config["transformers_weights"] = "best.safetensors"
    (source / "config.json").write_text(json.dumps(config))
    for out in (tmp_path / "out", source):
        cli("convert", source, out, "--max-shard-size", "6kB", "--force")
        assert_same(type(model).from_pretrained(out).state_dict(), model.state_dict())


def test_no_link_is_followed_to_write(tmp_path, cli):
    llama().save_pretrained(blobs := tmp_path / "blobs")
    (linked := tmp_path / "snapshot").mkdir()
    for file in blobs.iterdir():
        (linked / file.name).symlink_to(file)
    (linked / "loop").symlink_to(tmp_path)
    before = snapshot(blobs)
    cli("convert", linked, tmp_path / "out")
    assert not any(it.is_symlink() for it in (tmp_path / "out").iterdir())
    cli("convert", linked, linked, "--dtype", "fp16", "--force")
    assert json.loads((linked / "config.json").read_text())["dtype"] == "float16"
    (linked / "2_Dense").symlink_to(blobs)
    refusal = cli("convert", linked, linked, "--dtype", "bf16", "--force", status=2).err
    assert "out of the folder" in refusal
    assert tensorlift.open(linked)["lm_head.weight"].dtype == "F16"
    assert snapshot(blobs) == before


def write_under(folder, files):
    weight_map = dict(zip(SMALL, files * 2, strict=True))
    for file in files:
        (folder / file).parent.mkdir(exist_ok=True)
        write_file(folder / file, {n: it for n, it in SMALL.items() if weight_map[n] == file})
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))


@pytest.mark.parametrize("size", ["1MB", "16"])
@pytest.mark.parametrize(
    "files",
    [
        ["layers-0.safetensors", "layers-1.safetensors"],
        ["model.safetensors", "extra.safetensors"],
        ["a.safetensors", "parts/b.safetensors"],
    ],
)
def test_in_place_replaces_shards_of_any_name(tmp_path, cli, files, size):
    write_under(tmp_path, files)
    first = tmp_path / files[0]
    assert "not being read" in cli("convert", first, tmp_path, "--force", status=2).err
    assert "no longer fit" in cli("convert", tmp_path, first, "--force", status=2).err
    cli("convert", tmp_path, tmp_path, "--force", "--dtype", "fp16", "--max-shard-size", size)
    assert_same(tensorlift.load(tmp_path), halved(SMALL))
    assert all(it.startswith("model") for it in snapshot(tmp_path))
    assert "notes" not in cli("verify", tmp_path, "--json").json


def test_in_place_in_a_bucket(tmp_path, s3, cli):
    write_under(tmp_path, ["layers-0.safetensors", "layers-1.safetensors"])
    (tmp_path / "config.json").write_text('{"dtype": "float32"}')
    s3.upload(tmp_path)
    cli("convert", s3.url, s3.url, "--force", "--dtype", "fp16")
    assert s3.names() == ["config.json", "model.safetensors"]
    assert bytes(s3.store.get("config.json").bytes()) == b'{"dtype": "float16"}'


def test_after_a_killed_save(tmp_path, cli):
    from tensorlift._storage.local.sweep import hidden_prefix

    hidden = [f"{hidden_prefix('model.safetensors')}-0badcafe-0000{n}.safetensors" for n in (1, 2)]
    write_under(tmp_path, hidden)
    write_file(tmp_path / "model-00001-of-00002.safetensors", {"old": torch.ones(1)})
    result = cli("verify", tmp_path, status=1)
    assert "a save was cut off" in result.err
    assert "leftover 'model-00001-of-00002.safetensors'" in result.out
    cli("convert", tmp_path, tmp_path, "--force", "--max-shard-size", 32)
    assert_same(tensorlift.load(tmp_path), SMALL)
    assert not [name for name in os.listdir(tmp_path) if name.startswith(".")]

    (tmp_path / hidden[0]).write_bytes(bytes(64))
    assert "cut off" in cli("verify", tmp_path, "--json").json["notes"][0]
    (tmp_path / "model.safetensors.index.json").unlink()
    assert "cut off" in cli("verify", tmp_path, status=1).err


def test_scales_of_quantised_weights_keep_their_dtype(tmp_path, cli):
    weights = {
        "fp8.weight": torch.ones(4).to(torch.float8_e4m3fn),
        "gptq.qweight": torch.ones(4, dtype=torch.int32),
        "nf4.weight": torch.ones(4, dtype=torch.uint8),
    }
    scales = "fp8.weight_scale fp8.weight_scale_inv fp8.scale_input gptq.scales attention.k_scale"
    kept = {it: torch.tensor([2e-8]) for it in [*scales.split(), "nf4.weight.absmax"]}
    rest = {it: torch.rand(2) for it in ("fp8.bias", "norm.scale", "logit_scale")}
    source, out = write_file(tmp_path / "a", weights | kept | rest), tmp_path / "b.safetensors"
    note = cli("convert", source, out, "--dtype", "fp16").err
    assert_same(load_file(out), weights | kept | halved(rest))
    assert all(repr(name) in note for name in kept)


def test_hashes_last_only_while_they_are_true(tmp_path, cli):
    hashes = dict.fromkeys(["sshs_model_hash", "sshs_legacy_hash", "modelspec.hash_sha256"], "0")
    true = {"ss_sd_model_hash": "1", "ss_mixed_precision": "fp32"}
    source, out = write_file(tmp_path / "a", SMALL, metadata=hashes | true), tmp_path / "out"
    assert not cli("convert", source, out, "--dtype", "fp32", "--set", "k=v").err
    assert metadata_of(out / "model.safetensors") == hashes | true | {"k": "v"}
    for flags in (["--dtype", "fp16"], ["--exclude", "a"], ["--max-shard-size", 16]):
        assert "'sshs_model_hash'" in cli("convert", source, out, "--force", *flags).err
        assert tensorlift.open(out).metadata == true


def test_include_exclude_and_rename(tmp_path, cli):
    names = ["model.embed", "model.layers.0.q", "model.layers.1.q", "model.embedder", "ema.q"]
    tensors = {name: torch.full((2,), float(n)) for n, name in enumerate(names)}
    ties = {"head": "model.embed", "ema.k": "ema.q"}
    source, out = tmp_path / "a.safetensors", tmp_path / "b.safetensors"
    tensorlift.save(tensors, source, metadata=ties, checksums=True)
    flags = ["--include", "model.*", "--include", "head", "--exclude", "*.1.*"]
    flags += [
        "--rename",
        "model.embed=wte",
        "--rename",
        "*.layers.*.q=*.h{*}",
        "--rename",
        "model.=",
    ]
    assert "'ema.k'" in cli("convert", source, out, *flags).err
    expected = {"wte": 0, "model.h{0}": 1, "embedder": 3}
    loaded = tensorlift.load(out, verify=True)
    assert_same(loaded, {new: tensors[names[n]] for new, n in expected.items()})
    assert metadata_of(out).items() & {("head", "wte"), *ties.items()} == {("head", "wte")}
    for flags, cause in [
        (["--rename", "*.q=q"], "would give both"),
        (["--rename", "modle=m"], "matches no tensor"),
        (["--rename", "model"], "OLD=NEW"),
        (["--rename", "ema.q=__metadata__"], "cannot be named"),
        (["--exclude", "*"], "leave none"),
    ]:
        assert cause in cli("convert", source, tmp_path / "new", *flags, status=2).err
    assert not (tmp_path / "new").exists()


def test_pickle_under_a_safetensors_name(tmp_path, cli):
    (folder := tmp_path / "model").mkdir()
    torch.save(SMALL, path := folder / "model.safetensors")
    cli("convert", path, tmp_path / "out")
    cli("convert", folder, folder, "--force")
    for result in (tmp_path / "out/model.safetensors", path):
        assert_same(load_file(result), SMALL)


def test_checksums_of_an_overruled_copy_do_not_count(tmp_path, cli):
    index = write_sharded(tmp_path, SMALL, 2)
    first, second = sorted(tmp_path.glob("*.safetensors"))
    tensorlift.save(load_file(first) | {"b": torch.zeros(4)}, first, checksums=True)
    assert json.loads(index.read_text())["weight_map"]["b"] == second.name
    cli("verify", tmp_path)
    cli("convert", tmp_path, tmp_path / "out", "--unset", "n")
    assert_same(tensorlift.load(tmp_path / "out", verify=True), SMALL)


def test_memory_for_tiny_tensors_stays_near_that_of_opening(tmp_path, run_python):
    count = 60_000
    header = {
        f"layers.{n}": {"dtype": "U8", "shape": [1], "data_offsets": [n, n + 1]}
        for n in range(count)
    }
    (source := tmp_path / "a").write_bytes(file_bytes(header, bytes(count)))
    script = """
        import contextlib
        from tensorlift._cli import app
        source, out = sys.argv[1:]
        for command in (["verify", source], ["diff", source, source], ["convert", source, out]):
            with contextlib.redirect_stdout(None):
                app(command, standalone_mode=False)
            print(open("/proc/self/status").read().partition("VmHWM:")[2].split()[0])
    """
    opening, *others = map(int, run_python(script, source, tmp_path / "out").stdout.split())
    assert max(others) - opening < 0.9 * count  # In KiB.


@pytest.mark.hub
def test_repository_on_the_hub(tmp_path, cli):
    import transformers

    name = "sentence-transformers/all-MiniLM-L6-v2"
    expected = halved(transformers.AutoModel.from_pretrained(name).state_dict())
    cli("convert", f"hf://{name}", tmp_path, "--dtype", "fp16")
    assert_same(
        transformers.AutoModel.from_pretrained(tmp_path, dtype="auto").state_dict(), expected
    )
    assert {"tokenizer.json", "1_Pooling/config.json"} <= snapshot(tmp_path).keys()
