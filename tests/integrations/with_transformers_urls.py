"""transformers and peft with URLs. The oracle is the library's own load of the local folder."""

import contextlib
import importlib.util
import json
import os
import tempfile
import time
from pathlib import Path
from unittest import mock

import pytest
import safetensors.torch
import torch
import transformers
from support.chains import save_trained
from support.damage import flip_bit
from support.files import assert_same
from support.libraries import Meter, gpu_for_device_maps, one_rank_of_two, weight_bytes
from support.served_folders import (
    assert_sent_once,
    bucket,
    files_in,
    stored_bytes,
    web_folder,
    weights_sent,
)
from support.served_models import write_tokenizer
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import tensorlift
from tensorlift._record import fetcher

TEXT = "w1 w2 w3"


def save_model(folder, seed=0, shard_size="1MB", **options):
    torch.manual_seed(seed)
    sizes = {"vocab_size": 512, "hidden_size": 128, "intermediate_size": 256}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.MixtralConfig(**sizes, **heads, num_hidden_layers=2, num_local_experts=3)
    model = transformers.MixtralForCausalLM(config)
    model.generation_config.max_length = 7 + seed
    model.save_pretrained(folder, max_shard_size=shard_size, **options)
    write_tokenizer(folder)
    return folder


def load(location, **options):
    return AutoModelForCausalLM.from_pretrained(location, **options)


def assert_same_model(model, expected):
    assert_same(model.state_dict(), expected.state_dict())
    assert {type(it) for it in model.parameters()} == {torch.nn.Parameter}


def mirrored_files():
    folders = Path(tempfile.gettempdir()).glob("tensorlift-*")
    return [file for it in folders for file in files_in(it).values()]


def a_delta_finds_its_base(folder):
    old, new = save_model(folder / "old"), folder / "new"
    save_trained(old, new)
    with bucket(old, new) as s3, tensorlift.enable():
        assert_same_model(load(f"{s3.url}/new"), load(folder / "whole"))


def weights_stream_to_their_device(folder):
    local = save_model(folder / "model")
    with bucket(local) as s3:
        for options in ({}, {"dtype": torch.bfloat16}):
            expected = load(local, **options)
            with tensorlift.enable():
                assert_same_model(load(f"{s3.url}/model", **options), expected)
                assert_sent_once(s3.proxy, local)
                with gpu_for_device_maps() as gpu, Meter() as meter:
                    model = load(f"{s3.url}/model/", device_map=gpu, **options)
            assert_same_model(model, expected)
            assert_sent_once(s3.proxy, local)
            assert meter.bytes >= 0.99 * weight_bytes(model)
        assert model.name_or_path == model.config.name_or_path == f"{s3.url}/model"
        assert model.generation_config.max_length == 7
        on_disk = sum(it.stat().st_size for it in mirrored_files() if it.suffix == ".safetensors")
        assert 0 < on_disk < 0.01 * stored_bytes(local)
        with pytest.raises((OSError, ValueError)):
            load(f"{s3.url}/model")


def everything_else_that_loads(folder):
    local = save_model(folder / "model")
    transformers.WhisperFeatureExtractor(feature_size=8).save_pretrained(local)
    with bucket(local) as s3, tensorlift.enable():
        url = f"{s3.url}/model"
        tokenizer = AutoTokenizer.from_pretrained(pretrained_model_name_or_path=url)
        assert tokenizer(TEXT).input_ids == [1, 2, 3]
        assert tokenizer.name_or_path == url
        assert AutoConfig.from_pretrained(url).num_local_experts == 3
        assert transformers.MixtralConfig.from_pretrained(f"{url}/config.json").vocab_size == 512
        assert transformers.GenerationConfig.from_pretrained(url).max_length == 7
        for kind in (transformers.AutoFeatureExtractor, transformers.AutoProcessor):
            assert type(kind.from_pretrained(url)) is type(kind.from_pretrained(local))
        assert weights_sent(s3.proxy) < 0.02 * stored_bytes(local)

        ours, theirs = (transformers.pipeline("text-generation", it) for it in (url, str(local)))
        assert_sent_once(s3.proxy, local)
        options = {"max_new_tokens": 3, "do_sample": False}
        assert ours(TEXT, **options) == theirs(TEXT, **options)
        assert ours.model.name_or_path == ours.tokenizer.name_or_path == url
        with pytest.raises(FileNotFoundError, match=f"{s3.url}/absent"):
            load(f"{s3.url}/absent")


