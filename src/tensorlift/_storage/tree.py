"""What local and remote storage share: a `Tree` of names, whose files open as a `Source`."""

import json
import posixpath
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable
from contextlib import closing, suppress
from typing import NamedTuple, TypeVar

from tensorlift._format.choice import CONFIG, Listing
from tensorlift._format.header import Header
from tensorlift._format.index import MAX_INDEX_BYTES, Index
from tensorlift._pump.table import FileLike
from tensorlift._text import printable
from tensorlift.errors import FormatError

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")


class Source(ABC):
    """One open file. Every read gives the version that was opened, or raises."""

    name: str  # For messages, and so without a secret.
    size: int
    file: FileLike  # What a table of copies takes.
    remote: bool
    # Of a remote file or a download of one, and equal on every machine. None for a local file.
    remote_version: str | None = None

    @abstractmethod
    def read(self, offset: int, length: int) -> bytearray:
        """Reads a header or an index. Tensors go through a job."""

    @abstractmethod
    def check_unchanged(self) -> None:
        """Raises where the bytes that were read so far may be of two versions."""

    @abstractmethod
    def close(self) -> None: ...

    def expect(self, nbytes: int) -> None:  # noqa: B027
        """A load may read so many of its bytes. That decides whether a remote file is kept."""

    def other_copy(self) -> "Source | None":
        """For a file whose header is broken: its origin, if it is a damaged copy in a cache."""
        return None

    def suspect_damage(self) -> None:  # noqa: B027
        """Its data has failed a checksum. If it is a download, the next load fetches it again."""


class Shard(NamedTuple):
    source: Source
    header: Header

    def beneath(self) -> list["Shard"]:
        """Hands over the other files that were opened for its sake, so that they can be closed."""
        return []


class Tree(ABC):
    """A place that holds files under keys with slashes: a filesystem, a bucket or a server."""

    @abstractmethod
    def name(self, key: str) -> str:
        """The key's name for messages, without any secret."""

    @abstractmethod
    def open(self, key: str) -> Source: ...

    @abstractmethod
    def is_file(self, key: str) -> bool:
        """Whether the key surely names no folder. The file need not exist."""

    @abstractmethod
    def names(self, folder: str) -> list[str] | None:
        """What a folder holds. None where it cannot be listed, or is no folder."""

    def folders(self, folder: str) -> list[str]:
        """The names of the folders in a folder, where it can be listed."""
        return []

    @abstractmethod
    def exists(self, key: str) -> bool: ...

    @abstractmethod
    def still_holds(self, key: str, source: Source) -> bool:
        """Whether the key still names the file that was opened."""

    def each(self, function: Callable[[_Item], _Result], items: Iterable[_Item]) -> list[_Result]:
        """Runs a function that opens files, side by side where each would wait for a network."""
        return list(map(function, items))

    def inside(self, folder: str, name: str) -> str:
        return posixpath.join(folder, name)

    def split(self, key: str) -> tuple[str, str]:
        """The key of its folder, and its name there."""
        return posixpath.split(key)

    def beside(self, key: str, name: str) -> str:
        # By the key as given: in the Hub's cache an index is a symlink to a blob.
        return self.inside(self.split(key)[0], name)

    def files_of_index(self, key: str) -> list[str]:
        with closing(self.open(key)) as source:
            return read_index(source).files

    def listing(self, folder: str, names: Collection[str]) -> Listing:
        return Listing(self.name(folder), names, lambda name: self.shards_in(folder, name))

    def shards_in(self, folder: str, index: str) -> list[str]:
        """The index's files. None are given for a broken index, which raises when it is opened."""
        try:
            return self.files_of_index(self.inside(folder, index))
        except PermissionError:
            raise  # A sound index may say that a file which looks whole is only one of its shards.
        except (OSError, FormatError):
            return []

    def config(self, folder: str) -> dict[str, object]:
        """A folder's config.json. Empty where it is absent or broken."""
        with (
            suppress(OSError, FormatError, ValueError, RecursionError),
            closing(self.open(self.inside(folder, CONFIG))) as file,
        ):
            document = json.loads(file.read(0, file.size)) if file.size <= MAX_INDEX_BYTES else None
            return document if isinstance(document, dict) else {}
        return {}


def read_index(source: Source) -> Index:
    if source.size > MAX_INDEX_BYTES:
        raise FormatError(
            f"Invalid shard index: {printable(source.name)}: it has {source.size:,} bytes, and "
            f"the limit is {MAX_INDEX_BYTES:,}."
        )
    return Index(source.name, source.read(0, source.size))
