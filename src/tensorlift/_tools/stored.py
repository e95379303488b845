"""A checkpoint as plain bytes, for tools that must handle every dtype in bounded memory."""

from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import closing
from typing import Self, TypeAlias

import numpy as np
from numpy.typing import NDArray

from tensorlift._api.checkpoint import Checkpoint
from tensorlift._api.loader import Loader, Routes
from tensorlift._api.loading import Loading
from tensorlift._api.reads import Read
from tensorlift._format.checksums import CHECKSUM_KEY, stored_checksums
from tensorlift._format.dtypes import DTYPES
from tensorlift._format.entries import Entry
from tensorlift._format.header import Header
from tensorlift._frameworks import open_device
from tensorlift._pump import IO
from tensorlift._storage.shards import open_shards

Bytes: TypeAlias = NDArray[np.uint8]

_PIECE_VALUES = 1 << 21
_READ_AHEAD_BYTES = 128 << 20


def piece_bytes(code: str) -> int:
    """Counted in values, so that the pieces of two tensors of different dtypes line up."""
    return _PIECE_VALUES * DTYPES[code].bits // 8


class Stored:
    def __init__(
        self, locations: Sequence[str], variant: str | None, parse: type[Header] = Header
    ) -> None:
        location = locations[0] if len(locations) == 1 else locations
        self.name, self.shards = open_shards(location, variant, None, parse)
        self.checkpoint = Checkpoint(self.name, self.shards, IO())
        self._shard_of = {name: shard for shard in self.shards for name in shard.header.entries}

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
        routes = Routes(IO())
        reads = [list(self._reads(name, routes)) for name in names]
        flat = [read for of_one in reads for read in of_one]
        loader = Loader.for_reads(flat, routes)
        with closing(Loading(loader, flat, read_ahead=_READ_AHEAD_BYTES)) as loading:
            for of_one in reads:
                yield (taken[1] for _ in of_one if (taken := loading.take()))

    def _reads(self, name: str, routes: Routes) -> Iterable[Read]:
        shard, host = self._shard_of[name], open_device("numpy", None)
        entry, direct = shard.header.entries[name], routes[host] != "framework"
        (first, end), step = entry.data_offsets, piece_bytes(entry.dtype)
        for begin in range(first, end, step):
            nbytes = min(step, end - begin)
            piece = Entry("U8", (nbytes,), (begin, begin + nbytes))
            yield Read(shard, name, piece, None, nbytes, piece, host, direct, False, None, name)
