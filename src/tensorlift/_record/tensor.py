"""`StoredTensor`: a torch tensor with a shape, a dtype and a place in a checkpoint, and no bytes.

The library takes or makes                      It gets
a view, a cast, a clone, `cat` or `stack`       another stored tensor, and nothing is read
a copy into a tensor, or to another device      a read of just those bytes
any other result of the values                  torch's own, from a temporary that holds them
a write, or the memory itself                   real storage, which all views of the tensor share

It works in `__torch_dispatch__`, which torch calls on every thread, and from C++ too.
"""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from tensorlift._frameworks import torch as adapter
from tensorlift._plan.views import View, whole_view
from tensorlift._record.lazy import Lazy, joined, views_after

_aten = torch.ops.aten
_COPY = _aten.copy_.default
_Base: Any = torch._C.TensorBase

_INTEGER = frozenset({int})
_VIEWS = frozenset(
    """_reshape_alias _unsafe_view alias expand permute select slice split split_with_sizes squeeze
    t transpose unbind unsqueeze view""".split()  # noqa: SIM905
)
# They reach the memory with no operation that torch would dispatch, or refuse a subclass.
_ON_REAL_TENSOR = """__array__ __deepcopy__ __dlpack__ __format__ __reduce_ex__ __repr__
    _typed_storage apply_ as_subclass const_data_ptr data_ptr map_ numpy share_memory_ storage
    untyped_storage""".split()  # noqa: SIM905


class StoredTensor(torch.Tensor):
    _lazy: Lazy | None  # None once it has storage.

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        recorder = _copy_into if func is _COPY else _recorder_of(func)
        result = recorder(func, *args, **kwargs or {}) if len(types) == 1 else None
        return _with_values(func, args, kwargs or {}) if result is None else result

    def tolist(self) -> Any:
        return _for_reading(self).tolist()

    @property
    def data(self) -> torch.Tensor:
        return self.detach()

    @data.setter
    def data(self, tensor: torch.Tensor) -> None:
        _Base.data.__set__(self, tensor)
        self._lazy = None

    def _becomes_data_of(self, target: torch.Tensor) -> None:
        give_storage(self)

    def requires_grad_(self, mode: bool = True) -> torch.Tensor:
        give_storage(self)
        return super().requires_grad_(mode)


def stored_tensor(lazy: Lazy) -> StoredTensor:
    memory, (shape, strides, offset), dtype = lazy.memory, lazy.view, lazy.dtype
    tensor: StoredTensor = torch.Tensor._make_wrapper_subclass(
        StoredTensor, shape, strides, offset, None, dtype, torch.strided, memory.device.torch_device
    )
    # `to_dlpack` and extensions go past every hook, and must not follow a null pointer.
    torch._C._set_throw_on_mutable_data_ptr(tensor)
    tensor._lazy = lazy
    memory.reader.made.append(weakref.ref(tensor))
    return tensor


def real_tensor(tensor: StoredTensor) -> torch.Tensor:
    """A plain tensor that shares its storage, which is read now if it has none."""
    lazy = tensor._lazy
    storage = lazy.memory.loaded(lazy.view) if lazy else _Base.untyped_storage(tensor)
    with torch.inference_mode(tensor.is_inference()):
        real = torch.empty(0, dtype=tensor.dtype, device=storage.device)
        return real.set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())


def maker_of(tensor: torch.Tensor) -> Callable[[], torch.Tensor]:
    """Makes tensors with its values, of which none sees a write to another."""
    lazy = tensor._lazy if isinstance(tensor, StoredTensor) else None
    if not lazy or lazy.memory.storage is not None:
        return tensor.clone
    memory, view, dtype = lazy.memory, lazy.view, lazy.dtype
    return lambda: stored_tensor(Lazy(memory.like(memory.values), view, dtype))


def give_storage(tensor: StoredTensor) -> None:
    if tensor._lazy:
        tensor.data = real_tensor(tensor)


def _on_real_tensor(name: str) -> Callable[..., Any]:
    def method(self: StoredTensor, *args: Any, **kwargs: Any) -> Any:
        give_storage(self)
        return getattr(real_tensor(self), name)(*args, **kwargs)

    return method


def _without_dispatch(name: str) -> Callable[..., Any]:
    """A third of the time, for the views that loaders take of every tensor."""
    plain = getattr(_Base, name)

    def method(self: StoredTensor, *args: Any, **kwargs: Any) -> Any:
        if self._lazy and not kwargs and _INTEGER.issuperset(map(type, args)):
            return _stored_views(
                self._lazy, *views_after(plain, self._lazy.view, self._lazy.dtype, *args)
            )
        return plain(self, *args, **kwargs)

    return method


def _stored_views(base: Lazy, dtype: torch.dtype, views: View | list[View]) -> Any:
    if isinstance(views, View):
        return stored_tensor(Lazy(base.memory, views, dtype))
    return tuple([stored_tensor(Lazy(base.memory, view, dtype)) for view in views])


