"""The contenders of the save job."""

import importlib
import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

import tensorlift
from tensorlift._bench.contenders import Contender, Task, Tensors
from tensorlift._os import memory, page_cache
from tensorlift._os.files import sync_file, write_at

_WRITE_BYTES = 4 << 20


def _save(task: Task, **options: Any) -> None:
    tensorlift.save(task.state["tensors"], task.output, **options)


def _save_later(task: Task) -> None:
    """The clock stops when the caller may go on. Python waits for the rest before the check."""
    tensors = task.state["tensors"]
    task.state["future"] = tensorlift.save(tensors, task.output, durable=False, wait=False)


def _save_file(task: Task) -> None:
    """The shards of the checkpoint, one after the other, as transformers saves them."""
    save_file = importlib.import_module("safetensors.torch").save_file
    with tensorlift.open(task.location) as checkpoint:
        for number, file in enumerate(checkpoint.files):
            shard: Tensors = {
                n: task.state["tensors"][n] for n, it in checkpoint.items() if it.file == file
            }
            save_file(shard, os.path.join(task.output, f"{number}.safetensors"))


def _write_disk(task: Task, direct: bool) -> None:
    """Files of the checkpoint's sizes, side by side and synced, from bytes already on the host."""
    block = memory.allocate(_WRITE_BYTES)
    block.write(os.urandom(_WRITE_BYTES))
    descriptors, writes = [], []
    for number, file in enumerate(task.files):
        path, size = os.path.join(task.output, str(number)), os.path.getsize(file)
        descriptors.append(descriptor := page_cache.open_to_write(path, size, bypass=direct))
        writes += [(offset, descriptor) for offset in range(0, size, _WRITE_BYTES)]
    with ThreadPoolExecutor(16) as pool:
        list(
            pool.map(lambda write: write_at(write[1], memoryview(block), write[0]), sorted(writes))
        )
        list(pool.map(sync_file, descriptors))
    for descriptor in descriptors:
        os.close(descriptor)


def _load_tensors(task: Task) -> None:
    task.state["tensors"] = tensorlift.load(task.location, device=task.device)
    tensorlift.release()  # The save pays for its own ring and threads.


def _load_masters(task: Task) -> None:
    task.state["tensors"] = tensorlift.load(task.location, device=task.device, dtype=torch.float32)
    tensorlift.release()


def load_saved(task: Task, _: object) -> Tensors:
    if "future" in task.state:
        task.state["future"].result()
    task.state.clear()
    return tensorlift.load(sorted(Path(task.output).glob("*.safetensors")), device=task.device)


_saver = partial(Contender, prepare=_load_tensors, collect=load_saved)


def _ours(setting: str, **options: Any) -> Contender:
    return _saver("tensorlift.save", setting, partial(_save, **options))


_PAST_THE_CACHE = Contender("disk", "O_DIRECT", partial(_write_disk, direct=True), checked=False)
SAVERS = [
    *([_PAST_THE_CACHE] if page_cache.STEERABLE else []),
    Contender("disk", "buffered", partial(_write_disk, direct=False), checked=False),
    _ours("durable"),
    _ours("durable, pack=True", pack=True),
    _ours("durable=False", durable=False),
    _ours("durable=False, checksums", durable=False, checksums=True),
    replace(
        _ours("durable, float32 as bfloat16", dtype=torch.bfloat16),
        prepare=_load_masters,
        dtype="BF16",
    ),
    _saver("tensorlift.save", "wait=False, until it returns", _save_later),
    _saver("safetensors", "save_file", _save_file, "safetensors.torch"),
]
