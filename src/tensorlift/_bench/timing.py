"""Measuring a piece of work in this process, for the jobs that start no others."""

import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import torch

from tensorlift._bench.rounds import Row
from tensorlift._os import memory


@contextmanager
def timing(row: Row, new_bytes: int = 0, watch_memory: bool = True) -> Iterator[None]:
    with peaks(row, new_bytes) if watch_memory else nullcontext():
        _synchronize()
        started, cpu_started = time.perf_counter(), time.process_time()
        yield
        _synchronize()
        row.timings.append(time.perf_counter() - started)
        row.cpu_timings.append(time.process_time() - cpu_started)


@contextmanager
def peaks(row: Row, new_bytes: int = 0, held_bytes: int = 0) -> Iterator[None]:
    """Records the extra memory that the work takes.

    Args:
        new_bytes: Those of tensors that the work must make, which are not extra.
        held_bytes: Host memory that was taken for the work beforehand.
    """
    if gpu := torch.cuda.is_available():
        _synchronize()
        torch.cuda.reset_peak_memory_stats()
    on_gpu, on_host = torch.cuda.memory_allocated(), memory.reset_peak_resident()
    yield
    extra = {}
    if on_host is not None:
        on_host += 0 if gpu else new_bytes
        extra["extra_host_bytes"] = memory.peak_resident() - on_host + held_bytes
    if gpu:
        extra["extra_gpu_bytes"] = torch.cuda.max_memory_allocated() - on_gpu - new_bytes
    row.peaks |= {name: max(it, row.peaks.get(name, 0)) for name, it in extra.items()}


def _synchronize() -> None:
    if torch.cuda.is_available():
        torch.cuda.synchronize()
