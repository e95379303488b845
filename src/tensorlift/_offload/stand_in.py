"""The parameters of an offloaded model: `Resident` on the GPU, and `StandIn` for one that streams.

A stand-in has the shape, dtype and device of its weight, but no memory. torch hands every
operation on it to `__torch_dispatch__`, which borrows the weight's bytes on the GPU for that one
operation. So it does not matter which module reads a weight, or when. A view of a stand-in is
another stand-in, so nothing can outlive the borrowed bytes.
"""

import functools
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple, Protocol

import torch

from tensorlift._frameworks.torch import bytes_of
from tensorlift._offload.weights import Weight, plain_mode


class Lender(Protocol):
    def lend(self, weights: Sequence[Weight]) -> AbstractContextManager[list[torch.Tensor]]:
        """The bytes of each weight on the GPU, for the kernels that are queued meanwhile."""


class _Offloaded(torch.Tensor):
    is_offloaded = True

    @property
    def data(self) -> torch.Tensor:
        """A write through torch's own `data` is not counted, and so would be lost."""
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


class StandIn(_Offloaded):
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
        self.__dict__.update(_weight=weight, _lender=lender, _layout=layout)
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
            raise RuntimeError(f"cannot apply {func} to an offloaded weight; call remove() first")
        return _run(func, traits, args, kwargs)

    def on_host(self) -> torch.Tensor:
        """The same view of the weight in host memory."""
        return self._over(bytes_of(self._weight.host))

    def data_ptr(self) -> int:
        raise RuntimeError(
            "a weight that streams has no address, so only torch's own operations can read it. "
            "Raise gpu_bytes until the whole model is resident."
        )

    def tolist(self) -> Any:
        return self.on_host().tolist()

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"StandIn({self.on_host()}, device='{self.device}')"

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.on_host().__reduce_ex__(protocol)  # type: ignore[no-untyped-call]

    def _view(self, layout: torch.Tensor) -> "StandIn":
        return StandIn(self._weight, self._lender, layout, self.device)

    def _over(self, memory: torch.Tensor) -> torch.Tensor:
        """The tensor that this one stands for, given its weight's bytes."""
        layout = self._layout
        typed = memory.view(layout.dtype)
        offset = typed.storage_offset() + layout.storage_offset()
        return typed.as_strided(layout.shape, layout.stride(), offset)


def parameter_for(weight: Weight, lender: Lender, device: torch.device) -> torch.Tensor:
    """What a model holds in place of the weight's own parameter. It comes frozen."""
    made: Any
    if weight.on_gpu is None:
        made = StandIn(weight, lender, _layout_like(weight.layout, 0, weight.nbytes), device)
        made._is_param = True
    else:
        made = Resident(weight.on_gpu, requires_grad=False)
    if made.is_floating_point() or made.is_complex():
        made.requires_grad_(True).register_hook(_refuse_gradient)
    return made.requires_grad_(False)  # type: ignore[no-any-return]


def _refuse_gradient(_: torch.Tensor) -> None:
    raise RuntimeError(
        "an offloaded weight cannot be trained. Freeze it with requires_grad_(False), or call "
        "remove() on its Offload first."
    )


class _Traits(NamedTuple):
    only_views: bool
    tracks_views: bool  # Whether torch ties a result to the tensor that it is a view of.
    reshapes_in_place: bool
    written: list[tuple[int, str]]  # The position and name of each argument that it writes.


@functools.cache
def _traits(func: Any) -> _Traits:
    # Composite ones, such as `reshape` and `to`, return a view or a copy as they see fit.
    composite = func.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd)
    flips_sign = func.overloadpacket in (torch.ops.aten._conj, torch.ops.aten._neg_view)
    arguments = enumerate(func._schema.arguments)
    return _Traits(
        only_views=func.is_view and not composite and not flips_sign,
        tracks_views=func.has_kernel_for_dispatch_key(torch._C.DispatchKey.ADInplaceOrView),
        reshapes_in_place=torch.Tag.inplace_view in func.tags,
        written=[(at, it.name) for at, it in arguments if it.alias_info and it.alias_info.is_write],
    )


class _Loan(NamedTuple):
    stand_in: StandIn
    memory: torch.Tensor
    real: torch.Tensor


def _loan(stand_in: StandIn, memory: torch.Tensor) -> _Loan:
    if not torch.is_inference_mode_enabled():
        return _Loan(stand_in, memory, stand_in._over(memory))
    # Composite operations arrive whole in this mode, and `linear` chooses its kernel by whether a
    # view of the weight requires a gradient. So they get a true parameter, and track its views.
    with plain_mode():
        real = stand_in._over(memory).detach().requires_grad_(stand_in.requires_grad)
    return _Loan(stand_in, memory, real)


def _run(func: Any, traits: _Traits, args: Any, kwargs: dict[str, Any]) -> Any:
    found = [it for it in _tensors([*args, *kwargs.values()]) if type(it) is StandIn]
    lender = found[0]._lender
    mine = [it for it in found if it._lender is lender]  # Another model's come back here.
    written = _tensors([args[at] if at < len(args) else kwargs.get(n) for at, n in traits.written])
    with lender.lend([it._weight for it in mine]) as memories:
        loans = {id(it): _loan(it, memory) for it, memory in zip(mine, memories, strict=True)}

        def real(value: Any) -> Any:
            return loans[id(value)].real if id(value) in loans else value

        inference = torch.is_inference_mode_enabled()
        with torch.overrides.enable_reentrant_dispatch() if inference else nullcontext():
            result = func(*_map(real, args), **{key: _map(real, it) for key, it in kwargs.items()})
        for it in written:
            if id(it) in loans:
                it._weight.write_back(loans[id(it)].memory)
            elif not it.is_inference():
                # Seen from here, torch does not count the writes of a `_foreach` operation.
                torch.autograd.graph.increment_version(it)
        return _map(functools.partial(_safe_to_keep, traits, list(loans.values())), result)


def _safe_to_keep(traits: _Traits, loans: Sequence[_Loan], result: Any) -> Any:
    """A result that lies in borrowed memory becomes a stand-in again, or else a copy."""
    if type(result) is not torch.Tensor:
        return result
    if result.layout is not torch.strided:
        return result.clone()
    for stand_in, memory, real in loans:
        if result is real:
            return stand_in
        if 0 <= (start := result.data_ptr() - memory.data_ptr()) < memory.numel():
            if result.is_conj() or result.is_neg():
                with plain_mode():
                    return result.clone()
            view = stand_in._view(_layout_like(result, start, memory.numel()))
            return (
                view.requires_grad_() if result.requires_grad and not traits.tracks_views else view
            )
    return result


def _layout_like(tensor: torch.Tensor, start: int, storage_bytes: int) -> torch.Tensor:
    flat = torch.empty(storage_bytes // tensor.itemsize, dtype=tensor.dtype, device="meta")
    return flat.as_strided(tensor.shape, tensor.stride(), start // tensor.itemsize)


def _view_of(tensor: torch.Tensor) -> object:
    place: object
    if isinstance(tensor, StandIn):
        place = (tensor._weight, tensor.storage_offset())
    else:
        place = tensor.data_ptr()
    return place, tensor.dtype, tensor.shape, tensor.stride()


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
