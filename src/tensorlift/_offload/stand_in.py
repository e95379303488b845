"""The parameters of an offloaded model: `Resident` on the GPU, and `StandIn` for one that streams.

A stand-in has the shape, dtype and device of its weight, but no memory. torch hands every
operation on it to `__torch_dispatch__`, which borrows the weight's bytes on the GPU for that one
operation. So it does not matter which module reads a weight, or when. A view of a stand-in is
another stand-in, so nothing can outlive the borrowed bytes.
"""

import functools
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple, NoReturn, Protocol

import torch
from torch.utils.weak import WeakIdKeyDictionary

from tensorlift._frameworks.torch.data_assignment import watch_data_assignments
from tensorlift._offload.fingerprint import fingerprint, is_unchanged
from tensorlift._offload.home import (
    bounded,
    forbid_writes,
    has_outgrown,
    layout_of,
    plain_mode,
    repoint,
)
from tensorlift._offload.weights import Weight


class Lender(Protocol):
    def lend(self, weights: Sequence[Weight]) -> AbstractContextManager[list[torch.Tensor]]:
        """The bytes of each weight on the GPU, for the kernels that are queued meanwhile."""

    def share(self, weight: Weight, layout: torch.Tensor) -> torch.Tensor:
        """A view of the weight's own memory, for anyone to keep and to write to."""

    def rows(self, weight: Weight, numbers: torch.Tensor) -> torch.Tensor | None:
        """These rows of a streamed matrix on the GPU, where that beats copying all of it."""


_NO_ADDRESS = (
    "a weight that streams has no address, so only torch's own operations can use it. Take it from "
    "the model's state_dict, or raise gpu_bytes until the whole model is resident."
)
_NO_RESIZE = "cannot resize an offloaded weight; call remove() first"
# Older torch cannot compute with a subclass that is lazily conjugated or negated.
_RESOLVES_SIGNS = torch.__version__ >= "2.6"
_COLLECTIVES = ("c10d", "_c10d_functional")
# Not in the parameters' own attributes, which are pickled with them.
resident_weights: Any = WeakIdKeyDictionary()


class _Offloaded(torch.Tensor):
    is_offloaded = True
    stands_for: type = torch.nn.Parameter

    @property
    def data(self) -> torch.Tensor:
        """Ours is a stand-in, or follows the weight."""
        return self.detach()

    @data.setter
    def data(self, value: torch.Tensor) -> None:
        if _view_of(value) != _view_of(self):
            raise RuntimeError(
                "cannot move, cast or replace the data of an offloaded weight. Write into it "
                "with copy_, or call remove() on its Offload first."
            )

    def __deepcopy__(self, memo: Any) -> torch.Tensor:
        copy = self.detach().clone()
        is_parameter = isinstance(self, torch.nn.Parameter)
        return torch.nn.Parameter(copy, self.requires_grad) if is_parameter else copy


