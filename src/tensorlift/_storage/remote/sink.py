"""Replacing a checkpoint in a bucket whole or not at all. An object appears only when complete.

One file      Upload it (commit). In a folder, then remove the old index.
Shards        1. Upload them. They get the usual names only if the live index names none of those,
                 and this save is the one to reserve the first. Otherwise they all get names of
                 their own. So no save writes over a shard of another, finished or running.
              2. Upload the index (commit).
              3. Remove an old single file. That wins over an index, so this is then the commit.

An old index may name the single file among its shards, and that file must then neither change nor
be left without the index. So the first new file gets a hidden name that overrules it, and is
committed like a shard. It is then copied to its visible name, where the store allows that.

The shards of the replaced index are then removed. A failure before the commit removes the new ones.

No removal can be made conditional, so a save of one file and a save of shards can each remove what
the other has just committed. Both look afterwards, so the one that removed last raises.
"""

import contextlib
import errno
import os
import re
from collections.abc import Iterator, Sequence
from concurrent.futures import wait
from typing import Any

from tensorlift._format.index import encode_index
from tensorlift._format.layout import Layout
from tensorlift._format.names import HIDDEN_PREFIX, OVERRULING, SUFFIX, Naming, overrules_single
from tensorlift._storage.remote.client import attempt, obstore
from tensorlift._storage.remote.threads import Idle, Requests, result_of, side_by_side
from tensorlift._storage.remote.trees import StoreTree, tree_of
from tensorlift._storage.remote.upload import ABORT_SECONDS, Upload
from tensorlift._storage.sink import Destination, Sink
from tensorlift._text import printable
from tensorlift.errors import FormatError, TransferError, _os_error

_LEAST_PART_BYTES = 16 << 20
_MOST_PARTS = 9_000  # S3 allows 10,000.
_UPLOADING_BYTES = 192 << 20


class BucketDestination(Destination):
    """One object, or a folder's checkpoint."""

    tree: StoreTree

    def __init__(self, location: str, store: Any, stem: str, variant: str | None) -> None:
        if store is None and re.match("(https?|hf):", location, re.IGNORECASE):
            raise ValueError(
                "a save goes to a local path or a bucket, not to a web server or the Hub"
            )
        tree, self.key = tree_of(location, store, saving=True)
        assert isinstance(tree, StoreTree)
        self.tree, self.name = tree, tree.name(self.key)
        if self.key.endswith(".json"):
            raise ValueError(f"{printable(self.name)}: a load would take this for an index")
        self.naming = None if self.key.endswith(SUFFIX) else Naming.checked(stem, variant)

    def is_folder(self) -> bool:
        with contextlib.suppress(TransferError):  # A save needs no right to list.
            return any(self.tree.each(self.tree.names, [self.key]))
        return False

    def open(self, files: int, durable: bool) -> Sink:
        return BucketSink(self, files)

    def join(self, ticket: Any, durable: bool) -> Sink:
        return BucketSink(self, len(ticket), ticket)


