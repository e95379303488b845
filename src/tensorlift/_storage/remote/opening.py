"""From a remote location to its shards."""

import contextlib
import errno
from contextlib import closing
from functools import partial
from typing import Any, TypeAlias

from tensorlift._format.folder import SUFFIX, USUAL_STEMS, Naming, choose_checkpoint
from tensorlift._format.header import Header
from tensorlift._format.index import MISSING_SHARD
from tensorlift._storage.remote.client import refusal
from tensorlift._storage.remote.threads import side_by_side
from tensorlift._storage.remote.trees import Tree, tree_of
from tensorlift._storage.shards import Shard, read_index, replaced_while_opening
from tensorlift._text import quoted
from tensorlift.errors import FormatError, TransferError

Parse: TypeAlias = type[Header]


def open_remote(
    location: str, variant: str | None, store: Any, parse: Parse
) -> tuple[str, list[Shard]]:
    """On another thread, so that Ctrl-C can end a stalled request."""
    return side_by_side(lambda _: _open(*tree_of(location, store), variant, parse), [None])[0]


def open_remote_files(locations: list[str], store: Any, parse: Parse) -> list[Shard]:
    return side_by_side(lambda location: _shard(*tree_of(location, store), parse), locations)


def _open(tree: Tree, key: str, variant: str | None, parse: Parse) -> tuple[str, list[Shard]]:
    name = tree.name(key)
    if key.endswith((SUFFIX, ".json")):
        if variant is not None:
            raise ValueError(
                f"variant={variant!r} chooses within a folder, and this is not a folder"
            )
    elif names := tree.names(key):
        chosen = choose_checkpoint(name, names, variant, partial(files_of_index, tree, key))
        key = tree.inside(key, chosen)
    else:
        return name, _open_unlisted(tree, key, variant, parse, may_be_folder=names is None)
    return name, _open_file(tree, key, parse)


def _open_unlisted(
    tree: Tree, key: str, variant: str | None, parse: Parse, may_be_folder: bool
) -> list[Shard]:
    cause = "No checkpoint is there under a usual name. Pass the address of its file or index"
    failure = refusal(errno.ENOENT, tree.name(key), cause)
    if variant is None and key and not key.endswith("/"):
        try:
            return [_shard(tree, key, parse)]
        except (FormatError, TransferError) as error:
            if not may_be_folder:
                raise
            failure = error
    for stem in USUAL_STEMS if may_be_folder else ():
        naming = Naming.checked(stem, variant)
        for usual in (tree.inside(key, name) for name in (naming.single, naming.index)):
            try:
                tree.open(usual)
            except (FileNotFoundError, PermissionError) as error:
                # Many servers answer 403 for a name that is not there.
                failure = (
                    error if isinstance(error, PermissionError) and stem == "model" else failure
                )
            else:
                return _open_file(tree, usual, parse)
    raise failure


def _open_file(tree: Tree, key: str, parse: Parse) -> list[Shard]:
    if not key.endswith(".json"):
        return [_shard(tree, key, parse)]
    with closing(tree.open(key)) as source:
        index = read_index(source)

    def open_beside(file: str) -> Shard:
        try:
            return _shard(tree, tree.beside(key, file), parse)
        except FileNotFoundError as error:
            cause = f"The index {quoted(source.name)} {MISSING_SHARD}"
            raise refusal(errno.ENOENT, error.filename, f"{cause}. {error.strerror}") from None

    shards = dict(zip(index.files, side_by_side(open_beside, index.files), strict=True))
    if tree.changes and tree.open(key).version != source.version:
        raise replaced_while_opening(source.name)
    index.check({file: shard.header.entries for file, shard in shards.items()})
    return list(shards.values())


def _shard(tree: Tree, key: str, parse: Parse) -> Shard:
    source = tree.open(key)
    return Shard(source, parse(source.name, source.size, source.read))


def files_of_index(tree: Tree, folder: str, name: str) -> list[str]:
    with contextlib.suppress(FileNotFoundError, FormatError):
        return read_index(tree.open(tree.inside(folder, name))).files
    return []
