"""Telling that a model's folder in a bucket is half replaced.

A bucket changes one object at a time. So before `save_pretrained` replaces two or more things, such
as the weights and a config, it leaves a note of their versions. While some still have those and
others do not, the folder holds parts of two models, and no library may load it.
"""

import json
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TypeAlias

from tensorlift._storage.remote.client import ChangedError
from tensorlift._storage.remote.source import RemoteSource
from tensorlift._storage.remote.trees import StoreTree
from tensorlift._storage.tree import Source
from tensorlift._text import printable
from tensorlift.errors import TransferError

NOTE = ".tensorlift.upload"
_MOST_READ_BYTES = 64 << 20

# The versions, by path, of what changes in one step: a file, or a checkpoint's file and index.
_Step: TypeAlias = dict[str, str | None]


class Replacement:
    """Of the files under a key. Their paths start there."""

    def __init__(self, tree: StoreTree, key: str) -> None:
        self._tree, self._key = tree, key

    def check_not_halfway(self, opened: Mapping[str, Source]) -> None:
        if _is_halfway(self._noted(), opened):
            raise TransferError(
                f"{printable(self._tree.name(self._key))}: a save has replaced only some of its "
                "files, so they are of two models. Load it again when the save has ended. If that "
                f"failed, save it again, or delete {NOTE} there to take the files as they are."
            )

    @contextmanager
    def of(self, checkpoints: list[list[str]], files: Mapping[str, Path]) -> Iterator[None]:
        """Around a save. `checkpoints` has the paths by which each may be found."""
        earlier = self._noted()
        written = {*files, *(path for paths in checkpoints for path in paths)}
        old = self._open(written.union(*earlier))
        # What a failed save has left stays refused until it has been replaced too.
        unfinished = earlier if _is_halfway(earlier, old) else []
        changing = self._tree.each(lambda it: [it] * _differs(old.get(it), files[it]), files)
        steps = unfinished + [
            {path: old[path].remote_version if path in old else None for path in paths}
            for paths in checkpoints + changing
            if old.keys() & paths and set(paths).isdisjoint(set().union(*unfinished))
        ]
        if noting := bool(earlier) or len(steps) > 1:
            self._note(steps)
        yield
        if noting:
            # Emptied first, since a save needs no right to delete.
            self._note(left := [it for it in unfinished if written.isdisjoint(it)])
            with suppress(TransferError):
                self._tree.delete([] if left else [self._key_of(NOTE)])

    def _noted(self) -> list[_Step]:
        """A note that cannot be read, or that is not ours, says nothing."""
        note = self._open([NOTE]).get(NOTE)
        with suppress(ChangedError, ValueError, TypeError, RecursionError):
            if note and note.size <= _MOST_READ_BYTES:
                return list(map(dict, json.loads(note.read(0, note.size))))
        return []

    def _note(self, steps: list[_Step]) -> None:
        self._tree.each(
            lambda it: self._tree.put(it, json.dumps(steps).encode()), [self._key_of(NOTE)]
        )

    def _open(self, paths: Iterable[str]) -> dict[str, RemoteSource]:
        """Those that are there. S3 denies access to the others if it may not list them."""

        def open_one(path: str) -> tuple[str, RemoteSource] | None:
            with suppress(FileNotFoundError, PermissionError):
                return path, self._tree.open(self._key_of(path))
            return None

        return dict(filter(None, self._tree.each(open_one, paths)))

    def _key_of(self, path: str) -> str:
        return self._tree.inside(self._key, path)


def _is_halfway(steps: list[_Step], opened: Mapping[str, Source]) -> bool:
    taken = {
        any(opened[path].remote_version != step[path] for path in paths)
        for step in steps
        if (paths := step.keys() & opened.keys())
    }
    return taken == {False, True}


def _differs(old: RemoteSource | None, new: Path) -> bool:
    if not old or old.size != new.stat().st_size or old.size > _MOST_READ_BYTES:
        return True
    with suppress(ChangedError):  # Other ranks may be saving the same file.
        return old.read(0, old.size) != new.read_bytes()
    return True
