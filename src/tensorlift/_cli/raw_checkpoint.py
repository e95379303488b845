"""A checkpoint as plain bytes, for commands that must handle every dtype in bounded memory."""

import itertools
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import closing
from typing import Self, TypeAlias

import numpy as np
from numpy.typing import NDArray

from tensorlift._format.checksums import CHECKSUM_KEY, stored_checksums
from tensorlift._format.dtypes import DTYPES
from tensorlift._format.entries import Entry
from tensorlift._format.header import Header
from tensorlift._frameworks import open_device
from tensorlift._load.checkpoint import Checkpoint
from tensorlift._load.plan import Planner, Read
from tensorlift._load.run import LoadRun
from tensorlift._pump import IO
from tensorlift._storage.resolve import resolve

Bytes: TypeAlias = NDArray[np.uint8]

_PIECE_VALUES = 1 << 21
_READ_AHEAD_BYTES = 128 << 20


def piece_bytes(code: str) -> int:
    """Counted in values, so that the pieces of two tensors of different dtypes line up."""
    return _PIECE_VALUES * DTYPES[code].bits // 8


class RawCheckpoint:
    def __init__(
        self, locations: Sequence[str], variant: str | None, parse: type[Header] = Header
    ) -> None:
        location = locations[0] if len(locations) == 1 else locations
        self._shards = resolve(location, variant, parse=parse)
        self.name, self.shards = self._shards.name, self._shards.files
        self.checkpoint = Checkpoint(self._shards, IO())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.checkpoint.close()

    def checksums(self) -> dict[str, int]:
        """Of the tensors in those files that keep any."""
        found: dict[str, int] = {}
        for source, header in self.shards:
            if CHECKSUM_KEY in (metadata := header.metadata or {}):
                sums = stored_checksums(source.name, metadata, header.entries)
                found.update(zip(header.entries, sums, strict=True))
        return found

    def read(self, names: Sequence[str]) -> Generator[Iterator[Bytes], None, None]:
        """For each name, its bytes in pieces. Use those up before going on to the next."""
        planner = Planner(IO())
        reads = [list(self._reads(name, planner)) for name in names]
        plan = planner.plan(list(itertools.chain(*reads)), read_ahead=_READ_AHEAD_BYTES)
        with closing(LoadRun(plan)) as run:
            for of_one in reads:
                yield (taken[1] for _ in of_one if (taken := run.take()))

    def _reads(self, name: str, planner: Planner) -> Iterable[Read]:
        shard, host = self._shards.holding[name], open_device("numpy", None)
        entry, straight = shard.header.entries[name], planner.route(host) == "host"
        (first, end), step = entry.data_offsets, piece_bytes(entry.dtype)
        for begin in range(first, end, step):
            nbytes = min(step, end - begin)
            piece = Entry("U8", (nbytes,), (begin, begin + nbytes))
            yield Read(
                shard=shard,
                name=name,
                entry=piece,
                nbytes=nbytes,
                result=piece,
                device=host,
                straight=straight,
            )
