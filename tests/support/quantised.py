"""Small models, quantised by each library in the way that its users do it.

Each maker takes a folder, and gives the same model every time.
"""

import functools

import torch

from support.offloading import INPUTS, inputs

SIZES = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 3, "vocab_size": 96}


def llama():
    import transformers

    torch.manual_seed(0)
    config = transformers.LlamaConfig(**SIZES, num_attention_heads=4, attention_bias=True)
    return transformers.LlamaForCausalLM(config).bfloat16().eval()


def dit():
    import diffusers

    torch.manual_seed(0)
    sizes = {"num_attention_heads": 4, "attention_head_dim": 16, "num_layers": 3, "sample_size": 8}
    return diffusers.DiTTransformer2DModel(**sizes, num_embeds_ada_norm=9).bfloat16().eval()


def run(model):
    if hasattr(model.config, "vocab_size"):
        return model(torch.tensor([[5, 17, 50, 3, 91]], device=INPUTS), use_cache=False).logits
    labels = torch.tensor([1, 7], device=INPUTS)
    return model(inputs(2, 4, 8, 8).bfloat16(), labels, labels).sample


def on_gpu(model):
    """`Module.to` leaves the scales of bitsandbytes' 8 bits behind."""
    for module in model.to(INPUTS).modules():
        for holder in (module.weight, module.state) if hasattr(module, "init_8bit_state") else ():
            if holder.CB is not None:
                holder.CB, holder.SCB = module.weight.data, holder.SCB.to(INPUTS)
    return model


def _pretrained(folder, quantization, **options):
    import transformers

    llama().save_pretrained(folder)
    options |= {"quantization_config": quantization, "device_map": "cpu"}
    return transformers.AutoModelForCausalLM.from_pretrained(folder, **options)


def _replace_linears(model, make):
    for parent in list(model.modules()):
        for name, child in parent.named_children():
            if type(child) is torch.nn.Linear and name != "lm_head":
                setattr(parent, name, make(child))
    return model


def _as_on_a_gpu(model):
    """bitsandbytes takes the fake GPU for a CPU, for which it would repack its weights."""
    for module in model.modules():
        if hasattr(module, "support_avx512bf16_for_cpu"):
            module.support_avx512bf16_for_cpu = False
    return model


def bnb(folder, **options):
    import transformers

    return _as_on_a_gpu(_pretrained(folder, transformers.BitsAndBytesConfig(**options)))


def bnb_by_hand(_, kind, **options):
    """Such layers are quantised when they reach a GPU."""
    import bitsandbytes

    def make(old):
        new = getattr(bitsandbytes.nn, kind)(
            old.in_features, old.out_features, old.bias is not None, **options
        )
        new.load_state_dict(old.state_dict())
        return new

    return _as_on_a_gpu(_replace_linears(llama(), make))


def torchao(_, config):
    from torchao import quantization

    quantization.quantize_(model := llama(), getattr(quantization, config)())
    return model


def compressed(folder, scheme):
    import transformers
    from compressed_tensors import quantization
    from compressed_tensors.compressors import ModelCompressor

    model, groups = llama(), {scheme: ["Linear"]}
    config = quantization.QuantizationConfig(config_groups=groups, ignore=["lm_head"])
    quantization.apply_quantization_config(model, config)
    for name, it in model.named_parameters():
        if name.endswith(("scale", "zero_point")):
            it.data.fill_(0.01 * name.endswith("scale"))
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)
    return transformers.AutoModelForCausalLM.from_pretrained(folder)


def fp8(_):
    """transformers' layers. The `fp8_kernel` fixture gives them a kernel."""
    from transformers.integrations.finegrained_fp8 import FP8Linear

    def make(old):
        new = FP8Linear(old.in_features, old.out_features, (128, 128))
        new.weight.data = (old.weight.data * 64).to(torch.float8_e4m3fn)
        new.weight_scale_inv.data.uniform_(0.01, 0.02)
        return new

    return _replace_linears(llama(), make)


def fp8_matmul(x, weight, scales, block, dtype, **_):
    """Like a Triton kernel, it knows the weights only by their addresses."""
    weight, scales = (
        torch.from_dlpack(it.detach().view(torch.uint8)).view(it.dtype) for it in (weight, scales)
    )
    for dimension, size in enumerate(block):
        scales = scales.repeat_interleave(size, dimension)
    return x @ (weight.float() * scales).to(dtype).T


def gguf(_):
    import gguf
    from diffusers.quantizers.gguf.utils import GGUFLinear, GGUFParameter

    def make(old):
        kind = gguf.GGMLQuantizationType.Q4_0
        packed = torch.from_numpy(gguf.quantize(old.weight.detach().float().numpy(), kind))
        new = GGUFLinear(old.in_features, old.out_features, compute_dtype=torch.bfloat16)
        new.weight, new.bias = GGUFParameter(packed, quant_type=kind), old.bias
        return new

    return _replace_linears(dit(), make)


def layerwise(_):
    (model := dit()).enable_layerwise_casting(torch.float8_e4m3fn, torch.bfloat16)
    return model


FOUR_BITS = {"load_in_4bit": True, "bnb_4bit_compute_dtype": torch.bfloat16}
MAKERS = {
    "nf4": functools.partial(bnb, **FOUR_BITS, bnb_4bit_quant_type="nf4"),
    "nested fp4": functools.partial(bnb, **FOUR_BITS, bnb_4bit_use_double_quant=True),
    "int8": functools.partial(bnb, load_in_8bit=True),
    "4 bits on arrival": functools.partial(bnb_by_hand, kind="Linear4bit"),
    "8 bits on arrival": functools.partial(
        bnb_by_hand, kind="Linear8bitLt", has_fp16_weights=False
    ),
    "torchao int8": functools.partial(torchao, config="Int8WeightOnlyConfig"),
    "torchao fp8": functools.partial(torchao, config="Float8WeightOnlyConfig"),
    "compressed int4": functools.partial(compressed, scheme="W4A16"),
    "compressed fp8": functools.partial(compressed, scheme="FP8_DYNAMIC"),
    "fp8": fp8,
    "gguf": gguf,
    "layerwise": layerwise,
}
