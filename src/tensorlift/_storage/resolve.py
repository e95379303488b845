"""`resolve`: from a path, a URL, a list or a buffer to a checkpoint's open files and headers.

The rules are written against a `Tree`, so they are the same for local and remote folders.
"""

import errno
import os
import re
from collections.abc import Sequence
from contextlib import ExitStack, closing
from typing import Any, TypeAlias, cast

from tensorlift._format.header import Header
from tensorlift._format.index import MISSING_SHARD
from tensorlift._format.names import USUAL_STEMS, Naming, choose_checkpoint
from tensorlift._storage.local.source import LocalSource, LocalTree
from tensorlift._storage.remote.threads import side_by_side
from tensorlift._storage.tree import Shard, Source, Tree, read_index
from tensorlift._text import URL_START, listed, printable, quoted, without_secrets
from tensorlift.errors import FormatError, TransferError, _os_error

Path: TypeAlias = str | os.PathLike[str]
Content: TypeAlias = bytes | bytearray | memoryview
Location: TypeAlias = Path | Content | Sequence[Path | Content]

_URL = re.compile(r"[A-Za-z][A-Za-z0-9+.-]*://")


class Shards:
    """The open files of one checkpoint."""

    def __init__(self, name: str, files: Sequence[Shard]) -> None:
        self.name = name  # For messages.
        self.files = files
        self.holding: dict[str, Shard] = {}  # By the name of a tensor, in the order of the data.
        self._numbers = {shard.header: number for number, shard in enumerate(files)}
        for shard in files:
            if not self.holding.keys().isdisjoint(shard.header.entries):
                raise self._repeated_names(shard)
            self.holding.update(dict.fromkeys(shard.header.entries, shard))

    def position(self, name: str) -> tuple[int, tuple[int, int]]:
        """Sorts the names of tensors into the order of the data."""
        header = self.holding[name].header
        return self._numbers[header], header.entries[name].data_offsets

    def close(self) -> None:
        for shard in self.files:
            shard.source.close()

    def _repeated_names(self, shard: Shard) -> FormatError:
        repeated = [name for name in shard.header.entries if name in self.holding]
        return FormatError(
            f"{printable(shard.source.name)}: it repeats {listed(repeated)}, already seen in "
            f"{printable(self.holding[repeated[0]].source.name)}. Files of one checkpoint hold "
            "different tensors."
        )


def resolve(
    location: Location, variant: str | None = None, store: Any = None, parse: type[Header] = Header
) -> Shards:
    """Reads headers and indexes only. If it raises, it leaves nothing open."""
    with ExitStack() as opened:
        resolver = _Resolver(variant, store, parse, opened)
        if not isinstance(location, str | os.PathLike):
            shards = resolver.open_list(location)
        elif is_url(location) or store is not None:
            # On another thread, so that Ctrl-C can end a stalled request.
            shards = side_by_side(resolver.open_checkpoint, [location])[0]
        else:
            shards = resolver.open_checkpoint(location)
        opened.pop_all()
    return shards


def open_shard(file: Path | Content) -> Shard:
    """Exactly one local safetensors file, whatever its name."""
    source = _open_locally(file)
    try:
        return Shard(source, Header(source.name, source.size, source.read))
    except BaseException:
        source.close()
        raise


def locate(location: Path, store: Any = None) -> tuple[Tree, str]:
    """The tree that holds a location, and its key there."""
    if not is_url(location) and store is None:
        return LocalTree(), local_path(location)
    from tensorlift._storage.remote import hub, trees

    text = os.fsdecode(location)
    if store is None and text.lower().startswith("hf://"):
        return (repository := hub.HubTree(text)), repository.key
    return trees.tree_of(text, store)


def is_url(location: object) -> bool:
    return isinstance(location, str) and _URL.match(location) is not None


def local_path(path: Path) -> str:
    text = os.fsdecode(path)
    if URL_START.match(text) and not os.path.lexists(text.partition("/")[0]):
        cause = "No such local path. Only tensorlift.load, save and their like take a URL, as a str"
        raise FileNotFoundError(errno.ENOENT, cause, without_secrets(text))
    # A folder that really is called "~" keeps its meaning.
    if text.startswith("~") and not os.path.lexists(text.partition("/")[0]):
        return os.path.expanduser(text)
    return text


def _open_locally(file: Path | Content) -> Source:
    if isinstance(file, bytes | bytearray | memoryview):
        return LocalSource.from_bytes(file)
    return LocalSource.from_path(local_path(file))