def subfolders_variants_and_changes(folder):
    local = folder / "run"
    save_model(local / "checkpoint-5", seed=1)
    save_model(local, seed=3, shard_size="1GB")
    save_model(local, seed=2, variant="other")
    with bucket(local) as s3, tensorlift.enable():
        cases = [({"subfolder": "checkpoint-5"}, "checkpoint-5/*.safetensors")]
        cases += [({"variant": "other"}, "*other*.safetensors"), ({}, "model.safetensors")]
        for options, files in cases:
            assert_same_model(load(f"{s3.url}/run", **options), load(local, **options))
            assert_sent_once(s3.proxy, local, files)

        s3.upload(newer := save_model(folder / "newer", seed=4, shard_size="1GB"), "run")
        assert_same_model(model := load(f"{s3.url}/run"), load(newer))
        assert model.generation_config.max_length == 11

        def replace_in_the_middle(request):
            if not request.headers.get("range", "").startswith(("bytes=0-", "bytes=512-")):
                s3.store.put("run/model.safetensors", local / "model.safetensors")

        s3.proxy.fault = lambda it: "model.safetensors" in it.path and replace_in_the_middle(it)
        with pytest.raises(tensorlift.TransferError, match="changed after it was opened"):
            load(f"{s3.url}/run")


def a_download_folder_keeps_the_weights(folder):
    expected = load(local := save_model(folder / "model"))
    keeping = mock.patch.dict(os.environ, TENSORLIFT_DOWNLOAD_DIR=str(folder / "downloads"))
    with bucket(local) as s3, keeping, tensorlift.enable():
        assert_same_model(load(f"{s3.url}/model"), expected)
        assert_sent_once(s3.proxy, local)
        assert_same_model(load(f"{s3.url}/model"), expected)
        with gpu_for_device_maps() as gpu:
            assert_same_model(load(f"{s3.url}/model", device_map=gpu), expected)
        assert weights_sent(s3.proxy) < 0.01 * stored_bytes(local)


def a_load_joins_warming(folder):
    """`run --warm` makes the same call."""
    expected = load(local := save_model(folder / "model"))
    caching = mock.patch.dict(os.environ, XDG_CACHE_HOME=str(folder / "cache"))
    with bucket(local) as s3, caching, tensorlift.enable():
        s3.proxy.fault = lambda it: time.sleep(0.2 * it.path.endswith(".safetensors"))
        warming = tensorlift.warm(url := f"{s3.url}/model")
        assert_same_model(load(url), expected)
        warming.result()
        assert_sent_once(s3.proxy, local)


def packed_and_damaged(folder):
    local = save_model(folder / "model")
    expected, metadata = load(local), {"format": "pt"}
    tensorlift.save(tensorlift.load(local), local, pack=True, checksums=True, metadata=metadata)
    with bucket(local) as s3, tensorlift.enable():
        assert_same_model(load(f"{s3.url}/model"), expected)
        assert_sent_once(s3.proxy, local)
        flip_bit(local / "model.safetensors", "model.norm.weight")
        s3.upload(local)
        with pytest.raises(tensorlift.ChecksumError, match=r"s3://.*model\.norm\.weight"):
            load(f"{s3.url}/model")


def a_signed_web_folder_with_code(folder):
    local = save_model(folder / "model", save_original_format=False)
    config = json.loads((local / "config.json").read_text())
    classes = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    config |= {"model_type": "own", "auto_map": classes}
    (local / "config.json").write_text(json.dumps(config))
    (local / "helper.py").write_text("KIND = 'own'")
    (local / "own.py").write_text(
        "import transformers\nfrom .helper import KIND\n"
        "class Config(transformers.MixtralConfig):\n    model_type = KIND\n"
        "class Model(transformers.MixtralForCausalLM):\n    config_class = Config\n"
    )
    with web_folder(local) as web, tensorlift.enable():
        url = f"{web.url}?signature=opensesame"
        web.proxy.fault = lambda it: not it.path.endswith("?signature=opensesame") and 403
        with pytest.raises(ValueError, match="trust_remote_code"):
            load(url, trust_remote_code=False)
        model = load(url, trust_remote_code=True)
        assert_same_model(model, load(local, trust_remote_code=True))
        assert type(model).__name__ == "Model"
        assert model.name_or_path == web.url
        tokenizer = AutoTokenizer.from_pretrained(model.name_or_path, trust_remote_code=True)
        assert tokenizer(TEXT).input_ids == [1, 2, 3]
        with pytest.raises(PermissionError):
            load(model.name_or_path, trust_remote_code=True)
    for file in mirrored_files():
        assert b"opensesame" not in bytes(file) + file.read_bytes()


