"""Getting the memory of several tensors from the driver in one call.

Each such call takes over 100 µs, and holds up the copies meanwhile.
"""

from collections.abc import Sequence

from tensorlift._api.reads import Read
from tensorlift._api.scratch import Scratch
from tensorlift._frameworks import Device

MOST_BYTES = 256 << 20  # One tensor that stays keeps this much from going back to the driver.

_LEAST_BYTES = 32 << 20
# The habits of torch's allocator.
_SMALL_POOL_BYTES = 1 << 20
_BLOCK_ROUNDING = 512
_SEGMENT_ROUNDING = 2 << 20


class Reserver:
    """A block is reserved only for tensors that fill it exactly, so that no memory is wasted."""

    def __init__(self, reads: Sequence[Read], most_bytes: float, scratch: Scratch) -> None:
        self._scratch = scratch
        self._reads, self._most_bytes = reads, min(most_bytes, MOST_BYTES)
        self._next = self._planned = 0
        self._willing: dict[Device, bool] = {}

    def before_allocating(self) -> None:
        """Is called once for each read, in their order."""
        if self._next == self._planned:
            self._plan(self._reads[self._next].device)
        self._next += 1

    def _plan(self, device: Device) -> None:
        total = block = 0
        self._planned += 1
        # A new slab would be cut from the block, which its tensors then would not fit.
        slabs_to_come = self._scratch.may_grow(device)
        for number in range(self._next, len(self._reads) if device.kind == "cuda" else 0):
            read = self._reads[number]
            if (nbytes := read.new_bytes) > _SMALL_POOL_BYTES:
                total += -(-nbytes // _BLOCK_ROUNDING) * _BLOCK_ROUNDING
            if (
                read.device is not device
                or read.into
                or (slabs_to_come and not read.direct)
                or total > self._most_bytes
            ):
                break
            if total >= _LEAST_BYTES and total % _SEGMENT_ROUNDING == 0:
                block, self._planned = total, number + 1
            elif not block:
                self._planned = number + 1
        if block > self._reads[self._next].new_bytes:
            if device not in self._willing:
                self._willing[device] = device.gains_by_reserving()
            if self._willing[device]:
                device.reserve(block)
