"""`resolve`: from a path, a URL, a list or a buffer to a checkpoint's open files and headers.

The rules are written against a `Tree`, so they are the same for local and remote folders.
"""

import copy
import errno
import os
import re
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from typing import Any, TypeAlias, cast

from tensorlift._encodings import read_header
from tensorlift._encodings.delta import DeltaEntry
from tensorlift._encodings.delta.record import SIDE_ENDING, SIDE_KEY, Base
from tensorlift._format.header import Header
from tensorlift._format.index import MISSING_SHARD
from tensorlift._format.names import SUFFIX, USUAL_STEMS, Naming
from tensorlift._os.files import open_files_limit
from tensorlift._pump import IO
from tensorlift._storage.chain import Above, Link, Opener, base_named_by, link_of, linked, seal_of
from tensorlift._storage.downloads import keeping
from tensorlift._storage.local.source import LocalSource, LocalTree
from tensorlift._storage.place import Place
from tensorlift._storage.placeholders import opener_of
from tensorlift._storage.remote.threads import side_by_side
from tensorlift._storage.shards import Shards
from tensorlift._storage.tree import Shard, Source, Tree, read_index
from tensorlift._text import URL_START, printable, quoted, without_secrets
from tensorlift.errors import FormatError, SafetensorError, TransferError, _os_error

Path: TypeAlias = str | os.PathLike[str]
Buffer: TypeAlias = bytes | bytearray | memoryview
Location: TypeAlias = Path | Buffer | Sequence[Path | Buffer]

_URL = re.compile(r"[A-Za-z][A-Za-z0-9+.-]*://")
_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
_COMPARED_BYTES = 16 << 20


def resolve(
    location: Location,
    variant: str | None = None,
    store: Any = None,
    parse: type[Header] = Header,
    *,
    stem: str | None = None,
    warn: bool = True,
    io: IO | None = None,
    base: Path | None = None,
) -> Shards:
    """Reads headers and indexes, and no tensor that is stored once. If it raises, nothing is open.

    Without `warn`, the result's `warnings` are the caller's to show. `io` names a download folder.
    """
    if stem is not None:
        Naming.checked(stem, None)
    with ExitStack() as opened:
        resolver = _Resolver(variant, stem, store, parse, opened, io, base)
        if not isinstance(location, str | os.PathLike):
            shards = resolver.open_list(location)
        elif is_url(location) or store is not None:
            # On another thread, so that Ctrl-C can end a stalled request.
            shards = side_by_side(resolver.open_checkpoint, [location])[0]
        else:
            shards = resolver.open_checkpoint(location)
        for warning in shards.warnings if warn else ():
            warnings.warn(warning, UserWarning, stacklevel=3)
        opened.pop_all()
    return shards


def resolve_entry(
    tree: Tree,
    key: str,
    known_as: str,
    parse: type[Header] = Header,
    io: IO | None = None,
    base: Path | None = None,
) -> Shards:
    """`resolve` for a file or an index that was found in a tree. Messages call it `known_as`."""
    with ExitStack() as opened:
        resolver = _Resolver(None, None, None, parse, opened, io, base)
        (shards,) = tree.each(lambda it: resolver.open_entry(tree, it, known_as), [key])
        opened.pop_all()
    return shards


def open_side_delta(
    full: Shards, tree: Tree, folder: str, naming: Naming, io: IO, above: Above = ()
) -> Shards | None:
    """The delta that a full step keeps in its folder, if it has one from the same save."""
    if not (mark := (full.files[0].header.metadata or {}).get(SIDE_KEY)):
        return None
    with ExitStack() as opened, suppress(OSError, SafetensorError):
        resolver = _Resolver(None, None, None, Header, opened, io, above=above)
        key = tree.inside(folder, naming.single + SIDE_ENDING)
        (side,) = tree.each(lambda it: resolver.open_entry(tree, it, it), [key])
        side.check_records()
        if (link := link_of(side)) and (side.files[0].header.metadata or {}).get(SIDE_KEY) == mark:
            link.full = copy.copy(full)  # As it is before it comes to prefer the side delta.
            opened.pop_all()
            return side
    return None


def open_shard(file: Path | Buffer) -> Shard:
    """Exactly one local safetensors file, whatever its name, or the one that it stands for."""
    if opener := opener_of(file):
        return opener()
    with ExitStack() as opened:
        shard = _Resolver(None, None, None, Header, opened, None).open_local(file)
        opened.pop_all()
    return shard


def shard_of(source: Source, place: Place) -> Shard:
    """For a file that is open already. A delta's base is sought beside `place`."""
    with ExitStack() as opened:
        shard = _Resolver(None, None, None, Header, opened, None).with_header(source, place)
        opened.pop_all()
    return shard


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
    if not isinstance(location, str) or os.path.splitdrive(location)[0]:  # As in C://models.
        return False
    return _URL.match(location) is not None


