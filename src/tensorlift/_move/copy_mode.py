"""A torch function mode that sends copies from the host to a GPU through the ring."""

import sys
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from tensorlift._frameworks import torch as adapter
from tensorlift._frameworks.device import Device
from tensorlift._frameworks.torch.plain import is_plain
from tensorlift._move.moving import request_of
from tensorlift._move.run import Move, MoveRun
from tensorlift._plan.boxes import windows
from tensorlift._plan.regions import grid_of
from tensorlift._pump import IO

_WINDOW_BYTES = 64 << 20
_LEAST_BYTES = 256 << 10  # A smaller copy is quicker by torch's own means.


class RingCopies(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self._run: MoveRun | None = None

    def close(self) -> None:
        if self._run:
            self._run.close()

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is torch.Tensor.copy_ and len(args) > 1 and self._copy(args[0], args[1]):
            return args[0]
        moves = (func is torch.Tensor.to or func is torch.Tensor.cuda) and is_plain(args[0])
        if moves and (moved := self._move(func.__name__, args[0], args[1:], kwargs)) is not None:
            return moved
        return func(*args, **kwargs)

    def _move(self, verb: str, tensor: torch.Tensor, args: Any, kwargs: dict[str, Any]) -> Any:
        request = request_of(verb, args, kwargs)
        if request is None or _is_recorded(tensor):
            return None
        home, gpu = adapter.device_of(tensor), adapter.open_device(request.device)
        dtype = request.dtype or tensor.dtype
        if (home.name, tensor.dtype) == (gpu.name, dtype):
            return tensor
        if (home.kind, gpu.kind) != ("host", "gpu") or not _takes_the_ring(gpu, tensor.nbytes):
            return None
        if gpu.is_pinned(tensor):  # torch's own copy needs no ring then.
            return None
        moved = gpu.empty_with_layout(torch.empty_like(tensor, dtype=dtype, device="meta"))
        return moved if self._copy(moved, tensor) else None

    def _copy(self, target: Any, source: Any) -> bool:
        """Copies through the ring, or returns False unless it is a plain copy to a GPU."""
        if not (is_plain(target) and is_plain(source)) or target.shape != source.shape:
            return False
        gpu = adapter.device_of(target)
        if (adapter.device_of(source).kind, gpu.kind) != ("host", "gpu"):
            return False
        if (
            _is_recorded(target)
            or _is_recorded(source)
            or not _takes_the_ring(gpu, source.nbytes)
            or gpu.is_pinned(source)
        ):
            return False
        order = sorted(range(source.dim()), key=source.stride, reverse=True)
        source, view = source.detach().permute(order), target.detach().permute(order)
        if not _grid(source) or (0 in view.stride() and not view.is_contiguous()):
            return False

        if view.is_contiguous() and view.dtype == source.dtype:
            self._send(view, source, gpu)
            if not target.is_inference():
                torch.autograd.graph.increment_version(target)
        else:
            for window in windows(source.shape, _WINDOW_BYTES // source.itemsize):
                self._send(scratch := gpu.empty_like(source[window]), source[window], gpu)
                view[window].copy_(scratch)
                del scratch
            gpu.synchronize()
        return True

    def _send(self, contiguous: torch.Tensor, source: torch.Tensor, gpu: Device) -> None:
        grid = _grid(source)
        assert grid
        extent, run, levels = grid
        host = range(source.data_ptr(), source.data_ptr() + extent)
        pattern = (0, run, *levels) if levels else ()
        self._run = self._run or MoveRun(IO(), sys.maxsize, [gpu])
        self._run.submit(
            [Move(host, adapter.addresses_of(contiguous), (contiguous, source), pattern)], gpu
        )
        self._run.wait(self._run.submitted)


def _takes_the_ring(gpu: Device, nbytes: int) -> bool:
    return nbytes >= _LEAST_BYTES and gpu.pump_reaches(IO())


def _grid(tensor: torch.Tensor) -> tuple[int, int, tuple[int, ...]] | None:
    strides = [stride * tensor.itemsize for stride in tensor.stride()]
    return grid_of(tensor.shape, strides, tensor.itemsize)


def _is_recorded(tensor: torch.Tensor) -> bool:
    return tensor.requires_grad and torch.is_grad_enabled()
