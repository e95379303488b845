"""A save's `base=`: opening it, refusing a save that would break it, and naming it in the delta."""

import os
import posixpath
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator
from concurrent.futures import Future
from contextlib import closing, suppress
from typing import Any

from tensorlift._encodings.delta.record import MAX_CHAIN, Base
from tensorlift._encodings.delta.supply import DeltaSupply, agree
from tensorlift._encodings.supply import Supply
from tensorlift._format.choice import as_candidate
from tensorlift._os.paths import absolute
from tensorlift._progress import Progress
from tensorlift._pump import IO
from tensorlift._save.outcome import wait_for_saves
from tensorlift._save.plan import SavePlan
from tensorlift._save.stored_base import StoredBase
from tensorlift._storage.chain import bases_of, seal_of
from tensorlift._storage.destination import FileObject
from tensorlift._storage.resolve import Path, is_url, locate, resolve
from tensorlift._storage.shards import Shards
from tensorlift._storage.sink import Destination
from tensorlift._text import printable, without_secrets
from tensorlift.errors import FormatError


class Publishing(ABC):
    """What a history passes as `base=`. It chooses the base, and runs the save."""

    weights: Collection[str] = ()  # Those of the state's tensors that are a model's.

    @abstractmethod
    def save(
        self, plan: SavePlan, supply: Supply, wait: bool, progress: Progress
    ) -> Future[None] | None: ...


class BaseAt:
    """A base that the caller has named. `store` is the save's, and serves unless this is a URL."""

    def __init__(self, location: Path, store: Any = None) -> None:
        if not isinstance(location, str | os.PathLike):
            raise TypeError(f"base= takes a path or a URL, not {type(location).__name__}")
        self._location, self._store = location, None if is_url(location) else store
        self.name = without_secrets(os.fsdecode(location))
        self._other_client = store is not self._store

    def encode(self, plain: Supply, destination: Destination) -> Supply:
        """Compares now, so the base is closed again before anything is written."""
        wait_for_saves()  # One of them may be writing the base.
        plain = plain.without_copies()
        with closing(self._open(destination, plain.io)) as shards:
            self._check_chain([shards, *bases_of(shards)], destination)
            record, stored = self._record(shards, destination), StoredBase(shards, plain.io)
            names = stored.shared_with(plain.specs)
            first = plain.team.gather([record.digests, names])[0]
            if (tuple(first[0]), first[1]) != (record.digests, names):
                raise ValueError(f"{printable(shards.name)}: the ranks see different bases here")
            own = stored.compare(plain, [name for name in names if plain.own_bytes(name)])
            difference = agree(plain, names, own)
            stored.check_hashes(difference.tensors)
        return DeltaSupply(plain, record, difference)

    def _open(self, destination: Destination, io: IO) -> Shards:
        """Of another folder's checkpoints, the one that is named like this save comes first."""
        tree, key = locate(self._location, self._store)
        if (naming := destination.naming) and not tree.is_file(key):
            with suppress(FormatError, FileNotFoundError):
                if _real(tree.name(key)) != _real(destination.name):
                    return resolve(
                        self._location, naming.variant, self._store, stem=naming.stem, io=io
                    )
        return resolve(self._location, None, self._store, io=io)

    def _check_chain(self, chain: list[Shards], destination: Destination) -> None:
        where = printable(destination.name)
        if len(chain) > MAX_CHAIN:
            raise ValueError(
                f"{where}: its base, {printable(chain[0].name)}, ends a chain of {MAX_CHAIN} "
                "deltas, which is the limit. Save this one without base=."
            )
        if isinstance(destination, FileObject):
            return
        tree, naming, key = destination.tree, destination.naming, destination.key
        keys = [tree.inside(key, it) for it in (naming.single, naming.index)] if naming else [key]
        if naming:
            (indexed,) = tree.each(lambda it: _indexed(destination, it), [naming.index])
            keys += [tree.inside(key, it) for it in indexed]
        replaced = {_real(tree.name(it)) for it in keys}
        # A store does not say which bucket it is, so a URL with the same key may be the same file.
        endings = tuple(f"/{it}" for it in keys) if self._other_client else ()
        for shards in chain:
            for name in filter(None, [shards.index, *(it.source.name for it in shards.files)]):
                if _real(name) in replaced or name.endswith(endings):
                    raise ValueError(
                        f"{where}: saving there would replace {printable(name)}, which the delta "
                        "needs as its base. Save it under another name, or without base=."
                    )

    def _record(self, shards: Shards, destination: Destination) -> Base:
        seals = {seal_of(it.header) for it in shards.files}
        digests = (seals.pop() if len(seals) == 1 else None) or ()
        entry = shards.index or shards.files[0].source.name
        # On a disk, a link such as "latest" will move on, so the place that it leads to is better.
        places = [entry]
        if not _is_remote(entry):
            places = [os.path.realpath(entry), _in_real_folder(entry), entry]
        choices = [it for place in places for it in _names_beside(place, destination)]
        for beside, name, stem, variant in [*choices, *_names_elsewhere(entry, destination)]:
            with suppress(ValueError):
                return Base(beside, name, stem, variant, digests)
        return Base("file", "base", digests=digests)


_Name = tuple[Any, str, str | None, str | None]  # The fields of a `Base`.


def _names_beside(entry: str, destination: Destination) -> Iterator[_Name]:
    """The names that lead from the delta to its base's one file or index."""
    if isinstance(destination, FileObject):
        return
    folder, file = _split(entry)
    own = destination.name if destination.naming else _split(destination.name)[0]
    own = _real(own.rstrip("/") or own)
    for beside, place in (("file", own), ("folder", _split(own)[0])):
        if _real(folder) == place:
            yield beside, file, None, None
        elif _real(_split(folder)[0]) == place and (found := as_candidate(file)):
            yield beside, _split(folder)[1], found.stem, found.variant


def _names_elsewhere(entry: str, destination: Destination) -> Iterator[_Name]:
    """Readers need base= until it is put beside the delta. The delta must not name itself."""
    folder, file = _split(entry)
    own_name = _split(destination.name)[1]
    if (destination.naming or file == own_name or file.endswith(".json")) and (
        found := as_candidate(file)
    ):
        yield "folder", _split(folder)[1], found.stem, found.variant
    yield "file", file, None, None


def _indexed(destination: Destination, index: str) -> list[str]:
    with suppress(PermissionError):
        return destination.tree.shards_in(destination.key, index)
    return []


def _is_remote(name: str) -> bool:
    """The name of a key in a store starts with the store's kind, as in "<S3Store>/"."""
    return is_url(name) or name.startswith("<")


def _split(name: str) -> tuple[str, str]:
    return posixpath.split(name) if _is_remote(name) else os.path.split(absolute(name))


def _real(name: str) -> str:
    return name.rstrip("/") if _is_remote(name) else os.path.normcase(os.path.realpath(name))


def _in_real_folder(path: str) -> str:
    folder, name = _split(path)
    return os.path.join(os.path.realpath(folder), name)
