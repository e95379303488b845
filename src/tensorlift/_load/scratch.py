"""Copies through scratch memory, for bytes that cannot land in their tensor as they are.

That covers casts, strided tensors, and devices that the pump does not reach. A step fills one slab,
and the framework then copies from it.
"""

from collections import Counter, defaultdict, deque
from typing import Any, NamedTuple

from tensorlift._format.entries import Entry
from tensorlift._frameworks import PLACING_ERRORS, Device, Tensor, open_device
from tensorlift._load.finish import Outputs, allocate, placing_error
from tensorlift._load.plan import LoadPlan, Read, Step
from tensorlift._pump import CopyTable

# On a GPU, the slabs that wait for the link must outlast the ring and one round of Python.
_GPU_SLABS = 7
_HOST_SLABS = 2
_REMOTE_HOST_SLABS = 6  # A network needs more requests in flight.


class _Slab(NamedTuple):
    content: Any  # A flat array of bytes.
    address: int
    device: Device


class ScratchCopies:
    """Has a few slabs on each GPU that the pump reaches, and on the host for all other devices."""

    def __init__(self, plan: LoadPlan, outputs: Outputs) -> None:
        self._outputs = outputs
        self._slab_bytes = plan.slab_bytes
        self._host_slabs = _REMOTE_HOST_SLABS if plan.settings.job == "remote" else _HOST_SLABS
        self._made: Counter[Device] = Counter()
        self._free: defaultdict[Device, deque[_Slab]] = defaultdict(deque)
        self._in_use: deque[_Slab] = deque()
        self._tensors: dict[Read, Tensor] = {}  # Those that wait for pieces.

    def begin(self, step: Step) -> CopyTable | None:
        if not (slab := self._take_slab(step)):
            return None
        self._in_use.append(slab)
        table = step.new_table(slab.device.stream())
        for read, piece in zip(step.reads, step.pieces, strict=True):
            if not piece.position:
                self._tensors[read] = allocate(read)[0]
            offset, pattern = read.locate(piece.position)
            table.add(
                offset,
                piece.nbytes,
                slab.address,
                self._slab_bytes,
                pattern,
                owner=slab.content,
                start=piece.start,
                tensor_name=read.name,
            )
        return table

    def end(self, step: Step, table: CopyTable) -> list[tuple[Read, Tensor]]:
        slab, filled = self._in_use.popleft(), []
        for read, piece in zip(step.reads, step.pieces, strict=True):
            if piece.nbytes:
                content = slab.content[piece.start : piece.start + piece.nbytes]
                self._outputs.write(read, self._tensors[read], piece.window, content)
            if piece.position + piece.nbytes == read.nbytes:
                filled.append((read, self._tensors.pop(read)))
        self._free[slab.device].append(slab)
        return filled

    def _take_slab(self, step: Step) -> _Slab | None:
        """None where all are in use."""
        on_gpu = step.gpu is not None
        device = step.reads[0].device if on_gpu else open_device("numpy", None)
        if self._free[device]:
            return self._free[device].popleft()
        if self._made[device] == (_GPU_SLABS if on_gpu else self._host_slabs):
            return None
        size = self._slab_bytes
        try:
            content, address, _ = device.allocate(Entry("U8", (size,), (0, size)))
        except PLACING_ERRORS as error:
            raise placing_error(step.reads[0], error) from error
        self._made[device] += 1
        return _Slab(content, address, device)
