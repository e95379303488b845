"""A conversion keeps a model's meaning, and says what it left out."""

import json
import sys
import tarfile

import pytest
import torch
from safetensors.torch import load_file
from support.files import assert_same, write_file
from support.repositories import snapshot

import tensorlift

SMALL = {name: torch.full((4,), float(ord(name))) for name in "abcd"}
INDEX = "model.safetensors.index.json"


def training(seed):
    torch.manual_seed(seed)
    model = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.Linear(64, 64))
    model[1].weight = model[0].weight
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.rand(64)).sum().backward()
    optimizer.step()
    return {"model": model, "optimizer": optimizer, "step": seed}


@pytest.mark.parametrize("pack", [False, True])
def test_tree_of_a_history_step_follows_the_edit(tmp_path, cli, pack):
    (history := tensorlift.History(tmp_path, keep=1, pack=pack)).save(saved := training(1), 1)
    in_place = ["convert", step := tmp_path / "step-00000001", step, "--force"]
    cli(*in_place, "--rename", "=net.", "--set", "note=x", "--max-shard-size", "20kB")
    cli(*in_place, "--unset", "*")
    history.load(into=(resumed := training(2)))
    assert_same(resumed["model"].state_dict(), saved["model"].state_dict())
    for ours, theirs in zip(
        *(it["optimizer"].state.values() for it in (saved, resumed)), strict=True
    ):
        assert_same(ours, theirs)

    assert "entry 'optimizer'" in cli(*in_place, "--exclude", "net.optimizer.*").err
    cli("verify", tmp_path)
    loaded = history.load()
    assert list(loaded) == ["model", "step"]
    assert_same(loaded["model"], saved["model"].state_dict())
    history.save(saved, 2)
    assert history.steps == [2]


def test_edit_that_a_state_cannot_follow_is_refused(tmp_path, cli):
    tensorlift.save_state(saved := training(1), state := tmp_path / "state", max_shard_bytes=20_000)
    before, in_place = snapshot(tmp_path), ["convert", state, state, "--force"]
    for flags, cause in [
        (["--exclude", "*.exp_avg"], "would not load without 'optimizer.state.0.exp_avg'"),
        (["--exclude", "model.1.weight"], "would not load without 'model.1.weight'"),
        (["--dtype", "bf16"], "resume as another run"),
        (["--unset", "model.1.weight"], "tied"),
        (["--set", "model.1.weight=x"], "tied"),
        (["--set", "tensorlift.state={}"], "loads depend on"),
        (["--unset", "tensorlift.step"], "loads depend on"),
        (["--unset", "tensorlift.packed"], "--unpack"),
    ]:
        assert cause in cli(*in_place, *flags, status=2).err
    shard, out = min(state.glob("*.safetensors")), tmp_path / "out.safetensors"
    assert "lack its tensors" in cli("convert", shard, out, status=2).err
    assert snapshot(tmp_path) == before

    flags = ["--include", "model.*", "--rename", "model.=", "--dtype", "bf16"]
    cli("convert", state, out, *flags, "--unset", "tensorlift.state")
    tensorlift.load_into(model := training(2)["model"].bfloat16(), out)
    assert_same(model.state_dict(), saved["model"].bfloat16().state_dict())
    assert "tensorlift.state" not in tensorlift.open(out).metadata
    cli(*in_place, "--dtype", "bf16", "--cast-all")
    assert_same(tensorlift.load_state(state)["model"], saved["model"].state_dict())


@pytest.mark.parametrize("pack", [False, True])
def test_weights_from_a_state_have_each_tied_name(tmp_path, cli, pack):
    import transformers

    config = transformers.T5Config(vocab_size=512, d_model=64, d_ff=8, d_kv=2, num_layers=1)
    model = transformers.T5ForConditionalGeneration(config)
    tensorlift.save_state({"model": model}, state := tmp_path / "state", pack=pack)
    flags = ["--rename", "model.=", "--unset", "tensorlift.state", "--unpack"]
    cli("convert", state, out := tmp_path / "out", *flags)
    assert_same(load_file(out / "model.safetensors"), model.state_dict())
    assert "shared.weight" not in tensorlift.open(out).metadata


