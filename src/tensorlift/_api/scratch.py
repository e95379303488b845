"""The bounded memory that bytes pass through when they cannot land in a tensor as they are."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from tensorlift._api.reads import Read, scratch_bytes
from tensorlift._format.entries import Entry
from tensorlift._frameworks import Device, open_device

# On a GPU, the slabs that wait for the link must outlast the ring and one round of Python.
_GPU_SLABS, _GPU_SLAB_BYTES = 7, 32 << 20
_HOST_SLABS, _HOST_SLAB_BYTES = 2, 16 << 20
_REMOTE_HOST_SLABS = 6  # A network needs more requests in flight.


class Slab(NamedTuple):
    content: Any  # A flat array of bytes.
    address: int
    device: Device


class Scratch:
    """Slabs on each device that the pump reaches, and on the host for all others."""

    def __init__(self, reads: Iterable[Read], reached: Iterable[Device], remote: bool) -> None:
        self._host_slabs = _REMOTE_HOST_SLABS if remote else _HOST_SLABS
        needed = sum(scratch_bytes(read) for read in reads if not read.direct)
        self._reached = set(reached)
        most = _GPU_SLAB_BYTES if self._reached else _HOST_SLAB_BYTES
        self.slab_bytes = max(16, min(needed, most))
        self._free: dict[Device | None, list[Slab]] = {}
        self._made: dict[Device | None, int] = {}

    def take(self, device: Device) -> Slab | None:
        """None where all are in use."""
        home = self._home(device)
        if free := self._free.setdefault(home, []):
            return free.pop(0)
        if self._made.get(home, 0) == (_GPU_SLABS if home else self._host_slabs):
            return None
        holder = home or open_device("numpy", None)
        content, address, _ = holder.allocate(Entry("U8", (self.slab_bytes,), (0, self.slab_bytes)))
        self._made[home] = self._made.get(home, 0) + 1
        return Slab(content, address, holder)

    def may_grow(self, device: Device) -> bool:
        """Whether it may yet allocate on this GPU."""
        return device in self._reached and self._made.get(device, 0) < _GPU_SLABS

    def give_back(self, slab: Slab) -> None:
        self._free[self._home(slab.device)].append(slab)

    def clear(self) -> None:
        self._free.clear()

    def _home(self, device: Device) -> Device | None:
        return device if device in self._reached else None
