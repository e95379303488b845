"""`save(wait=False)`: a snapshot in host memory, which a thread then writes out."""

import logging
import os
import threading
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent import futures
from contextlib import ExitStack, closing

from tensorlift._frameworks import Outgoing
from tensorlift._os import memory
from tensorlift._os.machine import available_memory
from tensorlift._progress import Reporter
from tensorlift._pump import File
from tensorlift._save.copier import PART_BYTES, Copier
from tensorlift._save.plan import SavePlan
from tensorlift._save.run import TensorContent
from tensorlift._text import printable
from tensorlift.errors import TransferError, _both

_running: set[futures.Future[None]] = set()
os.register_at_fork(after_in_child=_running.clear)


def save_in_background(
    plan: SavePlan, tensors: Mapping[str, Outgoing], report: Reporter
) -> futures.Future[None]:
    # Or a loop that saves faster than the disk would pile up copies in memory.
    futures.wait(_running.copy())
    with ExitStack() as held:
        # Opened now, so that saves land in the order of their calls and bad paths raise here.
        sink = held.enter_context(closing(plan.open_sink()))
        snapshot = held.enter_context(closing(_Snapshot(plan)))
        snapshot.take(tensors, report)
        sink.hand_over()
        handed_over = held.pop_all()

    def finish() -> None:
        with handed_over:
            sink.write(snapshot)
            sink.commit()

    return _finish_later(finish, plan.destination.name)


class _Snapshot:
    """The `Content` of a save as a copy of each file in host memory."""

    def __init__(self, plan: SavePlan) -> None:
        self._plan = plan
        self._images = _allocate([layout.size for layout in plan.layouts], plan.destination.name)

    def take(self, tensors: Mapping[str, Outgoing], report: Reporter) -> None:
        files = [File.in_memory(self._plan.destination.name, image) for image in self._images]
        TensorContent(self._plan, tensors, report).write_into(files)

    def write_into(self, files: Sequence[File]) -> None:
        Copier(self._plan.io, durable=self._plan.durable).seal(files, self._images)

    def parts(self, number: int) -> Iterator[bytes]:
        for at in range(0, len(self._images[number]), PART_BYTES):
            yield bytes(self._images[number][at : at + PART_BYTES])

    def close(self) -> None:
        self._images.clear()


def _allocate(sizes: Sequence[int], location: str) -> list[memoryview]:
    if sum(sizes) > (free := available_memory()):
        raise _both(TransferError, MemoryError)(
            f"{printable(location)}: wait=False needs {sum(sizes):,} bytes of host memory, and "
            f"{free:,} are free. Save with wait=True, which needs no copy."
        )
    return [memoryview(memory.allocate(size, huge_pages=True)) for size in sizes]


def _finish_later(finish: Callable[[], None], location: str) -> futures.Future[None]:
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
