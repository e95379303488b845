"""Where a conversion goes, and what it would replace there."""

import errno
import os
import posixpath
import re
from collections.abc import Collection
from contextlib import closing, suppress

from tensorlift._cli.convert.files import leads_out, remove_file
from tensorlift._cli.convert.find_pickles import TreeKey
from tensorlift._cli.convert.formats import foreign_suffix
from tensorlift._cli.convert.inputs import Input
from tensorlift._format.choice import Candidate, as_candidate
from tensorlift._format.header import Header
from tensorlift._format.names import SHARD_NUMBERS, SUFFIX, USUAL_STEMS, Naming, single_of_index
from tensorlift._os import paths
from tensorlift._storage.destination import find_destination
from tensorlift._storage.local.source import LocalTree
from tensorlift._storage.resolve import is_url
from tensorlift._storage.sink import Destination
from tensorlift._storage.tree import Tree, read_index
from tensorlift._text import listed, printable, quoted
from tensorlift.errors import FormatError

_SHARD_NUMBERS = re.compile(SHARD_NUMBERS + r"(?=\.)")


def destination_at(location: str, stem: str = "model", variant: str | None = None) -> Destination:
    """A save takes a name such as `model.gguf` for a folder's. People who convert do not."""
    found = find_destination(location, stem, variant, None)
    if found.naming and (suffix := foreign_suffix(location)) and not os.path.isdir(found.name):
        raise ValueError(
            f"{printable(found.name)}: convert writes only safetensors, and no {suffix} file. End "
            f"DST with {SUFFIX} for one file, or with a slash for a folder of this name."
        )
    return found


def real_folder(folder: str) -> str:
    """A path with slashes on every system, which is equal for two names of one folder."""
    if is_url(folder):
        return folder.rstrip("/")
    return paths.real_path(os.path.expanduser(folder)).replace(os.sep, "/")


def as_folder(location: str) -> str:
    """The location with one slash at its end, for messages."""
    end = "/" if is_url(location) else os.sep
    return location.rstrip(f"/{end}") + end


def _split(location: str) -> tuple[str, str]:
    return posixpath.split(location) if is_url(location) else os.path.split(location)


