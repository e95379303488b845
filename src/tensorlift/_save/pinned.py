"""The pinned part of a snapshot, which a GPU copies torch's tensors straight into."""

import contextlib
import mmap
from typing import cast

from tensorlift._frameworks import Tensor
from tensorlift._frameworks import torch as adapter
from tensorlift._frameworks.torch import bytes_of, bytes_over
from tensorlift._pump.pinned import Pin

# Some drivers fail or hang on a very large range.
WINDOW_BYTES = 1 << 30


class PinnedMemory:
    def __init__(self, memory: mmap.mmap, gpu: int) -> None:
        """Pins as much of it as the driver allows."""
        self._memory = memory
        self._windows: list[Pin] = []  # From the start, and with no gap.
        self._copying: set[adapter.TorchDevice] = set()
        with contextlib.suppress(MemoryError):
            for at in range(0, len(memory), WINDOW_BYTES):
                self._windows.append(Pin(memory, gpu, slice(at, at + WINDOW_BYTES)))

    def start_copy(self, tensor: Tensor, offset: int) -> bool:
        """Queues a contiguous tensor's bytes on its stream. False where that part is not pinned."""
        if offset + tensor.nbytes > len(self._windows) * WINDOW_BYTES:
            return False
        gpu = cast(adapter.TorchGpu, adapter.device_of(tensor))
        self._copying.add(gpu)
        rest, memory = bytes_of(tensor), bytes_over(self._memory)
        while len(rest):  # One copy cannot span two windows.
            count = min(len(rest), WINDOW_BYTES - offset % WINDOW_BYTES)
            gpu.start_copy(memory[offset : offset + count], rest[:count])
            rest, offset = rest[count:], offset + count
        return True

    def wait(self) -> None:
        while self._copying:
            self._copying.pop().synchronize()

    def unpin(self) -> None:
        while self._windows:
            self._windows.pop().close()
