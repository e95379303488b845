"""Finding how the tensors that this process holds differ from an earlier version of them."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import msgspec

from tensorlift._encodings.delta.codec import DeltaCodec, Found, ViewPair, add_hashes
from tensorlift._encodings.delta.record import ChangeBlock, word_bytes
from tensorlift._encodings.delta.slabs import SlabBatch, in_slab_batches
from tensorlift._encodings.supply import Supply
from tensorlift._format.entries import Entry
from tensorlift._frameworks import Device, Tensor, open_device


class OldValues(NamedTuple):
    """Those of a batch, on its device."""

    addresses: Sequence[int]  # For each slab.
    owner: object
    wait: Callable[[], None] = lambda: None  # Work that is queued after this call finds them there.


class Earlier(ABC):
    """Where a save finds the values of its base."""

    @abstractmethod
    def fetch(self, batch: SlabBatch) -> OldValues:
        """May return before they have arrived. The last batch but one is no longer in use."""


class OwnChanges(msgspec.Struct, gc=False):
    """How the part of a tensor that this process holds has changed."""

    before: int = 0  # The hashes of that part.
    after: int = 0
    blocks: list[ChangeBlock] = []
    content: bytearray = bytearray()  # The blocks, end to end.


def find_changes(supply: Supply, names: Sequence[str], earlier: Earlier) -> dict[str, OwnChanges]:
    """Leaves out each tensor that is better stored whole. It needs no other rank."""
    return _Comparison(supply, names).run(earlier)


def take_hashes(supply: Supply, names: Sequence[str]) -> dict[str, int]:
    """Of the parts that this process holds."""
    hashes = dict.fromkeys(names, 0)
    for batch in in_slab_batches(supply, names):
        found = batch.codec(supply).hash(supply.location, [it.words for it in batch.slabs], "save")
        for slab, part in zip(batch.slabs, found, strict=True):
            hashes[slab.name] = add_hashes((hashes[slab.name], part))
    return hashes


class _Comparison:
    def __init__(self, supply: Supply, names: Sequence[str]) -> None:
        self._supply, self._names = supply, names
        self._changes = {name: OwnChanges() for name in names}
        self._sizes = {name: supply.own_bytes(name) for name in names}
        # A tensor is whole once more than half of its words have changed.
        self._changes_left = {
            name: size // word_bytes(supply.specs[name].dtype) // 2
            for name, size in self._sizes.items()
        }
        self._whole: set[str] = set()
        self._scratch: dict[Device | None, tuple[Tensor, int, int]] = {}

    def run(self, earlier: Earlier) -> dict[str, OwnChanges]:
        """The old values of each batch are on their way while the one before it is compared."""
        batches: Iterator[SlabBatch] = in_slab_batches(self._supply, self._names, self._whole)
        waiting = None
        for coming in itertools.chain(((it, earlier.fetch(it)) for it in batches), [None]):
            if waiting:
                self._compare(*waiting)
            waiting = coming
        return self._changes

    def _compare(self, batch: SlabBatch, old: OldValues) -> None:
        old.wait()
        pairs = [
            ViewPair(name, slab.words._replace(address=at), slab.words, self._changes_left[name])
            for slab, at in zip(batch.slabs, old.addresses, strict=True)
            if (name := slab.name) not in self._whole
        ]
        if not pairs:
            return
        needed = DeltaCodec.scratch_bytes(sum(it.after.words for it in pairs), len(pairs))
        _, address, capacity = self._scratch_of(batch.device, needed)
        results = batch.codec(self._supply).find(self._supply.location, pairs, address, capacity)
        for pair, found in zip(pairs, results, strict=True):
            if pair.tensor_name not in self._whole:
                self._add(pair.tensor_name, found)

    def _add(self, name: str, found: Found) -> None:
        own = self._changes[name]
        self._changes_left[name] -= found.changes
        too_many = found.blocks is None or self._changes_left[name] < 0
        if too_many or len(own.content) + len(found.content) > self._sizes[name]:
            self._whole.add(name)
            del self._changes[name]
            return
        own.before = add_hashes((own.before, found.before))
        own.after = add_hashes((own.after, found.after))
        own.blocks += found.blocks or ()
        own.content += found.content

    def _scratch_of(self, device: Device | None, nbytes: int) -> tuple[Tensor, int, int]:
        if device not in self._scratch or self._scratch[device][2] < nbytes:
            self._scratch.pop(device, None)
            nbytes += nbytes // 32  # Later batches differ a little.
            entry = Entry("U8", (nbytes,), (0, nbytes))
            self._scratch[device] = (device or open_device("numpy", None)).allocate(entry)
        return self._scratch[device]
