"""Replacing a checkpoint in a bucket whole or not at all. An object appears only when complete.

One file      Upload it (commit). In a folder, then remove the old index.
Shards        1. Upload them. Where the live index names one of the usual names, they all get names
                 of their own, since a bucket cannot rename.
              2. Upload the index (commit).
              3. Remove an old single file. That wins over an index, so this is then the commit.

The old shards are then removed. A failure before the commit removes the new ones.
"""

import contextlib
import os
import re
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from tensorlift._format.folder import SUFFIX, Naming
from tensorlift._format.index import encode_index
from tensorlift._format.layout import Layout
from tensorlift._storage.remote.client import attempt, obstore
from tensorlift._storage.remote.opening import files_of_index
from tensorlift._storage.remote.trees import StoreTree, tree_of
from tensorlift.errors import TransferError

_LEAST_PART_BYTES = 16 << 20
_MOST_PARTS = 9_000  # S3 allows 10,000.
_UPLOADING_BYTES = 192 << 20


class Bucket(NamedTuple):
    """Where a save goes: one object, or a folder's checkpoint."""

    tree: StoreTree
    key: str
    naming: Naming | None

    @classmethod
    def at(cls, location: str, store: Any, stem: str, variant: str | None) -> "Bucket":
        if store is None and re.match("(https?|hf):", location, re.IGNORECASE):
            raise ValueError(
                "a save goes to a local path or a bucket, not to a web server or the Hub"
            )
        tree, key = tree_of(location, store)
        assert isinstance(tree, StoreTree)
        return cls(tree, key, None if location.endswith(SUFFIX) else Naming.checked(stem, variant))


class BucketSink:
    def __init__(
        self, bucket: Bucket, layouts: Sequence[Layout], names: list[str] | None = None
    ) -> None:
        """`names` are those that another process has chosen for the same save."""
        self._tree, self._key, self._naming = bucket
        self._layouts = layouts
        self._uploaded: list[str] = []
        self._old_shards: list[str] = []
        self.names = names or self._choose_names()

    def upload(self, number: int, parts: Iterable[bytes]) -> None:
        size = self._layouts[number].size
        part_bytes = max(_LEAST_PART_BYTES, -(-size // _MOST_PARTS))
        if len(self.names) > 1:
            self._uploaded.append(self.names[number])
        options = {
            "chunk_size": part_bytes,
            "max_concurrency": max(1, _UPLOADING_BYTES // part_bytes),
        }
        self._put(self.names[number], b"".join(parts) if size <= part_bytes else parts, **options)

    def keep(self) -> None:
        """From here on an index may name the shards, even if its upload seems to fail."""
        self._uploaded.clear()

    def commit(self) -> None:
        if not self._naming:
            return
        self.keep()
        if len(self.names) > 1:
            shards = {name: it.entries for name, it in zip(self.names, self._layouts, strict=True)}
            self._put(self._naming.index, encode_index(shards))
        self._remove(self._naming.single if len(self.names) > 1 else self._naming.index)
        start = re.escape(self._naming.single.removesuffix(SUFFIX))
        ours = re.compile(rf"{start}(-[0-9a-f]{{8}})?-[0-9]+-of-[0-9]+{re.escape(SUFFIX)}")
        self._uploaded = [
            it for it in self._old_shards if ours.fullmatch(it) and it not in self.names
        ]

    def close(self) -> None:
        """The save's outcome stands whether or not these can be removed."""
        with contextlib.suppress(TransferError):
            while self._uploaded:
                self._remove(self._uploaded.pop())

    def _choose_names(self) -> list[str]:
        if not self._naming:
            return [""]
        # Without the right to list, S3 answers 403 for an index that is not there.
        with contextlib.suppress(PermissionError):
            self._old_shards = files_of_index(self._tree, self._key, self._naming.index)
        names = self._naming.shards(len(self._layouts))
        if len(names) == 1 or set(names).isdisjoint(self._old_shards):
            return names
        start = self._naming.single.removesuffix(SUFFIX)
        return [
            f"{start}-{token}{it[len(start) :]}" for token in [os.urandom(4).hex()] for it in names
        ]

    def _key_of(self, name: str) -> str:
        return self._tree.inside(self._key, name) if name else self._key

    def _put(self, name: str, content: Any, **options: Any) -> None:
        key, put = self._key_of(name), obstore().put
        attempt(
            self._tree.name(key), "save it", lambda: put(self._tree.store, key, content, **options)
        )

    def _remove(self, name: str) -> None:
        key, delete = self._key_of(name), obstore().delete
        with contextlib.suppress(FileNotFoundError):
            attempt(self._tree.name(key), "remove it", lambda: delete(self._tree.store, key))