def test_tied_name_outlives_the_one_that_was_stored(tmp_path, cli):
    tensors = dict.fromkeys(["embed", "head", "third"], SMALL["a"]) | {"b": SMALL["b"]}
    tensorlift.save(tensors, source := tmp_path / "a.safetensors", metadata={"note": "x"})
    cli("convert", source, out := tmp_path / "b.safetensors", "--exclude", "embed", "--unset", "*")
    assert_same(load_file(out), {"head": SMALL["a"], "b": SMALL["b"]})
    assert tensorlift.open(out).metadata == {"third": "head"}
    for rule in ("head=b", "head=note"):
        refusal = cli("convert", source, out, "--force", "--rename", rule, status=2).err
        assert "would give" in refusal


def test_unset_takes_globs_and_every_rule_must_match(tmp_path, cli):
    metadata = {"ss_dir": "/home/me", "ss_tags": "{}", "a[0]": "x", "keep": "1"}
    source, out = write_file(tmp_path / "a", SMALL, metadata=metadata), tmp_path / "b.safetensors"
    for rule in ("--unset=typo", "--exclude=typo", "--include=typo", "--rename=typo=x"):
        assert "matches no" in cli("convert", source, out, rule, "--include=*", status=2).err
    assert not out.exists()
    cli("convert", source, out, "--unset", "ss_*", "--unset", "a[0]")
    assert tensorlift.open(out).metadata == {"keep": "1"}


def test_records_of_layers_follow_or_are_called_stale(tmp_path, cli):
    layers = {f"net.{it}": {"format": "float8_e4m3fn"} for it in ("in", "mid.0", "out")}
    tensors = {
        f"{it}.{part}": torch.ones(1) for it in layers for part in ("weight", "weight_scale")
    }
    metadata = {
        "_quantization_metadata": json.dumps({"format_version": "1.0", "layers": layers}),
        "tensor_names": '["net.in.weight"]',
        "tags": '["net"]',
    }
    tensorlift.save(tensors, source := tmp_path / "a", metadata=metadata)
    (source / "config.json").write_text('{"quantization_config": {"ignore": ["net.mid.0"]}}')
    said = cli("convert", source, out := tmp_path / "b", "--rename=net.=", "--exclude=*.out.*").err
    followed = json.loads(tensorlift.open(out).metadata["_quantization_metadata"])
    assert list(followed["layers"]) == ["in", "mid.0"]
    stale = [line for line in said.splitlines() if "is stale" in line]
    assert len(stale) == 2
    assert "'tensor_names' is stale: it names 'net.in.weight'" in stale[0]
    assert "config.json: it is stale: it names 'net.mid.0'" in stale[1]


def deepseek():
    import transformers

    sizes = dict.fromkeys(["hidden_size", "intermediate_size", "moe_intermediate_size"], 8)
    sizes |= dict.fromkeys(["vocab_size", "kv_lora_rank", "q_lora_rank", "n_routed_experts"], 8)
    sizes |= dict.fromkeys(["num_attention_heads", "num_key_value_heads", "num_hidden_layers"], 1)
    config = transformers.DeepseekV3Config(first_k_dense_replace=0, n_group=1, **sizes)
    return transformers.DeepseekV3ForCausalLM(config)


def t5():
    import transformers

    config = transformers.T5Config(vocab_size=8, d_model=8, d_ff=8, d_kv=2, num_layers=1)
    return transformers.T5EncoderModel(config)


def wan():
    import diffusers

    sizes = {"attention_head_dim": 12, "text_dim": 8, "freq_dim": 8, "ffn_dim": 8}
    return diffusers.WanTransformer3DModel(num_attention_heads=1, num_layers=1, **sizes)


