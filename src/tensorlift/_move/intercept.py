"""Sending the copies that someone else's code makes to a GPU through the ring.

This serves tensors that are in memory already. Those of a checkpoint are for `_record/`.
"""

import sys
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Any

from tensorlift._frameworks import Device
from tensorlift._move.run import Move, MoveRun
from tensorlift._pump import IO, Pattern

# A smaller copy is quicker by torch's own means.
_LEAST_BYTES = 256 << 10


class _Carrier:
    def __init__(self) -> None:
        self._copies: MoveRun | None = None

    def takes(self, gpu: Device, nbytes: int) -> bool:
        return nbytes >= _LEAST_BYTES and gpu.pump_reaches(IO())

    def copy(self, host: range, pattern: Pattern, on_gpu: range, owners: Any, gpu: Device) -> None:
        copies = self._copies = self._copies or MoveRun(IO(), sys.maxsize, [gpu])
        copies.submit([Move(host, on_gpu, owners, pattern)], gpu)
        copies.wait()

    def close(self) -> None:
        if self._copies:
            self._copies.close()


@contextmanager
def ring_copies() -> Iterator[None]:
    """Inside it, this thread's `to`, `cuda` and `copy_` from the host to a GPU take the ring.

    Each is complete when it returns.
    """
    from tensorlift._move.copy_mode import RingCopies

    with closing(_Carrier()) as carrier, RingCopies(carrier):
        yield
