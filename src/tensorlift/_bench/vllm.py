"""The contenders that fill one of vLLM's own models, through one of its load formats."""

import importlib
import json
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import torch

import tensorlift
from tensorlift._bench.contenders import Contender, Task, Tensors, allocate_only
from tensorlift._bench.cuts import PARTS, RANK

# vLLM cuts these by their columns, and all other matrices by their rows.
_CUT_BY_COLUMNS = ("o_proj.weight", "down_proj.weight")


def _vllm(module: str) -> Any:
    return importlib.import_module(f"vllm.{module}")


def _start(load_format: str, one_rank: bool, packed: bool, task: Task) -> None:
    """Does what a worker does before it builds its model."""
    folder = Path((task.copies["packed"] if packed else task.files)[0]).parent
    (architecture,) = json.loads((folder / "config.json").read_text())["architectures"]
    # Or vLLM would start another process, only to look at this class.
    registry = _vllm("model_executor.models").ModelRegistry
    registry.register_model(architecture, registry._try_load_model_cls(architecture))
    _vllm("plugins").load_general_plugins()
    arguments = _vllm("engine.arg_utils").EngineArgs(
        model=str(folder),
        load_format=load_format,
        skip_tokenizer_init=True,
        enforce_eager=True,
        use_tqdm_on_load=False,
    )
    config = task.state["config"] = arguments.create_engine_config()
    distributed = _vllm("distributed")
    with _vllm("config").set_current_vllm_config(config), tempfile.TemporaryDirectory() as meeting:
        distributed.init_distributed_environment(1, 0, f"file://{meeting}/store", 0, "gloo")
        distributed.initialize_model_parallel(1, backend="gloo")
    if one_rank:  # Loading sends nothing between ranks, so the others need not exist.
        group = distributed.get_tp_group()
        group.world_size, group.rank_in_group = PARTS, RANK


def _build(task: Task, device: str | None = None) -> None:
    config, loaders = task.state["config"], _vllm("model_executor.model_loader")
    torch.set_default_dtype(config.model_config.dtype)
    with _vllm("config").set_current_vllm_config(config), torch.device(device or task.device):
        model = task.state["model"] = loaders.utils.initialize_model(config)
    for parameter in model.parameters():
        parameter.data.zero_()  # A loader need not write to padding.
    task.state["loader"] = loaders.get_model_loader(config.load_config)


def _load(task: Task) -> None:
    config = task.state["config"]
    with _vllm("config").set_current_vllm_config(config):
        task.state["loader"].load_weights(task.state["model"], config.model_config)


def _parameters(task: Task, _: object) -> Tensors:
    return {name: it.data for name, it in task.state["model"].named_parameters()}


def _build_on_meta(task: Task) -> None:
    _build(task, "meta")
    task.state["weights"] = sorted(allocate_only(task, "meta").items())


def _load_no_bytes(task: Task) -> None:
    task.state["model"].load_weights(iter(task.state["weights"]))


def _load_parts(task: Task) -> None:
    with tensorlift.open(task.location) as checkpoint:
        select = {
            name: tensorlift.Part(int(name.endswith(_CUT_BY_COLUMNS)), RANK, PARTS)
            if len(info.shape) == 2
            else ...
            for name, info in checkpoint.items()
        }
        task.state["parts"] = checkpoint.load(device=task.device, select=select)


def _load_whole(task: Task) -> None:
    task.state["tensors"] = tensorlift.load(task.location, device=task.device)


def _format(
    loader: str, setting: str, load_format: str, one_rank: bool = False, **options: Any
) -> Contender:
    start = partial(_start, load_format, one_rank, options.get("copy") == "packed")
    steps: Any = {"start": start, "prepare": _build, "collect": _parameters}
    return Contender(loader, setting, _load, "vllm", **steps | options)


def _default(one_rank: bool) -> Contender:
    return _format("vLLM", "default", "auto", one_rank, oracle=True)


def _ours(one_rank: bool) -> Contender:
    return _format("tensorlift in vLLM", "", "tensorlift", one_rank)


def _no_bytes(one_rank: bool) -> Contender:
    steps: Any = {"start": partial(_start, "auto", one_rank, False), "prepare": _build_on_meta}
    return Contender("vLLM's Python", "no bytes", _load_no_bytes, "vllm", checked=False, **steps)


def peers(cold: bool) -> list[Contender]:
    """At their defaults they read past the page cache, which suits only a cold file."""
    if cold:
        return [
            _format("fastsafetensors", "in vLLM", "fastsafetensors"),
            _format("InstantTensor", "in vLLM", "instanttensor"),
        ]
    buffered = {"FASTSAFETENSORS_ODIRECT": "0"}
    return [
        _format("fastsafetensors", "in vLLM", "fastsafetensors", environment=buffered),
        *(
            _format(
                "InstantTensor",
                f"in vLLM, {backend}",
                "instanttensor",
                environment={"INSTANTTENSOR_BACKEND": backend},
            )
            for backend in ("BUFFERED", "MMAP")
        ),
    ]


WHOLE = [
    _default(False),
    _ours(False),
    _no_bytes(False),
    Contender("tensorlift.load", "no model", _load_whole, checked=False),
]
PACKED = _format("tensorlift in vLLM", "packed", "tensorlift", copy="packed")
ONE_RANK = [
    _default(True),
    _ours(True),
    _no_bytes(True),
    Contender("tensorlift.load", "the same parts", _load_parts, checked=False),
]
