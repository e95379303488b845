"""`Series`: checkpoints in numbered subfolders of one folder, local or in a bucket.

A checkpoint is complete when its one file, or its index, is there. Saves publish that last, and a
removal takes it first, so a kill never leaves half a checkpoint that looks whole.
"""

import contextlib
import os
import posixpath
import re
from collections.abc import Collection, Mapping
from itertools import chain
from typing import Any, TypeAlias

import msgspec

from tensorlift._encodings.delta.record import SIDE_ENDING, Base
from tensorlift._format.entries import METADATA_KEY
from tensorlift._format.header import LENGTH_BYTES, MAX_HEADER_BYTES
from tensorlift._format.names import HIDDEN_PREFIX
from tensorlift._os.paths import absolute
from tensorlift._pump import IO
from tensorlift._storage.destination import find_destination
from tensorlift._storage.local.folder import LocalFolder
from tensorlift._storage.local.sweep import hidden_prefix
from tensorlift._storage.remote.client import attempt, obstore
from tensorlift._storage.remote.trees import StoreTree
from tensorlift._storage.resolve import Path, open_side_delta, resolve_entry
from tensorlift._storage.shards import Shards
from tensorlift._text import quoted

# The names in a subfolder, each with a value that changes when the file does.
Files: TypeAlias = Mapping[str, object]

_NAME = re.compile(r"step-([0-9]{8}|[1-9][0-9]{8,})")


class _MetadataOnly(msgspec.Struct):
    metadata: dict[str, Any] | None = msgspec.field(name=METADATA_KEY, default=None)