class BucketSink(Sink):
    def __init__(
        self, bucket: BucketDestination, files: int, names: list[str] | None = None
    ) -> None:
        """`names` are those that another process has chosen for the same save."""
        self._tree, self._key, self._naming = bucket.tree, bucket.key, bucket.naming
        self._files, self._names = files, names
        self._to_remove: list[str] = []
        self._old_shards: list[str] = []
        self._visible_name = ""  # Of a first file that is uploaded under a hidden one.

    @property
    def names(self) -> list[str]:
        """Chosen when the first upload begins, from the index that is live then."""
        # On another thread, so that Ctrl-C can end a stalled request.
        self._names = self._names or result_of(Requests(1).submit(self._choose_names))
        return self._names

    @property
    def _has_index(self) -> bool:
        return len(self.names) > 1 or overrules_single(self.names)

    def ticket(self) -> Any:
        return self.names

    def begin(self, number: int, size: int, idle: Idle = None) -> Upload:
        name = self.names[number]
        part_bytes = max(_LEAST_PART_BYTES, -(-size // _MOST_PARTS))
        if self._has_index and name not in self._to_remove:
            self._to_remove.append(name)
        options = {
            "chunk_size": part_bytes,
            "max_concurrency": max(1, _UPLOADING_BYTES // part_bytes),
        }

        def put(parts: Iterator[bytes]) -> None:
            self._put(name, b"".join(parts) if size <= part_bytes else parts, **options)

        return Upload(put, idle)

    def check_arrived(self, layouts: Sequence[Layout]) -> None:
        def check(name: str, layout: Layout) -> None:
            with contextlib.suppress(PermissionError):
                if not self._tree.exists(key := self._key_of(name), layout.size):
                    raise TransferError(
                        f"{printable(self._tree.name(key))}: a rank has uploaded it, and it is "
                        "not there. Every rank must reach the same bucket."
                    )

        side_by_side(lambda it: check(*it), zip(self.names, layouts, strict=True))

    def keep(self) -> None:
        self._to_remove.clear()

    def commit(self, layouts: Sequence[Layout]) -> None:
        """On a thread of its own, so that it can finish after Ctrl-C unless the server stalls."""
        if naming := self._naming:
            done = Requests(1).submit(lambda: self._commit(naming, layouts))
            try:
                result_of(done)
            finally:
                wait([done], ABORT_SECONDS)

    def _commit(self, naming: Naming, layouts: Sequence[Layout]) -> None:
        replaced: list[str] = []
        if self._has_index:
            # Asked again, since another save may by now be using the names that were live before.
            with contextlib.suppress(TransferError):
                replaced = self._live_shards(naming)
            self._publish_index(naming, layouts)
        else:
            replaced = self._remove_old_index(naming)
        with contextlib.suppress(TransferError):  # The save stands all the same.
            unused = set(replaced) - set(self.names)
            old = sorted(it for it in unused if naming.is_shard(it) or overrules_single([it]))
            self._remove(old[1:])
            self._remove(old[:1])  # Until it goes, no other save can take these names.
        with contextlib.suppress(TransferError):
            if self._visible_name and set(self._live_shards(naming)) == set(self.names):
                self._give_visible_name(naming, layouts)

    def _give_visible_name(self, naming: Naming, layouts: Sequence[Layout]) -> None:
        hidden, *others = self.names
        source, target = self._key_of(hidden), self._key_of(self._visible_name)
        attempt(self._tree.name(target), "save it", lambda: self._tree.store.copy(source, target))
        if others:
            self._put(naming.index, _index_of([self._visible_name, *others], layouts))
        else:
            self._remove([naming.index])
        self._remove([hidden])

    def _remove_old_index(self, naming: Naming) -> list[str]:
        """Returns the shards that it named."""
        try:
            if (live := self._shards_to_replace(naming)) is None:
                return []
            self._remove([naming.index])
        except TransferError as error:
            if naming.index_wins:
                self._raise_if_there(naming.index, "file", error)
            return []
        self._check_either_is_left(naming.single, naming.index)
        return live

    def _shards_to_replace(self, naming: Naming) -> list[str] | None:
        """None where there is no index, or it is that of a save which removes this one's file."""
        try:
            live = self._tree.files_of_index(self._key_of(naming.index))
        except FileNotFoundError:
            return None
        except (FormatError, PermissionError):
            return []
        is_anothers = live and (live != self._old_shards or not self._is_there(naming.single))
        return None if is_anothers else live

    def _publish_index(self, naming: Naming, layouts: Sequence[Layout]) -> None:
        try:
            self._put(naming.index, _index_of(self.names, layouts))
        except PermissionError:  # The one answer which proves that it has not landed.
            self._to_remove = list(self.names)
            raise
        try:
            self._remove([naming.single])
        except TransferError as error:
            self._raise_if_there(naming.single, "shards", error)
        self._check_either_is_left(naming.index, naming.single)

    def _check_either_is_left(self, own: str, removed: str) -> None:
        try:
            if any(self._tree.exists(self._key_of(name)) for name in (own, removed)):
                return
        except TransferError:  # A save needs no right to read.
            return
        raise TransferError(
            f"{printable(self._tree.name(self._key))}: this save and another, at the same moment, "
            "have removed each other's checkpoint. Save it again."
        )

    def _raise_if_there(self, old: str, new: str, error: TransferError) -> None:
        if self._is_there(old):
            cause = f"It cannot be removed, so it still loads in place of the new {new}"
            number = errno.EACCES if isinstance(error, PermissionError) else errno.EIO
            raise _os_error(number, cause, self._tree.name(self._key_of(old))) from error

    def _is_there(self, name: str) -> bool:
        try:
            return self._tree.exists(self._key_of(name))
        except PermissionError:  # S3's answer for an absent key, to those who may not list.
            return False

    def close(self) -> None:
        """The save's outcome stands whether or not these can be removed."""
        names, self._to_remove = self._to_remove, []
        with contextlib.suppress(TransferError):
            self._remove(names)

    def _choose_names(self) -> list[str]:
        if not (naming := self._naming):
            return [""]
        names, old = naming.shards(self._files), []
        try:
            old = self._old_shards = self._live_shards(naming)
            free = set(names).isdisjoint(old)
        except PermissionError:  # An index that may not be read may name any of them.
            free = False
        single_is_a_part = (len(old) > 1 and naming.single in old) or overrules_single(old)
        if old == names == [naming.single]:  # The index must not come to describe the new file.
            with contextlib.suppress(PermissionError):
                self._remove([naming.index])
        token = os.urandom(4).hex()
        if len(names) > 1:
            if free and not single_is_a_part and self._tree.reserve(self._key_of(names[0])):
                self._to_remove.append(names[0])
                return names
            start = naming.single.removesuffix(SUFFIX)
            names = [f"{start}-{token}{name.removeprefix(start)}" for name in names]
        if single_is_a_part:
            self._visible_name, names[0] = names[0], f"{HIDDEN_PREFIX}{token}{OVERRULING}"
        return names

    def _live_shards(self, naming: Naming) -> list[str]:
        try:
            return self._tree.files_of_index(self._key_of(naming.index))
        except (FileNotFoundError, FormatError):
            return []

    def _key_of(self, name: str) -> str:
        return self._tree.inside(self._key, name) if name else self._key

    def _put(self, name: str, content: Any, **options: Any) -> None:
        key, put = self._key_of(name), obstore().put
        attempt(
            self._tree.name(key), "save it", lambda: put(self._tree.store, key, content, **options)
        )

    def _remove(self, names: Sequence[str]) -> None:
        self._tree.delete([self._key_of(name) for name in names])


def _index_of(names: Sequence[str], layouts: Sequence[Layout]) -> bytes:
    return encode_index({name: it.entries for name, it in zip(names, layouts, strict=True)})
