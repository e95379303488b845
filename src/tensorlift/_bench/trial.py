"""One timed run, in a process of its own.

The process reads its orders as a line of JSON, gets ready, says so, and waits for a second line,
which holds the seconds of the last plain load.
"""

import dataclasses
import gc
import importlib
import json
import os
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from tensorlift._bench.contenders import Contender, Task
from tensorlift._bench.digest import digests_of_tensors
from tensorlift._bench.jobs import make_job
from tensorlift._os import memory
from tensorlift._os.machine import restrict_to_cpus
from tensorlift._pump import take_peak_pinned_bytes


def main() -> None:
    # Loaders print, so the parent is answered on a descriptor of its own.
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    orders = json.loads(sys.stdin.readline())
    task = Task(**orders["task"])
    job = make_job(orders["job"], gpu=task.device != "cpu")
    contender = next(c for c in job.contenders if c.name == orders["contender"])

    importlib.import_module(contender.module)
    torch.zeros(1, device=task.device).item()
    if contender.start:
        contender.start(task)
    gc.collect()
    print("ready", file=answers)
    if line := sys.stdin.readline():
        task = dataclasses.replace(task, load_seconds=float(line))
        figures = measure(contender, task, orders["watch_gpu"])
        for figure, tensors_there in (("host_bytes", job.fills_host), ("gpu_bytes", job.fills_gpu)):
            if figure in figures:
                figures[f"extra_{figure}"] = max(0, figures[figure] - task.nbytes * tensors_there)
        print(json.dumps(figures), file=answers)
    os._exit(0)  # Tearing down gigabytes in order only makes the benchmark longer.


def measure(contender: Contender, task: Task, watch_gpu: bool) -> dict[str, Any]:
    on_gpu = task.device != "cpu"
    if contender.prepare:
        contender.prepare(task)
    if on_gpu:
        torch.cuda.synchronize()
    if task.cpus:
        restrict_to_cpus(task.cpus)
        torch.set_num_threads(task.cpus)
    figures: dict[str, Any] = {"details": task.state.get("details", {})}
    take_peak_pinned_bytes()
    with _host_peak(figures), _gpu_peak(figures, on_gpu, watch_gpu):
        started, cpu_started = time.perf_counter(), time.process_time()
        result = contender.run(task)
        if on_gpu:
            torch.cuda.synchronize()
        # A contender that starts a program times that itself.
        figures["seconds"] = task.state.get("seconds", time.perf_counter() - started)
        figures["cpu_seconds"] = time.process_time() - cpu_started
    figures["pinned_cache_bytes"] = take_peak_pinned_bytes()
    if contender.collect:
        result = contender.collect(task, result)
    if not isinstance(result, dict):
        return {"seconds": result or figures["seconds"]}
    if contender.checked:
        tensors = {name: it for name, it in result.items() if isinstance(it, torch.Tensor)}
        if any(tensor.device != torch.device(task.device) for tensor in tensors.values()):
            raise RuntimeError(f"some tensors are not on {task.device}")
        figures["digests"] = result | digests_of_tensors(tensors)
    return figures


@contextmanager
def _host_peak(figures: dict[str, Any]) -> Iterator[None]:
    before = memory.reset_peak_resident()
    yield
    if before is not None:
        figures["host_bytes"] = memory.peak_resident() - before


@contextmanager
def _gpu_peak(figures: dict[str, Any], on_gpu: bool, watch: bool) -> Iterator[None]:
    """Some loaders allocate outside torch. Watching the driver sees that, but costs time."""
    if not on_gpu:
        yield
        return
    torch.cuda.reset_peak_memory_stats()
    allocated, reserved = torch.cuda.memory_allocated(), torch.cuda.memory_reserved()
    free = [torch.cuda.mem_get_info()[0]]
    over = threading.Event()

    def sample() -> None:
        while not over.wait(0.02):
            free.append(torch.cuda.mem_get_info()[0])

    watcher = threading.Thread(target=sample, daemon=True)
    if watch:  # Only in the warm-up, since a second thread also rules out the direct route.
        watcher.start()
    yield
    over.set()
    if watch:
        watcher.join()
    figures["gpu_allocated_bytes"] = torch.cuda.max_memory_allocated() - allocated
    figures["gpu_reserved_bytes"] = torch.cuda.max_memory_reserved() - reserved
    figures["gpu_bytes"] = max(
        free[0] - min(*free, torch.cuda.mem_get_info()[0]), figures["gpu_reserved_bytes"]
    )


if __name__ == "__main__":
    main()
