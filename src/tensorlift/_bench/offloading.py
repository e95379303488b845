"""The contenders that run a model whose weights are not all on the GPU.

The timed work is one pass: one token of a language model, or one step of FLUX at 1024 x 1024.
"""

import importlib
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

import tensorlift
from tensorlift._bench.contenders import Contender, Task, Tensors
from tensorlift._bench.libraries import import_library
from tensorlift._encodings import PACKED
from tensorlift._frameworks import open_device
from tensorlift._offload.manager import Manager

_LONG_PROMPT = 8192
_IMAGE_TOKENS, _TEXT_TOKENS = 64 * 64, 512

# Makes a CPU model run on the GPU. Returns how many bytes then stream, where that is known.
_SetUp = Callable[[Task, Any], int | None]


def _resident(task: Task, model: Any) -> int:
    tensorlift.move(model, task.device)
    return 0


def _ours(half: bool, task: Task, model: Any, **options: Any) -> int:
    budget = task.nbytes // 2 if half else task.state["least_bytes"]["pack" in options]
    return tensorlift.offload(model, task.device, gpu_bytes=budget, **options).streamed_bytes


def _accelerate_all(task: Task, model: Any) -> None:
    importlib.import_module("accelerate").cpu_offload(model, torch.device(task.device))


def _accelerate_half(task: Task, model: Any) -> None:
    accelerate = importlib.import_module("accelerate")
    limits = {torch.device(task.device).index: task.nbytes // 2, "cpu": 2 * task.nbytes}
    whole = list(model._no_split_modules)
    places = accelerate.infer_auto_device_map(model, limits, no_split_module_classes=whole)
    accelerate.dispatch_model(model, places, main_device=task.device)


def _diffusers(options: dict[str, Any], task: Task, model: Any) -> None:
    importlib.import_module("diffusers.hooks").apply_group_offloading(
        model, torch.device(task.device), use_stream=True, record_stream=True, **options
    )


def _inputs(model: Any, device: str, tokens: int = 1) -> Tensors:
    config, generator = model.config, torch.Generator().manual_seed(0)
    if hasattr(config, "vocab_size"):
        prompt = torch.randint(config.vocab_size, (1, tokens), generator=generator)
        return {"input_ids": prompt.to(device), "use_cache": False, "logits_to_keep": 1}
    shapes = {
        "hidden_states": (1, _IMAGE_TOKENS, config.in_channels),
        "encoder_hidden_states": (1, _TEXT_TOKENS, config.joint_attention_dim),
        "pooled_projections": (1, config.pooled_projection_dim),
        "timestep": (1,),
        "img_ids": (_IMAGE_TOKENS, 3),
        "txt_ids": (_TEXT_TOKENS, 3),
    }
    return {
        name: torch.rand(shape, generator=generator).to(device, torch.bfloat16)
        for name, shape in shapes.items()
    }


def _pass(model: Any, inputs: Tensors) -> Any:
    with torch.no_grad():
        return model(**inputs)[0]


def _seconds(task: Task, work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    open_device("torch", task.device).synchronize()
    return time.perf_counter() - started


def _start(module: str, task: Task) -> None:
    """Also starts cuBLAS, which would otherwise count as set-up."""
    importlib.import_module(module)
    import_library(False, task)
    ones = torch.ones(1, 1, 64, 64, dtype=torch.bfloat16, device=task.device)
    torch.nn.functional.scaled_dot_product_attention(ones @ ones, ones, ones)


def _prepare(set_up: _SetUp, task: Task) -> None:
    model = task.state["model"] = task.state["load"]()
    inputs = task.state["inputs"] = _inputs(model, task.device)
    gpu: Any = open_device("torch", task.device)
    managers = (Manager({"": model}, gpu, None, it) for it in (None, PACKED))
    task.state["least_bytes"] = [manager.least_bytes for manager in managers]
    details = task.state["details"] = {}

    def through_first_pass() -> None:
        if (streamed := set_up(task, model)) is not None:
            details["Streamed GB"] = streamed / 1e9
        _pass(model, inputs)

    details["Set-up s"] = _seconds(task, through_first_pass)
    if "input_ids" in inputs:
        long_pass = partial(_pass, model, _inputs(model, task.device, _LONG_PROMPT))
        _seconds(task, long_pass)
        details[f"{_LONG_PROMPT:,} tokens s"] = _seconds(task, long_pass)
    else:
        _pass(model, inputs)


def _run(task: Task) -> Tensors:
    return {"output": _pass(task.state["model"], task.state["inputs"])}


def _compare(task: Task, result: Tensors) -> Tensors:
    """The output must be that of a resident model, whose weights are then checked in turn."""
    model = tensorlift.move(task.state["load"](), task.device)
    outputs = (result["output"], _pass(model, task.state["inputs"]))
    if not torch.equal(*(it.to(task.device).contiguous().view(torch.uint8) for it in outputs)):
        raise RuntimeError("the output differs from that of a resident model")
    return dict(model.state_dict())


def _contender(loader: str, setting: str, set_up: _SetUp, module: str = "tensorlift") -> Contender:
    start, prepare = partial(_start, module), partial(_prepare, set_up)
    return Contender(loader, setting, _run, start=start, prepare=prepare, collect=_compare)


_BY_LEAF = {"offload_type": "leaf_level"}
_BY_BLOCK = {"offload_type": "block_level", "num_blocks_per_group": 1}

CONTENDERS = [
    _contender("resident", "", _resident),
    _contender("tensorlift.offload", "least", partial(_ours, False)),
    _contender("tensorlift.offload", "least, packed", partial(_ours, False, pack=True)),
    _contender("tensorlift.offload", "half", partial(_ours, True)),
    _contender("tensorlift.offload", "half, packed", partial(_ours, True, pack=True)),
    _contender("tensorlift.offload", "unpinned half", partial(_ours, True, host_bytes=0)),
    _contender("diffusers", "leaf level", partial(_diffusers, _BY_LEAF), "diffusers.hooks"),
    _contender("diffusers", "block level", partial(_diffusers, _BY_BLOCK), "diffusers.hooks"),
    _contender("accelerate", "cpu_offload", _accelerate_all, "accelerate"),
    _contender("accelerate", "half", _accelerate_half, "accelerate"),
]
