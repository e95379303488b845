"""The contenders that use safetensors' API: slices, JAX, and lazy loads on the CPU."""

import importlib
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch.utils.dlpack import from_dlpack

import tensorlift
from tensorlift._bench.contenders import WITHOUT_NATIVE, Contender, Task, Tensors, by_load_file
from tensorlift._bench.cuts import PARTS, RANK, eighth

_PACKAGES = ("tensorlift", "safetensors")


def _by_get_slice(package: str, dim: int, task: Task) -> Tensors:
    tensors = {}
    for path in task.files:
        with importlib.import_module(package).safe_open(path, "pt", task.device) as file:
            for name in file.keys():  # noqa: SIM118
                part = file.get_slice(name)
                tensors[name] = part[eighth(dim, part.get_shape())]
    return tensors


def _by_parts(dim: int, task: Task) -> Tensors:
    part = tensorlift.Part(dim, RANK, PARTS)
    with tensorlift.open(task.location) as checkpoint:
        select = {name: part if len(it.shape) > 1 else ... for name, it in checkpoint.items()}
        return checkpoint.load(device=task.device, select=select)


def slicers(dim: int) -> list[Contender]:
    return [
        Contender("tensorlift.load", "Part", partial(_by_parts, dim)),
        *(Contender(p, "get_slice", partial(_by_get_slice, p, dim), p) for p in _PACKAGES),
    ]


def _start_jax(task: Task) -> None:
    importlib.import_module("jax.numpy").zeros(1).block_until_ready()


def _into_jax(module: str, task: Task) -> Any:
    return importlib.import_module("jax").block_until_ready(by_load_file(module, task))


def _natively_into_jax(task: Task) -> Tensors:
    return tensorlift.load(task.location, device=task.device, framework="jax")


def _by_device_put(task: Task) -> Any:
    """The best that plain JAX does with arrays that were read at full speed."""
    jax = importlib.import_module("jax")
    arrays = tensorlift.stream(task.location, framework="numpy", read_ahead_bytes=2 << 30)
    return jax.block_until_ready({name: jax.device_put(array) for name, array in arrays})


def _from_dlpack(task: Task, arrays: Tensors) -> Tensors:
    return {name: from_dlpack(array) for name, array in arrays.items()}


def _from_numpy(task: Task, arrays: Tensors) -> Tensors:
    return {
        name: torch.from_numpy(array.reshape(-1).view("u1"))
        .view(getattr(torch, array.dtype.name))
        .view(array.shape)
        for name, array in arrays.items()
    }


_JAX = Contender(
    "tensorlift.load",
    "jax",
    _natively_into_jax,
    "tensorlift.flax",
    # Several processes wait their turn on one GPU.
    {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"},
    start=_start_jax,
    collect=_from_dlpack,
)
INTO_JAX = [
    _JAX,
    replace(_JAX, loader="tensorlift.stream", setting="NumPy, then device_put", run=_by_device_put),
    *(
        replace(_JAX, loader=p, setting="flax.load_file", run=partial(_into_jax, m), module=m)
        for p in _PACKAGES
        for m in [f"{p}.flax"]
    ),
]


def _start_numpy(task: Task) -> None:
    importlib.import_module("ml_dtypes")  # Without it, safetensors does not know bfloat16.


def _keys(package: str, task: Task) -> None:
    for path in task.files:
        with importlib.import_module(package).safe_open(path, "pt") as file:
            file.keys()


ON_THE_CPU = [
    Contender(p, f"{kind}.load_file", partial(by_load_file, f"{p}.{kind}"), f"{p}.{kind}", **more)
    for kind, more in dict[str, dict[str, Any]](
        torch={}, numpy={"start": _start_numpy, "collect": _from_numpy}
    ).items()
    for p in _PACKAGES
]
ON_THE_CPU += [
    replace(it, setting=f"{it.setting}, no native module", environment=WITHOUT_NATIVE)
    for it in ON_THE_CPU
    if it.loader == "tensorlift"
]
LISTERS = [Contender(p, "safe_open, keys", partial(_keys, p), p, checked=False) for p in _PACKAGES]
