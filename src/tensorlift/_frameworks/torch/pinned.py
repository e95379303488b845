"""Our own host memory, pinned so that a GPU can copy tensors straight into it.

torch's pinned allocator would round the size up to a power of two, and never give it back.
"""

import contextlib
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

from tensorlift._frameworks import torch as adapter

# Some drivers fail or hang on a very large range.
WINDOW_BYTES = 1 << 30

_PORTABLE = 1  # For all GPUs.


class PinnedMemory:
    def __init__(self, memory: memoryview, gpu: int) -> None:
        """`memory` starts at a page, and must be unpinned before it is freed."""
        self._memory, self._gpu = memory, gpu
        self._windows: list[torch.Tensor] = []  # Pinned, from the start and with no gap.
        self._pinned_bytes = 0
        self._copying: set[adapter.TorchDevice] = set()

    def pin(self) -> None:
        """As much of it as the driver allows."""
        # CUDA remembers a refusal for each thread, and would blame it on the caller's next kernel.
        with contextlib.suppress(RuntimeError), ThreadPoolExecutor(1) as thread:
            thread.submit(self._pin_windows).result()

    def _pin_windows(self) -> None:
        with torch.cuda.device(self._gpu):
            for at in range(0, len(self._memory), WINDOW_BYTES):
                window = torch.frombuffer(self._memory[at : at + WINDOW_BYTES], dtype=torch.uint8)
                if int(_runtime().cudaHostRegister(window.data_ptr(), len(window), _PORTABLE)):
                    return
                self._windows.append(window)
                self._pinned_bytes += len(window)

    def start_copy(self, tensor: Any, offset: int) -> bool:
        """Queues a contiguous tensor's bytes on its stream. False where that part is not pinned."""
        if offset + tensor.nbytes > self._pinned_bytes:
            return False
        self._copying.add(adapter.device_of(tensor))
        rest = tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8)
        while len(rest):  # One copy cannot span two windows.
            number, start = divmod(offset, WINDOW_BYTES)
            target = self._windows[number][start : start + len(rest)]
            target.copy_(rest[: len(target)], non_blocking=True)
            rest, offset = rest[len(target) :], offset + len(target)
        return True

    def wait(self) -> None:
        while self._copying:
            self._copying.pop().synchronize()

    def unpin(self) -> None:
        self._pinned_bytes = 0
        with torch.cuda.device(self._gpu):
            while self._windows:
                _runtime().cudaHostUnregister(self._windows.pop().data_ptr())


def _runtime() -> Any:
    return torch.cuda.cudart()  # type: ignore[no-untyped-call]
