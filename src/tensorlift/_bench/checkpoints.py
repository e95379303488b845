"""Checkpoints with the shapes of real models and random bf16 values."""

import importlib
import itertools
import json
import math
import shutil
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

import tensorlift
from tensorlift._frameworks.numpy import numpy_dtype

Shapes = dict[str, tuple[int, ...]]

_BLOCK_WORDS = 2 << 20
# Of four bf16 values. Their exponents stay those of a normal distribution, as in trained weights.
_SIGNS_AND_MANTISSAS = np.uint64(0x807F_807F_807F_807F)
_FLUX = {"_class_name": "FluxTransformer2DModel", "num_layers": 8, "num_single_layers": 8}
_QWEN = {
    "architectures": ["Qwen3MoeForCausalLM"],
    "model_type": "qwen3_moe",
    "dtype": "bfloat16",
    "num_hidden_layers": 8,
    "head_dim": 128,
    "num_experts": 128,
}


def dense(layers: int = 32, vocabulary: int = 128_256) -> Shapes:
    """Llama 3 8B."""
    hidden, mlp = 4096, 14_336
    shapes: Shapes = {"model.embed_tokens.weight": (vocabulary, hidden)}
    for layer in range(layers):
        prefix = f"model.layers.{layer}"
        shapes |= _attention(prefix, hidden, queries=hidden, keys=1024)
        shapes[f"{prefix}.mlp.gate_proj.weight"] = (mlp, hidden)
        shapes[f"{prefix}.mlp.up_proj.weight"] = (mlp, hidden)
        shapes[f"{prefix}.mlp.down_proj.weight"] = (hidden, mlp)
        shapes[f"{prefix}.input_layernorm.weight"] = (hidden,)
        shapes[f"{prefix}.post_attention_layernorm.weight"] = (hidden,)
    return shapes | {"model.norm.weight": (hidden,), "lm_head.weight": (vocabulary, hidden)}


def moe() -> Shapes:
    """Eight layers of Qwen3-30B-A3B."""
    hidden, experts, width = 2048, 128, 768
    shapes: Shapes = {}
    for layer in range(8):
        prefix = f"model.layers.{layer}"
        shapes |= _attention(prefix, hidden, queries=4096, keys=512)
        shapes[f"{prefix}.input_layernorm.weight"] = (hidden,)
        shapes[f"{prefix}.mlp.gate.weight"] = (experts, hidden)
        for expert in range(experts):
            shapes[f"{prefix}.mlp.experts.{expert}.gate_proj.weight"] = (width, hidden)
            shapes[f"{prefix}.mlp.experts.{expert}.up_proj.weight"] = (width, hidden)
            shapes[f"{prefix}.mlp.experts.{expert}.down_proj.weight"] = (hidden, width)
    return shapes


def qwen() -> Shapes:
    """`moe` as a whole model."""
    hidden, vocabulary = 2048, 151_936
    shapes = {"model.embed_tokens.weight": (vocabulary, hidden), **moe()}
    for layer in range(8):
        prefix = f"model.layers.{layer}"
        shapes[f"{prefix}.post_attention_layernorm.weight"] = (hidden,)
        shapes |= {f"{prefix}.self_attn.{it}_norm.weight": (128,) for it in "qk"}
    return shapes | {"model.norm.weight": (hidden,), "lm_head.weight": (vocabulary, hidden)}


def adapter() -> Shapes:
    """A LoRA adapter of rank 32."""
    shapes: Shapes = {}
    for module in range(1000):
        shapes[f"base_model.layers.{module}.lora_A.weight"] = (32, 2048)
        shapes[f"base_model.layers.{module}.lora_B.weight"] = (2048, 32)
    return shapes


def flux() -> Shapes:
    """The transformer of FLUX.1, with fewer blocks."""
    model_class = importlib.import_module("diffusers").FluxTransformer2DModel
    with importlib.import_module("torch").device("meta"):
        state = model_class.from_config(_FLUX).state_dict()
    return {name: tuple(tensor.shape) for name, tensor in state.items()}


