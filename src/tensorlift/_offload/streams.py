"""A side stream for copies from pinned memory."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from tensorlift._frameworks.torch import TorchGpu


class CopyStream:
    """Each copy is ordered by events against the caller's stream, so the CPU never waits.

    torch's allocator knows nothing of this stream. A target must therefore be kept until the
    caller's stream has waited for its copy, or until `synchronize`.
    """

    def __init__(self, gpu: TorchGpu) -> None:
        self._calls, self._gpu = gpu.calls, gpu.ordinal
        # Unpacking must not wait for long kernels.
        self._copies = gpu.calls.Stream(gpu.ordinal, priority=-1)
        self._compute = gpu.calls.current_stream(gpu.ordinal)
        self._spare_events: list[Any] = []  # Making one takes as long as queueing a copy.

    def follow_caller(self) -> None:
        """Comes before the other calls. A caller's new stream waits for the one before it."""
        current = self._calls.current_stream(self._gpu)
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
    def queueing(self) -> Iterator[Any]:
        """Makes this stream torch's current one, and gives it."""
        # Kernels that are already queued may still read what the targets hold now.
        self._wait(self._copies, self._record(self._compute))
        # torch's context for a stream would look up what `follow_caller` knows already.
        with self._calls.device(self._gpu):
            try:
                self._calls.set_stream(self._copies)
                yield self._copies
            finally:
                self._calls.set_stream(self._compute)

    def arrival(self) -> Callable[[], None]:
        """The result makes the caller's stream wait for all that has been queued here, once."""
        done = self._record(self._copies)
        return lambda: self._wait(self._compute, done)

    def _record(self, stream: Any) -> Any:
        return stream.record_event(self._spare_events.pop() if self._spare_events else None)

    def _wait(self, stream: Any, event: Any) -> None:
        stream.wait_event(event)
        self._spare_events.append(event)

    def synchronize(self) -> None:
        """Waits for the copies, and for every kernel that may read them."""
        self._calls.synchronize(self._gpu)
