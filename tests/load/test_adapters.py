"""`load_into` of a peft model from an adapter's folder. peft's own loading is the oracle."""

import copy
import warnings

import pytest
import torch

import tensorlift
from tensorlift import MismatchError

peft = pytest.importorskip("peft")
transformers = pytest.importorskip("transformers")

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

SIZES = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "vocab_size": 32}
TOKENS = torch.arange(6).view(1, 6)
LAYERS = {"target_modules": ["q_proj", "v_proj"]}
PROMPT = {"task_type": "CAUSAL_LM", "num_virtual_tokens": 3}
CONFIGS = {
    "lora": lambda: peft.LoraConfig(r=2, **LAYERS),
    "dora": lambda: peft.LoraConfig(r=2, use_dora=True, **LAYERS),
    "biases": lambda: peft.LoraConfig(r=2, bias="all", lora_bias=True, **LAYERS),
    "saved modules": lambda: peft.LoraConfig(modules_to_save=["lm_head", "norm"], **LAYERS),
    "saved embeddings": lambda: peft.LoraConfig(modules_to_save=["embed_tokens"], **LAYERS),
    "embeddings": lambda: peft.LoraConfig(r=2, target_modules=["embed_tokens", "lm_head"]),
    "tokens": lambda: peft.LoraConfig(trainable_token_indices=[1, 2], **LAYERS),
    "ia3": lambda: peft.IA3Config(feedforward_modules=[], **LAYERS),
    "vera": lambda: peft.VeraConfig(r=2, **LAYERS),
    "vblora": lambda: peft.VBLoRAConfig(
        vector_length=4, num_vectors=8, save_only_topk_weights=True, **LAYERS
    ),
    "prompt": lambda: peft.PromptTuningConfig(**PROMPT),
    "encoded prompt": lambda: peft.PromptEncoderConfig(encoder_hidden_size=8, **PROMPT),
    "prefix": lambda: peft.PrefixTuningConfig(**PROMPT),
}


def base(tied=False):
    torch.manual_seed(0)
    options = {"num_hidden_layers": 1, "attention_bias": True, "tie_word_embeddings": tied}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES, **options)).eval()


def adapted(kind="lora", name="default", tied=False):
    return peft.get_peft_model(base(tied), CONFIGS[kind](), adapter_name=name).eval()


def trained(model, folder, **options):
    with torch.no_grad():
        for it in model.parameters():
            it.normal_(std=0.3)  # The base model too, of which only what is saved may arrive.
    model.save_pretrained(folder, **options)
    return model


def assert_same_state(ours, theirs):
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=0)


def as_peft_loads(model, folder, name="default"):
    model = copy.deepcopy(model)
    peft.set_peft_model_state_dict(model, peft.load_peft_weights(str(folder), "cpu"), name)
    return model


@pytest.mark.parametrize(("name", "tied"), [("default", False), ("proj", True)])
@pytest.mark.parametrize("kind", CONFIGS)
def test_model_ends_as_peft_leaves_it(kind, name, tied, tmp_path):
    trained(adapted(kind, tied=tied), tmp_path)
    model = adapted(kind, name, tied)
    expected, before = as_peft_loads(model, tmp_path, name), model(TOKENS).logits
    assert tensorlift.load_into(model, tmp_path) == ([], [])
    assert_same_state(model, expected)
    assert not torch.equal(model(TOKENS).logits, before)


@pytest.mark.parametrize("kind", ["lora", "saved embeddings", "tokens"])
def test_embeddings_that_were_saved_along(kind, tmp_path):
    trained(adapted(kind), tmp_path, save_embedding_layers=True)
    expected = as_peft_loads(model := adapted(kind), tmp_path)
    assert tensorlift.load_into(model, tmp_path) == ([], [])
    assert_same_state(model, expected)


@pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_lora_is_read_straight_into_place(where, tmp_path, monkeypatch):
    trained(adapted("saved modules"), tmp_path)
    expected = as_peft_loads(model := adapted("saved modules"), tmp_path)
    model.to(where)
    monkeypatch.setattr("tensorlift._load.into.stored.StoredTensors.read", None)
    tensorlift.load_into(model, tmp_path)
    assert_same_state(model.cpu(), expected)


def test_which_of_several_adapters(tmp_path):
    def with_two():
        model = adapted("saved modules")
        model.add_adapter("other", CONFIGS["saved modules"]())
        return model

    trained(with_two(), tmp_path)
    cases = [("", "default", "default"), ("", "other", "other"), ("other", "default", "other")]
    for folder, active, filled in cases:
        (model := with_two()).set_adapter(active)
        expected = as_peft_loads(model, tmp_path / folder, filled)
        tensorlift.load_into(model, tmp_path / folder)
        assert_same_state(model, expected)
    (model := adapted()).add_adapter("other", CONFIGS["lora"]())
    model.base_model.set_adapter(["default", "other"])
    with pytest.raises(MismatchError, match=r"any of the adapters 'default'.* 'other'"):
        tensorlift.load_into(model, tmp_path, strict=False)


