"""Small transformers models, and the comparison of `load_into` with `from_pretrained`."""

import torch
import transformers

from support.files import assert_same

TEXT = {
    "vocab_size": 64,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
}
VISION = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1}
VISION |= {"num_attention_heads": 4, "image_size": 8, "patch_size": 4}
# More than ten experts, whose names do not sort as their numbers do.
EXPERTS = {"moe_intermediate_size": 16, "num_experts_per_tok": 2}
CONFIGS = {
    "MixtralForCausalLM": TEXT | {"num_local_experts": 12},
    "Qwen2MoeForCausalLM": TEXT
    | EXPERTS
    | {"num_experts": 12, "shared_expert_intermediate_size": 8},
    "DeepseekV3ForCausalLM": TEXT
    | EXPERTS
    | {"n_routed_experts": 16, "first_k_dense_replace": 1, "q_lora_rank": 8, "kv_lora_rank": 8},
    "GraniteMoeForCausalLM": TEXT,
    "LlamaForCausalLM": TEXT | {"tie_word_embeddings": True},
    "LlavaForConditionalGeneration": {"text_config": TEXT, "vision_config": VISION},
    "T5ForConditionalGeneration": {"vocab_size": 64, "d_model": 32, "d_ff": 48, "num_layers": 1},
    "BertForMaskedLM": TEXT,
    "NomicBertModel": TEXT,  # Splits one stored matrix into three.
}


def save_small(name, folder, **more):
    torch.manual_seed(0)
    kind = getattr(transformers, name)
    model = kind(kind.config_class(**CONFIGS[name] | more))
    with torch.no_grad():
        for tensor in model.state_dict().values():
            tensor.uniform_()
    model.save_pretrained(folder, max_shard_size="100kB")
    return model


def build(kind, location, device="meta", dtype=torch.float32):
    with torch.device(device):
        return kind._from_config(kind.config_class.from_pretrained(location), dtype=dtype)


def assert_as_pretrained(model, location, keys, dtype=torch.float32):
    expected, info = type(model).from_pretrained(location, dtype=dtype, output_loading_info=True)
    assert set(keys.missing_keys) == set(info["missing_keys"])
    assert len(keys.unexpected_keys) == len(info["unexpected_keys"])
    ours, theirs = (
        {
            name: tensor
            for name, tensor in (dict(it.named_buffers()) | it.state_dict()).items()
            if name not in keys.missing_keys
        }
        for it in (model, expected)
    )
    assert_same(ours, theirs)
    assert len(list(model.parameters())) == len(list(expected.parameters()))
