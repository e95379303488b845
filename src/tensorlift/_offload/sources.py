"""How a unit gets from host memory to the GPU. Each form that it has there is a `HostCopy`."""

import ctypes
import operator
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from typing import Protocol, TypeAlias

from tensorlift._frameworks import Tensor
from tensorlift._frameworks.torch import TorchGpu, addresses_of, bytes_over
from tensorlift._move.run import Move, MoveRun
from tensorlift._offload.streams import CopyStream
from tensorlift._offload.weights import Unit
from tensorlift._os.machine import usable_cpus
from tensorlift._os.memory import allocate
from tensorlift._pump import IO, address_of
from tensorlift._pump.pinned import Pin

_MOST_PINNING_THREADS = 16

# Once it has been called, work that the caller queues comes after the copy.
Arrival: TypeAlias = Callable[[], None]


class Link:
    """The two ways to one GPU. On both, a copy starts behind the caller's queued work."""

    def __init__(self, gpu: TorchGpu, model_bytes: int) -> None:
        self.stream = CopyStream(gpu)
        self.gpu, self._model_bytes = gpu, model_bytes
        self.staging: Tensor = None  # On the GPU, for packed bytes.
        self._run: MoveRun | None = None

    def pump(self, pairs: Sequence[tuple[Tensor, Tensor]]) -> Arrival:
        """Copies to each first tensor, from memory that is not pinned."""
        if not self._run and not self.gpu.pump_reaches(IO()):
            return self.stream.copy(pairs)
        run = self._run = self._run or MoveRun(IO(), self._model_bytes, [self.gpu])
        moves = [
            Move(addresses_of(source), addresses_of(target), (target, source))
            for target, source in pairs
        ]
        run.submit(moves, self.gpu)
        tables = run.submitted
        return lambda: run.wait(tables)

    def stop(self) -> None:
        """Afterwards nothing is copying or computing. A copy not waited for may be partial."""
        run, self._run = self._run, None
        if run:
            run.close()
        self.stream.synchronize()


class HostCopy(Protocol):
    pinned_bytes: int

    def send(self, link: Link, targets: Sequence[Tensor]) -> Arrival:
        """Starts to fill a flat tensor of bytes on the GPU for each of the unit's weights."""

    def fill(self, link: Link, memory: Tensor) -> Arrival:
        """The same for one tensor that holds each weight at its offset."""

    def copy(self, link: Link, pairs: Sequence[tuple[Tensor, Tensor]]) -> Arrival:
        """Starts to fill each first tensor from the second, a part of a weight's host copy."""

    def close(self) -> None:
        """Unpins its memory. No copy may be under way."""


class Unpinned:
    """The weights stay where they were found, often in a mapped file, and go through the pump."""

    pinned_bytes = 0

    def __init__(self, unit: Unit) -> None:
        self._unit = unit

    def send(self, link: Link, targets: Sequence[Tensor]) -> Arrival:
        return self.copy(link, list(zip(targets, _host_bytes(self._unit), strict=True)))

    def fill(self, link: Link, memory: Tensor) -> Arrival:
        return self.send(link, self._unit.pieces(memory))

    def copy(self, link: Link, pairs: Sequence[tuple[Tensor, Tensor]]) -> Arrival:
        return link.pump(pairs)

    def close(self) -> None:
        pass


class Pinned(Unpinned):
    """The weights have moved into pinned memory, which the GPU reads by itself."""

    def __init__(self, unit: Unit, memory: object, pin: Pin) -> None:
        self._unit, self._bytes, self._pin = unit, bytes_over(memory)[: unit.nbytes], pin
        self._hosts = _host_bytes(unit)
        self.pinned_bytes = unit.weight_bytes

    def fill(self, link: Link, memory: Tensor) -> Arrival:
        """In one copy, unless `share_memory_` has moved a weight."""
        if all(map(operator.is_, _host_bytes(self._unit), self._hosts)):
            return self.copy(link, [(memory, self._bytes)])
        return super().fill(link, memory)

    def copy(self, link: Link, pairs: Sequence[tuple[Tensor, Tensor]]) -> Arrival:
        return link.stream.copy(pairs)

    def close(self) -> None:
        self._pin.close()


def pin_units(units: Sequence[Unit], gpu: int) -> Iterator[tuple[Unit, HostCopy]]:
    """Moves units into pinned memory, until the system refuses more.

    Each original goes as soon as its copy is made, so the model is never in memory twice.
    """
    refused = threading.Event()

    def copy(unit: Unit) -> tuple[Unit, object, Pin] | None:
        if refused.is_set():
            return None
        try:
            memory = allocate(unit.nbytes, huge_pages=True)
            for it in unit.weights:
                # Unlike torch's copy, this starts no threads of its own.
                ctypes.memmove(address_of(memory) + it.offset, it.host.data_ptr(), it.nbytes)
            return unit, memory, Pin(memory, gpu)
        except (MemoryError, OSError):
            refused.set()
            return None

    threads = ThreadPoolExecutor(min(_MOST_PINNING_THREADS, usable_cpus()))
    try:
        largest_first = sorted(units, key=lambda unit: -unit.nbytes)
        for future in as_completed([threads.submit(copy, unit) for unit in largest_first]):
            if copied := future.result():
                unit, memory, pin = copied
                for weight in unit.weights:
                    weight.move_host(memory)
                yield unit, Pinned(unit, memory, pin)
    finally:
        threads.shutdown(cancel_futures=True)


def _host_bytes(unit: Unit) -> list[Tensor]:
    return [weight.host for weight in unit.weights]
