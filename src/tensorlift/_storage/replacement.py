"""Telling that a model's folder in a bucket is half replaced.

A bucket changes one object at a time. So before `save_pretrained` replaces two or more things, such
as the weights and a config, it leaves a note of their versions. While some still have those and
others do not, the folder holds parts of two models, and no library may load it.

A pipeline's component can be saved and loaded by its own URL, so each subfolder has its own note.
"""

import json
import posixpath
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import TypeAlias, TypeVar

from tensorlift._format.names import Naming
from tensorlift._storage.remote.client import ChangedError
from tensorlift._storage.remote.trees import StoreTree
from tensorlift._storage.tree import Source, Tree
from tensorlift._text import printable
from tensorlift.errors import TransferError

NOTE = ".tensorlift.upload"
_MOST_READ_BYTES = 64 << 20

# The versions, by path, of what changes in one step: a file, or a checkpoint's file and index.
_Step: TypeAlias = dict[str, str | None]
_File = TypeVar("_File")


def check_not_halfway(tree: Tree, key: str, opened: Mapping[str, Source]) -> None:
    """`opened` has the files that a load will use, by their paths from the key."""

    def check(folder: str) -> None:
        if _is_halfway(_noted(tree, folder), folders[folder]):
            raise TransferError(
                f"{printable(tree.name(folder))}: a save has replaced only some of its files, so "
                "they are of two models. Load it again when the save has ended. If that failed, "
                f"save it again, or delete {NOTE} there to take the files as they are."
            )

    tree.each(check, folders := _by_folder(tree, key, opened))


@contextmanager
def replacing(
    tree: StoreTree, key: str, checkpoints: Mapping[str, Naming], files: Mapping[str, Path]
) -> Iterator[None]:
    """Around a save. Both are by their paths from the key, a checkpoint by that of any file."""
    weights, others = _by_folder(tree, key, checkpoints), _by_folder(tree, key, files)
    with ExitStack() as notes:
        for folder in sorted(weights.keys() | others.keys()):
            entries = [
                [posixpath.join(posixpath.dirname(path), it) for it in (own.single, own.index)]
                for path, own in weights.get(folder, {}).items()
            ]
            notes.enter_context(_noting(tree, folder, entries, others.get(folder, {})))
        yield


def _by_folder(tree: Tree, key: str, files: Mapping[str, _File]) -> dict[str, dict[str, _File]]:
    """The key of each folder, with all the files beneath it by their paths from there."""
    found: dict[str, dict[str, _File]] = {}
    for path, file in files.items():
        parts = path.split("/")
        for depth in range(len(parts)):
            folder = tree.inside(key, "/".join(parts[:depth])) if depth else key
            found.setdefault(folder, {})["/".join(parts[depth:])] = file
    return found


@contextmanager
def _noting(
    tree: StoreTree, folder: str, checkpoints: list[list[str]], files: Mapping[str, Path]
) -> Iterator[None]:
    """`checkpoints` has the paths by which each may be found."""

    def note(steps: list[_Step]) -> None:
        tree.each(lambda it: tree.put(it, json.dumps(steps).encode()), [tree.inside(folder, NOTE)])

    earlier = _noted(tree, folder)
    written = {*files, *(path for paths in checkpoints for path in paths)}
    old = _open(tree, folder, written.union(*earlier))
    # What a failed save has left stays refused until it has been replaced too.
    unfinished = earlier if _is_halfway(earlier, old) else []
    changing = tree.each(lambda it: [it] * _differs(old.get(it), files[it]), files)
    steps = unfinished + [
        {path: old[path].remote_version if path in old else None for path in paths}
        for paths in checkpoints + changing
        if old.keys() & paths and set(paths).isdisjoint(set().union(*unfinished))
    ]
    if has_note := bool(earlier) or len(steps) > 1:
        note(steps)
    yield
    if has_note:
        # Emptied first, since a save needs no right to delete.
        note(left := [it for it in unfinished if written.isdisjoint(it)])
        with suppress(TransferError):
            tree.delete([] if left else [tree.inside(folder, NOTE)])


def _noted(tree: Tree, folder: str) -> list[_Step]:
    """A note that cannot be read, or that is not ours, says nothing."""
    note = _open(tree, folder, [NOTE]).get(NOTE)
    with suppress(ChangedError, ValueError, TypeError, RecursionError):
        if note and note.size <= _MOST_READ_BYTES:
            return list(map(dict, json.loads(note.read(0, note.size))))
    return []


def _open(tree: Tree, folder: str, paths: Iterable[str]) -> dict[str, Source]:
    """Those that are there. S3 denies access to the others if it may not list them."""

    def open_one(path: str) -> tuple[str, Source] | None:
        with suppress(FileNotFoundError, PermissionError):
            return path, tree.open(tree.inside(folder, path))
        return None

    return dict(filter(None, tree.each(open_one, paths)))


def _is_halfway(steps: list[_Step], opened: Mapping[str, Source]) -> bool:
    taken = {
        any(opened[path].remote_version != step[path] for path in paths)
        for step in steps
        if (paths := step.keys() & opened.keys())
    }
    return taken == {False, True}


def _differs(old: Source | None, new: Path) -> bool:
    if not old or old.size != new.stat().st_size or old.size > _MOST_READ_BYTES:
        return True
    with suppress(ChangedError):  # Other ranks may be saving the same file.
        return old.read(0, old.size) != new.read_bytes()
    return True
