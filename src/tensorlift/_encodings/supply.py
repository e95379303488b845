"""The save side of the seam: a `Supply` gives a save its tensors' bytes.

Whoever has the tensors implements one. An encoding is a supply around another, which gives the
stored bytes in place of the values. It can work at either of two times:

- When it is made, which is at the call, on the tensors that this process holds, on their devices.
  It then holds what it has made of them, and a background save keeps only that.
- In `measure` and `read`, on whole tensors in the process that writes their file. In a background
  save, that is after the call has returned.
"""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

from tensorlift._format.layout import Layout, Spec
from tensorlift._frameworks import Outgoing
from tensorlift._pump import IO
from tensorlift._pump.blocks import NamedBlocks

_Result = TypeVar("_Result")


class Team:
    """The processes that make one save. This is a process alone, and `Ranks` is several."""

    rank = 0
    world = 1

    def gather(self, value: Any = None) -> list[Any]:
        """Each rank's value, which must be fit for JSON. Raises where a rank has failed instead."""
        return [value]

    def look_around(self) -> None:
        """Raises if another rank has failed."""

    def together(self, work: Callable[[], _Result]) -> _Result:
        """Every exchange happens within this, which raises on all ranks if one fails."""
        return work()


class StoredForm(NamedTuple):
    """What an encoding changes in one file's header."""

    specs: Mapping[str, Spec]  # Of the tensors that are not stored as they are.
    records: Mapping[str, str]  # Metadata.


class Supply(ABC):
    """Every rank of the team calls each method at the same point, and exhausts each iterator."""

    def __init__(
        self,
        specs: Mapping[str, Spec],
        held: Mapping[str, Outgoing],
        io: IO,
        location: str,
        team: Team | None = None,
    ) -> None:
        self.specs = specs  # Of the whole tensors, as they really are.
        self.held = held  # What this process has of them, and a snapshot must copy.
        self.io, self.location, self.team = io, location, team or Team()

    @abstractmethod
    def read(self, names: Sequence[str]) -> NamedBlocks:
        """The stored bytes of these tensors, one after the other."""

    def read_side_by_side(self, files: Sequence[Sequence[str]]) -> NamedBlocks:
        """Those of several files' tensors, in whichever order writes them soonest."""
        return self.read(list(itertools.chain(*files)))

    def measure(self, layouts: Sequence[Layout]) -> list[StoredForm]:
        """For the files that this process will write. It comes before any read."""
        return [StoredForm({}, {}) for _ in layouts]

    def over(self, copies: Mapping[str, memoryview]) -> "Supply":
        """The same supply for another thread, with copies of what this one holds."""
        raise NotImplementedError