def local_path(path: Path) -> str:
    text = os.fsdecode(path)
    first = text.replace(os.sep, "/").partition("/")[0]
    if URL_START.match(text) and not os.path.lexists(first):
        cause = "No such local path. Only tensorlift.load, save and their like take a URL, as a str"
        raise FileNotFoundError(errno.ENOENT, cause, without_secrets(text))
    # A folder that really is called "~" keeps its meaning.
    if text.startswith("~") and not os.path.lexists(first):
        return os.path.expanduser(text)
    return text


def _check_no_hub_name(location: Path) -> None:
    """Other libraries take "org/name" for a model on the Hub."""
    if not isinstance(location, str) or not _HUB_NAME.fullmatch(location):
        return
    if not location.endswith((SUFFIX, ".json")) and not os.path.lexists(location):
        cause = f"No such file or folder. For the model on the Hub, pass 'hf://{location}'"
        raise FileNotFoundError(errno.ENOENT, cause, location)


class _Resolver:
    """One call of `resolve`. Each file that it opens goes onto `opened`."""

    def __init__(
        self,
        variant: str | None,
        stem: str | None,
        store: Any,
        parse: type[Header],
        opened: ExitStack,
        io: IO | None,
        base: Path | None = None,
        above: Above = (),
    ) -> None:
        self._base, self._above = base, above
        self._links: dict[object, Link] = {}
        self._variant, self._stem, self._io = variant, stem, io or IO()
        self._store, self._parse, self._opened = store, parse, opened

    def open_checkpoint(self, location: Path) -> Shards:
        tree, key = locate(location, self._store)
        if isinstance(tree, LocalTree):
            _check_no_hub_name(location)
        return self.open_at(tree, key)

    def open_at(self, tree: Tree, key: str) -> Shards:
        if tree.is_file(key):
            self._check_no_choice(tree.name(key))
            return self.open_entry(tree, key, key)
        # Where folders are only the beginnings of keys, an empty one does not exist.
        if not (names := tree.names(key)) and not isinstance(tree, LocalTree):
            return self._open_unlisted(tree, key, may_be_folder=names is None)
        listing = tree.listing(key, names or ())
        choice = listing.choose(self._variant, self._stem, lambda: tree.config(key))
        entry = listing.loaded_for(choice.candidate).entry
        try:
            shards = self.open_entry(tree, tree.inside(key, entry), key)
        except FileNotFoundError as error:  # People often download only one of a folder's sets.
            stems = [it.stem for it in listing.candidates if it.stem != choice.candidate.stem]
            if stems:
                error.strerror = f"{error.strerror}. The folder also holds stem={quoted(stems[0])}"
            raise
        shards.warnings += choice.warnings
        return shards

    def open_entry(self, tree: Tree, key: str, known_as: str) -> Shards:
        if key.lower().endswith(".json"):
            return self._open_index(tree, key, known_as)
        return _named(tree, known_as, [self._shard(tree, key)])

    def open_list(self, location: Buffer | Sequence[Path | Buffer]) -> Shards:
        if isinstance(location, bytes | bytearray | memoryview):
            location = [location]
        if not isinstance(location, Sequence):
            kind = type(location).__name__
            raise TypeError(f"a location is a path, a file's bytes or a list of files, not {kind}")
        self._check_no_choice("a list of files or a file's content")
        if not location:
            raise ValueError("the list of files is empty")
        remote = self._store is not None or any(map(is_url, location))
        given = cast(Sequence[Path | Buffer], location)
        with _opening(len(given), None):
            if remote:
                files = side_by_side(self._open_listed, given)
            else:
                files = [self._open_listed(file) for file in given]
        others = f" and {len(files) - 1} more" if len(files) > 1 else ""
        return Shards(files[0].source.name + others, files)

    def _open_listed(self, file: Path | Buffer) -> Shard:
        if self._store is None and not is_url(file):
            return self.open_local(file)
        if not isinstance(file, str | os.PathLike):
            raise TypeError("with store=, a location is a key or a list of keys")
        tree, key = locate(file, self._store)
        return self._shard(tree, key)

    def _check_no_choice(self, name: str) -> None:
        for keyword, value in (("variant", self._variant), ("stem", self._stem)):
            if value is not None:
                raise ValueError(
                    f"{keyword}={value!r} chooses within a folder, and {printable(name)} is not a "
                    "folder"
                )

    def _open_unlisted(self, tree: Tree, key: str, may_be_folder: bool) -> Shards:
        """Tries the key as a file, and then as a folder with one of the usual names in it."""
        cause = "No checkpoint is there under a usual name. Pass the address of its file or index"
        failure = _os_error(errno.ENOENT, cause, tree.name(key))
        if self._variant is None and self._stem is None and key and not key.endswith("/"):
            try:
                return self.open_entry(tree, key, key)
            except (FormatError, TransferError) as error:
                failure = error
        stems = USUAL_STEMS if self._stem is None else [self._stem]
        for stem in stems if may_be_folder else ():
            naming = Naming.checked(stem, self._variant)
            for name in dict.fromkeys([naming.single, naming.index, naming.older_index]):
                try:
                    found = tree.exists(usual := tree.inside(key, name))
                except PermissionError as error:  # Many servers answer 403 for an absent name.
                    found, failure = False, error if stem == stems[0] else failure
                if found:
                    return self.open_entry(tree, usual, key)
        raise failure

    def _open_index(self, tree: Tree, key: str, known_as: str) -> Shards:
        def open_beside(file: str) -> Shard:
            try:
                return self._shard(tree, tree.beside(key, file))
            except FileNotFoundError as error:
                cause = f"The index {quoted(source.name)} {MISSING_SHARD}"
                if error.strerror != os.strerror(errno.ENOENT):
                    cause += f". {error.strerror}"
                raise type(error)(errno.ENOENT, cause, error.filename) from None

        with closing(tree.open(key)) as source:
            index = read_index(source)
            try:
                with _opening(len(index.files), source.name):
                    files = dict(zip(index.files, tree.each(open_beside, index.files), strict=True))
            except FileNotFoundError:
                _check_not_replaced(tree, key, source)
                raise
            _check_not_replaced(tree, key, source)
        repeated, warning = index.settle(
            {file: shard.header.entries for file, shard in files.items()},
            lambda name, one, other: _equal_copies(name, files[one], files[other]),
        )
        copies = {name: files[file] for name, file in repeated.items()}
        shards = _named(tree, known_as, list(files.values()), copies)
        shards.index, shards.warnings = tree.name(key), [warning] if warning else []
        return shards

    def open_local(self, file: Path | Buffer) -> Shard:
        if isinstance(file, bytes | bytearray | memoryview):
            return self.with_header(LocalSource.from_bytes(file), None)
        path = local_path(file)
        return self.with_header(LocalSource.from_path(path), Place(LocalTree(), path))

    def _shard(self, tree: Tree, key: str) -> Shard:
        return self.with_header(keeping(tree.open(key), self._io), Place(tree, key))

    def with_header(self, source: Source, place: Place | None) -> Shard:
        self._opened.callback(source.close)
        try:
            header = read_header(source.name, source.size, source.read, self._parse)
        except FormatError:
            if not (origin := source.other_copy()):
                raise
            return self.with_header(keeping(origin, self._io), place)
        if not (record := base_named_by(header)):
            return Shard(source, header)
        assert header.checksums
        link = Link(
            source.name,
            record,
            (*self._above, header.checksums.digest),
            self._opener(record, place),
        )
        # The shards of one delta share their base.
        return linked(source, header, self._links.setdefault((record, seal_of(header)), link))

    def _opener(self, record: Base, place: Place | None) -> Opener:
        place, given, store, io = place and place.fixed(), self._base, self._store, self._io

        def find() -> Place:
            if given is not None:
                return Place(*locate(given, None if is_url(given) else store))
            if not place:
                raise FileNotFoundError(
                    errno.ENOENT, "A file's content is in no folder", record.name
                )
            return place.of_base(record)

        def open_base(above: Above) -> Shards:
            tree, key = find()
            in_folder = record.stem is not None and not tree.is_file(key)
            naming = (record.variant, record.stem) if in_folder else (None, None)
            with ExitStack() as opened:
                resolver = _Resolver(*naming, None, Header, opened, io, above=above)
                (base,) = tree.each(lambda it: resolver.open_at(tree, it), [key])
                opened.pop_all()
            return base

        def open_side(base: Shards, above: Above) -> Shards | None:
            if record.stem is None:
                return None
            return open_side_delta(base, *find(), Naming(record.stem, record.variant), io, above)

        return Opener(open_base, open_side)


