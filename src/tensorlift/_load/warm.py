"""`warm`, which fills the page cache in the background while a program is still starting."""

import os
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, closing

from tensorlift._pump import File
from tensorlift._pump.settings import fits_in_cache
from tensorlift._storage.local.source import LocalSource, LocalTree
from tensorlift._storage.remote.threads import side_by_side
from tensorlift._storage.repository import Repository
from tensorlift._storage.resolve import Location, Shards, locate, resolve

# Of one call to the system. A thread needs Python between two, and may wait 5 ms for it.
_RANGE_BYTES = 64 << 20


def warm(
    location: Location, *, variant: str | None = None, stem: str | None = None
) -> Future[None]:
    """Starts to read a checkpoint into the page cache, and returns at once.

    A later load then runs at the speed of a cached one. This imports no framework, touches no GPU,
    and does not delay the exit of the program. It reads nothing if the files do not fit in free
    memory, or are remote. The arguments are those of `open`, and its errors go to the future.
    The folder of a diffusers pipeline stands for all of its components.
    """
    future: Future[None] = Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            with ExitStack() as held:
                opened = (
                    held.enter_context(closing(it)) for it in _checkpoints(location, variant, stem)
                )
                _fill(
                    [
                        it
                        for shards in opened
                        for it, _ in shards.files
                        if isinstance(it, LocalSource)
                    ]
                )
        except Exception as error:
            future.set_exception(error)
        else:
            future.set_result(None)

    threading.Thread(target=run, name="tensorlift warm", daemon=True).start()
    return future


def _checkpoints(location: Location, variant: str | None, stem: str | None) -> Iterator[Shards]:
    """The one that a load would take, or else those of a pipeline's components."""
    if isinstance(location, str | os.PathLike):
        tree, key = locate(location)
        if isinstance(tree, LocalTree) and tree.exists(tree.inside(key, "model_index.json")):
            pipeline = Repository(tree, key, variant, stem)
            parts = (it for it in pipeline.all_members() if pipeline.is_component(it.folder))
            return (it.open() for it in parts if it.is_default)
    return iter([resolve(location, variant, stem=stem, warn=False)])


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
