"""Running collectives on gloo, whose threads crash the process if they need Python while it exits.

So they are given no callback. They would also need it to free a collective's tensors, which they do
some time after the wait ends, unless the collective has another holder.
"""

import contextlib
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch

from tensorlift.errors import TransferError

_HELD_COLLECTIVES = 16
_WAIT = timedelta(seconds=0.1)  # How long a signal goes unnoticed.

_held: weakref.WeakKeyDictionary[Any, deque[Any]] = weakref.WeakKeyDictionary()


class BareGloo:
    """torch.distributed's calls, for a group that torch's registry does not know.

    Making such a group involves no other rank and renumbers none of the program's groups, and it
    outlives `destroy_process_group`.
    """

    @staticmethod
    def connect(store: Any, key: str, rank: int, world: int) -> Any:
        c10d: Any = torch.distributed
        own = c10d.PrefixStore(key, store)
        try:
            return c10d.ProcessGroupGloo(own, rank, world, c10d.constants.default_pg_timeout)
        except RuntimeError as error:
            raise TransferError(
                f"a background save cannot connect the ranks by gloo: {error}. Name a network "
                "interface in GLOO_SOCKET_IFNAME, or save with wait=True."
            ) from error

    @staticmethod
    def all_gather(to: list[torch.Tensor], of: torch.Tensor, group: Any, async_op: bool) -> Any:
        return group.allgather([to], [of])

    @staticmethod
    def all_to_all_single(
        to: Any, of: Any, to_sizes: list[int], of_sizes: list[int], group: Any, async_op: bool
    ) -> Any:
        return group.alltoall_base(to, of, to_sizes, of_sizes)


def run_on_gloo(
    group: Any,
    start: Callable[..., Any],
    tensors: Sequence[torch.Tensor],
    idle: Callable[[], None],
) -> None:
    """`start` takes the tensors and returns the collective. `idle` may raise to end the wait."""
    aliases: list[Any] = [tensor.data for tensor in tensors]
    work = start(*aliases)
    _held.setdefault(group, deque(maxlen=_HELD_COLLECTIVES)).append(work)
    try:
        while not work.is_completed():
            # Running out of time does not cancel it, and a real error is raised again below.
            with contextlib.suppress(RuntimeError):
                work.wait(_WAIT)
            if not work.is_completed():
                idle()
        work.wait()
    finally:
        # Emptied, the aliases hold no memory. An abandoned collective may still write to them.
        if work.is_completed():
            for alias in aliases:
                alias.set_()
