"""Getting the GPU memory of several tensors from the driver in one call.

Each such call takes over 100 µs, and holds up the copies meanwhile.
"""

from collections import Counter

from tensorlift._frameworks import Device, Tensor
from tensorlift._load.finish import allocate
from tensorlift._load.plan import LoadPlan, Read
from tensorlift._load.scratch import GPU_SLABS

_MOST_BYTES = 256 << 20  # One tensor that stays keeps this much from going back to the driver.
_LEAST_BYTES = 32 << 20
# The habits of torch's allocator.
_SMALL_POOL_BYTES = 1 << 20
_BLOCK_ROUNDING = 512
_SEGMENT_ROUNDING = 2 << 20


class Reserver:
    """A block is reserved only for tensors that fill it exactly, so that no memory is wasted."""

    def __init__(self, plan: LoadPlan) -> None:
        self._reads, self._most_bytes = plan.reads, min(plan.read_ahead, _MOST_BYTES)
        self._beside_slabs = _allocated_between_slabs(plan)
        self._next = self._planned = 0
        self._willing: dict[Device, bool] = {}

    def allocate(self, read: Read) -> tuple[Tensor, int, int]:
        """Is called once for each of the plan's reads, in their order."""
        if self._next == self._planned:
            self._reserve_for_next(read.device)
        self._next += 1
        return allocate(read)

    def _reserve_for_next(self, device: Device) -> None:
        total = block = 0
        self._planned += 1
        for number in range(self._next, len(self._reads) if device.kind == "cuda" else 0):
            read = self._reads[number]
            if (nbytes := read.new_bytes) > _SMALL_POOL_BYTES:
                total += -(-nbytes // _BLOCK_ROUNDING) * _BLOCK_ROUNDING
            if (
                read.device is not device
                or read.into
                or read in self._beside_slabs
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


def _allocated_between_slabs(plan: LoadPlan) -> set[Read]:
    """A new slab would be cut from their block, which its tensors then would not fit."""
    slabs: Counter[int] = Counter()
    found: set[Read] = set()
    for step in plan.steps:
        if step.pieces and step.gpu is not None:
            slabs[step.gpu] += 1
            if slabs[step.gpu] < GPU_SLABS:
                found.update(step.reads)
    return found
