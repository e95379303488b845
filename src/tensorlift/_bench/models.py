"""The contenders that fill, cast, stream and move."""

import importlib
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch

import tensorlift
import tensorlift.torch
from tensorlift._bench.contenders import Contender, Task, Tensors, allocate_only, by_load_file
from tensorlift._bench.digest import digests_of_tensors


def _module_of(tensors: Tensors) -> torch.nn.Module:
    """A tree of modules whose state has these names."""
    root = torch.nn.Module()
    for name, tensor in tensors.items():
        *path, last = name.split(".")
        module = root
        for step in path:
            if step not in module._modules:
                module.add_module(step, torch.nn.Module())
            module = module.get_submodule(step)
        module.register_parameter(last, torch.nn.Parameter(tensor, requires_grad=False))
    return root


def _state(task: Task, _: object) -> Tensors:
    return dict(task.state["model"].state_dict())


def _build_empty(task: Task) -> None:
    task.state["model"] = _module_of({n: it.zero_() for n, it in allocate_only(task).items()})


def _load_into(task: Task) -> None:
    tensorlift.load_into(task.state["model"], task.location)


def _load_state_dict(task: Task) -> None:
    load_file = importlib.import_module("safetensors.torch").load_file
    for file in task.files:
        task.state["model"].load_state_dict(load_file(file), strict=False)


_INTO = Contender("tensorlift.load_into", "", _load_into, prepare=_build_empty, collect=_state)
FILLERS = [
    _INTO,
    replace(
        _INTO,
        loader="safetensors",
        setting="load_state_dict",
        run=_load_state_dict,
        module="safetensors.torch",
    ),
]


def _load_cast(task: Task) -> Tensors:
    return tensorlift.load(task.location, device=task.device, dtype=torch.float16)


def _load_then_cast(task: Task) -> Tensors:
    load_file = importlib.import_module("safetensors.torch").load_file
    loaded = (load_file(file).items() for file in task.files)
    return {name: it.to(task.device).half() for items in loaded for name, it in items}


CASTERS = [
    Contender("tensorlift.load", "dtype=float16", _load_cast),
    Contender("safetensors", "load_file and to", _load_then_cast, "safetensors.torch"),
]

_Items = Iterator[tuple[str, Any]]


def _our_items(task: Task) -> _Items:
    return tensorlift.stream(task.location, device=task.device)


def _instant_items(task: Task) -> _Items:
    from instanttensor import safe_open

    with safe_open(list(task.files), framework="pt", device=task.device, copy=False) as file:
        yield from file.tensors()


def _fast_items(batch_bytes: int | None, task: Task) -> _Items:
    from fastsafetensors import ParallelLoader

    options: Any = {
        "max_batch_bytes": batch_bytes,
        "nogds": True,
        "bbuf_size_kb": 64 << 10,
        "borrowed_tensors": True,
        "accumulate_resident": False,
    }
    loader = ParallelLoader(None, task.files, device=task.device, use_tqdm_on_load=False, **options)
    yield from loader.iterate_weights()
    loader.close()


def _consume(items: Callable[[Task], _Items], task: Task) -> None:
    """Runs pure Python after each tensor, in all for as long as a plain load took."""
    owed = 0.0
    for _, tensor in items(task):
        del tensor
        started = time.perf_counter()
        owed += task.load_seconds / task.count
        while time.perf_counter() - started < owed:
            pass
        owed -= time.perf_counter() - started


def _digest_again(items: Callable[[Task], _Items], task: Task, _: object) -> Tensors:
    """The timed pass keeps no tensor, so a second one is checked."""
    return {name: digests_of_tensors({name: tensor})[name] for name, tensor in items(task)}


def _streamer(
    loader: str, setting: str, items: Callable[[Task], _Items], module: str, **environment: str
) -> Contender:
    run, collect = partial(_consume, items), partial(_digest_again, items)
    return Contender(loader, setting, run, module, environment, collect=collect)


OUR_STREAM = _streamer("tensorlift.stream", "busy consumer", _our_items, "tensorlift")
# The peers lend views of their buffers here, which is their fastest and smallest way.
PEER_STREAMS = [
    *(
        _streamer("InstantTensor", it, _instant_items, "instanttensor", INSTANTTENSOR_BACKEND=it)
        for it in ("BUFFERED", "MMAP")
    ),
    *(
        _streamer(
            "fastsafetensors",
            setting,
            partial(_fast_items, batch_bytes),
            "fastsafetensors",
            FASTSAFETENSORS_ODIRECT="0",
        )
        for setting, batch_bytes in (("by shard", None), ("batches of 1 GiB", 1 << 30))
    ),
]


def _build_mapped(task: Task) -> None:
    """As `from_pretrained` leaves a model: each parameter is a view of the mapped file."""
    task.state["model"] = _module_of(by_load_file("tensorlift.torch", replace(task, device="cpu")))


def _build_loaded(task: Task) -> None:
    task.state["model"] = _module_of(tensorlift.load(task.location, device=task.device))
    tensorlift.release()


def _move(back: bool, task: Task) -> None:
    tensorlift.move(task.state["model"], "cpu" if back else task.device)


def _module_to(back: bool, task: Task) -> None:
    task.state["model"].to("cpu" if back else task.device)


def _state_from_cpu(task: Task, _: object) -> Tensors:
    state = _state(task, None)
    if not all(tensor.is_cpu for tensor in state.values()):
        raise RuntimeError("some tensors are not on the CPU")
    return {name: tensor.to(task.device) for name, tensor in state.items()}


def movers(back: bool) -> list[Contender]:
    steps: Any = {
        "prepare": _build_loaded if back else _build_mapped,
        "collect": _state_from_cpu if back else _state,
    }
    return [
        Contender("tensorlift.move", "", partial(_move, back), **steps),
        Contender("Module.to", "", partial(_module_to, back), **steps),
    ]
