"""`warm`, which fills the page cache or downloads, while a program is still starting."""

import os
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, closing

from tensorlift._pump import IO, File
from tensorlift._pump.settings import checked_io, fits_in_cache
from tensorlift._storage.chain import bases_of, link_of
from tensorlift._storage.downloads.warmed import note_warming
from tensorlift._storage.local.source import LocalSource
from tensorlift._storage.remote.client import obstore
from tensorlift._storage.remote.source import RemoteSource
from tensorlift._storage.remote.threads import side_by_side
from tensorlift._storage.repository import Repository
from tensorlift._storage.resolve import Location, is_url, locate, resolve
from tensorlift._storage.shards import Shards

# Of one call to the system. A thread needs Python between two, and may wait 5 ms for it.
_RANGE_BYTES = 64 << 20
_DOWNLOAD_THREADS = 32
_PIPELINE = "model_index.json"


def warm(
    location: Location,
    *,
    variant: str | None = None,
    stem: str | None = None,
    io: IO | None = None,
) -> Future[None]:
    """Starts to read a checkpoint into the page cache, or to download it, and returns at once.

    A later load then runs at the speed of a cached one, and one that comes early joins the
    download. This imports no framework, touches no GPU, and does not delay the exit of the program.
    It reads no local files that do not fit in free memory. A URL goes to the download folder or the
    Hub's cache, and without either to ~/.cache/tensorlift. The arguments are those of `open`, and
    its errors go to the future. The folder of a diffusers pipeline stands for all its components,
    and a delta for its whole chain.
    """
    future: Future[None] = Future()
    future.set_running_or_notify_cancel()

    def run(io: IO) -> None:
        try:
            with ExitStack() as held:
                checkpoints = _checkpoints(location, variant, stem, io)
                opened = (held.enter_context(closing(it)) for it in checkpoints)
                chains = (one for it in opened for one in _with_bases(it, io))
                sources = [it for shards in chains for it, _ in shards.files]
                _download([it for it in sources if isinstance(it, RemoteSource)], io)
                _fill([it for it in sources if isinstance(it, LocalSource)])
        except Exception as error:
            future.set_exception(error)
        else:
            future.set_result(None)

    try:
        io = checked_io(io)
        for url in location if isinstance(location, list | tuple) else [location]:
            if isinstance(url, str) and is_url(url):
                note_warming(url, io)
                _import_clients(url)
    except Exception as error:
        future.set_exception(error)
    else:
        threading.Thread(target=run, args=[io], name="tensorlift warm", daemon=True).start()
    return future


def _import_clients(url: str) -> None:
    """On the caller's thread. Two threads that import one package can each see half of it."""
    obstore()
    if url.lower().startswith("hf://"):
        from tensorlift._storage.remote.hub_requests import import_client

        import_client()


def _checkpoints(
    location: Location, variant: str | None, stem: str | None, io: IO
) -> Iterator[Shards]:
    """The one that a load would take, or else those of a pipeline's components."""
    if isinstance(location, str | os.PathLike):
        tree, key = locate(location)
        if not tree.is_file(key) and _PIPELINE in (tree.names(key) or ()):
            pipeline = Repository(tree, key, variant, stem)
            parts = (it for it in pipeline.all_members() if pipeline.is_component(it.folder))
            return (it.open(io=io) for it in parts if it.is_default)
    return iter([resolve(location, variant, stem=stem, warn=False, io=io)])


def _with_bases(shards: Shards, io: IO) -> list[Shards]:
    if link := link_of(shards):
        for source in (it.source for base in bases_of(shards) for it in base.files):
            if isinstance(source, RemoteSource):
                note_warming(source.name, io)
        link.close()  # A file gets its download folder as it is opened.
    return [shards, *bases_of(shards)]


def _download(sources: Sequence[RemoteSource], io: IO) -> None:
    for source in sources:
        source.expect(source.size)
    for _ in range(2):  # The first pass ends by checking what was there before.
        requests = [it for source in sources for it in source.keeper.remaining()]
        side_by_side(lambda it: it(), requests, io.threads or _DOWNLOAD_THREADS)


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
