"""A caller's tensor on its way into a file."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterator
from typing import NamedTuple

from tensorlift._format.layout import Spec

WINDOW_BYTES = 16 << 20


class Block(NamedTuple):
    """Bytes in row-major, little-endian order, which stay valid while `owner` lives."""

    owner: object
    address: int
    nbytes: int
    gpu: int | None = None
    stream: int = 0  # Work queued there may still be producing the bytes.
    scratch: bool = False

    def part(self, start: int, most_bytes: int) -> "Block":
        nbytes = min(most_bytes, self.nbytes - start)
        return self._replace(address=self.address + start, nbytes=nbytes)


class Outgoing(ABC):
    framework: str
    spec: Spec
    identity: Hashable  # Equal for tied tensors: the same view of the same memory.
    gpu: int | None = None  # The CUDA device that holds it.
    packed: bool  # Whether its memory holds the file's bytes as they are.

    @abstractmethod
    def blocks(self, from_gpu: bool) -> Iterator[Block]:
        """Its logical values in order: its own memory, or scratch copies of bounded size.

        Without `from_gpu`, every block is in host memory.
        """
