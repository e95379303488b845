"""Opening a module's loan for its call, and again for each step of its backward pass."""

import copy
import functools
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from typing import Any, NoReturn

import torch
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.checkpoint import checkpoint

from tensorlift._offload.loan import Loan, Room, Routed
from tensorlift._offload.scopes import Reason

CANNOT_COPY = (
    "cannot copy or pickle an offloaded model. Save its state_dict, or call remove() on its "
    "Offload first."
)
_RESIZED = "the offload was resized or removed between this backward pass and its forward pass"
# From so many choices for each expert on, nearly all are needed, and are copied ahead unasked.
_CHOICES_FOR_ALL = 4


class LentCall:
    """Takes the place of a module's `forward`, or of its compiled call."""

    def __init__(self, loan: Loan, room: Room, lock: AbstractContextManager[Any]) -> None:
        self._loan, self._room, self._lock = loan, room, lock
        self._module: Any = loan.scope.modules[0]
        attributes, name = vars(self._module()), loan.scope.attribute
        self.replaced = attributes.get(name)
        attributes[name] = self

    def remove(self) -> None:
        """If someone has wrapped it since, it stays, and only passes their calls on."""
        self._loan.end()
        module, name = self._module(), self._loan.scope.attribute
        if module is not None and vars(module).get(name) is self:
            del vars(module)[name]
            if self.replaced:
                vars(module)[name] = self.replaced

    @property
    def __wrapped__(self) -> Any:
        module = self._module()
        return self.replaced or type(module).forward.__get__(module)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._loan.has_ended:
            return self.__wrapped__(*args, **kwargs)
        routed = self._routed(args, kwargs) if self._loan.is_routed else None
        if not torch.is_grad_enabled():
            return self._call(routed, args, kwargs)
        first_node = torch._C._autograd._get_sequence_nr()
        inputs = _tensors((args, kwargs))
        earlier = {it.grad_fn for it in inputs}  # Now, since the call may write into an input.
        decodes = self._loan.scope.reason in (Reason.QUANTISED, Reason.CAST)
        if decodes and any(it.requires_grad for it in inputs):
            # Autograd would hold the decoded weights. Only the decoding is repeated, since a
            # recomputation stops at the last tensor that was saved.
            result = checkpoint(
                lambda *it: self._call(routed, it, kwargs), *args, use_reentrant=False
            )
        else:
            result = self._call(routed, args, kwargs)
        outputs = _tensors((result, args, kwargs)) + self._attributes()
        for node in _nodes_between(earlier, outputs, first_node):
            self._open_for(node, routed)
        return result

    def _call(self, routed: Routed, args: Any, kwargs: dict[str, Any]) -> Any:
        loan = self._loan
        # A gradient that the module takes itself would wait for the lock on the GPU's own thread.
        with self._lock, torch.autograd.set_multithreading_enabled(False):
            users = loan.count_users()
            try:
                self._open(routed)
                result = self._with_own_memory(self.__wrapped__(*args, **kwargs))
            finally:
                loan.close()
            if loan.count_users() > users:
                has_graph = any(it.requires_grad for it in _tensors(result))
                loan.has_escaped |= not has_graph or any(map(loan.holds, self._attributes()))
        return result

    def _attributes(self) -> list[torch.Tensor]:
        """Where a module keeps an auxiliary loss, or a view of a weight."""
        values = vars(self._module()).values()
        groups = (it if type(it) in (list, tuple) else [it] for it in values)
        return [it for group in groups for it in group if isinstance(it, torch.Tensor)]

    def _open(self, routed: Routed, in_module: bool = True) -> None:
        if self._loan.has_ended:
            raise RuntimeError(_RESIZED)
        self._loan.open(routed, self._room, in_module)

    def _with_own_memory(self, result: Any) -> Any:
        if isinstance(result, torch.Tensor):
            return result.clone() if self._loan.holds(result) else result
        if any(map(self._loan.holds, _tensors(result))):
            return tree_map_only(torch.Tensor, self._with_own_memory, result)
        return result

    def _routed(self, args: Any, kwargs: dict[str, Any]) -> Routed:
        count = self._loan.scope.experts
        choices = args[1] if len(args) > 1 else kwargs.get("top_k_index")
        if choices is None or choices.is_floating_point():
            return None
        if choices.numel() >= _CHOICES_FOR_ALL * count:
            return None
        # A number past the end stands for no expert, and some kernels read the last for it.
        return sorted({min(it, count - 1) % count for it in choices.flatten().tolist()})

    def _open_for(self, node: Any, routed: Routed) -> None:
        """The step may start a recomputation, in which any module can take the loan's tensors."""
        loan = self._loan
        in_module = not loan.is_routed  # Those tensors would lack most experts.
        closers: list[Callable[[], object]] = []

        def close(users: int) -> None:
            with self._lock:
                loan.close(in_module)
                loan.has_escaped |= loan.count_users() > users

        def before(_: object) -> None:
            # After an error no hook runs, but the engine still drops its callbacks.
            torch.autograd.Variable._execution_engine.queue_callback(token := lambda: None)
            with self._lock:
                closers.append(weakref.finalize(token, close, loan.count_users()))
                self._room.awaited.discard(after)
                self._open(routed, in_module)
                if torch.is_grad_enabled():  # The gradient gets a graph, which has no such hooks.
                    loan.has_escaped = True

        def after(*_: object) -> None:
            closers.pop()()

        node.register_prehook(before)
        node.register_hook(after)
        self._room.awaited.add(after)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        """The copy of a module has real tensors, and calls what this one has replaced."""
        return copy.deepcopy(self.__wrapped__, memo)

    def __reduce__(self) -> NoReturn:
        raise TypeError(CANNOT_COPY)


def _tensors(values: Any) -> list[torch.Tensor]:
    return [it for it in tree_leaves(values) if isinstance(it, torch.Tensor)]


def _nodes_between(
    earlier: Iterable[Any], outputs: Iterable[torch.Tensor], first: int
) -> Iterator[Any]:
    """The steps of the backward pass that a call has added, and that may use a weight.

    Each thread numbers its own, so an `earlier` step may have a number from `first` on.
    """
    waiting: list[Any] = [it.grad_fn for it in outputs]
    seen = set(earlier)
    while waiting:
        node = waiting.pop()
        if node is None or node in seen or node._sequence_nr() < first:
            continue
        seen.add(node)
        waiting += [it for it, _ in node.next_functions]
        if _saves_tensors(node.__class__):
            yield node


@functools.cache
def _saves_tensors(kind: Any) -> bool:
    """An extension's node does not say, nor does that of a write into a view."""
    is_silent = kind.__name__ in ("CppFunction", "CopySlices")
    return is_silent or any(it.startswith("_raw_saved") for it in dir(kind))