@pytest.mark.parametrize(
    ("make", "dtype", "keeps"),
    [
        (deepseek, "bfloat16", True),
        (t5, "float16", True),
        (t5, "bfloat16", False),
        (wan, "bfloat16", True),
    ],
)
def test_what_the_library_keeps_in_float32_stays(tmp_path, cli, make, dtype, keeps):
    for tensor in (model := make()).state_dict().values():
        tensor.uniform_(5, 5.01)
    model.save_pretrained(source := tmp_path / "model")
    said = cli("convert", source, out := tmp_path / "out", "--dtype", dtype).err
    assert ("holds in float32" in said) == keeps
    loads = (type(model).from_pretrained(it, dtype=getattr(torch, dtype)) for it in (source, out))
    expected, found = (it.state_dict() for it in loads)
    assert_same(found, expected)
    stored = tensorlift.load(out)
    assert all(it.dtype == expected[name].dtype for name, it in stored.items() if name in expected)

    (file,) = source.glob("*.safetensors")
    cli("convert", file, alone := tmp_path / "alone.safetensors", "--dtype", dtype)
    assert_same(load_file(alone), stored)
    cli("convert", source, out, "--dtype", dtype, "--cast-all", "--force")
    assert {it.dtype for it in tensorlift.load(out).values()} == {getattr(torch, dtype)}


def test_routers_correction_stays_in_a_model_that_is_all_float32(tmp_path, cli):
    tensorlift.save(model := deepseek(), source := tmp_path / "model")
    kept = {it for it in model.state_dict() if it.endswith("e_score_correction_bias")}
    cli("convert", source, out := tmp_path / "out", "--dtype", "bf16")
    for tensors in (tensorlift.load(source, dtype="bfloat16"), tensorlift.load(out)):
        assert {name for name, it in tensors.items() if it.dtype == torch.float32} == kept != set()
    assert {it.dtype for it in tensorlift.load(source, dtype="float64").values()} == {torch.float64}


def test_float32_among_narrower_floats_stays_without_the_library(tmp_path, cli, monkeypatch):
    for name in [it for it in sys.modules if it.startswith("transformers.")] + ["transformers"]:
        monkeypatch.setitem(sys.modules, name, None)
    bias, weight = {"mixer.dt_bias": torch.tensor([5.001, 5.004])}, torch.ones(8, 2)
    tensorlift.save(bias | {"gate.weight": weight.half()}, source := tmp_path / "model")
    (source / "config.json").write_text('{"model_type": "mamba"}')
    cli("convert", source, out := tmp_path / "out", "--dtype", "bf16")
    assert_same(tensorlift.load(out), bias | {"gate.weight": weight.bfloat16()})
    tensorlift.save(bias | {"gate.weight": weight}, source)
    assert "is not installed" in cli("convert", source, out, "--dtype", "bf16", "--force").err