class Resident(_Offloaded, torch.nn.Parameter):
    """An ordinary parameter to torch, so using it costs nothing."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def detach(self) -> torch.Tensor:
        """The result follows the weight, so it does not keep it on the GPU."""
        detached = super().detach()
        if not torch.compiler.is_compiling() and (weight := resident_weights.get(self)):
            weight.home.follow(detached)
        return detached

    def resize_(self, *_: Any, **__: Any) -> NoReturn:
        """torch would raise too, but leave it with a shape that is larger than its memory."""
        raise RuntimeError(_NO_RESIZE)

    resize_as_ = resize_

    def become_plain_if_changed(self) -> bool:
        """Whether it is no longer the view of its weight that it was made as."""
        weight = resident_weights[self]
        if has_outgrown(self):
            repoint(self, self.untyped_storage(), weight.layout)
        if _view_of(self) == _view_of(weight.lend(weight.layout)):
            return False
        self.__class__, self._backward_hooks = torch.nn.Parameter, None  # type: ignore[assignment]
        weight.home.unfollow(self)
        return True


class StandIn(_Offloaded):
    __slots__ = ("_layout", "_lender", "_weight")  # Its dictionary is for the model's attributes.
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    _weight: Weight
    _lender: Lender
    _layout: torch.Tensor  # On the meta device. Its storage stands for the weight's bytes.

    @staticmethod
    def __new__(cls: Any, weight: Weight, lender: Lender, layout: torch.Tensor, device: Any) -> Any:
        # A view shares its base's count of writes, which an inference tensor cannot hold.
        with torch.inference_mode(False) if torch.is_inference_mode_enabled() else nullcontext():
            self = torch.Tensor._make_wrapper_subclass(
                cls,
                layout.shape,
                strides=layout.stride(),
                storage_offset=layout.storage_offset(),
                dtype=layout.dtype,
                device=device,
            )
        # An extension's kernel would otherwise be launched on a null pointer.
        torch._C._set_throw_on_mutable_data_ptr(self)
        if layout.is_conj() or layout.is_neg():
            _with_signs(self, layout)
        self._weight, self._lender, self._layout = weight, lender, layout
        return self

    def __init__(self, *_: Any) -> None:
        pass

    @classmethod
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        traits = _traits(func)
        if traits.only_views and isinstance(args[0], StandIn):
            return _map(args[0]._view, func(args[0]._layout, *args[1:], **kwargs))
        if traits.reshapes_in_place:
            if func is torch.ops.aten.set_.source_Tensor and args[0] is args[1]:
                return args[0]  # As `parametrize` does, with which peft adapts fused experts.
            raise RuntimeError(f"cannot apply {func} to an offloaded weight; call remove() first")
        if func.namespace in _COLLECTIVES:  # They go on after the call, when the bytes are gone.
            raise RuntimeError(f"cannot apply {func}: {_NO_ADDRESS}")
        if func is torch.ops.aten.embedding.default and (rows := _look_up(*args[:2])) is not None:
            return rows
        return _run(func, traits, args, kwargs)

    def with_memory(self) -> torch.Tensor:
        """The same view as a plain tensor, which is on the host while the weight streams."""
        return self._signed(self._lender.share(self._weight, self._layout))

    def as_plain_member(self) -> torch.Tensor:
        """What a module holds in its place once the weight is back on the host."""
        plain = self.with_memory()
        is_parameter = isinstance(self, torch.nn.Parameter)
        return torch.nn.Parameter(plain, self.requires_grad) if is_parameter else plain

    def data_ptr(self) -> NoReturn:
        raise RuntimeError(_NO_ADDRESS)

    def untyped_storage(self) -> torch.UntypedStorage:
        if torch._guards.CompileContext.try_get() is None:  # torch.compile reads no bytes.
            raise RuntimeError(_NO_ADDRESS)
        return super().untyped_storage()

    def tolist(self) -> Any:
        return self.with_memory().tolist()

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"StandIn({self.with_memory().cpu()}, device='{self.device}')"

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.with_memory().__reduce_ex__(protocol)  # type: ignore[no-untyped-call]

    def _view(self, layout: torch.Tensor) -> torch.Tensor:
        view = StandIn(self._weight, self._lender, layout, self.device)
        if _RESOLVES_SIGNS or not (layout.is_conj() or layout.is_neg()):
            return view
        with plain_mode():
            copy = view.clone()
        forbid_writes(copy.untyped_storage())
        return copy

    def _over(self, memory: torch.Tensor) -> torch.Tensor:
        """The tensor that this one stands for, given its weight's bytes."""
        layout = self._layout
        typed = memory.view(layout.dtype)
        offset = typed.storage_offset() + layout.storage_offset()
        return self._signed(typed.as_strided(layout.shape, layout.stride(), offset))

    def _becomes_data_of(self, target: torch.Tensor) -> None:
        if not isinstance(target, StandIn):
            raise RuntimeError(f"cannot be another tensor's data: {_NO_ADDRESS}")

    def _signed(self, tensor: torch.Tensor) -> torch.Tensor:
        return _with_signs(tensor, self._layout) if tensor.is_complex() or self.is_neg() else tensor


def _with_signs(tensor: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    """torch conjugates and negates lazily, by a mark on a view."""
    torch._C._set_conj(tensor, like.is_conj())
    torch._C._set_neg(tensor, like.is_neg())
    return tensor


watch_data_assignments()


def _look_up(table: Any, numbers: torch.Tensor) -> torch.Tensor | None:
    if type(table) is not StandIn or isinstance(numbers, StandIn):
        return None
    if layout_of(table) != layout_of(table._weight.layout):
        return None
    return None if table.is_conj() or table.is_neg() else table._lender.rows(table._weight, numbers)


class _Traits(NamedTuple):
    only_views: bool
    tracks_views: bool  # Whether torch ties a result to the tensor that it is a view of.
    reshapes_in_place: bool
    written: list[tuple[int, str]]  # The position and name of each argument that it writes.
    suspect: list[tuple[int, str]]  # Likewise of those that it may write without saying so.


@functools.cache
def _traits(func: Any) -> _Traits:
    # Composite ones, such as `reshape` and `to`, return a view or a copy as they see fit.
    composite = func.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd)
    arguments = list(enumerate(func._schema.arguments))
    # The norms do not declare that they update their statistics, and an extension need not.
    is_extension = func.namespace not in ("aten", "prims")
    return _Traits(
        only_views=func.is_view and not composite,
        tracks_views=func.has_kernel_for_dispatch_key(torch._C.DispatchKey.ADInplaceOrView),
        reshapes_in_place=torch.Tag.inplace_view in func.tags,
        written=[(at, it.name) for at, it in arguments if it.alias_info and it.alias_info.is_write],
        suspect=[(at, it.name) for at, it in arguments if is_extension or "running_" in it.name],
    )


