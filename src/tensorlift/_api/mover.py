"""Copying torch tensors between the host and GPUs, a group at a time."""

import itertools
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

from tensorlift._api.devices import pump_reaches
from tensorlift._api.memory import MemoryCopies, Row
from tensorlift._frameworks import Tensor
from tensorlift._frameworks import torch as adapter
from tensorlift._frameworks.torch_moving import Copies, is_bytes
from tensorlift._plan.batches import Batcher
from tensorlift._pump import IO


class Mover:
    """Groups share a job, so the link does not idle between them.

    When a method raises, nothing is copying, and the groups that were not collected are empty.
    """

    def __init__(self, io: IO) -> None:
        self._io = io
        self._jobs: dict[bool, tuple[MemoryCopies, Batcher]] = {}  # By direction.
        self._uncollected: dict[object, Copies] = {}

    def start(
        self, tensors: Sequence[Tensor], device: Any, later_bytes: int = 0
    ) -> Callable[[], Copies]:
        """Starts on the tensors that the pump can move. The result waits for their copies.

        `later_bytes` is how much other groups may add, which the ring is sized for.
        """
        outward = device.kind == "host"
        by_gpu: dict[Any, list[Tensor]] = {}
        for tensor in filter(is_bytes, tensors):
            home = adapter.device_of(tensor)
            gpu = home if outward else device
            if {home.kind, device.kind} == {"host", "cuda"} and pump_reaches(gpu.ordinal, self._io):
                by_gpu.setdefault(gpu, []).append(tensor)
        if not by_gpu:
            return dict

        copies = self._uncollected[ticket := object()] = {}
        with self._guarded():
            if outward not in self._jobs:
                total = later_bytes + sum(it.nbytes for it in itertools.chain(*by_gpu.values()))
                self._jobs[outward] = MemoryCopies(self._io, total, outward), Batcher(total)
            job, batcher = self._jobs[outward]
            for gpu, group in by_gpu.items():
                for part in batcher.split([tensor.nbytes for tensor in group]):
                    copies.update((id(it), device.empty_with_layout(it)) for it in group[part])
                    _queue(job, [(it, copies[id(it)]) for it in group[part]], gpu, outward)
        return partial(self._collect, ticket, job, job.batches)

    def close(self) -> None:
        try:
            while self._jobs:
                self._jobs.popitem()[1][0].close()
        finally:
            while self._uncollected:
                self._uncollected.popitem()[1].clear()

    def _collect(self, ticket: object, job: MemoryCopies, batches: int) -> Copies:
        if ticket not in self._uncollected:
            return {}
        with self._guarded():
            job.wait(job.pending_bytes, job.batches - batches)
        return self._uncollected.pop(ticket)

    @contextmanager
    def _guarded(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            self.close()
            # A traceback keeps its frames' variables, and with them the memory.
            traceback.clear_frames(error.__traceback__)
            raise


def _queue(job: MemoryCopies, pairs: list[tuple[Tensor, Tensor]], gpu: Any, outward: bool) -> None:
    sides = [pair[::-1] if outward else pair for pair in pairs if pair[0].nbytes]
    if rows := [Row(_addresses(host), _addresses(on_gpu)) for host, on_gpu in sides]:
        job.queue(rows, [tensor.detach() for tensor in itertools.chain(*sides)], gpu)


def _addresses(tensor: Tensor) -> range:
    return range(tensor.data_ptr(), tensor.data_ptr() + tensor.nbytes)
