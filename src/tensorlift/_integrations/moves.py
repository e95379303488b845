"""Patching a model class, so that its `to` and `cuda` copy through the pump."""

import functools
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch

from tensorlift._integrations.handles import catchable
from tensorlift._integrations.patches import Patches
from tensorlift._move.api import bulk_moves
from tensorlift._move.intercept import ring_copies
from tensorlift._pump import IO

# The originals go as they are moved, as they do without us, and not all at the end.
_AHEAD_BYTES = 256 << 20


def attach_moves(model_class: type, patches: Patches) -> None:
    for verb in ("to", "cuda"):
        patches.set(model_class, verb, _fast(getattr(model_class, verb), patches))


def _fast(original: Callable[..., Any], patches: Patches) -> Callable[..., Any]:
    @catchable
    @functools.wraps(original)
    def move(self: Any, *args: Any, **kwargs: Any) -> Any:
        if not patches.active or torch.compiler.is_compiling():
            return original(self, *args, **kwargs)
        # Tensors that are also cast are passed on by the second, and taken singly by the first.
        dtype = _dtype_among(*args, *kwargs.values())
        singly = ring_copies() if dtype else nullcontext()
        with singly, bulk_moves([self], IO(), _AHEAD_BYTES, dtype):
            return original(self, *args, **kwargs)

    return move


def _dtype_among(*arguments: Any) -> torch.dtype | None:
    given = (it.dtype if isinstance(it, torch.Tensor) else it for it in arguments)
    return next((it for it in given if isinstance(it, torch.dtype)), None)
