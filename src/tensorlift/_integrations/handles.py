"""The `safe_open` that other libraries get, whose errors are also those of safetensors."""

import functools
import importlib
from collections.abc import Callable
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, ParamSpec, TypeVar

from tensorlift._compat.safe_open import safe_open
from tensorlift._compat.slices import PySafeSlice
from tensorlift._frameworks import Tensor, device_for
from tensorlift._pump import IO
from tensorlift._storage.tree import Shard
from tensorlift.errors import SafetensorError

if TYPE_CHECKING:  # It imports torch.
    from tensorlift._record.recording import Recording

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")

_DEFAULTS = IO()

# While it is set, `safe_open` is ours on every device, and its slices give stored tensors.
slices_recorded_by: "ContextVar[Recording | None]" = ContextVar("slices_recorded_by", default=None)


def catchable(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    @functools.wraps(function)
    def call(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
        try:
            return function(*args, **kwargs)
        except SafetensorError as error:
            _make_theirs(error)
            raise

    return call


def _make_theirs(error: Exception) -> Exception:
    theirs = importlib.import_module("safetensors").SafetensorError
    if not isinstance(error, theirs):
        ours: type = type(error)
        error.__class__ = _joined(ours, theirs)
    return error


@functools.cache
def _joined(ours: Any, theirs: type) -> type[Exception]:
    def reduce(self: Exception) -> tuple[Any, ...]:
        make, arguments, *state = ours.__reduce__(self)
        return (_rebuild, (ours if make is type(self) else make, arguments), *state)

    return type(
        ours.__name__, (ours, theirs), {"__reduce__": reduce, "__module__": ours.__module__}
    )


def _rebuild(make: Callable[..., Exception], arguments: Any) -> Exception:
    return _make_theirs(make(*arguments))


def pumped_gpu(device: object) -> Any:
    """Its `Device`. None for any other, and for one that the library should refuse in its words."""
    try:
        opened = device_for("", "torch", device)
    except (SafetensorError, TypeError, ValueError):
        return None
    return opened if opened.pump_reaches(_DEFAULTS) else None


class IntegratedSlice(PySafeSlice):
    _recorded: "tuple[Recording, Any] | None" = None

    @property
    def shard(self) -> Shard:
        return self._handle.reader.shard

    def recorded(self, recording: "Recording", device: Any) -> "IntegratedSlice":
        """The same slice, which gives stored tensors that claim to be on a device."""
        other = IntegratedSlice(self._handle, self._name)
        other._recorded = recording, device
        return other

    @catchable
    def __getitem__(self, index: Any) -> Tensor:
        recording, device = self._recorded or (slices_recorded_by.get(), None)
        if not (recording and recording.has(path := self._handle.reader.name)):
            return super().__getitem__(index)
        place: Any = device or self._handle.device
        tensor = recording.tensor(path, self._name, place)
        return tensor if index is ... else tensor[index]


class IntegratedOpen(safe_open):
    __init__ = catchable(safe_open.__init__)
    keys = catchable(safe_open.keys)
    offset_keys = catchable(safe_open.offset_keys)
    metadata = catchable(safe_open.metadata)
    get_tensor = catchable(safe_open.get_tensor)
    get_tensors = catchable(safe_open.get_tensors)
    get_tensor_meta = catchable(safe_open.get_tensor_meta)

    @catchable
    def get_slice(self, name: str) -> IntegratedSlice:
        return IntegratedSlice(self._handle_of(name), name)

    @catchable
    def prefetch(self, *args: Any, **kwargs: Any) -> Any:
        loader = super().prefetch(*args, **kwargs)
        for method in ("take", "_running", "_hand_out"):
            setattr(loader, method, catchable(getattr(loader, method)))
        return loader
