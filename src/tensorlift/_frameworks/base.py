"""The few operations in which frameworks differ."""

from abc import ABC, abstractmethod
from typing import Any, Literal, TypeAlias

from tensorlift._format.entries import Entry

Tensor: TypeAlias = Any


class UnsupportedError(Exception):
    """The framework has no way to hold a tensor."""


class Device(ABC):
    """One device of one framework."""

    name: str
    # "host" and "cuda" have addresses that the pump can write to. "meta" holds no data.
    kind: Literal["host", "cuda", "meta", "other"]
    ordinal = 0

    @abstractmethod
    def allocate(self, entry: Entry) -> tuple[Tensor, int, int]:
        """A new tensor that owns its storage, with that storage's address and length."""

    @abstractmethod
    def write(self, tensor: Tensor, start: int, content: memoryview) -> None:
        """Copies bytes into a tensor by the framework's own means, and waits for that."""

    def stream(self) -> int:
        """The CUDA stream on which new tensors' memory may still be in use."""
        return 0

    def shares_host_memory(self) -> bool:
        return self.kind == "host"
