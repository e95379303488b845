"""The seam for ways to store a tensor's values in other bytes than their own.

An encoded tensor lies in its file as flat bytes, and a record in the metadata says what it really
is. The bytes are cut into frames, each of which decodes by itself, so a part needs only some.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import ClassVar, NamedTuple

import msgspec

from tensorlift._encodings.supply import Supply
from tensorlift._format.dtypes import DTYPES, item_bytes
from tensorlift._format.entries import Entry, Metadata
from tensorlift._os.machine import usable_cpus
from tensorlift._pump import IO, DriverStream
from tensorlift._pump.settings import pump_enabled

_MOST_THREADS = 16


class Frames(msgspec.Struct, gc=False):
    """Neighbouring frames of a tensor, and which of their values are wanted."""

    offset: int  # From the start of the tensor's stored bytes.
    nbytes: int
    sizes: Sequence[int]
    values: int
    width: int  # The bytes of one value.
    first: int  # These two count from the start of the first of these frames.
    last: int


class Decoding(NamedTuple):
    """Frames at one address, whose wanted values go to another of the same device."""

    tensor_name: str
    frames: Frames
    source: int  # On a GPU, a multiple of 16.
    target: int
    capacity: int


def codec_threads(io: IO) -> int:
    """How many threads a codec takes on the CPU."""
    return (io.threads or min(_MOST_THREADS, usable_cpus())) if pump_enabled(io) else 1


class Codec(ABC):
    """Turns values into frames and back, between addresses that the caller keeps alive."""

    @abstractmethod
    def __init__(self, io: IO) -> None:
        """Work on the CPU takes as many threads as `io` allows."""

    @staticmethod
    @abstractmethod
    def runs_on(gpu: int) -> bool:
        """Whether it decodes on this GPU, whose driver we call. If not, the CPU does."""

    @abstractmethod
    def may_shrink(self, dtype: str, shape: Sequence[int]) -> bool:
        """Whether such a tensor is worth measuring."""

    @abstractmethod
    def measure(self, source: int, nbytes: int, width: int) -> list[int]:
        """The size of each frame that these values in host memory will make."""

    @abstractmethod
    def pays(self, name: str, dtype: str, shape: Sequence[int], sizes: Sequence[int]) -> bool:
        """Whether frames of these sizes save enough to be used."""

    @abstractmethod
    def encode(
        self, source: int, nbytes: int, width: int, sizes: Sequence[int], target: int, capacity: int
    ) -> bool:
        """False where the values have changed since `measure` gave these sizes."""

    @abstractmethod
    def decode(
        self,
        file: str,
        work: Sequence[Decoding],
        gpu: DriverStream | None = None,
        *,
        wait: bool = True,
    ) -> None:
        """Runs on the stream `gpu`, or on the CPU. Without `wait`, damage is safe but unseen."""


class EncodedEntry(Entry, frozen=True, gc=False):
    """An encoded tensor as it really is. Only `data_offsets` tell of the stored bytes."""

    codec: ClassVar[type[Codec]]
    frame_values: ClassVar[int]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * item_bytes(self.dtype)

    def frames_of(self, first: int, last: int) -> Frames:
        """Those that hold the values from `first` up to `last`, in row-major order."""
        raise NotImplementedError


class DerivedEntry(Entry, frozen=True, gc=False):
    """A tensor whose values are made from its stored bytes together with another checkpoint's."""

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * DTYPES[self.dtype].bits // 8

    @staticmethod
    def runs_on(gpu: int) -> bool:
        """Whether the values can be made on this GPU, whose driver we call."""
        raise NotImplementedError


class Encoding(ABC):
    key: str  # Of its record in a file's metadata.
    codec: type[Codec]  # Where its entries are `EncodedEntry`.

    @staticmethod
    @abstractmethod
    def read_record(
        metadata: Metadata, entries: Mapping[str, Entry]
    ) -> tuple[Metadata | None, dict[str, Entry]]:
        """The metadata and the entries of the real tensors, from those that the file stores.

        Raises `InvalidRecordError`.
        """

    @abstractmethod
    def encode(self, plain: Supply) -> Supply:
        """For a save: the supply of the stored bytes."""
