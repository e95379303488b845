"""Sending the copies that someone else's code makes to a GPU through the ring.

This serves tensors that are in memory already. Those of a checkpoint are for `_record/`.
"""

from collections.abc import Iterator
from contextlib import closing, contextmanager


@contextmanager
def ring_copies() -> Iterator[None]:
    """Inside it, this thread's `to`, `cuda` and `copy_` from the host to a GPU take the ring.

    Each is complete when it returns.
    """
    from tensorlift._move.copy_mode import RingCopies

    with closing(RingCopies()) as mode, mode:
        yield