def pickles_only_where_they_are_needed(folder):
    local = save_model(folder / "model", shard_size="1GB")
    expected = load(local)
    torch.save(tensorlift.load(local), local / "pytorch_model.bin")
    with bucket(local) as s3, tensorlift.enable():
        load(f"{s3.url}/model")
        s3.store.delete("model/model.safetensors")
        AutoConfig.from_pretrained(f"{s3.url}/model")
        assert not any(it.path.endswith(".bin") for it in s3.proxy.requests)
        assert_same_model(load(f"{s3.url}/model"), expected)


def offloading_to_disk_downloads(folder):
    local = save_model(folder / "model", seed=5)
    kept = ("model.embed_tokens", "model.layers.0", "model.norm", "model.rotary_emb", "lm_head")
    options = {"device_map": dict.fromkeys(kept, "cpu") | {"model.layers.1": "disk"}}
    expected = load(local, offload_folder=folder / "theirs", **options)
    with bucket(local) as s3, tensorlift.enable():
        model = load(f"{s3.url}/model", offload_folder=folder / "ours", **options)
        assert_sent_once(s3.proxy, local)
    tokens = torch.tensor([[1, 2, 3]])
    assert torch.equal(model(tokens).logits, expected(tokens).logits)


def saving_to_a_bucket(folder):
    old, new = (load(save_model(folder / str(seed), seed)) for seed in (0, 1))
    with bucket() as s3, tensorlift.enable(), contextlib.chdir(folder):
        url = f"{s3.url}/saved"
        old.save_pretrained(url, max_shard_size="1MB")
        uploads = [it.path.rpartition("/")[2] for it in s3.proxy.requests if it.method == "PUT"]
        assert uploads[-1] == "config.json"
        assert sum(".safetensors" in it for it in set(uploads)) > 3
        files = AutoTokenizer.from_pretrained(folder / "0").save_pretrained(save_directory=url)
        assert f"{url}/tokenizer.json" in files

        s3.proxy.fault = lambda it: it.method == "PUT" and "-00002-" in it.path and 403
        with pytest.raises(PermissionError):
            new.save_pretrained(url, max_shard_size="1MB")
        s3.proxy.fault = lambda it: None
        assert_same_model(load(url), old)

        for number, size in enumerate(("1MB", "1GB")):
            new.save_pretrained(url, max_shard_size=size)
            tensorlift.disable()
            assert_same_model(load(copy := s3.download("saved", folder / f"copy{number}")), new)
            assert stored_bytes(copy) == pytest.approx(stored_bytes(folder / "1"), rel=0.01)
            tensorlift.enable()

        with pytest.raises(FileNotFoundError, match="as a str"):
            new.save_pretrained(Path(url))
        with pytest.raises(ValueError, match="a local path or a bucket"):
            new.save_pretrained("hf://org/name")
        tensorlift.disable()
    assert sorted(os.listdir(folder)) == ["0", "1", "copy0", "copy1"]


def the_hub_by_its_own_names(folder):
    import huggingface_hub.constants

    commit, repository = "c0ffee" + "0" * 34, folder / "models--org--name"
    local = save_model(repository / "snapshots" / commit)
    save_model(local / "inner", seed=1)
    (repository / "refs").mkdir()
    (repository / "refs" / "v1").write_text(commit)
    offline = {"HF_HUB_OFFLINE": True, "HF_HUB_CACHE": str(folder)}
    options = {"cache_dir": folder, "local_files_only": True}
    with tensorlift.enable(), mock.patch.multiple(huggingface_hub.constants, **offline):
        assert_same_model(model := load("hf://org/name@v1", **options), load(local))
        assert model.name_or_path == "org/name"
        assert_same_model(load("hf://org/name@v1/inner"), load(local / "inner"))
        with pytest.raises(ValueError, match="another revision"):
            load("hf://org/name@v1", revision="v2", **options)


