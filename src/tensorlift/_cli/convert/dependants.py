"""Refusing a conversion that would take the base away from a delta.

A delta names a base beside its file or beside its folder. So those that rest on a checkpoint are in
that checkpoint's folder, in the folder above, or in a subfolder of either.
"""

import os
import posixpath
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, suppress
from typing import NamedTuple

from tensorlift._cli.convert.destination import real_folder
from tensorlift._cli.convert.find_pickles import TreeKey
from tensorlift._cli.convert.rewrite import Rewrite
from tensorlift._encodings.delta import DeltaEntry
from tensorlift._encodings.delta.record import Base
from tensorlift._format.choice import Candidate
from tensorlift._storage.chain import link_of, looks_like_delta
from tensorlift._storage.local.source import LocalTree
from tensorlift._storage.resolve import is_url, resolve_entry
from tensorlift._storage.tree import Tree
from tensorlift._text import printable
from tensorlift.errors import SafetensorError


class _Dependant(NamedTuple):
    entry: str  # Its file or index.
    record: Base
    base_files: set[str]
    needed: list[str]  # The tensors that it takes from its base.


def check_breaks_no_delta(rewrites: Sequence[Rewrite]) -> None:
    """A delta that the same conversion replaces does not count."""
    replaced: dict[str, Rewrite] = {}
    folders: dict[str, TreeKey] = {}
    for rewrite in rewrites:
        (tree, folder), names = rewrite.target.replaced()
        replaced |= {_located(tree.name(tree.inside(folder, it))): rewrite for it in names}
        if names:
            folders |= {real_folder(tree.name(it)): TreeKey(tree, it) for it in _tops(tree, folder)}
    for delta in _deltas_in_and_under(folders.values()):
        if _located(delta.entry) in replaced:
            continue
        for rewrite in {replaced[it] for it in delta.base_files if it in replaced}:
            if not _still_serves(rewrite, delta):
                raise _refusal(rewrite, delta.entry)
    for rewrite in rewrites:  # Its base may be anywhere, if the command says where.
        files = {it for file in next(iter(rewrite.source.bases), ()) for it in _names_of(file)}
        if (lost := replaced.keys() & files) and not rewrite.target.replaces_source():
            raise _refusal(replaced[min(lost)], rewrite.source.name)


def is_delta(folder: TreeKey, candidate: Candidate) -> bool:
    """A quick look at its first file, since most checkpoints are none."""
    tree, key = folder
    with suppress(OSError, SafetensorError):
        files = tree.shards_in(key, candidate.entry) if candidate.is_index else [candidate.entry]
        for file in files[:1]:
            with closing(tree.open(tree.inside(key, file))) as source:
                return looks_like_delta(source)
    return False


def _still_serves(rewrite: Rewrite, delta: _Dependant) -> bool:
    names_folder = delta.record.stem is not None
    is_found = names_folder or delta.record.name == rewrite.target.entry(len(rewrite.layouts))
    return is_found and all(map(rewrite.keeps, delta.needed))


def _refusal(rewrite: Rewrite, delta: str) -> ValueError:
    return ValueError(
        f"{printable(rewrite.target.destination.name)}: it is the base of the delta "
        f"{printable(delta)}, which would no longer load. Choose another DST, or first flatten "
        "that delta by converting it in place."
    )


def _tops(tree: Tree, folder: str) -> list[str]:
    """The folder, and the one above it."""
    if not isinstance(tree, LocalTree):
        return [folder, tree.split(folder.rstrip("/"))[0]]
    paths = [os.path.abspath(folder), os.path.realpath(folder)]
    return [paths[0], *map(os.path.dirname, paths)]


def _deltas_in_and_under(tops: Iterable[TreeKey]) -> Iterator[_Dependant]:
    seen: set[str] = set()
    for tree, top in tops:
        keys = [top]
        with suppress(OSError, SafetensorError):
            keys += (tree.inside(top, it) for it in tree.folders(top) if it[:1] != ".")
        new = [TreeKey(tree, it) for it in keys if real_folder(tree.name(it)) not in seen]
        seen.update(real_folder(tree.name(it)) for it in keys)
        for found in tree.each(_deltas_in, new):
            yield from found


def _deltas_in(folder: TreeKey) -> list[_Dependant]:
    """What cannot be opened, or has lost its base already, has nothing to lose."""
    (tree, key), found = folder, []
    with suppress(OSError, SafetensorError):
        for candidate in tree.listing(key, tree.names(key) or ()).candidates:
            with suppress(OSError, SafetensorError):
                if is_delta(folder, candidate):
                    found.append(_dependant_at(tree, tree.inside(key, candidate.entry)))
    return list(filter(None, found))


def _dependant_at(tree: Tree, key: str) -> _Dependant | None:
    with closing(resolve_entry(tree, key, key)) as shards:
        if not (link := link_of(shards)):
            return None
        files = [it.source.name for it in link.base.files] + list(filter(None, [link.base.index]))
        entries = (it for shard in shards.files for it in shard.header.entries.items())
        needed = [
            name for name, it in entries if isinstance(it, DeltaEntry) and it.delta.state != "whole"
        ]
        names = {it for file in files for it in _names_of(file)}
        return _Dependant(tree.name(key), link.record, names, needed)


def _located(file: str) -> str:
    """Equal for two names of one entry of a folder."""
    folder, name = posixpath.split(file) if is_url(file) else os.path.split(file)
    return posixpath.join(real_folder(folder or os.curdir), name)


def _names_of(file: str) -> set[str]:
    """Also that of the file to which it links."""
    return {_located(file), real_folder(file)}