def test_config_runs_no_code(tmp_path, cli):
    tensorlift.save(SMALL, source := tmp_path / "model")
    (source / "mine.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    config = {"model_type": "mine", "auto_map": {"AutoConfig": "mine.A", "AutoModel": "mine.B"}}
    (source / "config.json").write_text(json.dumps(config))
    assert "does not know" in cli("convert", source, tmp_path / "out", "--dtype", "bf16").err
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("content", ['{"dtype": "float32",}', ""])
def test_config_that_is_no_json_stops_a_cast(tmp_path, cli, content):
    tensorlift.save(SMALL, source := tmp_path / "model")
    (config := source / "config.json").write_text(content)
    before = snapshot(tmp_path)
    for paths in (
        [source, tmp_path / "out"],
        [source, source],
        [source / "model.safetensors", source],
    ):
        refusal = cli("convert", *paths, "--force", "--dtype", "fp16", status=2).err
        assert f"{config}: it is not valid JSON" in refusal
    assert snapshot(tmp_path) == before
    cli("convert", source, tmp_path / "out")
    assert snapshot(tmp_path / "out") == snapshot(source)


def test_config_beside_one_file_is_called_stale(tmp_path, cli):
    path = write_file(tmp_path / "model.safetensors", SMALL)
    (tmp_path / "config.json").write_text('{"dtype": "float32"}')
    assert "config.json: it is stale" in cli("convert", path, path, "--force", "--dtype=fp16").err


def test_files_that_dst_has_are_named_and_another_models_config_is_refused(tmp_path, cli):
    for folder, size in [(source := tmp_path / "a", 8), (out := tmp_path / "b", 16)]:
        tensorlift.save(SMALL, folder)
        (folder / "config.json").write_text(json.dumps({"hidden_size": size}))
        (folder / "tokenizer.json").write_text(folder.name)
        (folder / "LICENSE").write_text("same")
    assert "another 'hidden_size'" in cli("convert", source, out, "--force", status=2).err
    (out / "config.json").write_text('{"hidden_size": 8, "rope_theta": 1}')
    said = cli("convert", source, out, "--force").err
    assert "'rope_theta'" in said
    assert "did not copy 'tokenizer.json': " in said
    assert (out / "tokenizer.json").read_text() == "b"


def test_every_other_file_is_copied_or_named(tmp_path, cli):
    tensorlift.save(SMALL, source := tmp_path / "model", max_shard_bytes=32)
    tensorlift.save(SMALL, source, stem="speakers", max_shard_bytes=32)
    copied = "tokenizer.bin mel_filters.npz voices/a.pt vocoder/model.pt speech_tokenizer_v1.onnx"
    left = """pytorch_model-00001-of-00002.bin model.fp16.safetensors consolidated.safetensors
        tf_model.h5 flax_model.msgpack model.onnx onnx/decoder.onnx original/consolidated.00.pth
        .gitattributes """ + " ".join(f"q{n}.gguf" for n in range(16))
    folders = [".git/", "checkpoint-5/", "coreml/a.mlpackage/"]
    for path in [*copied.split(), *left.split(), *(f"{it}x" for it in folders)]:
        (source / path).parent.mkdir(parents=True, exist_ok=True)
        (source / path).write_text(path)
    said = cli("convert", source, out := tmp_path / "out", "--max-shard-size", 32).err
    kept = {
        it: data for it, data in snapshot(source).items() if it[-1] != "x" or it in copied.split()
    }
    assert snapshot(out) == {it: data for it, data in kept.items() if it not in left.split()}
    assert all(repr(it) in said for it in left.split() + folders)
    assert not any(repr(it) in said for it in [*copied.split(), "model-00001-of-00002.safetensors"])
    assert "'tokenizer.bin'" in cli("convert", source, tmp_path / "one.safetensors").err


def test_extra_keys_of_an_index_are_kept_or_named(tmp_path, web, cli):
    tensorlift.save(SMALL, source := web.root / "model", max_shard_bytes=32)
    index = json.loads((source / INDEX).read_text()) | {"licence": "mine"}
    index["metadata"] |= {"total_parameters": 16, "tp": 2}
    (source / INDEX).write_text(json.dumps(index))
    for location in (source, source / INDEX, f"{web.url}/model/"):
        flags = ["--force", "--dtype", "fp16", "--max-shard-size", 8]
        said = cli("convert", location, out := tmp_path / "out", *flags).err
        assert ("lists no folders" in said) == isinstance(location, str)
        found = json.loads((out / INDEX).read_text())
        assert found["metadata"] == {"total_size": 32, "total_parameters": 16, "tp": 2}
        assert (found["licence"], len(set(found["weight_map"].values()))) == ("mine", 4)
    assert "keys 'licence', 'metadata.tp' of" in cli("convert", source, tmp_path / "one").err


def test_name_of_dst_says_what_it_is(tmp_path, cli):
    source = write_file(tmp_path / "a.safetensors", SMALL)
    for name in ("b.gguf", "b.ckpt", "b.PT", "b.onnx", "b.safetensor"):
        assert "writes only safetensors" in cli("convert", source, tmp_path / name, status=2).err
    assert list(tmp_path.iterdir()) == [source]
    cli("convert", source, tmp_path / "b.sft")
    assert_same(load_file(tmp_path / "b.sft"), SMALL)
    for name in ("b.gguf/", "Llama-3.1"):
        cli("convert", source, f"{tmp_path}/{name}")
        assert_same(load_file(tmp_path / name / "model.safetensors"), SMALL)


@pytest.mark.parametrize("form", [tarfile.PAX_FORMAT, tarfile.GNU_FORMAT])
def test_oldest_format_of_torch_is_named(tmp_path, cli, form):
    with tarfile.open(path := tmp_path / "resnet.pth", "w", format=form) as archive:
        for name in ("sys_info", "pickle", "tensors", "storages"):
            archive.addfile(tarfile.TarInfo(name))
    refusal = cli("convert", path, tmp_path / "out", status=2).err
    assert "torch's oldest format, which cannot be read safely" in refusal
    assert "too large" not in refusal
