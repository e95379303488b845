"""The few operations in which frameworks differ."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable
from typing import Any, Literal, TypeAlias

from tensorlift._format.entries import Entry

Tensor: TypeAlias = Any
Window: TypeAlias = tuple[slice, ...]


class UnsupportedError(Exception):
    """The framework has no way to hold a tensor."""


class Device(ABC):
    """One device of one framework."""

    name: str
    # "host" and "cuda" have addresses that the pump can write to. "meta" holds no data.
    kind: Literal["host", "cuda", "meta", "other"]
    ordinal = 0
    # Whether `allocate` gives host arrays that `finish` copies into the framework's tensors.
    copies = False
    recasts = False  # Whether it has `recast`.

    @abstractmethod
    def shape_of(self, entry: Entry) -> tuple[int, ...]:
        """The shape that the framework gives it. Raises where it cannot hold the tensor."""

    @abstractmethod
    def allocate(self, entry: Entry) -> tuple[Tensor, int, int]:
        """A new tensor that owns its storage, with that storage's address and length."""

    def expect(self, entries: Iterable[Entry]) -> None:  # noqa: B027
        """These are about to be allocated."""

    def free_bytes(self) -> int:
        """0 where that is not known."""
        return 0

    def gains_by_reserving(self) -> bool:
        return False

    def reserve(self, nbytes: int) -> None:  # noqa: B027
        """Puts a block into the allocator's cache, from which the next tensors are cut."""

    def write(self, tensor: Tensor, window: Window, content: Any, code: str) -> None:
        """Copies values of a header's dtype into part of a tensor, casting them where it differs.

        `content` is a flat array of bytes: NumPy's, or a tensor that this device allocated.
        """
        raise UnsupportedError(f"{self.name} takes the pump's copies only")

    def recast(self, tensor: Tensor, code: str) -> None:
        """Casts a packed tensor in place, whose bytes are values of another dtype of its width."""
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

    def stream(self) -> int:
        """The CUDA stream on which new tensors' memory may still be in use."""
        return 0

    def allocation_mode(self) -> object:
        """The state of this thread that a new tensor depends on."""
        return None

    def synchronize(self) -> None:  # noqa: B027
        """Waits for every `write` and `recast`."""

    def shares_host_memory(self) -> bool:
        return self.kind == "host"
