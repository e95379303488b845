"""A side stream for copies from pinned memory, and the CUDA state that offloading looks at."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

cuda: Any = torch.cuda


class CopyStream:
    """Each copy is ordered by events against the caller's stream, so the CPU never waits.

    torch's allocator knows nothing of this stream. A target must therefore be kept until the
    caller's stream has waited for its copy, or until `synchronize`.
    """

    def __init__(self, gpu: int) -> None:
        self._gpu = gpu
        self._copies = cuda.Stream(gpu, priority=-1)  # Unpacking must not wait for long kernels.
        self._compute = cuda.current_stream(gpu)

    def follow_caller(self) -> None:
        """Comes before the other calls. A caller's new stream waits for the one before it."""
        current = cuda.current_stream(self._gpu)
        if current != self._compute:
            current.wait_stream(self._compute)
            self._compute = current

    def copy(self, pairs: Iterable[tuple[torch.Tensor, torch.Tensor]]) -> Callable[[], None]:
        """Copies to each first tensor. The result makes the caller's stream wait for that."""
        with self.queueing():
            for target, source in pairs:
                target.copy_(source, non_blocking=True)
        return self.arrival()

    @contextmanager
    def queueing(self) -> Iterator[int]:
        """Makes this stream torch's current one, and gives its handle."""
        # Kernels that are already queued may still read what the targets hold now.
        self._copies.wait_stream(self._compute)
        with cuda.stream(self._copies):
            yield self._copies.cuda_stream

    def arrival(self) -> Callable[[], None]:
        """The result makes the caller's stream wait for all that has been queued here."""
        done = self._copies.record_event()
        return lambda: self._compute.wait_event(done)

    def synchronize(self) -> None:
        """Waits for the copies, and for every kernel that may read them."""
        cuda.synchronize(self._gpu)


def is_capturing() -> bool:
    return bool(cuda.is_current_stream_capturing())


def release_cached_memory() -> None:
    cuda.empty_cache()