class Series:
    def __init__(self, location: Path, stem: str, variant: str | None, store: Any) -> None:
        if not isinstance(location, str | os.PathLike):
            raise TypeError(f"a history is in a folder or a bucket, not {type(location).__name__}")
        found = find_destination(location, stem, variant, store)
        if not found.naming:
            raise ValueError(f"a history is a folder, and {quoted(found.name)} names one file")
        self.name, self.tree, self.naming = found.name, found.tree, found.naming
        self._bucket = found.tree if isinstance(found.tree, StoreTree) else None
        self.is_remote = self._bucket is not None
        # Absolute, since a run outlasts a change of the working folder.
        self._key = found.key if self._bucket else absolute(found.key)
        self._location = os.fsdecode(location) if self._bucket else self._key
        self.prefix = self.tree.name(self.tree.inside(self._key, "step-"))  # Of its saves' names.

    def location_of(self, number: int) -> str:
        """A step's location, as `save` takes it."""
        return self.tree.inside(self._location, f"step-{number:08}")

    def name_of(self, number: int) -> str:
        """A step's name, for messages."""
        return self.tree.name(self._folder(number))

    def as_base(self, number: int, digests: tuple[str, ...]) -> Base:
        """How a delta in another step names this one."""
        return Base("folder", f"step-{number:08}", self.naming.stem, self.naming.variant, digests)

    def number_of(self, base: Base) -> int | None:
        """The step that a delta names as its base. None for any other checkpoint."""
        numbers = _numbers([base.name])
        return next((it for it in numbers if self.as_base(it, base.digests) == base), None)

    def side_files(self, files: Files) -> list[str]:
        """A step's side delta, and what a killed save of that has left."""
        side = self.naming.single + SIDE_ENDING
        return [name for name in files if name == side or name.startswith(hidden_prefix(side))]

    def listing(self) -> dict[int, Files]:
        """Every subfolder by its number, complete or not."""
        if self._bucket:
            return self._list_bucket(self._bucket.store)
        found: dict[int, Files] = {}
        with contextlib.suppress(FileNotFoundError):
            for number in _numbers(os.listdir(self._key)):
                with contextlib.suppress(FileNotFoundError, NotADirectoryError):
                    found[number] = _list_locally(self._folder(number))
        return found

    def entry(self, files: Files) -> str | None:
        """The one file or the index, which makes a checkpoint complete."""
        return next((it for it in (self.naming.single, self.naming.index) if it in files), None)

    def may_be_unfinished(self, files: Files) -> bool:
        """A local save keeps a lock file until its end. One to a bucket shows only by its end."""
        if self._bucket:
            return self.entry(files) is None
        return any(name.startswith(HIDDEN_PREFIX) for name in files)

    def open(self, number: int, io: IO, with_side: bool = False) -> Shards | None:
        """None where no checkpoint is there. Raises for one that is damaged, or lacks a shard."""
        folder = self._folder(number)
        for name in (self.naming.single, self.naming.index):
            key = self.tree.inside(folder, name)
            try:
                shards = resolve_entry(self.tree, key, folder, io=io)
            except (FileNotFoundError, NotADirectoryError):
                if name == self.naming.index and self.tree.exists(key):
                    raise
                continue
            if with_side and (side := open_side_delta(shards, self.tree, folder, self.naming, io)):
                shards.prefer(side)
            return shards
        return None

    def indexed(self, number: int, files: Files) -> list[str]:
        """Those of the files that the index names."""
        if self.naming.index not in files:
            return []
        names = self.tree.shards_in(self._folder(number), self.naming.index)
        return [name for name in names if name in files]

    def tensor_files(self, number: int, files: Files) -> list[str]:
        """A step's safetensors files. Those that a load would read come before leftovers."""
        single = [self.naming.single] if self.naming.single in files else []
        shards = filter(self.naming.is_shard, sorted(files))
        return list(dict.fromkeys(chain(single, self.indexed(number, files), shards)))

    def metadata(self, number: int, name: str) -> Mapping[str, Any] | None:
        """A file's metadata, unchecked, so a damaged one can still say whose it is. Or None."""
        key = self.tree.inside(self._folder(number), name)
        with (
            contextlib.suppress(FileNotFoundError, ValueError, msgspec.DecodeError, RecursionError),
            contextlib.closing(self.tree.open(key)) as file,
        ):
            room = min(file.size - LENGTH_BYTES, MAX_HEADER_BYTES)
            if room > 0 and 0 < (n := int.from_bytes(file.read(0, LENGTH_BYTES), "little")) <= room:
                header = msgspec.json.decode(file.read(LENGTH_BYTES, n), type=_MetadataOnly)
                return header.metadata or {}
        return None

    def remove(self, number: int, names: Collection[str]) -> None:
        """Removes these files, and then the folder if that is empty."""
        folder = self._folder(number)
        if not self._bucket and os.path.islink(folder):
            return  # It leads to a checkpoint that lives elsewhere.
        index = [name for name in names if name == self.naming.index]
        for group in (index, [name for name in names if name not in index]):
            self._remove_files([self.tree.inside(folder, name) for name in group])
        if self._bucket:
            self._bucket.drop_folder(folder)
        else:
            with contextlib.suppress(OSError):
                os.rmdir(folder)

    def _folder(self, number: int) -> str:
        return self.tree.inside(self._key, f"step-{number:08}")

    def _list_bucket(self, store: Any) -> dict[int, Files]:
        """Asks the store itself. The tree would take a denied listing for an empty one."""

        def objects(key: str) -> Any:
            return attempt(
                self.name, "list it", lambda: obstore().list(store, key or None).collect()
            )

        one_level = obstore().list_with_delimiter
        top = attempt(self.name, "list it", lambda: one_level(store, self._key or None))
        names = [posixpath.basename(it) for it in top["common_prefixes"]]
        folders = {self._folder(number): number for number in _numbers(names)}
        # One listing serves all steps, unless it would also go through other folders of any size.
        keys = [self._key] if len(folders) == len(names) > 0 else list(folders)
        found: dict[int, dict[str, object]] = {number: {} for number in folders.values()}
        for it in chain(*self.tree.each(objects, keys)):
            folder, name = posixpath.split(it["path"])
            if folder in folders:
                found[folders[folder]][name] = (it["size"], it["e_tag"], it["last_modified"])
        return dict(found)

    def _remove_files(self, keys: list[str]) -> None:
        if self._bucket:
            return self._bucket.delete(keys)
        for key in keys:
            # From the top, so that a file in use keeps no step's folder from going.
            with contextlib.suppress(FileNotFoundError):
                LocalFolder(self._key, durable=False).remove(key)


def _numbers(names: Collection[str]) -> list[int]:
    return [int(found[1]) for name in names if (found := _NAME.fullmatch(name))]


def _list_locally(folder: str) -> Files:
    files: dict[str, object] = {}
    for name in os.listdir(folder):
        try:
            it = os.stat(os.path.join(folder, name))
            files[name] = (it.st_ino, it.st_size, it.st_mtime_ns, it.st_ctime_ns)
        except OSError:  # Such as a link that leads nowhere.
            files[name] = None
    return files