def _chosen(places: list[tuple[int, str]], args: Any, kwargs: dict[str, Any]) -> list[Any]:
    """The tensors among those arguments."""
    return _tensors([args[at] if at < len(args) else kwargs.get(name) for at, name in places])


class _Operand(NamedTuple):
    stand_in: StandIn
    memory: torch.Tensor
    real: torch.Tensor


def _operand(stand_in: StandIn, memory: torch.Tensor) -> _Operand:
    if not torch.is_inference_mode_enabled():
        return _Operand(stand_in, memory, stand_in._over(memory))
    # Composite operations arrive whole in this mode, and `linear` chooses its kernel by whether a
    # view of the weight requires a gradient. So they get a true parameter, and track its views.
    with plain_mode():
        real = stand_in._over(memory).detach().requires_grad_(stand_in.requires_grad)
    return _Operand(stand_in, memory, real)


def _run(func: Any, traits: _Traits, args: Any, kwargs: dict[str, Any]) -> Any:
    found = [it for it in _tensors([*args, *kwargs.values()]) if isinstance(it, StandIn)]
    lender = found[0]._lender
    mine = [it for it in found if it._lender is lender]  # Another model's come back here.
    written = _chosen(traits.written, args, kwargs) if traits.written else []
    suspects = _chosen(traits.suspect, args, kwargs) if traits.suspect else []
    with lender.lend([it._weight for it in mine]) as memories:
        if written:  # An `out=` of another size must not grow into the weights beside it.
            memories = list(map(bounded, memories))
        operands = {id(it): _operand(it, memory) for it, memory in zip(mine, memories, strict=True)}
        watched = [operands[id(it)] for it in suspects if id(it) in operands]
        before = [fingerprint(it.memory) for it in watched]

        def real(value: Any) -> Any:
            return operands[id(value)].real if id(value) in operands else value

        inference = torch.is_inference_mode_enabled()
        with torch.overrides.enable_reentrant_dispatch() if inference else nullcontext():
            result = func(*_map(real, args), **{key: _map(real, it) for key, it in kwargs.items()})
        for it in written:
            if id(it) in operands:
                _keep_write(operands[id(it)])
            elif not it.is_inference():
                # Seen from here, torch does not count the writes of a `_foreach` operation.
                torch.autograd.graph.increment_version(it)
        for operand, old in zip(watched, before, strict=True):
            if not is_unchanged(operand.memory, old):
                _keep_write(operand)
        return _map(functools.partial(_safe_to_keep, traits, list(operands.values())), result)


def _keep_write(operand: _Operand) -> None:
    if operand.real.shape != operand.stand_in.shape:
        raise RuntimeError(_NO_RESIZE)
    if not (weight := operand.stand_in._weight).is_resident:
        weight.write_back(operand.memory)


def _safe_to_keep(traits: _Traits, operands: Sequence[_Operand], result: Any) -> Any:
    """A result that lies in borrowed memory becomes a stand-in again, or else a copy."""
    if type(result) is not torch.Tensor:
        return result
    if result.layout is not torch.strided:
        return result.clone()
    for stand_in, memory, real in operands:
        if result is real:
            return stand_in
        if 0 <= (start := result.data_ptr() - memory.data_ptr()) < memory.numel():
            view = stand_in._view(layout_like(result, start, memory.numel()))
            return (
                view.requires_grad_() if result.requires_grad and not traits.tracks_views else view
            )
    return result


def layout_like(tensor: torch.Tensor, start: int, storage_bytes: int) -> torch.Tensor:
    flat = torch.empty(storage_bytes // tensor.itemsize, dtype=tensor.dtype, device="meta")
    layout = flat.as_strided(tensor.shape, tensor.stride(), start // tensor.itemsize)
    return _with_signs(layout, tensor)


def _view_of(tensor: torch.Tensor) -> object:
    place: object
    if isinstance(tensor, StandIn):
        place = (tensor._weight, tensor.storage_offset())
    else:
        place = tensor.data_ptr()
    return place, layout_of(tensor)


def _tensors(values: Sequence[Any]) -> list[Any]:
    found = []
    for value in values:
        if isinstance(value, torch.Tensor):
            found.append(value)
        elif type(value) in (list, tuple):
            found += _tensors(value)
    return found


def _map(function: Callable[[Any], Any], value: Any) -> Any:
    """Over an operation's arguments or results. torch's tree_map takes several times as long."""
    if type(value) in (list, tuple):
        return type(value)([_map(function, it) for it in value])
    return function(value)
