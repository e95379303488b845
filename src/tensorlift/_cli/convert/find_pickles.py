"""Finding torch's pickles at a location, and making them local. Nothing here unpickles."""

import posixpath
from collections.abc import Sequence
from contextlib import ExitStack, closing
from typing import NamedTuple

from tensorlift._format.index import Index
from tensorlift._format.lookalikes import SNIFF_BYTES, TAR_ARCHIVE, recognise
from tensorlift._format.names import PICKLE_SUFFIXES
from tensorlift._os.files import path_of_descriptor, temporary_file, write_at
from tensorlift._progress import progress_bar
from tensorlift._storage.local.source import LocalSource
from tensorlift._storage.remote.threads import side_by_side
from tensorlift._storage.tree import Source, Tree, read_index
from tensorlift._text import printable
from tensorlift.errors import FormatError, SafetensorError

_DOWNLOAD_BYTES = 16 << 20


class Pickles(NamedTuple):
    sources: list[Source]
    shard_index: Index | None


class TreeKey(NamedTuple):
    tree: Tree
    key: str


def find_pickles(places: Sequence[TreeKey], held: ExitStack) -> Pickles | None:
    """Opens one file, several, or an index's. None if their first bytes are no pickle's."""
    (tree, key), index = places[0], None
    try:
        if len(places) == 1 and key.endswith(".json"):
            with closing(tree.open(key)) as source:
                index = read_index(source)
            places = [TreeKey(tree, tree.beside(key, file)) for file in index.files]
        with closing(places[0].tree.open(places[0].key)) as first:
            start = bytes(first.read(0, min(first.size, SNIFF_BYTES)))
    except (OSError, SafetensorError):
        return None  # Opening it as safetensors finds a folder, or says what is wrong.
    if recognise(start) == TAR_ARCHIVE:
        raise FormatError(f"{printable(first.name)}: {TAR_ARCHIVE}")
    if not _is_pickle(start) and not all(it.key.endswith(PICKLE_SUFFIXES) for it in places):
        return None
    sources = [held.enter_context(closing(tree.open(key))) for tree, key in places]
    if others := [it for it in sources if not _is_pickle(it.read(0, min(it.size, 9)))]:
        if len(others) == len(sources):
            return None
        raise ValueError(f"{printable(others[0].name)}: unlike the others, it is not a pickle.")
    return Pickles(sources, index)


def _is_pickle(start: bytes | bytearray) -> bool:
    return start.startswith((b"PK\x03\x04", b"\x80")) and start[8:9] not in b"{ \t\r\n"


def path_of(source: Source, held: ExitStack, progress: bool) -> str:
    """A local path to the file that was opened, or to a download of it, for torch to map."""
    if isinstance(source, LocalSource):
        return path_of_descriptor(source.file.fileno())
    copy, path = held.enter_context(temporary_file())
    label = f"Fetching {printable(posixpath.basename(source.name))}"
    with progress_bar(progress, label, source.size) as report:
        sizes: list[int] = []

        def fetch(at: int) -> None:
            content = memoryview(source.read(at, min(_DOWNLOAD_BYTES, source.size - at)))
            sizes.append(len(content))
            write_at(copy, content, at)
            if report:
                report(sum(sizes))

        side_by_side(fetch, range(0, source.size, _DOWNLOAD_BYTES))
    return path
