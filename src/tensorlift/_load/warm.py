"""`warm`, which fills the page cache in the background while a program is still starting."""

import threading
from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import closing

from tensorlift._pump import File
from tensorlift._pump.settings import fits_in_cache
from tensorlift._storage.local.source import LocalSource
from tensorlift._storage.remote.threads import side_by_side
from tensorlift._storage.resolve import Location, resolve

# Of one call to the system. A thread needs Python between two, and may wait 5 ms for it.
_RANGE_BYTES = 64 << 20


def warm(location: Location, *, variant: str | None = None) -> Future[None]:
    """Starts to read a checkpoint into the page cache, and returns at once.

    A later load then runs at the speed of a cached one. This imports no framework, touches no GPU,
    and does not delay the exit of the program. It reads nothing if the files do not fit in free
    memory, or are remote. The arguments are those of `open`, and its errors go to the future.
    """
    future: Future[None] = Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            with closing(resolve(location, variant)) as shards:
                _fill([it for it, _ in shards.files if isinstance(it, LocalSource)])
        except Exception as error:
            future.set_exception(error)
        else:
            future.set_result(None)

    threading.Thread(target=run, name="tensorlift warm", daemon=True).start()
    return future


def _fill(sources: Sequence[LocalSource]) -> None:
    if not fits_in_cache(sum(source.size for source in sources)):
        return
    ranges = [
        (source.file, offset, min(_RANGE_BYTES, source.size - offset))
        for source in sources
        if source.file.cached_share() != 1
        for offset in range(0, source.size, _RANGE_BYTES)
    ]
    side_by_side(lambda it: File.read_into_cache(*it), ranges)
