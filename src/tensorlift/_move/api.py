"""`move`, and the fast `to` that `enable` gives to models."""

import sys
import threading
from collections.abc import Iterable, Iterator, MutableMapping
from contextlib import closing, contextmanager
from typing import Any, TypeVar

from tensorlift._frameworks import Tensor, device_for, is_instance
from tensorlift._pump import IO
from tensorlift._pump.settings import checked_io

_Target = TypeVar("_Target")
_this_thread = threading.local()


def move(target: _Target, device: object, *, io: IO | None = None) -> _Target:
    """A fast `.to(device)` between the CPU and a GPU. Returns the target, as `Module.to` does.

    Args:
        target: A module, a diffusers pipeline or a mapping of tensors, which changes in place. For
            a lone tensor the moved one is returned.
        device: Whatever `torch.device` takes.
        io: Tuning. The defaults are the fast settings.
    """
    from tensorlift._move import mover, moving

    io = checked_io(io)
    opened = device_for(f"<{type(target).__name__}>", "torch", device)
    name = opened.name
    if is_instance(target, "torch", "Tensor"):
        tensor: Tensor = target
        recorded = tensor.requires_grad and sys.modules["torch"].is_grad_enabled()
        copies = {} if recorded else mover.copy_many([tensor], opened, io)
        moved: _Target = copies[id(tensor)] if copies else tensor.to(name)
        return moved
    if isinstance(target, MutableMapping) and not hasattr(target, "components"):
        moving.move_mapping(target, name, io)
    else:
        with bulk_moves(moving.modules_of(target), io):
            target.to(name)  # type: ignore[attr-defined]
    return target


@contextmanager
def bulk_moves(
    modules: Iterable[Any], io: IO, ahead_bytes: int | None = None, dtype: Any = None
) -> Iterator[None]:
    """Inside it, this thread's `to`, `cuda` and `cpu` on these modules go through the ring.

    `ahead_bytes` bounds the copies that `to` has not come to. None copies each module whole.
    Tensors that are to be cast to `dtype` are left to torch.
    """
    from tensorlift._move.module_to import BulkMoves
    from tensorlift._move.mover import Mover

    if getattr(_this_thread, "moving", False):  # Two would each copy the module.
        yield
        return
    try:
        _this_thread.moving = True
        with closing(Mover(io)) as mover, BulkMoves(modules, mover, ahead_bytes, dtype):
            yield
    finally:
        _this_thread.moving = False
