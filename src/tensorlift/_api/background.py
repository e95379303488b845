"""Saves that finish after their call has returned."""

import logging
import mmap
import os
import threading
import traceback
from collections.abc import Callable, Sequence
from concurrent import futures

from tensorlift._pump.machine import available_memory
from tensorlift._text import printable
from tensorlift.errors import TransferError, _both

_running: set[futures.Future[None]] = set()
os.register_at_fork(after_in_child=_running.clear)


def wait_for_earlier_saves() -> None:
    """Keeps a loop that saves faster than the disk from piling up copies in memory."""
    futures.wait(_running.copy())


def allocate_images(sizes: Sequence[int], location: str) -> list[memoryview]:
    """Host memory for a copy of each file, which is returned as soon as it is dropped."""
    if sum(sizes) > (free := available_memory()):
        raise _both(TransferError, MemoryError)(
            f"{printable(location)}: wait=False needs {sum(sizes):,} bytes of host memory, and "
            f"{free:,} are free. Save with wait=True, which needs no copy."
        )
    images = [mmap.mmap(-1, size, mmap.MAP_PRIVATE) for size in sizes]
    if os.path.isdir("/sys/kernel/mm/transparent_hugepage"):
        for image in images:
            image.madvise(mmap.MADV_HUGEPAGE)
    return [memoryview(image) for image in images]


def finish_later(finish: Callable[[], None], location: str) -> futures.Future[None]:
    future: futures.Future[None] = futures.Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            finish()
        except BaseException as error:
            # Nobody may ever ask the future, and a lost checkpoint must not pass in silence.
            logging.getLogger("tensorlift").error("Saving %r failed: %s", location, error)
            cause: BaseException | None = error
            while cause:
                traceback.clear_frames(cause.__traceback__)  # Its frames hold the copy.
                cause = cause.__context__
            future.set_exception(error)
        else:
            future.set_result(None)

    try:
        # Not a daemon, so that Python finishes the save before it exits.
        if not threading.main_thread().is_alive():
            raise RuntimeError("Python is past the point where it waits for threads")
        threading.Thread(target=run, name="tensorlift save", daemon=False).start()
    except RuntimeError:
        run()
    _running.add(future)
    future.add_done_callback(_running.discard)
    return future
