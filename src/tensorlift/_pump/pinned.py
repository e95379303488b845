"""Pinned host memory of an exact size. torch would round it up to a power of two."""

import contextlib
import mmap
import weakref

from tensorlift._os.memory import share_with_children
from tensorlift._pump import _native


class Pin:
    """Keeps memory pinned until it is closed or dropped. No copy may be under way by then."""

    def __init__(self, memory: mmap.mmap, gpu: int) -> None:
        """Raises MemoryError where the driver refuses."""
        # A fork would otherwise copy the pages, or move them under a transfer.
        share_with_children(memory, False)
        try:
            _native.pin(memory, gpu)
        except _native.Failure as failure:
            raise MemoryError(f"cannot pin {len(memory):,} bytes: {failure.args[1]}") from None
        self.close = weakref.finalize(self, _unpin, memory, gpu)
        self.close.atexit = False


def _unpin(memory: mmap.mmap, gpu: int) -> None:
    # This fails only once CUDA itself has, and the memory must stay usable on the CPU.
    with contextlib.suppress(_native.Failure):
        _native.unpin(memory, gpu)
    share_with_children(memory, True)
