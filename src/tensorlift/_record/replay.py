"""`Replay`: a loader's copies into a live model, made as one plan before the loader runs.

1. The copies that the loader made last time are made again, in one plan. So a delta is checked
   before anything is written, and is applied in place. If they are not known yet, a rehearsal finds
   them: the loader runs, and its copies are only noted.
2. The loader runs, and each copy that step 1 has made is skipped. All else happens as in any load,
   such as a transformation, or deriving one weight from another.
3. Hashes show whether the loader wrote to a place whose copy was skipped. Then the order mattered,
   so the loader runs again, and from now on makes that copy itself.
"""

import itertools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import NamedTuple, TypeVar

import msgspec
import torch
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from tensorlift._encodings.delta.codec import WordView
from tensorlift._frameworks import Device
from tensorlift._frameworks import torch as adapter
from tensorlift._load.deltas.pieces import codec_on
from tensorlift._load.deltas.versions import can_hash_on, remember_parts
from tensorlift._load.plan import Tally
from tensorlift._load.reads import Read
from tensorlift._plan.regions import Region
from tensorlift._plan.views import whole_view
from tensorlift._record.copier import Copier
from tensorlift._record.placements import Placement, disjoint, merged
from tensorlift._record.values import Stored

_Result = TypeVar("_Result")


class ModelMap(msgspec.Struct):
    """What is known of one model's loader, from its last load."""

    layout: Hashable = None  # Of the checkpoint. The placements hold for no other.
    placements: Sequence[Placement] = ()  # Where copies overlap, only the loader knows the order.
    ordered: set[Placement] = msgspec.field(default_factory=set)  # Those of step 3.


class _Owner(NamedTuple):
    name: str
    storage: torch.UntypedStorage  # Held, so that no other tensor gets its address meanwhile.
    device: Device


def can_replay_into(model: torch.nn.Module) -> bool:
    """Not where the loader makes the memory itself, as for a layer that it then quantises."""
    return not any(
        it.is_meta or torch.nn.parameter.is_lazy(it) or is_traceable_wrapper_subclass(it)
        for it in model.parameters()
    )


class Replay:
    """One load. The loader's threads may share `skips`."""

    def __init__(
        self, model: torch.nn.Module, known: ModelMap, copier: Copier, held: Mapping[str, Stored]
    ) -> None:
        self._known, self._copier, self._held = known, copier, held
        self._owners = _owners_in(model, copier)
        self._by_name = {it.name: it for it in self._owners.values()}
        self._made: set[Placement] | None = None  # None in a rehearsal.
        self._asked: set[Placement] = set()
        self.tally, self.nbytes = Tally(0), 0  # Of the plans, and of their targets.

    def run(self, load: Callable[[], _Result], names: Sequence[str]) -> _Result:
        """`load` runs the loader on new stored tensors, which it knows by these names."""
        known = self._known
        layout = tuple(names), tuple((it.name, it.dtype, it.shape) for it in self._sorted())
        if known.layout != layout or not all(map(self._is_in_model, known.placements)):
            result = load()
            known.layout, known.placements = layout, disjoint(self._asked - known.ordered)
            if self._asked <= known.ordered:
                return result
        self._make(placements := known.placements)
        self._made, hashes = set(placements), self._hashes(placements)
        while True:
            self._asked = set()
            result = load()
            after = self._hashes(list(self._made & self._asked))
            if not (overwritten := {it for it in after if after[it] != hashes[it]}):
                break
            known.ordered |= overwritten
            self._made = after.keys() - overwritten
        if self._asked != self._made:
            known.placements = disjoint(self._asked - known.ordered)
        return result

    def skips(self, stored: Stored, region: Region | None, target: torch.Tensor) -> bool:
        """Notes a copy that the loader asks for. If False, the caller must make it."""
        owner = self._owners.get(target.untyped_storage().data_ptr())
        if not (owner and target.is_contiguous() and self._held.get(stored.name) is stored):
            return False
        where = target.data_ptr(), target.nbytes, tuple(target.shape), target.dtype
        self._asked.add(placement := Placement(stored.name, region, owner.name, *where))
        if self._made is None:
            return placement not in self._known.ordered
        return placement in self._made

    def _sorted(self) -> list[Stored]:
        return [self._held[name] for name in sorted(self._held)]

    def _is_in_model(self, placement: Placement) -> bool:
        if not (owner := self._by_name.get(placement.owner)):
            return False
        offset = placement.address - owner.storage.data_ptr()
        return 0 <= offset <= owner.storage.nbytes() - placement.nbytes

    def _make(self, placements: Sequence[Placement]) -> None:
        copier, self.nbytes = self._copier, sum(it.nbytes for it in placements)
        numbers = {shard: number for number, shard in enumerate(copier.readers)}
        reads = [self._read(it) for it in merged(placements, self._held)]
        reads.sort(key=lambda it: (numbers[it.shard], it.locate()[0]))
        # Tensors that are stored plainly start to land at once, so they wait for the delta.
        for derived in (True, False):
            if own := [it for it in reads if it.derived == derived]:
                remember_parts(plan := copier.run(own))
                self.tally.bytes_read += plan.tally.bytes_read
                self.tally.unchanged_bytes += plan.tally.unchanged_bytes

    def _read(self, placement: Placement) -> Read:
        stored, (_, storage, device) = self._held[placement.name], self._by_name[placement.owner]
        offset = (placement.address - storage.data_ptr()) // placement.dtype.itemsize
        target = torch.empty(0, dtype=placement.dtype, device=storage.device)
        target.set_(storage, offset, placement.shape, whole_view(placement.shape).strides)
        read = self._copier.read(stored, placement.region, target, device)
        if not read.derived:  # Only the plan can tell how much of those is read.
            self._copier.count(stored, placement.region, device)
        return read

    def _hashes(self, placements: Sequence[Placement]) -> dict[Placement, int]:
        groups: dict[Device, list[Placement]] = {}
        for placement in placements:
            groups.setdefault(self._by_name[placement.owner].device, []).append(placement)
        hashes: dict[Placement, int] = {}
        for device, own in groups.items():
            file = self._held[own[0].name].shard.source.name
            found = codec_on(device, self._copier.planner.io).hash(file, list(map(_words, own)))
            hashes.update(zip(own, found, strict=True))
        return hashes


def _owners_in(model: torch.nn.Module, copier: Copier) -> dict[int, _Owner]:
    """By the address of their storage, where that can be hashed."""
    owners: dict[int, _Owner] = {}
    hashable: dict[Device, bool] = {}
    for name, tensor in itertools.chain(model.named_parameters(), model.named_buffers()):
        if tensor.layout == torch.strided and tensor.numel() and not tensor.is_meta:
            storage, device = tensor.untyped_storage(), adapter.device_of(tensor)
            if device not in hashable:
                hashable[device] = can_hash_on(device, copier.planner.io)
            if hashable[device]:
                owners.setdefault(storage.data_ptr(), _Owner(name, storage, device))
    return owners


def _words(placement: Placement) -> WordView:
    """As wide as they can be, since the time of a hash goes by their number."""
    code = "U8" if (placement.address | placement.nbytes) % 4 else "U32"
    return WordView.of_bytes(placement.address, code, placement.nbytes)