class Output:
    """A conversion's destination, and the files that are there before it."""

    def __init__(
        self, location: str, source: Input, stem: str | None, variant: str | None, keep_stem: bool
    ) -> None:
        """A folder keeps the stem that the source's library looks for, and in place any stem."""
        self._source = source
        self.destination = destination_at(location, stem or "model", variant or None)
        self._tree, self._key = self.destination.tree, self.destination.key
        one_file = self.destination.naming is None
        self._folder = self._tree.split(self._key)[0] if one_file else self._key
        # The source's files that are in this folder, or below it.
        here = posixpath.join(real_folder(self._tree.name(self._folder)), "")
        places = map(_split, source.files)
        real = (posixpath.join(real_folder(folder), file) for folder, file in places)
        self._read = {it.removeprefix(here) for it in real if it.startswith(here)}
        self.obsolete: set[str] = set()  # The files of the checkpoint that it replaces.
        if not one_file and stem is None:
            stem = self._stem(variant, keep_stem)
            self.destination = destination_at(location, stem, variant or None)

    def check(self, new_names: Collection[str], force: bool) -> None:
        """Raises unless what is there may be replaced by tensors of these names."""
        naming = self.destination.naming
        taken = self._check_folder(naming) if naming else self._check_file(new_names)
        if taken and not force:
            cause = "A checkpoint is there already. Pass --force to replace it"
            raise FileExistsError(errno.EEXIST, cause, self.destination.name)

    def replaces_source_file(self) -> bool:
        """Whether the source has a file open under the name that the result has as one file."""
        return paths.folded(self.entry(files=1)) in map(paths.folded, self._read)

    def replaces_source(self) -> bool:
        """Whether the same command would then read the result, and no longer the source."""
        if self.destination.naming:
            return not self._read.isdisjoint(self.obsolete)
        hides = single_of_index(_split(self._source.index or "")[1]) == self.entry(files=1)
        return self.replaces_source_file() or (hides and bool(self._read))

    def replaced(self) -> tuple[TreeKey, set[str]]:
        """Its folder, and the files there that the result removes, replaces or hides."""
        names = self.obsolete
        if not self.destination.naming:
            file, there = self.entry(files=1), self._tree.names(self._folder) or ()
            names = {it for it in there if file in (it, single_of_index(it))}
        return TreeKey(self._tree, self._folder), names

    def shards_read(self) -> list[str]:
        """The files that the source's index names, where they are in this folder."""
        return sorted(self._read) if self._source.index else []

    def entry(self, files: int) -> str:
        """The name of the result's one file, or of its index."""
        if naming := self.destination.naming:
            return naming.single if files == 1 else naming.index
        return self._tree.split(self._key)[1]

    def remove_obsolete(self, files: int) -> None:
        remove_obsolete(self._tree, self._folder, self.entry(files), self.obsolete)

    def _stem(self, variant: str | None, keep_stem: bool) -> str:
        folder, first = _split(self._source.index or min(self._source.files))
        in_place = real_folder(folder) == real_folder(self._tree.name(self._folder))
        origin = as_candidate(first if self._source.index else _SHARD_NUMBERS.sub("", first))
        if in_place and not self._source.index:
            origin = next(iter(self._indexes_of(self._read)), origin)
        if origin and in_place and origin.variant is not None and variant is None:
            raise ValueError(
                f"{printable(self._source.index or min(self._source.files))}: it is the variant "
                f"{quoted(origin.variant)}. Pass that to --to-variant to replace it, or '' to "
                "write the folder's main checkpoint."
            )
        if origin and (in_place or keep_stem) and not origin.stem.startswith("."):
            return origin.stem
        names = (first, _split(min(self._source.files))[1])
        return next((it for name in names for it in USUAL_STEMS if name.startswith(it)), "model")

    def _check_folder(self, naming: Naming) -> bool:
        label = naming.single.removesuffix(SUFFIX)
        entries = [it for it in _entries(self._tree, self._folder) if it.label == label]
        shards = {file for it in entries if it.is_index for file in self._shards_of(it.entry)}
        numbered = set(filter(naming.is_shard, self._tree.names(self._folder) or ()))
        if self._read & (shards | numbered):
            self._check_all_read(shards or numbered)
        for index in self._indexes_of([naming.single]):
            if index.label != label:
                raise ValueError(
                    f"{printable(self.destination.name)}: that would replace a shard of "
                    f"{quoted(index.entry)}, {quoted(naming.single)}. Pass another --stem."
                )
        self.obsolete = {it.entry for it in entries} | {it for it in shards if _is_shard(it)}
        usual = (self._tree.inside(self._folder, it) for it in (naming.single, naming.index))
        return bool(entries or numbered) or any(map(self._tree.exists, usual))

    def _check_file(self, new_names: Collection[str]) -> bool:
        file = self._tree.split(self._key)[1]
        if not self._tree.exists(self._key):
            # A single file would hide the shards of the same name.
            return file in map(single_of_index, self._tree.names(self._folder) or ())
        if _SHARD_NUMBERS.search(file) and any(map(_SHARD_NUMBERS.search, self._read)):
            self._check_all_read({file})
        for index in self._indexes_of([file]) if self._read else ():
            with closing(self._tree.open(self._tree.inside(self._folder, index.entry))) as source:
                named = read_index(source).tensors_of(file)
            # The shard must keep its tensors, and take none that another shard holds.
            had = named.intersection(self._source.specs) if file in self._read else named
            fits = len(self._read) == 1 and all(name in new_names for name in had)
            if not fits or self._is_sealed_with_others(index.entry, file):
                raise ValueError(
                    f"{printable(self.destination.name)}: it is a shard of {quoted(index.entry)}, "
                    "which would no longer fit it. Pass the folder for both SRC and DST."
                )
        return True

    def _is_sealed_with_others(self, index: str, file: str) -> bool:
        """The checksums of a sharded save name all its shards, so none can change alone."""
        for other in sorted(self._shards_of(index) - {file}):
            key = self._tree.inside(self._folder, other)
            with suppress(FileNotFoundError, FormatError), closing(self._tree.open(key)) as source:
                checksums = Header(source.name, source.size, source.read).checksums
                if checksums and checksums.seal and len(checksums.seal.digests) > 1:
                    return True
        return False

    def _check_all_read(self, shards: set[str]) -> None:
        if lost := sorted(shards - self._read):
            raise ValueError(
                f"{printable(self.destination.name)}: that would replace {listed(lost)}, a part of "
                "the source's checkpoint that is not being read. Choose another DST."
            )

    def _shards_of(self, index: str) -> set[str]:
        return _shards_of(self._tree, self._folder, index)

    def _indexes_of(self, files: Collection[str]) -> list[Candidate]:
        indexes = (it for it in _entries(self._tree, self._folder) if it.is_index)
        return [it for it in indexes if not self._shards_of(it.entry).isdisjoint(files)]


def remove_obsolete(tree: Tree, folder: str, entry: str, obsolete: Collection[str]) -> None:
    """Removes old files with unusual names, which a save leaves, and which would rival `entry`."""
    if not obsolete:
        return
    indexes = [it.entry for it in _entries(tree, folder) if it.is_index]
    live = [it for it in indexes if it == entry or it not in obsolete]
    in_use = {entry, *(file for index in live for file in _shards_of(tree, folder, index))}
    # Folded, since some filesystems take MODEL.SAFETENSORS and MODEL.safetensors for one file.
    folded = {it.lower(): it for it in in_use}
    for name in sorted(set(obsolete) - in_use, key=lambda it: it not in indexes):
        key = tree.inside(folder, name)
        if isinstance(tree, LocalTree):
            twin = tree.inside(folder, folded.get(name.lower(), ""))
            if leads_out(os.path.dirname(key), folder) or _same_file(key, twin):
                continue
        remove_file(tree, key)


def _entries(tree: Tree, folder: str) -> list[Candidate]:
    names = sorted(tree.names(folder) or ())
    return [it for name in names if name[0] != "." and (it := as_candidate(name))]


def _shards_of(tree: Tree, folder: str, index: str) -> set[str]:
    return set(map(posixpath.normpath, tree.shards_in(folder, index)))


def _is_shard(name: str) -> bool:
    """Whether the name is that of a safetensors file. An index can name any file."""
    found = as_candidate(posixpath.basename(name))
    return found is not None and not found.is_index


def _same_file(one: str, other: str) -> bool:
    with suppress(OSError):
        return os.path.samestat(os.lstat(one), os.lstat(other))
    return False
