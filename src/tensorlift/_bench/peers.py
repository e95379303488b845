"""Other loaders, at their defaults and at the best settings that we found for them."""

import importlib
import importlib.metadata
import sys
from functools import partial
from typing import Any

from tensorlift._bench.contenders import Contender, Task, Tensors, by_load_file

PREFETCH = "safetensors prefetch"
RUNAI = "Run:ai Model Streamer"

_DISTRIBUTIONS = {
    "safetensors": "safetensors",
    PREFETCH: "safetensors",
    "fastsafetensors": "fastsafetensors",
    "InstantTensor": "instanttensor",
    RUNAI: "runai-model-streamer",
}


def installed_versions(prefetch_from: str | None) -> dict[str, str | None]:
    """Each peer's version, or None. `prefetch_from` is a folder with a second safetensors."""
    versions: dict[str, str | None] = {}
    for loader, name in _DISTRIBUTIONS.items():
        path = [prefetch_from, *sys.path] if prefetch_from and loader == PREFETCH else sys.path
        found = next(iter(importlib.metadata.distributions(name=name, path=path)), None)
        versions[loader] = found.version if found else None
    if tuple(map(int, (versions[PREFETCH] or "0.0").split(".")[:2])) < (0, 9):
        versions[PREFETCH] = None
    return versions


_safetensors = partial(by_load_file, "safetensors.torch")
_safetensors_pread = partial(_safetensors, backend="pread")


def _safetensors_cloned(task: Task) -> Tensors:
    """On the CPU `load_file` only maps the file, and the clone does the loading."""
    return {name: tensor.clone() for name, tensor in _safetensors(task).items()}


def _prefetch(task: Task, threads: int | None = None) -> Tensors:
    """`threads` are shared out among the shards, which all load at once."""
    safe_open = importlib.import_module("safetensors").safe_open
    options = {} if threads is None else {"threads": max(1, threads // len(task.files))}
    handles = [safe_open(file, "pt", device=task.device) for file in task.files]
    loaders = [handle.prefetch(**options) for handle in handles]
    return {name: tensor for loader in loaders for name, tensor in loader}


def _fastsafetensors(task: Task, block_bytes: int | None = None, **options: Any) -> Tensors:
    from fastsafetensors import SafeTensorsFileLoader

    loader = SafeTensorsFileLoader(None, task.device, **options)
    loader.add_filenames({0: task.files})
    copying = {} if block_bytes is None else {"max_copy_block_size": block_bytes}
    buffers = loader.copy_files_to_device(**copying)
    return {name: buffers.get_tensor(name) for name in loader.get_keys()}


def _instanttensor(task: Task, **options: Any) -> Tensors:
    from instanttensor import safe_open

    with safe_open(list(task.files), framework="pt", device=task.device, **options) as file:
        return dict(file.tensors())


def by_runai(task: Task) -> Tensors:
    from runai_model_streamer import SafetensorsStreamer

    with SafetensorsStreamer() as streamer:
        streamer.stream_files(task.files, device=task.device)
        return dict(streamer.get_tensors())


def _fast(setting: str, direct: bool = False, **options: Any) -> Contender:
    environment = {} if direct else {"FASTSAFETENSORS_ODIRECT": "0"}
    run = partial(_fastsafetensors, **options)
    return Contender("fastsafetensors", setting, run, "fastsafetensors", environment)


def _instant(setting: str, backend: str | None = None, **options: Any) -> Contender:
    environment = {"INSTANTTENSOR_BACKEND": backend} if backend else {}
    run = partial(_instanttensor, **options)
    return Contender("InstantTensor", setting, run, "instanttensor", environment)


def _streamer(setting: str, **settings: str) -> Contender:
    environment = {f"RUNAI_STREAMER_{name}": value for name, value in settings.items()}
    return Contender(RUNAI, setting, by_runai, "runai_model_streamer", environment)


_FAST = [
    _fast("default", direct=True),
    _fast("nogds, buffered", nogds=True),
    _fast("nogds, buffered, 8 threads", nogds=True, max_threads=8),
    _fast("nogds, buffered, 64 MiB bounce", nogds=True, bbuf_size_kb=64 << 10),
]
_STREAMER = [
    _streamer("default"),
    _streamer("sync_buffered", FS_STRATEGY="sync_buffered"),
]

TO_GPU = [
    Contender("safetensors", "default", _safetensors, "safetensors.torch"),
    Contender(PREFETCH, "default", _prefetch, "safetensors.torch"),
    Contender(PREFETCH, "4 threads in all", partial(_prefetch, threads=4), "safetensors.torch"),
    Contender(PREFETCH, "16 threads in all", partial(_prefetch, threads=16), "safetensors.torch"),
    *_FAST,
    _instant("default"),
    _instant("BUFFERED", "BUFFERED"),
    _instant("MMAP", "MMAP"),
    *_STREAMER,
]
TO_HOST = [
    Contender("safetensors", "load_file and clone", _safetensors_cloned, "safetensors.torch"),
    Contender("safetensors", "pread", _safetensors_pread, "safetensors.torch"),
    *_FAST[:2],
    *_STREAMER,
]