def adapters_find_their_base(folder):
    import peft

    local = save_model(folder / "model")
    config = peft.LoraConfig(
        target_modules=["q_proj"], init_lora_weights=False, task_type="CAUSAL_LM"
    )
    tokens = torch.tensor([[1, 2, 3]])
    with bucket(local) as s3, tensorlift.enable():
        base, url = f"{s3.url}/model", f"{s3.url}/lora"
        (trained := peft.get_peft_model(load(base), config)).save_pretrained(url)
        assert peft.PeftConfig.from_pretrained(url).base_model_name_or_path == base
        copy = s3.download("lora", folder / "lora")
        assert safetensors.torch.load_file(copy / "adapter_model.safetensors")
        (attached := load(local)).load_adapter(url)
        models = [attached, peft.PeftModel.from_pretrained(load(local), url, torch_device="cpu")]
        weights_sent(s3.proxy)
        for kind, location in (
            (peft.AutoPeftModelForCausalLM, url),
            (AutoModelForCausalLM, url),
            (transformers.MixtralForCausalLM, url),
            (transformers.MixtralForCausalLM, copy),
        ):
            models.append(kind.from_pretrained(location))
            assert_sent_once(s3.proxy, local)
            assert models[-1].name_or_path == base
        trained.base_model.model.resize_token_embeddings(520)
        trained.save_pretrained(f"{s3.url}/resized")
        trained.base_model.model.resize_token_embeddings(512)
        assert any("embed_tokens" in name for name in tensorlift.open(f"{s3.url}/resized"))
    expected = trained.eval()(tokens).logits
    assert not torch.equal(expected, load(local)(tokens).logits)
    for model in models:
        assert torch.equal(model.eval()(tokens).logits, expected)


def a_rank_fetches_its_part(folder):
    local = save_model(folder / "model")

    def parts(location):
        config = transformers.distributed.DistributedConfig(tp_size=2)
        state = load(location, distributed_config=config).state_dict()
        return {name: getattr(it, "_local_tensor", it) for name, it in state.items()}

    with bucket(local) as s3, one_rank_of_two():
        expected = parts(local)
        with tensorlift.enable():
            assert_same(parts(f"{s3.url}/model"), expected)
    # Of a part that is columns, whole rows are fetched. A request also spans small gaps.
    whole = load(local).state_dict()
    columns = sum(v.nbytes for k, v in expected.items() if v.shape[-1] < whole[k].shape[-1])
    wanted = sum(it.nbytes for it in expected.values()) + columns
    assert wanted <= weights_sent(s3.proxy) < 1.07 * wanted < stored_bytes(local)


def quantised_while_loading(folder):
    if not importlib.util.find_spec("bitsandbytes"):
        return
    local = save_model(folder / "model")
    quantiser = transformers.BitsAndBytesConfig(load_in_4bit=True)
    with bucket(local) as s3, gpu_for_device_maps() as gpu:
        options = {"device_map": gpu, "quantization_config": quantiser}
        expected = load(local, **options).state_dict()
        with (
            tensorlift.enable(),
            mock.patch.object(fetcher, "_WAVE_BYTES", 64 << 10),
            mock.patch.object(fetcher, "_FetchedWave", wraps=fetcher._FetchedWave) as fetched_ahead,
        ):
            assert_same(load(f"{s3.url}/model", **options).state_dict(), expected)
        assert fetched_ahead.called
        assert_sent_once(s3.proxy, local)


SCENARIOS = [
    a_delta_finds_its_base,
    weights_stream_to_their_device,
    everything_else_that_loads,
    a_download_folder_keeps_the_weights,
    offloading_to_disk_downloads,
    saving_to_a_bucket,
]
if transformers.__version__ >= "5":
    SCENARIOS += [
        subfolders_variants_and_changes,
        a_load_joins_warming,
        packed_and_damaged,
        a_signed_web_folder_with_code,
        pickles_only_where_they_are_needed,
        the_hub_by_its_own_names,
        adapters_find_their_base,
        a_rank_fetches_its_part,
        quantised_while_loading,
    ]
