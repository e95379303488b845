"""Checkpoints with the shapes of real models and random bf16 values."""

import json
import math
import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

Shapes = dict[str, tuple[int, ...]]

_SHARD_BYTES = 5 * 10**9
_BLOCK_WORDS = 2 << 20
# Clears the top exponent bit of four bf16 values, which leaves each finite and below 2.
_FINITE = np.uint64(0xBFFF_BFFF_BFFF_BFFF)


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


def adapter() -> Shapes:
    """A LoRA adapter of rank 32."""
    shapes: Shapes = {}
    for module in range(1000):
        shapes[f"base_model.layers.{module}.lora_A.weight"] = (32, 2048)
        shapes[f"base_model.layers.{module}.lora_B.weight"] = (2048, 32)
    return shapes


SHAPES: dict[str, Callable[[], Shapes]] = {"dense": dense, "moe": moe, "adapter": adapter}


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
    shards = list(_shards(shapes))
    names = [f"model-{n:05}-of-{len(shards):05}.safetensors" for n in range(1, len(shards) + 1)]
    if len(shards) == 1:
        names = ["model.safetensors"]
    else:
        weight_map = {t: name for name, shard in zip(names, shards, strict=True) for t in shard}
        index = {"metadata": {"total_size": total_bytes(shapes)}, "weight_map": weight_map}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))
    with ThreadPoolExecutor() as pool:
        list(pool.map(_write_shard, shards, (folder / n for n in names), range(len(shards))))


def _attention(prefix: str, hidden: int, queries: int, keys: int) -> Shapes:
    return {
        f"{prefix}.self_attn.q_proj.weight": (queries, hidden),
        f"{prefix}.self_attn.k_proj.weight": (keys, hidden),
        f"{prefix}.self_attn.v_proj.weight": (keys, hidden),
        f"{prefix}.self_attn.o_proj.weight": (hidden, queries),
    }


def _bytes(shape: tuple[int, ...]) -> int:
    return 2 * math.prod(shape)


def _shards(shapes: Shapes) -> Iterator[Shapes]:
    shard: Shapes = {}
    filled = 0
    for name, shape in shapes.items():
        if shard and filled + _bytes(shape) > _SHARD_BYTES:
            yield shard
            shard, filled = {}, 0
        shard[name] = shape
        filled += _bytes(shape)
    yield shard


def _write_shard(shapes: Shapes, path: Path, seed: int) -> None:
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    size = 0
    for name in sorted(shapes):
        offsets = [size, size := size + _bytes(shapes[name])]
        header[name] = {"dtype": "BF16", "shape": shapes[name], "data_offsets": offsets}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)

    random = np.random.default_rng(seed)
    pool = random.bit_generator.random_raw(_BLOCK_WORDS) & _FINITE
    block = np.empty_like(pool)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for start in range(0, size, block.nbytes):
            # A fresh key makes every block differ, much faster than fresh random values would.
            np.bitwise_xor(pool, np.uint64(random.bit_generator.random_raw()) & _FINITE, out=block)
            file.write(block.view(np.uint8)[: size - start].data)
        file.flush()
        os.fsync(file.fileno())
