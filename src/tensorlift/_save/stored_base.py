"""Reading a delta's base from its files, a batch at a time."""

from collections.abc import Mapping, Sequence
from contextlib import closing
from typing import Any

from tensorlift._encodings.delta import DeltaEntry
from tensorlift._encodings.delta.compare import Earlier, OldValues, OwnChanges, find_changes
from tensorlift._encodings.delta.record import TensorDelta
from tensorlift._encodings.delta.slabs import Slab, SlabBatch
from tensorlift._encodings.supply import Supply
from tensorlift._format.dtypes import DTYPES, item_bytes, item_shape
from tensorlift._format.entries import Entry
from tensorlift._format.layout import Spec
from tensorlift._frameworks import Device, open_device
from tensorlift._load.plan import Planner
from tensorlift._load.reads import Into, Read
from tensorlift._load.run import LoadRun
from tensorlift._load.verify import Verifier, mismatch
from tensorlift._plan.boxes import index_of
from tensorlift._plan.regions import Region, region_of
from tensorlift._pump import IO, Copy, address_of
from tensorlift._storage.shards import Shards


class StoredBase(Earlier):
    """The checkpoint may be plain, packed or a delta. The caller closes it."""

    def __init__(self, shards: Shards, io: IO) -> None:
        shards.check_records()
        self._shards, self._planner, self._host = shards, Planner(io), open_device("numpy", None)
        # No load checks a part, so the sums of a tensor's parts are joined here.
        self._summed = {
            name: self._planner.read(shard, name, self._host)
            for name, shard in shards.holding.items()
            if shard.header.checksums and not isinstance(self.entry(name), DeltaEntry)
        }
        self._verifier = Verifier(self._planner.plan(list(self._summed.values())))

    def entry(self, name: str) -> Entry:
        return self._shards.holding[name].header.entries[name]

    def shared_with(self, specs: Mapping[str, Spec]) -> list[str]:
        """The names that it has too, with the same dtype and shape."""
        entries = {name: self.entry(name) for name in specs if name in self._shards.holding}
        return [name for name, it in entries.items() if (it.dtype, it.shape) == specs[name]]

    def compare(self, supply: Supply, names: Sequence[str]) -> dict[str, OwnChanges]:
        changes = find_changes(supply, names, self)
        for name in changes:
            read = self._summed.get(name)
            if read and self._verifier.has_all_of(read) and not self._verifier.passes(read):
                raise mismatch(read.shard.source.name, [name])
        return changes

    def check_hashes(self, tensors: Mapping[str, TensorDelta]) -> None:
        """Where the base is a delta, it says which hash the values that were read must have."""
        for name, tensor in tensors.items():
            entry = self.entry(name) if name in self._shards.holding else None
            if isinstance(entry, DeltaEntry) and entry.delta.after != tensor.before:
                raise mismatch(self._shards.holding[name].source.name, [name])

    def fetch(self, batch: SlabBatch) -> OldValues:
        regions = [(slab.name, self._region_of(slab)) for slab in batch.slabs]
        tensors = self.load(regions, batch.device or self._host)
        addresses = [it.data_ptr() if batch.device else address_of(it) for it in tensors]
        return OldValues(addresses, tensors)

    def load(self, regions: Sequence[tuple[str, Region]], device: Device) -> list[Any]:
        reads = [self._read(name, region, device) for name, region in regions]
        ordered = sorted(reads, key=lambda it: self._shards.position(it.name))
        plan = self._planner.plan(ordered, verify=False)
        with closing(LoadRun(plan, take_sum=self._take_sum if self._summed else None)) as run:
            tensors = dict(zip(ordered, run.take_all(), strict=True))
        return [tensors[read] for read in reads]

    def run_of(self, name: str, start: int, nbytes: int) -> Region:
        """So many of a tensor's bytes."""
        entry = self.entry(name)
        width = item_bytes(entry.dtype)
        taken = slice(start // width, (start + nbytes) // width)
        return region_of((entry.nbytes // width,), width, taken)

    def _region_of(self, slab: Slab) -> Region:
        if slab.box is None:
            return self.run_of(slab.name, slab.offset, slab.nbytes)
        entry = self.entry(slab.name)
        shape = item_shape(entry.dtype, entry.shape) or ()
        return region_of(shape, item_bytes(entry.dtype), index_of(slab.box))

    def _read(self, name: str, region: Region, device: Device) -> Read:
        shard, entry = self._shards.holding[name], self.entry(name)
        if DTYPES[entry.dtype].bits >= 8:
            return self._planner.read(shard, name, device, region)
        # Not every framework has a dtype for these.
        tensor, address, _ = device.allocate(Entry("U8", region.shape, (0, region.nbytes)))
        if not isinstance(entry, DeltaEntry):
            entry = Entry("U8", (entry.nbytes,), entry.data_offsets)
        into = Into(tensor, address)
        return self._planner.read(shard, name, device, region, into=into, entry=entry)

    def _take_sum(self, read: Read, row: Copy, checksum: int) -> None:
        if whole := self._summed.get(read.name):
            self._verifier.add_row(whole, row, checksum)
