"""Where a save goes: a `Destination` opens a `Sink`, which takes the files and commits them.

One process opens the sink. Others may join it, and each writes files of its own. `_save/run.py`
has the order of their calls.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, Protocol

from tensorlift._format.layout import Layout
from tensorlift._format.names import Naming
from tensorlift._pump import File
from tensorlift._storage.tree import Tree


class SequentialFile(Protocol):
    """A new file that is written from front to back. Closing it before `finish` abandons it."""

    def feed(self, part: bytes, /) -> None: ...

    def finish(self) -> None: ...

    def close(self) -> None: ...


class Sink(ABC):
    """The files of one save, which go by their numbers. Without `commit`, nothing changes."""

    seekable = False  # Whether it can `create` files.
    staged = False  # Whether readers see none of the files before `commit`.

    def create(self, number: int, size: int) -> File:
        """A file to write at any offset, which stays open until `flush`."""
        raise NotImplementedError

    @abstractmethod
    def begin(
        self, number: int, size: int, idle: Callable[[], None] | None = None
    ) -> SequentialFile:
        """`idle` is called now and then during a long wait, and may raise to end it."""

    def flush(self) -> None:  # noqa: B027
        """Finishes the files that this process has created."""

    def keep(self) -> None:  # noqa: B027
        """The commit may now come, so `close` must leave this process's files alone."""

    @abstractmethod
    def close(self) -> None:
        """Removes what a failed save has written, or what a committed one has made obsolete."""

    # The rest is for the process that opened it.

    def ticket(self) -> Any:
        """What another process needs to join, fit for JSON."""
        raise NotImplementedError

    def check_arrived(self, layouts: Sequence[Layout]) -> None:
        """Raises unless every file is here. To others, the same name may mean another place."""
        raise NotImplementedError

    def commit(self, layouts: Sequence[Layout]) -> None:
        """Makes the new checkpoint the one that readers find."""
        raise NotImplementedError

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

    @property
    def checkpoint_name(self) -> str:
        """A folder may hold several."""
        return f"{self.name}/{self.naming.single}" if self.naming else self.name

    def is_folder(self) -> bool:
        """Whether one is there already."""
        return False

    @abstractmethod
    def open(self, files: int, durable: bool) -> Sink: ...

    def join(self, ticket: Any, durable: bool) -> Sink:
        """The sink that another process has opened."""
        raise NotImplementedError
