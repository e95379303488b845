"""Copying torch tensors between the host and GPUs, a group at a time."""

import itertools
from collections.abc import Callable, Sequence
from contextlib import closing
from functools import partial
from typing import Any, TypeAlias

from tensorlift._frameworks import Tensor
from tensorlift._frameworks import torch as adapter
from tensorlift._frameworks.torch import addresses_of
from tensorlift._frameworks.torch.plain import is_bytes
from tensorlift._move.run import Move, MoveRun
from tensorlift._plan.batches import Batcher
from tensorlift._pump import IO, closing_on_error

Copies: TypeAlias = dict[int, Tensor]  # By the id of their originals.


class Mover:
    """Groups share a job, so the link does not idle between them.

    When a method raises, nothing is copying, and the groups that were not collected are empty.
    """

    def __init__(self, io: IO) -> None:
        self._io = io
        self._jobs: dict[bool, tuple[MoveRun, Batcher]] = {}  # By direction.
        self._uncollected: dict[object, Copies] = {}
        self._busy: set[Any] = set()  # GPUs that are copying from pinned tensors.

    def start(
        self, tensors: Sequence[Tensor], device: Any, later_bytes: int = 0
    ) -> Callable[[], Copies]:
        """Starts on the tensors that the pump can move. The result waits for their copies.

        `later_bytes` is how much other groups may add, which the ring is sized for.
        """
        to_host = device.kind == "host"
        by_gpu: dict[Any, list[Tensor]] = {}
        for tensor in filter(is_bytes, tensors):
            home = adapter.device_of(tensor)
            gpu = home if to_host else device
            if {home.kind, device.kind} == {"host", "gpu"} and gpu.pump_reaches(self._io):
                by_gpu.setdefault(gpu, []).append(tensor)
        if not by_gpu:
            return dict

        copies = self._uncollected[ticket := object()] = {}
        with closing_on_error(self.close):
            if not to_host:
                by_gpu[device] = self._start_pinned(by_gpu[device], device, copies)
            total = later_bytes + sum(it.nbytes for it in itertools.chain(*by_gpu.values()))
            if to_host not in self._jobs:
                self._jobs[to_host] = MoveRun(self._io, total, by_gpu, to_host), Batcher(total)
            job, batcher = self._jobs[to_host]
            for gpu, group in by_gpu.items():
                for part in batcher.split([tensor.nbytes for tensor in group]):
                    copies.update((id(it), device.empty_with_layout(it)) for it in group[part])
                    _queue(job, [(it, copies[id(it)]) for it in group[part]], gpu, to_host)
        return partial(self._collect, ticket, job, job.submitted)

    def close(self) -> None:
        try:
            while self._jobs:
                self._jobs.popitem()[1][0].close()
            self._synchronize()
        finally:
            while self._uncollected:
                self._uncollected.popitem()[1].clear()

    def _start_pinned(self, tensors: list[Tensor], gpu: Any, copies: Copies) -> list[Tensor]:
        """The GPU reads pinned tensors by itself, with no ring. Returns the others."""
        others = []
        for tensor in tensors:
            if gpu.is_pinned(tensor):
                self._busy.add(gpu)
                copy = copies[id(tensor)] = gpu.empty_with_layout(tensor)
                gpu.start_copy(copy, tensor.detach())
            else:
                others.append(tensor)
        return others

    def _synchronize(self) -> None:
        while self._busy:
            self._busy.pop().synchronize()

    def _collect(self, ticket: object, job: MoveRun, tables: int) -> Copies:
        if ticket not in self._uncollected:
            return {}
        with closing_on_error(self.close):
            job.wait(tables)
            self._synchronize()
        return self._uncollected.pop(ticket)


def copy_many(tensors: Sequence[Tensor], device: Any, io: IO) -> Copies:
    """Copies those tensors that the pump can move."""
    with closing(Mover(io)) as mover:
        return mover.start(tensors, device)()


def _queue(job: MoveRun, pairs: list[tuple[Tensor, Tensor]], gpu: Any, to_host: bool) -> None:
    sides = [pair[::-1] if to_host else pair for pair in pairs if pair[0].nbytes]
    moves = [
        Move(addresses_of(host), addresses_of(on_gpu), (on_gpu.detach(), host.detach()))
        for host, on_gpu in sides
    ]
    if moves:
        job.submit(moves, gpu)
