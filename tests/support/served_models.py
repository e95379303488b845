"""Small checkpoints of the models that people serve, in the layouts in which they are published."""

import json
import re
import shutil

import tokenizers
import torch
import transformers

import tensorlift
from tensorlift._pump.compiled import NATIVE_PROBLEM

TEXT = {
    "vocab_size": 512,
    "hidden_size": 256,
    "intermediate_size": 512,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 128,
}
EXPERTS = {"moe_intermediate_size": 256, "num_experts_per_tok": 2}
ROUTED = {"n_routed_experts": 16, "first_k_dense_replace": 1, "topk_method": "noaux_tc"}
ROUTED |= {"moe_layer_freq": 1, "scoring_func": "sigmoid"}
LATENT = {"q_lora_rank": 128, "kv_lora_rank": 512, "num_key_value_heads": 4, "v_head_dim": 128}
YARN = {"rope_type": "yarn", "factor": 2.0, "original_max_position_embeddings": 2048}
LATENT |= {"rope_parameters": YARN | {"rope_theta": 1e4, "mscale": 1.0, "mscale_all_dim": 1.0}}
VISION = {"vision_use_head": False, "hidden_size": 128, "intermediate_size": 256}
VISION |= {"num_hidden_layers": 3, "num_attention_heads": 2, "image_size": 28, "patch_size": 14}
MODELS = {
    "llama": ("LlamaForCausalLM", TEXT),
    "qwen": ("Qwen3MoeForCausalLM", TEXT | EXPERTS | {"num_experts": 12}),
    "deepseek": (
        "DeepseekV3ForCausalLM",
        TEXT | EXPERTS | LATENT | ROUTED,
    ),
    "gpt-oss": ("GptOssForCausalLM", TEXT | {"num_local_experts": 4, "num_hidden_layers": 2}),
    "paligemma": (
        "PaliGemmaForConditionalGeneration",
        {"text_config": TEXT, "vision_config": VISION, "projection_dim": 256},
    ),
}


def is_linear(name, tensor):
    return tensor.dim() == 2 and "_proj" in name and name.endswith(".weight")


def scales(*shape, dtype=torch.float32):
    return (torch.rand(shape) + 0.5).to(dtype)


def fp8_blocks(name, tensor):
    if not is_linear(name, tensor):
        return {name: tensor}
    blocks = [-(-size // 128) for size in tensor.shape]
    return {name: tensor.to(torch.float8_e4m3fn), f"{name}_scale_inv": scales(*blocks)}


def int4_groups(name, tensor):
    if not is_linear(name, tensor):
        return {name: tensor}
    rows, columns = tensor.shape
    return {
        f"{name}_packed": torch.randint(-(2**31), 2**31, (rows, columns // 8), dtype=torch.int32),
        f"{name}_scale": scales(rows, columns // 128, dtype=torch.bfloat16),
        f"{name}_shape": torch.tensor(tensor.shape),
    }


def fp8_tensors(name, tensor):
    """Each scale is one number, which a loader takes out by itself."""
    if not is_linear(name, tensor):
        return {name: tensor}
    input_scale = name.removesuffix("weight") + "input_scale"
    return {
        name: tensor.to(torch.float8_e4m3fn),
        f"{name}_scale": scales(1),
        input_scale: torch.ones(1),
    }


def mxfp4(name, tensor):
    if not name.endswith(("experts.gate_up_proj", "experts.down_proj")):
        return {name: tensor}
    experts, columns, rows = tensor.shape
    blocks = torch.randint(256, (experts, rows, columns // 32, 16), dtype=torch.uint8)
    exponents = torch.randint(120, 130, blocks.shape[:-1], dtype=torch.uint8)
    return {f"{name}_blocks": blocks, f"{name}_scales": exponents}


def compressed(form, weights, activations=None):
    group = {"targets": ["Linear"], "weights": weights, "input_activations": activations}
    settings = {"config_groups": {"group_0": group}, "ignore": ["lm_head", "re:.*mlp.gate$"]}
    return {"quant_method": "compressed-tensors", "format": form, **settings}


FP8 = {"num_bits": 8, "type": "float", "strategy": "tensor", "symmetric": True, "dynamic": False}
INT4 = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 128, "symmetric": True}
FORMATS = {
    "bf16": (lambda name, tensor: {name: tensor}, None),
    "fp8": (
        fp8_blocks,
        {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]},
    ),
    "int4": (int4_groups, compressed("pack-quantized", INT4)),
    "fp8-static": (fp8_tensors, compressed("float-quantized", FP8, FP8)),
    "mxfp4": (mxfp4, {"quant_method": "mxfp4"}),
}


def write_model(folder, case):
    """A case is the name of a model and that of a format."""
    model, form = case.split()
    return publish(built_model(model), folder, form)


def built_model(model):
    torch.manual_seed(0)
    name, sizes = MODELS[model]
    kind = getattr(transformers, name)
    built = kind(kind.config_class(**sizes)).bfloat16()
    for tensor in built.state_dict().values():
        tensor.normal_()
    return built


def publish(built, folder, form="bf16"):
    built.save_pretrained(folder)
    quantise, settings = FORMATS[form]
    # transformers has dropped a part of the names that the published checkpoints have.
    stored = [
        (name.replace("vision_tower.", "vision_tower.vision_model."), tensor)
        for name, tensor in tensorlift.load(folder).items()
    ]
    tensors = {k: v for name, tensor in stored for k, v in quantise(name, tensor).items()}
    tensorlift.save(tensors, folder, max_shard_bytes=4 << 20, metadata={"format": "pt"})
    if settings:
        config = json.loads((folder / "config.json").read_text())
        (folder / "config.json").write_text(json.dumps(config | {"quantization_config": settings}))
    return folder


def write_history(folder, case):
    """A trainer's steps 0 to 3, of which the first and the last are full.

    Beside the case's folder lie "... history", and the plain weights as "... 2" and "... 3".
    """
    model, form = case.split()
    history = tensorlift.History(folder / f"{case} history", full_every=3, durable=False)
    built = built_model(model) if form == "bf16" else None
    weights = built.state_dict() if built else tensorlift.load(folder / case)
    for step in range(4):
        for name, tensor in weights.items() if step else ():
            if not name.endswith(("_shape", "input_scale")):
                tensor.view(-1).view(torch.uint8)[step * tensor.itemsize :: 400] ^= 1
        history.save({"model": built, "step": step} if built else weights, step)
        if step >= 2 and built:
            publish(built, folder / f"{case} {step}")
        elif step >= 2:
            tensorlift.save(weights, folder / f"{case} {step}", durable=False)
            shutil.copy(folder / case / "config.json", folder / f"{case} {step}")
    shutil.copy(folder / case / "config.json", step_folder(folder, case, 2))


def step_folder(folder, case, step):
    return folder / f"{case} history" / f"step-{step:08}"


def assert_in_place(lines):
    """By the log of an update. Without the native module, nothing is hashed on a GPU."""
    (line,) = (it for it in lines if "in place" in it)
    in_place, whole, read = map(float, re.findall(r"([0-9.]+) MB", line))
    assert NATIVE_PROBLEM or whole + read < 0.03 * in_place, line


def write_tokenizer(folder):
    """The word "w7" is token 7."""
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{n}": n for n in range(512)}))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)


def rewritten(source, folder, change=lambda tensor: tensor, **options):
    tensors = {name: change(it) for name, it in tensorlift.load(source).items()}
    tensorlift.save(tensors, folder, **options)
    shutil.copy(source / "config.json", folder)
    return folder
