"""Where a save goes: a `Destination` opens a `Sink`, which takes the files and commits them."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import Protocol

from tensorlift._format.layout import Layout
from tensorlift._format.names import Naming
from tensorlift._pump import File
from tensorlift._storage.tree import Tree


class Content(Protocol):
    """The bytes of a save's files, in both of the forms that a sink may ask for."""

    def write_into(self, files: Sequence[File]) -> None:
        """Fills all files, at any offset and side by side."""

    def parts(self, number: int) -> Iterable[bytes]:
        """One file from front to back."""


class Sink(ABC):
    """The files of one save. Without `commit`, closing it aborts the save."""

    files: Sequence[File] = ()  # Open for writing at any offset, where the place allows that.

    @abstractmethod
    def write(self, content: Content) -> None: ...

    @abstractmethod
    def commit(self) -> None:
        """Makes the new checkpoint the one that readers find."""

    @abstractmethod
    def close(self) -> None:
        """Removes what a failed save has written, or what a committed one has made obsolete."""

    def hand_over(self) -> None:  # noqa: B027
        """Another thread will finish the save."""

    def keep_between_calls(self) -> None:  # noqa: B027
        """This thread will go on to other work while the sink is open."""


class Destination(ABC):
    name: str  # For messages.
    naming: Naming | None = None  # Of a folder's files. None where the save is one file.
    tree: Tree  # What holds the folder or the file, unless that is a file object,
    key: str  # and its key there.
    force = False  # Whether the caller has said that whatever is there may be replaced.

    @abstractmethod
    def open(self, layouts: Sequence[Layout], durable: bool) -> Sink: ...
