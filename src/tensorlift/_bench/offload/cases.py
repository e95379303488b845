"""What each offload job builds and times, and who takes part."""

import importlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

import tensorlift
from tensorlift._bench.contenders import Tensors
from tensorlift._encodings import PACKED
from tensorlift._frameworks import open_device
from tensorlift._offload.manager import Manager
from tensorlift._offload.members import places_of

LONG_PROMPT, CHECKED_PROMPT = 8192, 256
IMAGE_TOKENS, TEXT_TOKENS = 64 * 64, 512
ROUTED_TOKENS = 32
LORA_BYTES = 4 << 30

# Takes a model, its device and the number of the round. Every row gets the same inputs in a round.
Work = Callable[[Any, str, int], Tensors]


class Way(NamedTuple):
    loader: str
    setting: str
    set_up: Callable[[Any, str], int | None]  # Returns how many bytes stream, where that is known.
    module: str = "tensorlift"  # It is left out where this is not installed.


@dataclass(frozen=True)
class Case:
    title: str
    shape: str
    ways: list[Way]
    timed: Work
    also_timed: Mapping[str, Work] = field(default_factory=dict)  # For a language model.
    checked: Work | None = None  # Where the timed work is not deterministic throughout.
    build: Callable[[Any, str], Any] = lambda model, _: model  # May leave it on the GPU.


def _forward(tokens: int, model: Any, device: str, number: int) -> Tensors:
    """That many tokens of a language model, or one step of FLUX at 1024 x 1024."""
    config, generator = model.config, torch.Generator().manual_seed(number)
    if hasattr(config, "vocab_size"):
        prompt = torch.randint(config.vocab_size, (1, tokens), generator=generator)
        inputs = {"input_ids": prompt.to(device), "use_cache": False, "logits_to_keep": 1}
    else:
        shapes = {
            "hidden_states": (1, IMAGE_TOKENS, config.in_channels),
            "encoder_hidden_states": (1, TEXT_TOKENS, config.joint_attention_dim),
            "pooled_projections": (1, config.pooled_projection_dim),
            "timestep": (1,),
            "img_ids": (IMAGE_TOKENS, 3),
            "txt_ids": (TEXT_TOKENS, 3),
        }
        draw = partial(torch.rand, device=device, dtype=torch.bfloat16)
        generator = torch.Generator(device).manual_seed(number)
        inputs = {name: draw(shape, generator=generator) for name, shape in shapes.items()}
    with torch.no_grad():
        return {"output": model(**inputs)[0]}


def _long_forward(model: Any, device: str, number: int) -> Tensors:
    return _forward(LONG_PROMPT, model, device, number)


def _routed_tokens(model: Any, device: str, number: int) -> Tensors:
    seeds = range(number * ROUTED_TOKENS, (number + 1) * ROUTED_TOKENS)
    return {str(it): _forward(1, model, device, it)["output"] for it in seeds}


def _training_step(model: Any, device: str, number: int, tokens: int | None = None) -> Tensors:
    generator, shape = torch.Generator().manual_seed(number), (1, tokens or LONG_PROMPT)
    prompt = torch.randint(model.config.vocab_size, shape, generator=generator).to(device)
    model.zero_grad()
    loss = model(input_ids=prompt, labels=prompt, use_cache=False).loss
    loss.backward()
    return {"loss": loss.detach()}


def _gradients(model: Any, device: str, number: int) -> Tensors:
    with sdpa_kernel(SDPBackend.MATH):  # The faster kernels add up a gradient in any order.
        _training_step(model, device, number, CHECKED_PROMPT)
    return {name: it.grad for name, it in model.named_parameters() if it.requires_grad}


def _in_four_bits(model: Any, device: str) -> Any:
    layers = importlib.import_module("bitsandbytes.nn")
    for parent in tensorlift.move(model, device).model.modules():
        for name, old in parent.named_children():
            if type(old) is torch.nn.Linear:
                sizes = (old.in_features, old.out_features)
                new = layers.Linear4bit(*sizes, False, torch.bfloat16, device="meta")
                new.weight = layers.Params4bit(old.weight.data, quant_type="nf4", module=new)
                setattr(parent, name, new.to(old.weight.device))
    return model


def _in_fp8(model: Any, device: str) -> Any:
    torchao = importlib.import_module("torchao.quantization")
    config = torchao.Float8DynamicActivationFloat8WeightConfig(granularity=torchao.PerRow())
    torchao.quantize_(tensorlift.move(model, device).model, config)
    return model


def _with_lora(model: Any, _: str) -> Any:
    peft = importlib.import_module("peft")
    model.gradient_checkpointing_enable({"use_reentrant": False})
    torch.manual_seed(0)
    config = peft.LoraConfig(r=16, target_modules="all-linear", init_lora_weights="gaussian")
    return peft.get_peft_model(model, config, autocast_adapter_dtype=False).train()


