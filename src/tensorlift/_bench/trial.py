"""One timed run, in a process of its own.

The process reads its orders as a line of JSON, gets ready, says so, and waits for a second line.
"""

import gc
import importlib
import json
import os
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

import tensorlift
from tensorlift._bench.contenders import Contender, Task
from tensorlift._bench.digest import digests_of_tensors
from tensorlift._bench.jobs import make_job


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
    gc.collect()
    print("ready", file=answers)
    if sys.stdin.readline():
        run = measure_save if task.output else measure
        print(json.dumps(run(contender, task, orders["watch_gpu"])), file=answers)
    os._exit(0)  # Tearing down gigabytes in order only makes the benchmark longer.


def measure_save(contender: Contender, task: Task, watch_gpu: bool) -> dict[str, Any]:
    if contender.checked:
        task.tensors.update(tensorlift.load(task.location, device=task.device))
        tensorlift.release()  # The save pays for its own ring and threads.
    _, figures = _timed(contender, task, watch_gpu)
    if not contender.checked:
        return {"seconds": figures["seconds"]}
    for future in task.unfinished:
        future.result()
    task.tensors.clear()
    saved = sorted(Path(task.output).glob("*.safetensors"))
    return figures | {"digests": digests_of_tensors(tensorlift.load(saved, device=task.device))}


def _timed(contender: Contender, task: Task, watch_gpu: bool) -> tuple[Any, dict[str, Any]]:
    on_gpu = task.device != "cpu"
    figures: dict[str, Any] = {}
    with _host_peak(figures), _gpu_peak(figures, on_gpu, watch_gpu):
        started = time.perf_counter()
        result = contender.run(task)
        if on_gpu:
            torch.cuda.synchronize()
        figures["seconds"] = time.perf_counter() - started
    return result, figures


def measure(contender: Contender, task: Task, watch_gpu: bool) -> dict[str, Any]:
    result, figures = _timed(contender, task, watch_gpu)
    if not isinstance(result, dict):
        return {"seconds": result or figures["seconds"]}
    if task.device == "cpu" and "host_bytes" in figures:
        figures["host_bytes"] = max(0, figures["host_bytes"] - task.nbytes)
    if contender.checked:
        if any(tensor.device != torch.device(task.device) for tensor in result.values()):
            raise RuntimeError(f"some tensors are not on {task.device}")
        figures["digests"] = digests_of_tensors(result)
    return figures


@contextmanager
def _host_peak(figures: dict[str, Any]) -> Iterator[None]:
    def status(field: str) -> int:
        text = Path("/proc/self/status").read_text()
        return int(text.partition(f"{field}:")[2].split()[0]) << 10

    try:
        Path("/proc/self/clear_refs").write_text("5")  # Resets the high-water mark.
    except OSError:
        yield
        return
    before = status("VmRSS")
    yield
    figures["host_bytes"] = status("VmHWM") - before


@contextmanager
def _gpu_peak(figures: dict[str, Any], on_gpu: bool, watch: bool) -> Iterator[None]:
    """Some loaders allocate outside torch. Watching the driver sees that, but costs time."""
    if not on_gpu:
        yield
        return
    torch.cuda.reset_peak_memory_stats()
    reserved = torch.cuda.memory_reserved()
    free = [torch.cuda.mem_get_info()[0]]
    over = threading.Event()

    def sample() -> None:
        while watch and not over.wait(0.02):
            free.append(torch.cuda.mem_get_info()[0])

    watcher = threading.Thread(target=sample, daemon=True)
    watcher.start()
    yield
    over.set()
    watcher.join()
    figures["gpu_allocated_bytes"] = torch.cuda.max_memory_allocated()
    figures["gpu_reserved_bytes"] = torch.cuda.max_memory_reserved() - reserved
    figures["gpu_bytes"] = max(
        free[0] - min(*free, torch.cuda.mem_get_info()[0]), figures["gpu_reserved_bytes"]
    )


if __name__ == "__main__":
    main()
