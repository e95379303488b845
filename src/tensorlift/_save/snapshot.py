"""`Snapshot`: a copy of a save's tensors in host memory, which can be taken again and again.

The first copy from a GPU goes through the ring, whose workers fault the new pages in side by side.
That route moves each byte across the memory bus three times, and so can fall behind the link.
Memory that is to be reused is therefore pinned afterwards, and the GPU then writes straight to it.
"""

import itertools
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from typing import TYPE_CHECKING, cast

from tensorlift._encodings.supply import Supply
from tensorlift._frameworks import Tensor
from tensorlift._os import memory
from tensorlift._os.machine import available_memory
from tensorlift._plan.batches import gpu_aligned
from tensorlift._progress import Progress, progress_bar
from tensorlift._pump import DriverStream, File
from tensorlift._pump.blocks import Block, BlockWriter
from tensorlift._pump.pinned import Pin
from tensorlift._text import printable
from tensorlift.errors import TransferError, _both

if TYPE_CHECKING:
    from tensorlift._frameworks.torch import TorchGpu

PIN_BYTES = 1 << 30  # Some drivers fail or hang on a very large range.


def room_for(supply: Supply) -> int:
    """Each copy is aligned like its tensor on the GPU, which a file's offsets are not."""
    return max(1, sum(gpu_aligned(it.spec.nbytes) for it in supply.held.values()))


def check_room(nbytes: int, location: str) -> None:
    if nbytes and nbytes > (free := available_memory()):
        raise _both(TransferError, MemoryError)(
            f"{printable(location)}: wait=False needs {nbytes:,} bytes of host memory, and "
            f"{free:,} are free. Save with wait=True, which needs no copy."
        )


class Snapshot:
    def __init__(self, nbytes: int, location: str) -> None:
        check_room(nbytes, location)
        self.nbytes, self._location = nbytes, location
        self.memory = memory.allocate(nbytes, huge_pages=True)
        memory.share_with_children(self.memory, False)
        self._pins: list[Pin] | None = None  # From the start and with no gap, once it was tried.

    @contextmanager
    def taking(
        self,
        supply: Supply,
        progress: Progress,
        *,
        pin: bool,
        offsets: Mapping[str, int] | None = None,
    ) -> Iterator[dict[str, memoryview]]:
        """Copies what the supply holds. Copies into pinned memory run beside the body.

        `offsets` names the only tensors to copy, and where they go.
        """
        if offsets is None:
            sizes = (gpu_aligned(it.spec.nbytes) for it in supply.held.values())
            offsets = dict(zip(supply.held, itertools.accumulate(sizes, initial=0), strict=False))
        total = sum(supply.held[name].spec.nbytes for name in offsets)
        pinned_bytes = len(self._pins or ()) * PIN_BYTES
        copies, gpus = {}, set["TorchGpu"]()
        with (
            progress_bar(progress, "Saving", total) as report,
            closing(File.in_memory(self._location, self.memory)) as file,
            closing(BlockWriter(supply.io, report=report)) as writer,
        ):
            try:
                for name, at in offsets.items():
                    tensor = supply.held[name]
                    copies[name] = memoryview(self.memory)[at:][: tensor.spec.nbytes]
                    for block in tensor.read(supply.io):
                        gpu = None
                        if isinstance(block.gpu, DriverStream) and tensor.framework == "torch":
                            gpus.add(gpu := cast("TorchGpu", tensor.device))
                        if gpu and at + block.nbytes <= pinned_bytes:
                            self._start_copy(gpu, block, at)
                        else:
                            writer.put(file, at, name, block)
                        at += block.nbytes
                yield copies
                writer.run()
            finally:
                for gpu in gpus if pinned_bytes else ():
                    gpu.synchronize()
            if report:
                report(total)
        if pin and gpus and self._pins is None:
            self._pin(gpus.pop().ordinal)

    def close(self) -> None:
        while self._pins:
            self._pins.pop().close()
        del self.memory

    def _pin(self, gpu: int) -> None:
        """As much as the driver allows."""
        self._pins = []
        with suppress(MemoryError):
            for at in range(0, self.nbytes, PIN_BYTES):
                self._pins.append(Pin(self.memory, gpu, slice(at, at + PIN_BYTES)))

    def _start_copy(self, gpu: "TorchGpu", block: Block, offset: int) -> None:
        """Queues it on the tensor's stream."""
        from tensorlift._frameworks.torch import bytes_of, bytes_over

        rest, target = bytes_of(cast(Tensor, block.owner)), bytes_over(self.memory)
        while len(rest):  # One copy cannot span two pins.
            count = min(len(rest), PIN_BYTES - offset % PIN_BYTES)
            gpu.start_copy(target[offset : offset + count], rest[:count])
            rest, offset = rest[count:], offset + count
