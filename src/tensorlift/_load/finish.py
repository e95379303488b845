"""The framework's side of a load: allocating its tensors, casting them, and handing them out."""

from typing import Any

from tensorlift._frameworks import PLACING_ERRORS, Device, Tensor, Window, cannot_place
from tensorlift._load.plan import LoadPlan
from tensorlift._load.reads import Read


def allocate(read: Read) -> tuple[Tensor, int, int]:
    """The tensor that a read fills, new or existing, with its address and length."""
    if read.into:
        return read.into.tensor, read.into.address or 0, read.into.tensor.nbytes
    try:
        return read.device.allocate(read.result)
    except PLACING_ERRORS as error:
        raise placing_error(read, error) from error


def hand_out(read: Read, tensor: Tensor) -> Tensor:
    """What the caller gets for a tensor that has its values."""
    try:
        return read.device.finish(tensor)
    except PLACING_ERRORS as error:
        raise placing_error(read, error) from error


def placing_error(read: Read, error: Exception) -> Exception:
    return cannot_place(read.shard.source.name, read.name, read.device, error)


class Outputs:
    """The tensors of one load, while the framework is writing to them."""

    def __init__(self, plan: LoadPlan) -> None:
        self.unreliable: set[Read] = set()
        self._busy: set[Device] = set()  # They may still be running our casts.
        for device in plan.devices:
            device.expect(read.result for read in plan.reads if read.device is device)

    def write(self, read: Read, tensor: Tensor, window: Window, content: Any) -> None:
        """Copies bytes from scratch memory into a window of a tensor, and casts them."""
        if read.into:
            self.unreliable.add(read)
        self._busy.add(read.device)
        try:
            read.device.write(tensor, window, content, read.entry.dtype)
        except PLACING_ERRORS as error:
            raise placing_error(read, error) from error

    def finish(self, read: Read, tensor: Tensor) -> Tensor:
        """For a tensor whose bytes have all arrived, and have passed every check."""
        if read.straight and read.result.dtype != read.entry.dtype:
            self._busy.add(read.device)
            try:
                read.device.cast_in_place(tensor, read.entry.dtype)
            except PLACING_ERRORS as error:
                raise placing_error(read, error) from error
        tensor = hand_out(read, tensor)
        self.unreliable.discard(read)
        return tensor

    def synchronize(self) -> None:
        while self._busy:
            self._busy.pop().synchronize()