for _name in ("chunk", "narrow", "select", "t", "transpose", "unbind", "unsqueeze"):
    setattr(StoredTensor, _name, _without_dispatch(_name))
for _name in _ON_REAL_TENSOR:
    setattr(StoredTensor, _name, _on_real_tensor(_name))


@functools.cache
def _recorder_of(func: Any) -> Callable[..., Any]:
    """A function that returns the operation's result, or None where that needs values."""
    name = func.overloadpacket.__name__ if func.namespace == "aten" else ""
    if func.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd):
        return _decompose  # Only inference mode lets these come here whole.
    if name in _VIEWS:
        return _view
    recorders: dict[Any, Callable[..., Any]] = {
        _aten.detach.default: _detach,
        _aten._to_copy.default: _new_copy,
        _aten.clone.default: _new_copy,
        _aten.cat.default: _join,
        _aten.stack.default: _join,
    }
    return recorders.get(func, lambda *_, **__: None)


def _decompose(func: Any, *args: Any, **kwargs: Any) -> Any:
    if func._schema.is_mutable:  # It may return None, and must not be run twice.
        return None
    return func._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)


def _view(func: Any, tensor: StoredTensor, *arguments: Any, **options: Any) -> Any:
    if not (lazy := tensor._lazy):
        return None
    hashable = [tuple(it) if type(it) is list else it for it in arguments]
    dtype, views = views_after(func, lazy.view, lazy.dtype, *hashable)
    if dtype.itemsize != lazy.dtype.itemsize:
        return None
    if torch.is_inference_mode_enabled() == tensor.is_inference():
        return _stored_views(lazy, dtype, views)
    with torch.inference_mode(tensor.is_inference()):  # A view is of its base's kind.
        return _stored_views(lazy, dtype, views)


def _detach(func: Any, tensor: StoredTensor) -> Any:
    """`Parameter` demands that this keeps the class."""
    if tensor._lazy:
        return _view(_aten.alias.default, tensor)
    detached = torch.Tensor._make_subclass(StoredTensor, real_tensor(tensor))
    detached._lazy = None
    return detached


def _copy_into(func: Any, target: torch.Tensor, source: Any, *_: Any, **__: Any) -> Any:
    if type(target) is StoredTensor or not (lazy := source._lazy):
        return None
    if target.shape != lazy.view.shape or target.layout != torch.strided:
        return None
    if target.is_meta:
        return target
    overlaps = not target.is_contiguous() and 0 in target.stride()
    if overlaps or target.is_conj() or target.is_neg() or target.is_quantized:
        return None
    return target if lazy.fill(target, lazy.memory.reader.copy) else None


def _new_copy(
    func: Any,
    tensor: StoredTensor,
    dtype: torch.dtype | None = None,
    device: torch.device | None = None,
    memory_format: torch.memory_format | None = None,
    layout: torch.layout | None = None,
    pin_memory: bool | None = None,
    non_blocking: bool = False,
) -> Any:
    contiguous = memory_format is torch.contiguous_format
    plain = contiguous or memory_format in (None, torch.preserve_format)
    if not (tensor._lazy and plain and layout in (None, torch.strided)) or pin_memory:
        return None
    if not (copy := tensor._lazy.copied(dtype or tensor.dtype, contiguous)):
        return None
    memory = copy.memory
    if device in (None, tensor.device) or (other := adapter.open_device(device)) is memory.device:
        return stored_tensor(copy)
    return copy.new_tensor(other, memory.reader.copy)


def _join(func: Any, tensors: list[torch.Tensor], dim: int = 0) -> Any:
    lazies = [it._lazy for it in tensors if type(it) is StoredTensor and it._lazy]
    lazy = len(lazies) == len(tensors) and joined(lazies, dim, func is _aten.stack.default)
    return stored_tensor(lazy) if lazy else None


def _with_values(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Lets torch run an operation, on plain tensors."""
    shared: list[tuple[StoredTensor, torch.Tensor]] = []

    def share(tensor: StoredTensor) -> torch.Tensor:
        shared.append((tensor, real := real_tensor(tensor)))
        return real

    # The schema marks the arguments that an operation writes to, or returns a view of.
    names = [it.name for it in func._schema.arguments]
    aliased = {it.name for it in func._schema.arguments if it.alias_info}

    def plain(name: str, value: Any) -> Any:
        return tree_map_only(StoredTensor, share if name in aliased else _for_reading, value)

    result = func(*map(plain, names, args), **{k: plain(k, v) for k, v in kwargs.items()})
    for tensor, real in shared if func._schema.is_mutable else ():
        tensor.data = real  # It may have a new shape, or new storage.
    return result


def _for_reading(tensor: StoredTensor) -> torch.Tensor:
    """Reads only the view, and keeps nothing, until the tensor would be read a second time over."""
    if lazy := tensor._lazy:
        memory = lazy.memory
        memory.items_read += lazy.view.size
        if memory.items_read <= whole_view(memory.values.shape).size:
            temporary = lazy.new_tensor(memory.device, memory.reader.read)
            if temporary is not None:
                return temporary
    return real_tensor(tensor)
