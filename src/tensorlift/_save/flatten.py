"""Replacing a delta with a checkpoint of the same values that needs no base."""

from collections.abc import Sequence
from contextlib import closing

from tensorlift._encodings.delta import DeltaEntry
from tensorlift._encodings.delta.codec import DeltaCodec, WordView, add_hashes
from tensorlift._encodings.delta.record import MARK_KEY
from tensorlift._encodings.delta.slabs import SLAB_BYTES
from tensorlift._encodings.supply import Supply
from tensorlift._format.layout import Spec
from tensorlift._frameworks import open_device
from tensorlift._load.verify import mismatch
from tensorlift._pump import IO, address_of
from tensorlift._pump.blocks import Block, NamedBlocks
from tensorlift._save.plan import copy_metadata, plan_save
from tensorlift._save.run import commit, encode, open_sink, write
from tensorlift._save.stored_base import StoredBase
from tensorlift._storage.shards import Shards
from tensorlift._storage.sink import Destination


def flatten(delta: Shards, destination: Destination, io: IO, max_shard_bytes: int) -> None:
    """`destination` is where the delta is. This closes it."""
    with closing(delta):
        supply, stored = _RealTensors(delta, io), delta.files[0].header.metadata or {}
        metadata = copy_metadata(stored, destination.name) or {}
        plan = plan_save(
            supply.specs,
            metadata | {key: it for key, it in stored.items() if key == MARK_KEY},
            destination,
            for_torch=False,
            max_shard_bytes=max_shard_bytes,
            checksums=True,
            durable=True,
        )
        with closing(open_sink(plan, supply.team)) as sink:
            plan = encode(plan, supply)
            write(plan, sink, supply, progress=False)
            delta.close()  # Windows may not replace an open file.
            commit(plan, sink, supply.team)


class _RealTensors(Supply):
    def __init__(self, delta: Shards, io: IO) -> None:
        self._stored = StoredBase(delta, io)
        entries = {name: self._stored.entry(name) for name in delta.holding}
        specs = {name: Spec(it.dtype, it.shape) for name, it in entries.items()}
        super().__init__(specs, {}, io, delta.name)

    def read(self, names: Sequence[str]) -> NamedBlocks:
        host, codec = open_device("numpy", None), DeltaCodec(self.io)
        for name in names:
            entry, hashes = self._stored.entry(name), []
            for start in range(0, entry.nbytes, SLAB_BYTES):
                nbytes = min(SLAB_BYTES, entry.nbytes - start)
                (part,) = self._stored.load(
                    [(name, self._stored.run_of(name, start, nbytes))], host
                )
                words = WordView.of_bytes(address_of(part), entry.dtype, nbytes, start)
                hashes += codec.hash(self.location, [words])
                # Before the last block, with which a bucket may commit the file.
                is_wrong = isinstance(entry, DeltaEntry) and add_hashes(hashes) != entry.delta.after
                if is_wrong and start + nbytes == entry.nbytes:
                    raise mismatch(self.location, [name])
                yield name, Block(part, words.address, nbytes, scratch=True)
