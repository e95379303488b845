"""The contenders that keep what they load from an S3 server, and their peers."""

import importlib
import json
import multiprocessing
import os
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch

import tensorlift
from tensorlift._bench import disk, remote
from tensorlift._bench.contenders import LOAD, Contender, Task, Tensors
from tensorlift._bench.digest import digests_of_tensors
from tensorlift._bench.s3_server import BUCKET

_PROCESSES = 4


def _load(task: Task, folder: str) -> Tensors:
    return tensorlift.load(task.location, device=task.device, io=tensorlift.IO(download_dir=folder))


def _load_first(task: Task) -> Tensors:
    return _load(task, task.output)


def _keep(task: Task) -> None:
    """Into a folder that outlasts the round. Only the first process finds it empty."""
    tensorlift.warm(task.location, io=tensorlift.IO(download_dir=task.state["kept"])).result()


def _load_second(task: Task) -> Tensors:
    return _load(task, task.state["kept"])


def _load_locally(task: Task) -> Tensors:
    return tensorlift.load(task.state["local_files"], device=task.device)


def _other_process(task: Task, together: Any, answers: Any) -> None:
    importlib.import_module("obstore")
    torch.zeros(1, device=task.device).item()
    together.wait()
    together.wait()
    tensors = _load_first(task)
    together.wait()
    answers.put(digests_of_tensors(tensors))


def _start_others(task: Task) -> None:
    context = multiprocessing.get_context("spawn")
    together, answers = context.Barrier(_PROCESSES, timeout=600), context.SimpleQueue()
    for _ in range(1, _PROCESSES):
        context.Process(target=_other_process, args=(task, together, answers), daemon=True).start()
    together.wait()
    task.state.update(together=together, answers=answers)


def _load_together(task: Task) -> Tensors:
    task.state["together"].wait()
    tensors = _load_first(task)
    task.state["together"].wait()
    return tensors


def _of_every_process(task: Task, tensors: Tensors) -> Tensors:
    own = digests_of_tensors(tensors)
    if any(task.state["answers"].get() != own for _ in range(1, _PROCESSES)):
        raise RuntimeError("the processes hold different bytes")
    return own


@contextmanager
def _program(
    options: list[str], location: str, device: str, environment: Mapping[str, str]
) -> Iterator[Iterator[str]]:
    """Gives the lines that it prints."""
    command = [sys.executable, "-P", "-m", "tensorlift", "run", *options]
    command += ["-m", "tensorlift._bench.first_token", location, device]
    variables = {**os.environ, "USE_HUB_KERNELS": "0", "HF_HUB_OFFLINE": "1", **environment}
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=variables) as process:
        assert process.stdout
        yield process.stdout


def seconds_of_imports() -> float:
    """Of the second run, since the first may wait for the disk."""
    for _ in range(2):
        started = time.perf_counter()
        with _program([], "", "cpu", {}) as lines:
            if not next(lines, None):
                raise ValueError("the job s3-start needs transformers")
            seconds = time.perf_counter() - started
    return seconds


def _first_token(task: Task, from_s3: bool, warm: bool) -> Tensors:
    location = f"s3://{BUCKET}" if from_s3 else os.path.dirname(task.state["local_files"][0])
    environment = {"TENSORLIFT_DOWNLOAD_DIR": task.output} if warm else {}
    started = time.perf_counter()
    with _program(["--warm", location] * warm, location, task.device, environment) as lines:
        times = [time.perf_counter() - started for _ in zip(range(2), lines, strict=False)]
        if not (digests := next(lines, None)):
            raise RuntimeError("the program made no token: the checkpoint must be a language model")
    task.state["details"]["Imports"], task.state["seconds"] = times
    return dict(json.loads(digests))


def _starter(setting: str, from_s3: bool, warm: bool) -> Contender:
    def prepare(task: Task) -> None:
        task.state["details"] = {}
        disk.ensure_cached(task.state["local_files"], small_pages=False)

    run = partial(_first_token, from_s3=from_s3, warm=warm)
    return Contender("tensorlift run", setting, run, oracle=not from_s3, prepare=prepare)


_ours = partial(Contender, LOAD.loader, module="obstore")
LOADERS = [
    remote.LOADERS[0],
    _ours("first into a download folder", _load_first),
    _ours("second from that folder", _load_second, start=_keep),
    _ours("local files", _load_locally),
    _ours(
        f"{_PROCESSES} processes into one folder",
        _load_together,
        prepare=_start_others,
        collect=_of_every_process,
    ),
    *remote.LOADERS[1:],
]
STARTERS = [
    _starter("local files", from_s3=False, warm=False),
    _starter("--warm URL", from_s3=True, warm=True),
    _starter("URL", from_s3=True, warm=False),
]