class _Resolver:
    """One call of `resolve`. Each file that it opens goes onto `opened`."""

    def __init__(
        self, variant: str | None, store: Any, parse: type[Header], opened: ExitStack
    ) -> None:
        self._variant, self._store, self._parse, self._opened = variant, store, parse, opened

    def open_checkpoint(self, location: Path) -> Shards:
        tree, key = locate(location, self._store)
        if tree.is_file(key):
            self._check_no_variant()
            files = self._open_file(tree, key)
        elif (names := tree.names(key)) is not None:
            files = self._open_file(tree, tree.inside(key, self._choose(tree, key, names)))
        else:
            files = self._open_unlisted(tree, key)
        lone = len(files) == 1 and isinstance(tree, LocalTree)
        return Shards(files[0].source.name if lone else tree.name(key), files)

    def open_list(self, location: Content | Sequence[Path | Content]) -> Shards:
        if isinstance(location, bytes | bytearray | memoryview):
            location = [location]
        if not isinstance(location, Sequence):
            kind = type(location).__name__
            raise TypeError(f"a location is a path, a file's bytes or a list of files, not {kind}")
        self._check_no_variant()
        if not location:
            raise ValueError("the list of files is empty")
        remote = self._store is not None or any(map(is_url, location))
        given = cast(Sequence[Path | Content], location)
        if remote:
            files = side_by_side(self._open_listed, given)
        else:
            files = [self._open_listed(file) for file in given]
        others = f" and {len(files) - 1} more" if len(files) > 1 else ""
        return Shards(files[0].source.name + others, files)

    def _open_listed(self, file: Path | Content) -> Shard:
        if self._store is None and not is_url(file):
            return self._shard(_open_locally(file))
        if not isinstance(file, str | os.PathLike):
            raise TypeError("with store=, a location is a key or a list of keys")
        tree, key = locate(file, self._store)
        return self._shard(tree.open(key))

    def _check_no_variant(self) -> None:
        if self._variant is not None:
            raise ValueError(
                f"variant={self._variant!r} chooses within a folder, and this is not a folder"
            )

    def _choose(self, tree: Tree, folder: str, names: list[str]) -> str:
        def files_of_index(name: str) -> list[str]:
            try:
                return tree.files_of_index(tree.inside(folder, name))
            except (OSError, FormatError):
                return []  # If this index is the one chosen, opening it reports the fault.

        return choose_checkpoint(tree.name(folder), names, self._variant, files_of_index)

    def _open_unlisted(self, tree: Tree, key: str) -> list[Shard]:
        """Tries the key as a file, and then as a folder with one of the usual names in it."""
        cause = "No checkpoint is there under a usual name. Pass the address of its file or index"
        failure = _os_error(errno.ENOENT, cause, tree.name(key))
        if self._variant is None and key and not key.endswith("/"):
            try:
                return [self._shard(tree.open(key))]
            except (FormatError, TransferError) as error:
                failure = error
        for stem in USUAL_STEMS:
            naming = Naming.checked(stem, self._variant)
            for usual in (tree.inside(key, name) for name in (naming.single, naming.index)):
                try:
                    found = tree.exists(usual)
                except PermissionError as error:  # Many servers answer 403 for an absent name.
                    found, failure = False, error if stem == "model" else failure
                if found:
                    return self._open_file(tree, usual)
        raise failure

    def _open_file(self, tree: Tree, key: str) -> list[Shard]:
        return (
            self._open_index(tree, key) if key.endswith(".json") else [self._shard(tree.open(key))]
        )

    def _open_index(self, tree: Tree, key: str) -> list[Shard]:
        def open_beside(file: str) -> Shard:
            try:
                return self._shard(tree.open(tree.beside(key, file)))
            except FileNotFoundError as error:
                cause = f"The index {quoted(source.name)} {MISSING_SHARD}. {error.strerror}"
                raise type(error)(errno.ENOENT, cause, error.filename) from None

        with closing(tree.open(key)) as source:
            index = read_index(source)
            try:
                shards = tree.each(open_beside, index.files)
            except FileNotFoundError:
                _check_not_replaced(tree, key, source)
                raise
            _check_not_replaced(tree, key, source)
        index.check({file: it.header.entries for file, it in zip(index.files, shards, strict=True)})
        return shards

    def _shard(self, source: Source) -> Shard:
        self._opened.callback(source.close)
        return Shard(source, self._parse(source.name, source.size, source.read))


def _check_not_replaced(tree: Tree, key: str, index: Source) -> None:
    """A save replaces the index before any shard that it names. So the open shards are its own."""
    if not tree.still_holds(key, index):
        raise TransferError(
            f"{printable(index.name)}: a save replaced the checkpoint while it was being opened. "
            "Open it again."
        )