def _named(
    tree: Tree, key: str, files: Sequence[Shard], repeated: Mapping[str, Shard] | None = None
) -> Shards:
    lone = len(files) == 1 and isinstance(tree, LocalTree)
    return Shards(files[0].source.name if lone else tree.name(key), files, repeated)


@contextmanager
def _opening(files: int, name: str | None) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno != errno.EMFILE:
            raise
        cause = (
            f"Too many open files: the checkpoint has {files:,}, which all stay open, and this "
            f"process may have {open_files_limit()}"
        )
        raise OSError(errno.EMFILE, cause, name or error.filename) from None


def _equal_copies(name: str, one: Shard, other: Shard) -> bool:
    def piece(shard: Shard, at: int) -> bytearray:
        begin, end = shard.header.entries[name].data_offsets
        length = min(_COMPARED_BYTES, end - begin - at)
        return shard.source.read(shard.header.data_start + begin + at, length)

    a, b = one.header.entries[name], other.header.entries[name]
    if isinstance(a, DeltaEntry) or isinstance(b, DeltaEntry):
        return isinstance(a, DeltaEntry) and isinstance(b, DeltaEntry) and a.delta == b.delta
    return (a.dtype, a.shape, a.stored_nbytes) == (b.dtype, b.shape, b.stored_nbytes) and all(
        piece(one, at) == piece(other, at) for at in range(0, a.stored_nbytes, _COMPARED_BYTES)
    )


def _check_not_replaced(tree: Tree, key: str, index: Source) -> None:
    """A save replaces the index before any shard that it names. So the open shards are its own."""
    if not tree.still_holds(key, index):
        raise TransferError(
            f"{printable(index.name)}: a save replaced the checkpoint while it was being opened. "
            "Open it again."
        )
