"""Saving a delta.

1. At the call, each rank compares the parts that it holds (compare.py).
2. The ranks tell each other what they found. A tensor is whole if any of them says so.
3. The supply then holds only the whole tensors, so a background save copies no others.
4. Those are hashed when the files are measured, which a background save does on its copies.
"""

import copy
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from msgspec.structs import astuple

from tensorlift._encodings.delta.codec import add_hashes
from tensorlift._encodings.delta.compare import OwnChanges, take_hashes
from tensorlift._encodings.delta.record import Base, ChangeBlock, TensorDelta, encode_record
from tensorlift._encodings.supply import StoredForm, Supply
from tensorlift._format.layout import Layout
from tensorlift._pump.blocks import NamedBlocks


class Difference(NamedTuple):
    """The tensors that are not stored whole."""

    tensors: dict[str, TensorDelta]
    own: dict[str, OwnChanges]  # Where this process has a part.
    sizes: dict[str, list[int]]  # Of each rank's blocks.


def agree(supply: Supply, names: Sequence[str], own: Mapping[str, OwnChanges]) -> Difference:
    """Step 2. `names` are those that the base has too, and are the same on every rank."""
    report = {
        name: (it.before, it.after, [*map(astuple, it.blocks)]) if (it := own.get(name)) else None
        for name in names
        if supply.own_bytes(name)
    }
    everyone, difference = supply.team.gather(report), Difference({}, {}, {})
    for name in names:
        parts = [theirs.get(name, (0, 0, ())) for theirs in everyone]
        if None in parts:
            continue
        before, after, of_ranks = zip(*parts, strict=True)
        blocks = [[ChangeBlock(*it) for it in theirs] for theirs in of_ranks]
        joined = [it for theirs in blocks for it in theirs]
        tensor = TensorDelta(*supply.specs[name], add_hashes(after), add_hashes(before), joined)
        difference.tensors[name] = tensor
        difference.sizes[name] = [sum(it.nbytes for it in theirs) for theirs in blocks]
        if name in own:
            difference.own[name] = own[name]
    return difference


class DeltaSupply(Supply):
    def __init__(
        self, plain: Supply, base: Base, difference: Difference, only: Sequence[str] | None = None
    ) -> None:
        """A side delta stores `only` some of the tensors."""
        specs = plain.specs if only is None else {name: plain.specs[name] for name in only}
        contents = {name: it.content for name, it in difference.own.items()}
        stored = plain.replacing(contents, difference.sizes)
        super().__init__(specs, stored.held, plain.io, plain.location, plain.team)
        self._stored, self._base, self._tensors = stored, base, difference.tensors

    def stored_sizes(self) -> Mapping[str, int]:
        return {name: spec.nbytes for name, spec in self._stored.specs.items()}

    def over(self, copies: Mapping[str, memoryview]) -> Supply:
        other = copy.copy(self)
        other._stored = self._stored.over({name: copies[name] for name in self.held})
        other.held, other.team = other._stored.held, other._stored.team
        return other

    def measure(self, layouts: Sequence[Layout]) -> list[StoredForm]:
        whole = [name for name in self.specs if name not in self._tensors]
        own = take_hashes(self._stored, [name for name in whole if self._stored.own_bytes(name)])
        everyone, tensors = self.team.gather(own), dict(self._tensors)
        for name in whole:
            after = add_hashes(theirs.get(name, 0) for theirs in everyone)
            tensors[name] = TensorDelta(*self.specs[name], after)
        files = [{name: tensors[name] for name in layout.entries} for layout in layouts]
        stored = [{name: it.stored for name, it in file.items()} for file in files]
        return list(map(StoredForm, stored, (encode_record(self._base, it) for it in files)))

    def read(self, names: Sequence[str]) -> NamedBlocks:
        return self._stored.read(names)

    def read_side_by_side(self, files: Sequence[Sequence[str]]) -> NamedBlocks:
        return self._stored.read_side_by_side(files)
