"""Copies through scratch memory, for bytes that cannot land in their tensor as they are.

That covers casts, strided tensors, and devices that the pump does not reach. A step fills one slab,
and the framework then copies from it.
"""

from collections import Counter, defaultdict, deque
from typing import Any, NamedTuple

from tensorlift._format.entries import Entry
from tensorlift._frameworks import PLACING_ERRORS, Device, Tensor, open_device
from tensorlift._load.finish import Outputs, allocate, placing_error
from tensorlift._load.plan import LoadPlan, Step
from tensorlift._load.reads import Read
from tensorlift._pump import CopyTable

# On a GPU, the slabs that wait for the link must outlast the ring and one round of Python.
_GPU_SLABS = 7
_HOST_SLABS = 2
_REMOTE_HOST_SLABS = 6  # A network needs more requests in flight.


class Slab(NamedTuple):
    content: Any  # A flat array of bytes.
    address: int
    nbytes: int
    device: Device


def new_slab(device: Device, nbytes: int, needed_for: Read) -> Slab:
    try:
        content, address, _ = device.allocate(Entry("U8", (nbytes,), (0, nbytes)))
    except PLACING_ERRORS as error:
        raise placing_error(needed_for, error) from error
    return Slab(content, address, nbytes, device)


class Slabs:
    """A few on each GPU that the pump reaches, and on the host for all other devices."""

    def __init__(self, plan: LoadPlan) -> None:
        self._nbytes = plan.slab_bytes
        self._host_slabs = _REMOTE_HOST_SLABS if plan.settings.remote else _HOST_SLABS
        self._made: Counter[Device] = Counter()
        self._free: defaultdict[Device, deque[Slab]] = defaultdict(deque)
        self._in_use: deque[Slab] = deque()

    def take(self, step: Step) -> Slab | None:
        """None where all are in use."""
        device = step.reads[0].device if step.on_gpu else open_device("numpy", None)
        if self._free[device]:
            self._in_use.append(self._free[device].popleft())
        elif self._made[device] < (_GPU_SLABS if step.on_gpu else self._host_slabs):
            self._in_use.append(new_slab(device, self._nbytes, step.reads[0]))
            self._made[device] += 1
        else:
            return None
        return self._in_use[-1]

    def oldest(self) -> Slab:
        """That of the step that ends next."""
        return self._in_use[0]

    def free_oldest(self) -> None:
        slab = self._in_use.popleft()
        self._free[slab.device].append(slab)


def scratch_table(step: Step, slab: Slab) -> CopyTable:
    table = step.new_table()
    for read, piece in zip(step.reads, step.pieces, strict=True):
        offset, pattern = read.locate(piece.position)
        table.add(
            offset,
            piece.nbytes,
            slab.address,
            slab.nbytes,
            pattern,
            owner=slab.content,
            start=piece.start,
            tensor_name=read.name,
        )
    return table


class ScratchCopies:
    def __init__(self, outputs: Outputs, slabs: Slabs) -> None:
        self._outputs, self._slabs = outputs, slabs
        self._tensors: dict[Read, Tensor] = {}  # Those that wait for pieces.

    def begin(self, step: Step) -> CopyTable | None:
        if not (slab := self._slabs.take(step)):
            return None
        for read, piece in zip(step.reads, step.pieces, strict=True):
            if not piece.position:
                self._tensors[read] = allocate(read)[0]
        return scratch_table(step, slab)

    def end(self, step: Step, table: CopyTable) -> list[tuple[Read, Tensor]]:
        slab, filled = self._slabs.oldest(), []
        for read, piece in zip(step.reads, step.pieces, strict=True):
            if piece.nbytes:
                content = slab.content[piece.start : piece.start + piece.nbytes]
                self._outputs.write(read, self._tensors[read], piece.window, content)
            if piece.position + piece.nbytes == read.nbytes:
                filled.append((read, self._tensors.pop(read)))
        self._slabs.free_oldest()
        return filled
