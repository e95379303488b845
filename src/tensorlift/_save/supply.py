"""The supply of a process that has the whole tensors."""

import itertools
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence

from tensorlift._encodings.supply import Supply, Team
from tensorlift._format.layout import Spec
from tensorlift._frameworks import Outgoing
from tensorlift._pump import IO, address_of
from tensorlift._pump.blocks import Block, NamedBlocks

_SCRATCH_LANES = 4  # Each keeps a block of scratch memory alive.


class OwnTensors(Supply):
    def __init__(
        self, tensors: Mapping[str, Outgoing], io: IO, location: str, team: Team | None = None
    ) -> None:
        specs = {name: tensor.spec for name, tensor in tensors.items()}
        super().__init__(specs, tensors, io, location, team)

    def read(self, names: Iterable[str]) -> NamedBlocks:
        return ((name, block) for name in names for block in self.held[name].read(self.io))

    def read_side_by_side(self, files: Sequence[Sequence[str]]) -> NamedBlocks:
        # Contiguous tensors go first, and so in one job. The others wait for scratch memory.
        yield from self.read(it for it in itertools.chain(*files) if self.held[it].contiguous)
        # Writes to one file queue on a lock, so several files take turns block by block.
        rest = [[it for it in names if not self.held[it].contiguous] for names in files]
        lanes = (itertools.chain(*rest[at::_SCRATCH_LANES]) for at in range(_SCRATCH_LANES))
        waiting = deque(map(self.read, lanes))
        while waiting:
            if named := next(lane := waiting.popleft(), None):
                yield named
                waiting.append(lane)

    def over(self, copies: Mapping[str, memoryview]) -> Supply:
        tensors = {name: CopiedTensor(self.specs[name], it) for name, it in copies.items()}
        return OwnTensors(tensors, self.io, self.location)


class CopiedTensor(Outgoing):
    contiguous = True

    def __init__(self, spec: Spec, content: memoryview) -> None:
        self.spec, self._content = spec, content

    def blocks(self, from_gpu: bool) -> Iterator[Block]:
        yield Block(self._content, address_of(self._content), len(self._content))
