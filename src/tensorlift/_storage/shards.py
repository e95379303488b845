"""From a location to its open files and their headers."""

import errno
import os
from collections.abc import Sequence
from contextlib import ExitStack, closing, suppress
from typing import Any, NamedTuple, TypeAlias, cast

from tensorlift._format.folder import choose_checkpoint
from tensorlift._format.header import Header
from tensorlift._format.index import MAX_INDEX_BYTES, MISSING_SHARD, Index
from tensorlift._storage.remote import is_url, looks_like_url, without_secrets
from tensorlift._storage.remote.source import RemoteSource
from tensorlift._storage.source import Source
from tensorlift._text import printable, quoted
from tensorlift.errors import FormatError, TransferError

Path: TypeAlias = str | os.PathLike[str]
Content: TypeAlias = bytes | bytearray | memoryview
Location: TypeAlias = Path | Content | Sequence[Path | Content]


class Shard(NamedTuple):
    source: Source | RemoteSource
    header: Header


class _Opened(NamedTuple):
    """The shards so far, which are closed if a later one fails."""

    stack: ExitStack
    parse: type[Header]

    def add(self, file: Path | Content) -> Shard:
        shard = open_shard(file, self.parse)
        self.stack.callback(shard.source.close)
        return shard


def open_shards(
    location: Location, variant: str | None, store: Any, parse: type[Header] = Header
) -> tuple[str, list[Shard]]:
    """A name for messages, and the shards. Reads headers only, and if it raises closes all."""
    if is_url(location) or (store is not None and isinstance(location, str | os.PathLike)):
        from tensorlift._storage.remote.opening import open_remote

        return open_remote(os.fsdecode(cast(Path, location)), variant, store, parse)
    with ExitStack() as opened:
        shards = _open_location(location, variant, store, _Opened(opened, parse))
        opened.pop_all()
    if len(shards) != 1 and isinstance(location, str | os.PathLike):
        return local_path(location), shards
    others = f" and {len(shards) - 1} more" if len(shards) > 1 else ""
    return shards[0].source.name + others, shards


def open_shard(file: Path | Content, parse: type[Header] = Header) -> Shard:
    """Exactly one safetensors file, whatever its name."""
    if isinstance(file, bytes | bytearray | memoryview):
        source = Source.from_bytes(file)
    else:
        source = Source.from_path(local_path(file))
    try:
        return Shard(source, parse(source.name, source.size, source.read))
    except BaseException:
        source.close()
        raise


def local_path(path: Path) -> str:
    text = os.fsdecode(path)
    if looks_like_url(text) and not os.path.lexists(text.partition("/")[0]):
        cause = "No such local path. Only tensorlift.load, save and their like take a URL, as a str"
        raise FileNotFoundError(errno.ENOENT, cause, without_secrets(text))
    # A folder that really is called "~" keeps its meaning.
    if text.startswith("~") and not os.path.lexists(text.partition("/")[0]):
        return os.path.expanduser(text)
    return text


def _open_location(
    location: Location, variant: str | None, store: Any, opened: _Opened
) -> list[Shard]:
    if isinstance(location, str | os.PathLike):
        path = local_path(location)
        if os.path.isdir(path):
            path, variant = _checkpoint_in(path, variant), None
        if variant is None and path.endswith(".json"):
            return _open_indexed(path, opened)
        files: Sequence[Path | Content] = [path]
    elif isinstance(location, bytes | bytearray | memoryview):
        files = [location]
    elif isinstance(location, Sequence):
        files = cast(Sequence[Path | Content], location)
    else:
        kind = type(location).__name__
        raise TypeError(f"a location is a path, a file's bytes or a list of files, not {kind}")
    if variant is not None:
        raise ValueError(f"variant={variant!r} chooses within a folder, and this is not a folder")
    if not files:
        raise ValueError("the list of files is empty")
    remote = {n: file for n, file in enumerate(files) if is_url(file) or store is not None}
    fetched = {}
    if remote:
        from tensorlift._storage.remote.opening import open_remote_files

        if not all(isinstance(file, str | os.PathLike) for file in remote.values()):
            raise TypeError("with store=, a location is a key or a list of keys")
        keys = [os.fsdecode(cast(Path, file)) for file in remote.values()]
        fetched = dict(zip(remote, open_remote_files(keys, store, opened.parse), strict=True))
    return [fetched.get(n) or opened.add(file) for n, file in enumerate(files)]


def _checkpoint_in(folder: str, variant: str | None) -> str:
    def files_of_index(name: str) -> list[str]:
        try:
            with closing(Source.from_path(os.path.join(folder, name))) as source:
                return read_index(source).files
        except (OSError, FormatError):
            return []  # If this index is the one chosen, opening it reports the fault.

    name = choose_checkpoint(folder, os.listdir(folder), variant, files_of_index)
    return os.path.join(folder, name)


def read_index(source: Source | RemoteSource) -> Index:
    if source.size > MAX_INDEX_BYTES:
        raise FormatError(
            f"Invalid shard index: {printable(source.name)}: it has {source.size:,} bytes, and "
            f"the limit is {MAX_INDEX_BYTES:,}."
        )
    return Index(source.name, source.read(0, source.size))


def _open_indexed(path: str, opened: _Opened) -> list[Shard]:
    with closing(Source.from_path(path)) as source:
        index = read_index(source)
        try:
            shards = {file: _open_beside(path, file, opened) for file in index.files}
        finally:
            _check_still_live(source)
    index.check({file: shard.header.entries for file, shard in shards.items()})
    return list(shards.values())


def _open_beside(index: str, file: str, opened: _Opened) -> Shard:
    try:
        # Beside the path as given: in the Hub's cache the index is a symlink to a blob.
        return opened.add(os.path.join(os.path.dirname(index), file))
    except FileNotFoundError as error:
        cause = f"The index {quoted(index)} {MISSING_SHARD}"
        raise FileNotFoundError(error.errno, cause, error.filename) from None


def _check_still_live(index: Source) -> None:
    """A save replaces the index before any shard that it names. So the open shards are its own."""
    with suppress(FileNotFoundError):
        if os.path.samestat(os.fstat(index.file.fileno()), os.stat(index.name)):
            return
    raise replaced_while_opening(index.name)


def replaced_while_opening(index: str) -> TransferError:
    return TransferError(
        f"{printable(index)}: a save replaced the checkpoint while it was being opened. "
        "Open it again."
    )
