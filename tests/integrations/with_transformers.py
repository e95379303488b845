import importlib.util
import pickle
from functools import partial
from pathlib import Path
from unittest import mock

import pytest
import safetensors.torch
import torch
import transformers
from support.chains import save_trained
from support.damage import flip_bit
from support.fake_gpu import ALIASES
from support.files import assert_same
from support.libraries import (
    GPU,
    Meter,
    both_ways,
    gpu_for_device_maps,
    one_rank_of_two,
    weight_bytes,
)
from support.pretrained import CONFIGS, assert_as_pretrained, build, save_small

import tensorlift

TOKENS = torch.tensor([[5, 60, 700, 1]])


def last_layer(model):
    return model(input_ids=TOKENS.to(GPU))[0]


def save_experts(folder):
    torch.manual_seed(0)
    config = transformers.MixtralConfig(
        vocab_size=2048,
        hidden_size=256,
        intermediate_size=1024,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        num_local_experts=4,
    )
    model = transformers.MixtralForCausalLM(config)
    model.save_pretrained(folder, max_shard_size="8MB")
    assert len(list(folder.glob("*.safetensors"))) > 2
    return model


def load(folder, **options):
    return partial(transformers.AutoModelForCausalLM.from_pretrained, folder, **options)


def with_map(load, devices=lambda gpu: gpu):
    with gpu_for_device_maps() as gpu:
        return both_ways(partial(load, device_map=devices(gpu)), last_layer)


def hub_model(folder, name="sentence-transformers/all-MiniLM-L6-v2"):
    for dtype in (torch.float32, torch.bfloat16):
        model, meter = with_map(partial(transformers.AutoModel.from_pretrained, name, dtype=dtype))
        assert meter.bytes >= 0.9 * weight_bytes(model)


def misaligned_hub_model(folder):
    hub_model(folder, "distilbert/distilgpt2")


def sharded_experts(folder):
    save_experts(folder)
    model, meter = with_map(load(folder))
    assert meter.bytes == pytest.approx(weight_bytes(model), abs=1024)


def disk_offload(folder):
    save_experts(folder)
    kept = ("model.embed_tokens", "model.layers.0", "model.norm", "model.rotary_emb", "lm_head")
    model, meter = with_map(
        load(folder, offload_folder=folder / "offload"),
        lambda gpu: dict.fromkeys(kept, gpu) | {"model.layers.1": "disk"},
    )
    assert model.model.layers[1].self_attn.q_proj.weight.is_meta
    assert meter.bytes > 0.9 * weight_bytes(model)


def moving_later(folder):
    save_experts(folder)
    with tensorlift.enable(), Meter() as meter:
        model = load(folder)()
    assert meter.bytes == 0
    assert model.lm_head.weight.is_cpu
    model, meter = both_ways(lambda: load(folder)().to(GPU), last_layer)
    assert meter.bytes >= weight_bytes(model)
    model, meter = both_ways(lambda: load(folder)().to(GPU, torch.bfloat16), last_layer)
    assert meter.bytes > 0.9 * 2 * weight_bytes(model)


def saving(folder):
    model = tensorlift.move(save_experts(folder / "plain"), GPU)
    model.save_pretrained(folder / "plain", max_shard_size="8MB")
    with tensorlift.enable(), Meter() as meter:
        model.save_pretrained(folder / "fast", max_shard_size="8MB")
    assert meter.bytes >= weight_bytes(model, lambda name: "experts" not in name)
    for file in (folder / "plain").iterdir():
        assert (folder / "fast" / file.name).read_bytes() == file.read_bytes(), file


