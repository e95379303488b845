"""Copying pinned memory to a GPU beside the caller's stream, into two buffers that take turns."""

from collections.abc import Callable, Sequence
from mmap import mmap
from typing import NamedTuple

import torch

from tensorlift._format.entries import Entry
from tensorlift._frameworks.torch import TorchGpu, bytes_over


class HostRun(NamedTuple):
    memory: mmap
    start: int
    nbytes: int
    target: int  # Its offset in the buffer.


class AlternatingUploads:
    def __init__(self, gpu: TorchGpu) -> None:
        self._gpu = gpu
        self._caller = gpu.calls.current_stream(gpu.ordinal)
        self._stream = gpu.calls.Stream(gpu.ordinal, priority=-1)
        self._buffers: list[torch.Tensor | None] = [None, None]

    def start(self, runs: Sequence[HostRun]) -> tuple[int, Callable[[], None]]:
        """Returns the buffer's address, and a function that makes the caller's stream wait for it.

        The caller must have finished with the buffer of the last call but one.
        """
        buffer = self._next_buffer(max(it.target + it.nbytes for it in runs))
        copies = [
            (buffer[it.target :][: it.nbytes], bytes_over(it.memory)[it.start :][: it.nbytes])
            for it in runs
        ]
        with self._gpu.calls.device(self._gpu.ordinal), self._gpu.calls.stream(self._stream):
            for target, source in copies:
                target.copy_(source, non_blocking=True)
        arrived = self._stream.record_event()
        return buffer.data_ptr(), lambda: self._caller.wait_event(arrived)

    def close(self) -> None:
        """The allocator does not know of this stream, so no copy may outlast its buffer."""
        self._stream.synchronize()
        self._buffers = [None, None]

    def _next_buffer(self, nbytes: int) -> torch.Tensor:
        self._buffers.reverse()
        if (buffer := self._buffers[0]) is None or len(buffer) < nbytes:
            nbytes += nbytes // 8  # Later calls differ a little.
            buffer = self._buffers[0] = None
            buffer = self._buffers[0] = self._gpu.allocate(Entry("U8", (nbytes,), (0, nbytes)))[0]
            # The allocator may hand back a block that work on the caller's stream still reads.
            self._stream.wait_stream(self._caller)
        assert buffer is not None
        return buffer