def _with_compiled_blocks(model: Any, _: str) -> Any:
    model.compile_repeated_blocks(fullgraph=True)
    return model


def weight_bytes(model: Any) -> int:
    return sum(it.nbytes for module in model.modules() for _, _, it in places_of(module))


def _resident(model: Any, device: str) -> int:
    tensorlift.move(model, device)
    return 0


def _ours(setting: str, budget: Callable[[Any], int] | None, **options: Any) -> Way:
    """No `budget` is the least."""

    def set_up(model: Any, device: str) -> int:
        gpu: Any = open_device("torch", device)
        encoding = PACKED if "pack" in options else None
        nbytes = budget(model) if budget else Manager({"": model}, gpu, None, encoding).least_bytes
        return tensorlift.offload(model, device, gpu_bytes=nbytes, **options).streamed_bytes

    return Way("tensorlift.offload", setting, set_up)


def _share(share: float) -> Callable[[Any], int]:
    return lambda model: int(share * weight_bytes(model))


def _quarter_of_experts(model: Any) -> int:
    experts = sum(it.nbytes for name, it in model.named_parameters() if ".experts." in name)
    return weight_bytes(model) - experts * 3 // 4


def _accelerate_all(model: Any, device: str) -> None:
    importlib.import_module("accelerate").cpu_offload(model, torch.device(device))


def _accelerate_part(budget: Callable[[Any], int], model: Any, device: str) -> None:
    accelerate = importlib.import_module("accelerate")
    limits = {torch.device(device).index: budget(model), "cpu": 2 * weight_bytes(model)}
    whole = list(model._no_split_modules)
    places = accelerate.infer_auto_device_map(model, limits, no_split_module_classes=whole)
    accelerate.dispatch_model(model, places, main_device=device)


def _diffusers(options: dict[str, Any], model: Any, device: str) -> None:
    importlib.import_module("diffusers.hooks").apply_group_offloading(
        model, torch.device(device), use_stream=True, record_stream=True, **options
    )


def _peers(budget: Callable[[Any], int]) -> list[Way]:
    by_leaf = partial(_diffusers, {"offload_type": "leaf_level"})
    by_block = partial(_diffusers, {"offload_type": "block_level", "num_blocks_per_group": 1})
    return [
        Way("diffusers", "leaf level", by_leaf, "diffusers"),
        Way("diffusers", "block level", by_block, "diffusers"),
        Way("accelerate", "cpu_offload", _accelerate_all, "accelerate"),
        Way("accelerate", "the same budget", partial(_accelerate_part, budget), "accelerate"),
    ]


def _ways(setting: str, budget: Callable[[Any], int]) -> list[Way]:
    return [_ours(setting, budget), *_peers(budget)]


RESIDENT = Way("resident", "", _resident)
_ONE_PASS = partial(_forward, 1)
_BOTH_LENGTHS: Any = {"timed": _ONE_PASS, "also_timed": {"Long prompt s": _long_forward}}
_PLAIN_WAYS = [
    _ours("least", None),
    _ours("least, packed", None, pack=True),
    _ours("half, packed", _share(0.5), pack=True),
    _ours("unpinned half", _share(0.5), host_bytes=0),
    *_ways("half", _share(0.5)),
]
_QUARTER = _ways("a quarter", _share(0.25))

CASES = {
    "offload": Case("one pass of an offloaded model", "dense", _PLAIN_WAYS, **_BOTH_LENGTHS),
    "offload-4bit": Case(
        "one pass in bitsandbytes' 4 bits", "dense", _QUARTER, **_BOTH_LENGTHS, build=_in_four_bits
    ),
    "offload-fp8": Case(
        "one pass in torchao's fp8", "dense", _QUARTER, **_BOTH_LENGTHS, build=_in_fp8
    ),
    "offload-experts": Case(
        f"{ROUTED_TOKENS} tokens, one at a time, each with its own experts",
        "qwen",
        _ways("a quarter of the experts", _quarter_of_experts),
        **_BOTH_LENGTHS | {"timed": _routed_tokens},
    ),
    "offload-lora": Case(
        "a LoRA's forward and backward pass, with recomputation",
        "dense",
        _ways("4 GiB", lambda _: LORA_BYTES),
        _training_step,
        checked=_gradients,
        build=_with_lora,
    ),
    "offload-compiled": Case(
        "one step with compiled blocks",
        "flux",
        _ways("three quarters", _share(0.75)),
        _ONE_PASS,
        build=_with_compiled_blocks,
    ),
}