def lora_adapter(folder):
    import peft

    config = peft.LoraConfig(target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    peft.get_peft_model(save_experts(folder), config).save_pretrained(folder / "lora")
    stored = safetensors.torch.load_file(folder / "lora" / "adapter_model.safetensors")
    base = load(folder)
    # safetensors itself cannot load onto the fake GPU.
    plain = peft.PeftModel.from_pretrained(base(), folder / "lora", torch_device="cpu").to(GPU)
    with tensorlift.enable() as enabled:
        assert "peft" in enabled.hosts
        with Meter() as meter:
            fast = peft.PeftModel.from_pretrained(base(), folder / "lora", torch_device="cuda")
        assert meter.bytes == sum(tensor.nbytes for tensor in stored.values())
        with Meter() as meter:
            fast.to(GPU)
        assert meter.bytes >= weight_bytes(fast)
    assert_same({"output": last_layer(fast)}, {"output": last_layer(plain)})


def damaged_shard(folder):
    save_experts(folder)
    shard = sorted(folder.glob("*.safetensors"))[-1]
    shard.write_bytes(shard.read_bytes()[:-5])
    with pytest.raises(safetensors.SafetensorError) as caught, tensorlift.enable():
        load(folder, device_map=None if GPU != "cuda:0" else GPU)()
    if transformers.__version__ >= "5":
        assert f"{shard}: " in str(caught.value)
        assert isinstance(pickle.loads(pickle.dumps(caught.value)), safetensors.SafetensorError)


def flipped_bit(folder):
    save_experts(folder)
    tensorlift.save(tensorlift.load(folder), folder, checksums=True, metadata={"format": "pt"})
    flip_bit(folder / "model.safetensors", "lm_head.weight")
    quantisers = [None]
    if importlib.util.find_spec("bitsandbytes"):
        quantisers.append(transformers.BitsAndBytesConfig(load_in_4bit=True))
    for quantiser in quantisers:
        options = {"quantization_config": quantiser} if quantiser else {}
        damage = pytest.raises(safetensors.SafetensorError, match="lm_head")
        with gpu_for_device_maps() as gpu, tensorlift.enable(), damage:
            load(folder, device_map=gpu, **options)()


def converted_weights(folder):
    """Experts are fused and matrices split with no tensor read but into its parameter."""
    for name in CONFIGS:
        kind = type(save_small(name, folder / name))
        for dtype in (torch.float32, torch.bfloat16):
            with gpu_for_device_maps() as gpu:
                fill = partial(kind.from_pretrained, folder / name, device_map=gpu, dtype=dtype)
                expected = fill().state_dict()
                with tensorlift.enable(), Meter() as meter:
                    assert_same(fill().state_dict(), expected)
            assert meter.bytes == sum(it.nbytes for it in tensorlift.open(folder / name).values())


def quantised_while_loading(folder):
    if not importlib.util.find_spec("bitsandbytes"):
        return
    save_small("LlamaForCausalLM", folder)
    quantiser = transformers.BitsAndBytesConfig(load_in_4bit=True)
    with gpu_for_device_maps() as gpu:
        fill = load(folder, device_map=gpu, quantization_config=quantiser)
        expected = fill().state_dict()
        with tensorlift.enable(), Meter() as meter:
            assert_same(fill().state_dict(), expected)
    assert meter.bytes == sum(it.nbytes for it in tensorlift.open(folder).values())


def tensor_parallel(folder):
    saved = save_experts(folder)

    def local_parts():
        config = transformers.distributed.DistributedConfig(tp_size=2)
        model = load(folder, distributed_config=config)()
        return {name: getattr(it, "_local_tensor", it) for name, it in model.state_dict().items()}

    with one_rank_of_two(), gpu_for_device_maps():
        expected = local_parts()
        ALIASES.add("cpu:0")
        with tensorlift.enable(), Meter() as meter:
            found = local_parts()
        ALIASES.remove("cpu:0")
    assert_same(found, expected)
    assert meter.bytes == sum(it.nbytes for it in found.values()) < weight_bytes(saved)


def to_behaves_as_before(folder):
    model = save_experts(folder)
    for part in (model.lm_head, model.model.norm):
        part.register_buffer("shared", model.lm_head._buffers.get("shared", torch.zeros(8)))

    def compiles():
        """Older torch cannot trace `Module.to`, with or without us."""
        torch.compiler.reset()
        step = torch.compile(
            lambda x: model.to(x.device).lm_head(x), backend="eager", fullgraph=True
        )
        try:
            return step(torch.ones(256)).shape
        except torch._dynamo.exc.Unsupported as error:
            return str(error).partition("\n")[0]

    without = compiles()
    with tensorlift.enable():
        assert compiles() == without
        model.to(GPU)
    assert model.lm_head.shared.data_ptr() != model.model.norm.shared.data_ptr()


def without_mapping(folder):
    save_experts(folder)
    model, meter = with_map(load(folder, disable_mmap=True))
    assert meter.bytes == pytest.approx(weight_bytes(model), abs=1024)
    for mounted in (False, True):
        with (
            mock.patch.object(transformers.modeling_utils, "_is_on_hf_mount", return_value=mounted),
            mock.patch.object(transformers.modeling_utils, "_safe_load_bytes") as read_whole,
            tensorlift.enable(),
        ):
            on_cpu = load(folder, disable_mmap=not mounted)()
        assert not read_whole.called
        assert str(folder) not in Path("/proc/self/maps").read_text()
        assert_same(on_cpu.state_dict(), model.state_dict())


def from_a_state_dict(folder):
    saved = save_experts(folder)
    options = {"config": saved.config, "state_dict": saved.state_dict()}
    with gpu_for_device_maps() as gpu, tensorlift.enable(), Meter() as meter:
        # On the fake GPU, a tensor that needs no cast is already where it should be.
        model = type(saved).from_pretrained(None, device_map=gpu, dtype=torch.half, **options)
    assert meter.bytes > 0.9 * weight_bytes(saved)
    assert_same(model.state_dict(), saved.half().state_dict())


def filling_models(folder):
    from accelerate import init_empty_weights

    names = ["MixtralForCausalLM", "LlavaForConditionalGeneration", "T5ForConditionalGeneration"]
    for name in [*names, "BertForMaskedLM"]:
        saved = save_small(name, folder / name)
        stored = tensorlift.load(folder / name)
        if name == "BertForMaskedLM":
            stored = {n.replace("Norm.weight", "Norm.gamma"): it for n, it in stored.items()}
            stored["bert.embeddings.position_ids"] = saved.bert.embeddings.position_ids
            tensorlift.save(stored, folder / name)
        model = build(type(saved), folder / name, "cpu")
        assert_as_pretrained(model, folder / name, tensorlift.load_into(model, folder / name))
        with init_empty_weights():
            model = type(saved)(saved.config)
        assert tensorlift.load_into(model, folder / name, device=GPU) == ([], [])
        assert_same(model.state_dict(), saved.state_dict())
        assert len(list(model.parameters())) == len(list(saved.parameters()))
    base = build(transformers.MixtralModel, folder / names[0], "cpu")
    assert_as_pretrained(base, folder / names[0], tensorlift.load_into(base, folder / names[0]))


def filling_sharded_experts(folder):
    from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

    saved = save_small("MixtralForCausalLM", folder)
    with one_rank_of_two():
        mesh = init_device_mesh("cpu", (2,))
        for dim in range(3):
            model = build(type(saved), folder, "cpu")
            experts = model.model.layers[0].mlp.experts
            part = distribute_tensor(experts.gate_up_proj, mesh, [Shard(dim)], src_data_rank=None)
            experts.gate_up_proj = torch.nn.Parameter(part)
            tensorlift.load_into(model, folder)
            expected = saved.model.layers[0].mlp.experts.gate_up_proj.chunk(2, dim)[1]
            assert torch.equal(experts.gate_up_proj.to_local(), expected)


def delta_weights(folder):
    old, new = folder / "old", folder / "new"
    save_experts(old)
    save_trained(old, new)
    expected = load(folder / "whole")().state_dict()
    with pytest.raises(RuntimeError, match=r"mismatch|conversion"):
        load(new)()
    with tensorlift.enable():
        assert_same(load(new)().state_dict(), expected)
        assert_same(load(new, device_map={"": GPU})().state_dict(), expected)


def packed_weights(folder):
    model = save_experts(folder)
    expected = load(folder)().state_dict()
    tensorlift.save(tensorlift.load(folder), folder, pack=True, max_shard_bytes=8_000_000)
    with pytest.raises(RuntimeError, match=r"mismatch|conversion"):
        load(folder)()
    with tensorlift.enable():
        assert_same(load(folder)().state_dict(), expected)
        with Meter() as meter:
            assert_same(load(folder, device_map={"": GPU})().state_dict(), expected)
    assert 0.8 < meter.bytes / weight_bytes(model) < 0.9
