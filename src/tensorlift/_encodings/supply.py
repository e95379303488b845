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
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

from tensorlift._format.layout import Layout, Spec
from tensorlift._frameworks import Outgoing
from tensorlift._plan.boxes import Box
from tensorlift._pump import IO, address_of
from tensorlift._pump.blocks import Block, NamedBlocks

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

    def stored_sizes(self) -> Mapping[str, int] | None:
        """Each tensor's bytes in its file, where the shards are to be cut by those."""
        return None

    # The rest is for encodings that work on each rank's own parts. No call involves another rank.

    def without_copies(self) -> "Supply":
        """The same supply, in which only one rank holds each part."""
        return self

    def box_of(self, name: str) -> Box | None:
        """Where this process's part lies in the tensor. None if it has all of it."""
        return None

    def own_bytes(self, name: str) -> int:
        return self.specs[name].nbytes

    def own_blocks(self, names: Sequence[str]) -> Iterator[tuple[str, Iterator[Block]]]:
        """The values of this process's parts, none of which is empty."""
        if all(name in self.held for name in names):
            return ((name, self.held[name].read(self.io)) for name in names)
        tensors = itertools.groupby(self.read(names), lambda named: named[0])
        return ((name, (block for _, block in named)) for name, named in tensors)

    def replacing(
        self, contents: Mapping[str, bytearray], sizes: Mapping[str, Sequence[int]]
    ) -> "Supply":
        """A supply in which some tensors are other bytes, of which each rank has made so many."""
        return _Replaced(self, {name: contents.get(name, bytearray()) for name in sizes})


class _Replaced(Supply):
    def __init__(self, plain: Supply, contents: Mapping[str, bytearray]) -> None:
        specs = {**plain.specs, **{name: Spec("U8", (len(it),)) for name, it in contents.items()}}
        held = {name: it for name, it in plain.held.items() if name not in contents}
        super().__init__(specs, held, plain.io, plain.location, plain.team)
        self._plain, self._contents = plain, contents

    def read(self, names: Sequence[str]) -> NamedBlocks:
        for replaced, run in itertools.groupby(names, self._contents.__contains__):
            yield from (self._read_contents if replaced else self._plain.read)(list(run))

    def read_side_by_side(self, files: Sequence[Sequence[str]]) -> NamedBlocks:
        yield from self._read_contents(list(itertools.chain(*files)))
        plain = [[name for name in names if name not in self._contents] for names in files]
        yield from self._plain.read_side_by_side(plain)

    def over(self, copies: Mapping[str, memoryview]) -> Supply:
        other = _Replaced(self._plain.over(copies), self._contents)
        other.specs = self.specs
        return other

    def _read_contents(self, names: Sequence[str]) -> NamedBlocks:
        for name in names:
            if content := self._contents.get(name):
                yield name, Block(content, address_of(content), len(content))