def test_wrapped_models_and_adapters_added_in_place(tmp_path):
    saved = trained(adapted(), tmp_path)
    weight = saved.base_model.model.model.layers[0].self_attn.q_proj.lora_B.default.weight
    (tmp_path / "adapter_model.safetensors").rename(file := tmp_path / "a.safetensors")
    (added := base()).add_adapter(CONFIGS["lora"]())
    injected = peft.inject_adapter_in_model(CONFIGS["lora"](), base())
    for model in (added, injected, torch.nn.DataParallel(adapted()).cpu()):
        assert tensorlift.load_into(model, file) == ([], [])
        (found,) = [it for name, it in model.named_parameters() if "q_proj.lora_B" in name]
        assert torch.equal(found, weight)


def test_adapter_on_the_meta_device(tmp_path):
    trained(adapted(), tmp_path)
    model = peft.get_peft_model(base(), CONFIGS["lora"](), low_cpu_mem_usage=True)
    assert any(it.is_meta for it in model.parameters())
    tensorlift.load_into(model, tmp_path, device="cpu")
    assert_same_state(model, as_peft_loads(adapted(), tmp_path))


@pytest.mark.parametrize("bits", [4, 8])
def test_quantized_base_model(bits, tmp_path):
    pytest.importorskip("bitsandbytes")
    base().save_pretrained(tmp_path / "base")
    saved = peft.get_peft_model_state_dict(trained(adapted(), tmp_path / "adapter"))
    quantizing = transformers.BitsAndBytesConfig(**{f"load_in_{bits}bit": True})
    quantized = transformers.LlamaForCausalLM.from_pretrained(
        tmp_path / "base", quantization_config=quantizing, device_map="cpu"
    )
    model = peft.get_peft_model(quantized, CONFIGS["lora"]())
    assert tensorlift.load_into(model, tmp_path / "adapter") == ([], [])
    torch.testing.assert_close(peft.get_peft_model_state_dict(model), saved, rtol=0, atol=0)


def test_whole_state_and_base_weights_are_no_adapter(tmp_path):
    saved = trained(adapted("saved modules"), tmp_path / "adapter")
    tensorlift.save(saved, tmp_path / "whole")
    tensorlift.load_into(model := adapted("saved modules"), tmp_path / "whole")
    assert_same_state(model, saved)
    tensorlift.save(base(), tmp_path / "base")
    assert "lm_head.weight" in tensorlift.load_into(model, tmp_path / "base", strict=False)[1]
    assert_same_state(model, saved)


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        (lambda: peft.LoraConfig(r=4, **LAYERS), r"gives shape \[2, 16\], and the target has \[4"),
        (lambda: peft.LoraConfig(r=2, target_modules=["q_proj"]), "Not in the target: .*v_proj"),
        (CONFIGS["dora"], "Missing from the checkpoint: '[^']*magnitude[^']*', '[^']*'[.]$"),
        (CONFIGS["prompt"], "Missing from the checkpoint: 'prompt_embeddings'"),
    ],
)
def test_another_adapter_is_refused(config, cause, tmp_path):
    trained(adapted(), tmp_path)
    before = copy.deepcopy(model := peft.get_peft_model(base(), config()))
    with pytest.raises(MismatchError, match=cause):
        tensorlift.load_into(model, tmp_path)
    assert_same_state(model, before)


def test_merged_adapter_is_refused(tmp_path):
    trained(model := adapted(), tmp_path)
    model.merge_adapter()
    with pytest.raises(MismatchError, match="merged into the base model"):
        tensorlift.load_into(model, tmp_path, strict=False)


@pytest.mark.skipif(transformers.__version__ < "5", reason="its experts are not fused")
def test_lora_for_each_expert_is_fused(tmp_path):
    options = {"num_hidden_layers": 1, "num_key_value_heads": 2, "num_local_experts": 2}
    mixtral = transformers.MixtralForCausalLM(transformers.MixtralConfig(**SIZES, **options))
    with warnings.catch_warnings(action="ignore"):
        model = peft.get_peft_model(
            mixtral, peft.LoraConfig(r=2, target_modules=["w1", "w2", "w3"])
        )
    start = "base_model.model.model.layers.0.block_sparse_moe.experts"
    tensors = {
        f"{start}.{expert}.w{matrix}.lora_{side}.weight": torch.rand(shape)
        for expert in (0, 1)
        for matrix in (1, 2, 3)
        for side, shape in (("A", (2, 16)), ("B", (16, 2)))
    }
    tensorlift.save(tensors, tmp_path, stem="adapter_model")
    expected = as_peft_loads(model, tmp_path)
    assert any(
        not torch.equal(*it) for it in zip(model.parameters(), expected.parameters(), strict=True)
    )
    assert tensorlift.load_into(model, tmp_path) == ([], [])
    assert_same_state(model, expected)
