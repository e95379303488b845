"""Pinned host memory of an exact size. torch would round it up to a power of two."""

import contextlib
import mmap
import os
import weakref

from tensorlift._os.memory import share_with_children
from tensorlift._pump.compiled import NATIVE_PROBLEM, Failure, _native

_WHOLE = slice(None)


class Pin:
    """Keeps memory pinned until it is closed or dropped. No copy may be under way by then."""

    def __init__(self, memory: mmap.mmap, gpu: int, part: slice = _WHOLE) -> None:
        """Raises MemoryError where the driver refuses. The parts of one memory close together."""
        if NATIVE_PROBLEM:
            raise MemoryError(f"cannot pin memory: the native module {NATIVE_PROBLEM}")
        view = memoryview(memory)[part]
        try:
            _native.pin(view, gpu)
        except Failure as failure:
            raise MemoryError(f"cannot pin {len(view):,} bytes: {failure.args[1]}") from None
        # A fork would otherwise copy the pages, or move them under a transfer.
        share_with_children(memory, False)
        self.close = weakref.finalize(self, _unpin, memory, view, gpu, os.getpid())
        self.close.atexit = False


def _unpin(memory: mmap.mmap, view: memoryview, gpu: int, owner: int) -> None:
    if os.getpid() != owner:
        return  # A forked child has neither the memory nor a usable driver.
    # This fails only once CUDA itself has, and the memory must stay usable on the CPU.
    with contextlib.suppress(Failure):
        _native.unpin(view, gpu)
    share_with_children(memory, True)
