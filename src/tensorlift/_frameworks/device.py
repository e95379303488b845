"""`Device`: the few operations in which frameworks differ, with errors that name the file."""

import importlib
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable
from typing import Any, Literal, TypeAlias

from tensorlift._format.entries import Entry
from tensorlift._pump import IO, GpuStream
from tensorlift._pump.settings import pump_enabled
from tensorlift._text import printable, quoted
from tensorlift.errors import MismatchError, TransferError, _both

Tensor: TypeAlias = Any
Window: TypeAlias = tuple[slice, ...]


class UnsupportedError(Exception):
    """The framework has no way to hold a tensor."""


# What frameworks raise for an absent or full device, and for a shape that they cannot hold.
PLACING_ERRORS = (
    UnsupportedError,
    ImportError,
    RuntimeError,
    AssertionError,
    MemoryError,
    ValueError,
    TypeError,
)


class Device(ABC):
    """One device of one framework."""

    name: str
    # "host" and "gpu" have addresses that the pump can write to. "meta" holds no data.
    kind: Literal["host", "gpu", "meta", "other"]
    ordinal = 0
    # Whether `allocate` gives host arrays that `finish` copies into the framework's tensors.
    copies = False
    casts_in_place = False

    @abstractmethod
    def shape_of(self, entry: Entry) -> tuple[int, ...]:
        """The shape that the framework gives it. Raises where it cannot hold the tensor."""

    @abstractmethod
    def allocate(self, entry: Entry) -> tuple[Tensor, int, int]:
        """A new tensor that owns its storage, with that storage's address and length."""

    def expect(self, entries: Iterable[Entry]) -> None:  # noqa: B027
        """Prepares to allocate these tensors."""

    def free_bytes(self) -> int:
        """0 where that is not known."""
        return 0

    def may_be_busy(self) -> bool:
        """Whether the framework may run kernels here that the calling thread has not waited for."""
        return True

    def write(self, tensor: Tensor, window: Window, content: Any, code: str) -> None:
        """Copies values of a header's dtype into part of a tensor, casting them where it differs.

        `content` is an array of bytes, flat or from `strided`: NumPy's, or this device's own.
        """
        raise UnsupportedError(f"{self.name} takes the pump's copies only")

    def strided(self, content: Any, shape: tuple[int, ...], strides: tuple[int, ...]) -> Any:
        """A view of a flat array of bytes that this device allocated."""
        raise UnsupportedError(f"{self.name} takes the pump's copies only")

    def cast_in_place(self, tensor: Tensor, code: str) -> None:
        """Casts a contiguous tensor, whose bytes are values of another dtype of its width."""
        raise UnsupportedError(f"{self.name} cannot cast in place")

    def finish(self, tensor: Tensor) -> Tensor:
        """What the caller gets for an allocated tensor that has been filled."""
        return tensor

    def serving(self, entry: Entry, pumped: bool) -> "Device":
        """The device that does the work for a tensor. `pumped` if the pump could fill it here."""
        return self

    def narrowed(self) -> Collection[str]:
        """The dtypes that lose half of their bits here."""
        return ()

    @property
    def has_driver(self) -> bool:
        """Whether the native pump calls this GPU's driver."""
        return False

    def gpu_stream(self) -> GpuStream | None:
        """The caller's stream, as the pump reaches it. New tensors may still be in use there."""
        return None

    def pump_reaches(self, io: IO) -> bool:
        """Whether this is a GPU, and the pump may copy to and from it."""
        return pump_enabled(io) and self.gpu_stream() is not None

    def allocation_mode(self) -> object:
        """The state of this thread that a new tensor depends on."""
        return None

    def synchronize(self) -> None:  # noqa: B027
        """Waits for every `write` and `cast_in_place`."""

    def shares_host_memory(self) -> bool:
        return self.kind == "host"


def open_device(framework: str, device: object) -> Device:
    """Each framework has a module beside this one, with an `open_device` of its own."""
    try:
        adapter = importlib.import_module(f"{__package__}.{framework}")
    except ModuleNotFoundError as error:
        if error.name != framework:
            raise
        advice = f"framework={framework!r} needs it: pip install {framework}, or pass another."
        raise ModuleNotFoundError(f"{error}. {advice}", name=framework) from None
    opened: Device = adapter.open_device(device)
    return opened


def device_for(file: str, framework: str, device: object) -> Device:
    try:
        return open_device(framework, device)
    except (RuntimeError, AssertionError) as error:
        raise _keeping_type(error, f"{printable(file)}: cannot use device {device!r}") from error


def cannot_place(file: str, name: str, device: Device, error: Exception) -> Exception:
    """Words one of `PLACING_ERRORS`."""
    context = f"{printable(file)}: cannot put tensor {quoted(name)} on {device.name}"
    if isinstance(error, UnsupportedError):
        return MismatchError(f"{context}: {error}.")
    return _keeping_type(error, context)


def _keeping_type(error: Exception, context: str) -> Exception:
    """Programs catch the framework's own types, above all its out-of-memory error."""
    kind: type = MemoryError if isinstance(error, MemoryError) else type(error)
    return _both(TransferError, kind)(f"{context}: {error}")
