"""A torch function mode that answers a module's own `to` from copies made in bulk."""

import math
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from tensorlift._frameworks import torch as adapter
from tensorlift._frameworks.torch.plain import is_plain
from tensorlift._move.mover import Copies, Mover
from tensorlift._move.moving import request_of

# So many groups share the bytes ahead, so that the link has work while one is handed out.
_GROUPS_AHEAD = 4


@dataclass(eq=False)
class _MoveGroup:
    number: int
    # Weak references: an original must go as soon as `to` has replaced it.
    tensors: list[weakref.ref[torch.Tensor]] = field(default_factory=list)
    nbytes: int = 0
    target: adapter.TorchDevice | None = None  # Once it has started.
    collect: Callable[[], Copies] | None = None  # While it is under way.


class BulkMoves(TorchFunctionMode):
    """While a module's own `to` runs, answers its call for each tensor from a bulk copy.

    So `to` keeps all of its rules. With no `ahead_bytes`, a module is unchanged if its copy fails.
    """

    def __init__(
        self,
        modules: Iterable[torch.nn.Module],
        mover: Mover,
        ahead_bytes: int | None,
        dtype: torch.dtype | None,
    ) -> None:
        """`dtype` is that of the whole call, which `to` does not pass on for an integer tensor."""
        super().__init__()
        self._modules, self._mover = list(modules), mover
        self._ahead_bytes = ahead_bytes or 0
        self._group_bytes = ahead_bytes / _GROUPS_AHEAD if ahead_bytes else math.inf
        self._groups: list[_MoveGroup] = []
        self._group_of: dict[int, _MoveGroup] = {}
        self._under_way: deque[_MoveGroup] = deque()
        self._unstarted_bytes = 0
        self._dtype = dtype
        self._moved: dict[object, tuple[weakref.ref[torch.Tensor], Any]] = {}

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in (torch.Tensor.to, torch.Tensor.cuda, torch.Tensor.cpu):
            moved = self._answer(func.__name__, args[0], args[1:], kwargs)
            if moved is not None:
                return moved
        return func(*args, **kwargs)

    def _answer(self, verb: str, tensor: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        request = request_of(verb, args, kwargs)
        if request is None or (tensor.requires_grad and torch.is_grad_enabled()):
            return None
        device, dtype, non_blocking = request
        # With pinned memory, torch's own copy really does not block.
        if _is_cast(tensor, dtype) or (non_blocking and (not tensor.is_cpu or tensor.is_pinned())):
            return None
        target = adapter.open_device(device)
        if adapter.device_of(tensor) is target:
            return tensor if is_plain(tensor) else None
        self._form_groups()
        if (group := self._group_of.get(id(tensor))) and group.tensors:
            self._start_from(group, target, dtype or self._dtype)
            while group.tensors:
                self._collect(self._under_way.popleft())
        # Once only: `to` gives a buffer that two modules share a copy for each.
        original, copy = self._moved.pop((id(tensor), target), (None, None))
        return copy if original and original() is tensor else None

    def _form_groups(self) -> None:
        while self._modules:
            group = None
            for tensor in filter(is_plain, _tensors_of(self._modules.pop(), set())):
                if id(tensor) in self._group_of:
                    continue
                if not group or group.nbytes + tensor.nbytes > self._group_bytes:
                    self._groups.append(group := _MoveGroup(len(self._groups)))
                self._group_of[id(tensor)] = group
                group.tensors.append(weakref.ref(tensor))
                group.nbytes += tensor.nbytes
                self._unstarted_bytes += tensor.nbytes

    def _start_from(
        self, first: _MoveGroup, target: adapter.TorchDevice, dtype: torch.dtype | None
    ) -> None:
        ahead = 0
        for number in range(first.number, len(self._groups)):
            group = self._groups[number]
            ahead += group.nbytes
            if group is not first and ahead >= self._ahead_bytes:
                return
            if not group.target:
                alive = (it for ref in group.tensors if (it := ref()) is not None)
                wanted = [it for it in alive if not _is_cast(it, dtype)]
                later_bytes = self._unstarted_bytes - group.nbytes
                group.collect = self._mover.start(wanted, target, later_bytes)
                group.target, self._unstarted_bytes = target, later_bytes
                self._under_way.append(group)

    def _collect(self, group: _MoveGroup) -> None:
        tensors, collect, group.tensors, group.collect = group.tensors, group.collect, [], None
        if self._ahead_bytes:
            self._moved.clear()  # `to` has passed these by, and copied their originals itself.
        copies = collect() if collect else {}
        for ref in tensors:
            if (it := ref()) is not None and id(it) in copies:
                self._moved[id(it), group.target] = (ref, copies[id(it)])


def _tensors_of(module: torch.nn.Module, seen: set[int]) -> Iterator[torch.Tensor | None]:
    """The module's tensors, in the order in which `to` comes to them."""
    seen.add(id(module))
    for child in module.children():
        if id(child) not in seen:
            yield from _tensors_of(child, seen)
    for parameter in module.parameters(recurse=False):
        yield from (parameter, parameter.grad)
    yield from module.buffers(recurse=False)


def _is_cast(tensor: torch.Tensor, dtype: torch.dtype | None) -> bool:
    return dtype not in (None, tensor.dtype) and (tensor.is_floating_point() or tensor.is_complex())