def tiny(count: int) -> Shapes:
    return {f"model.layers.{number}.weight": (4, 4) for number in range(count)}


SHAPES: dict[str, Callable[[], Shapes]] = {
    "dense": dense,
    "moe": moe,
    "qwen": qwen,
    "adapter": adapter,
    "flux": flux,
    "tiny-20k": lambda: tiny(20_000),
    "tiny-100k": lambda: tiny(100_000),
}


def dense_within(budget: int) -> Shapes:
    """The dense checkpoint, with fewer layers and a smaller vocabulary where it must shrink."""
    if total_bytes(dense()) <= budget:
        return dense()
    vocabulary = max(1, min(32_000, budget // (64 << 10)))
    fitting = (dense(layers, vocabulary) for layers in range(32, 0, -1))
    return next((s for s in fitting if total_bytes(s) <= budget), dense(0, vocabulary))


def total_bytes(shapes: Shapes) -> int:
    return sum(map(_bytes, shapes.values()))


def write_checkpoint(shapes: Shapes, folder: Path) -> None:
    normal = 0.02 * np.random.default_rng(0).standard_normal(4 * _BLOCK_WORDS, np.float32)
    pool = normal.astype(numpy_dtype("BF16")).view(np.uint64)
    declared = {name: ("BF16", shape) for name, shape in shapes.items()}
    config = _config_of(shapes)
    stem = "diffusion_pytorch_model" if config is _FLUX else "model"
    with tensorlift.Writer(folder, declared, stem=stem) as writer:

        def write(seed: int, name: str) -> None:
            writer.write(name, _random_values(shapes[name], pool, seed))

        with ThreadPoolExecutor(3) as threads:
            list(threads.map(write, itertools.count(), shapes))
    if config:
        (folder / "config.json").write_text(json.dumps(config))


def write_copy(files: list[str], folder: str, kind: str) -> list[str]:
    """Returns the files of the copy, which has checksums and may be "packed"."""
    load_file = importlib.import_module("tensorlift.torch").load_file
    tensors = {name: it for file in files for name, it in load_file(file).items()}
    tensorlift.save(tensors, folder, pack=kind == "packed", checksums=True)
    if (config := Path(files[0]).with_name("config.json")).exists():
        shutil.copy(config, folder)
    return sorted(map(str, Path(folder).glob("*.safetensors")))


def _config_of(shapes: Shapes) -> dict[str, Any] | None:
    """What `from_pretrained` needs beside the weights."""
    if "x_embedder.weight" in shapes:
        return _FLUX
    if shapes == qwen():
        return _QWEN
    if "lm_head.weight" not in shapes:
        return None
    return {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "dtype": "bfloat16",
        "vocab_size": shapes["lm_head.weight"][0],
        "num_hidden_layers": sum(name.endswith("q_proj.weight") for name in shapes),
        "intermediate_size": 14_336,
        "num_key_value_heads": 8,
    }


def _attention(prefix: str, hidden: int, queries: int, keys: int) -> Shapes:
    return {
        f"{prefix}.self_attn.q_proj.weight": (queries, hidden),
        f"{prefix}.self_attn.k_proj.weight": (keys, hidden),
        f"{prefix}.self_attn.v_proj.weight": (keys, hidden),
        f"{prefix}.self_attn.o_proj.weight": (hidden, queries),
    }


def _bytes(shape: tuple[int, ...]) -> int:
    return 2 * math.prod(shape)


def _random_values(shape: tuple[int, ...], pool: NDArray[np.uint64], seed: int) -> NDArray[Any]:
    words = np.empty(_bytes(shape) // 8, np.uint64)
    keys = np.random.default_rng(seed).bit_generator
    for start in range(0, len(words), len(pool)):
        # A fresh key makes every block differ, much faster than fresh random values would.
        block = words[start : start + len(pool)]
        key = np.uint64(keys.random_raw()) & _SIGNS_AND_MANTISSAS
        np.bitwise_xor(pool[: len(block)], key, out=block)
    return words.view(numpy_dtype("BF16")).reshape(shape)
