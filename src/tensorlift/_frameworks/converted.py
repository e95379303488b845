"""Frameworks whose tensors are copied from and to NumPy arrays."""

from collections.abc import Callable, Collection, Iterator
from typing import Any

from tensorlift._format.entries import Entry
from tensorlift._frameworks.borrowed import Outgoing
from tensorlift._frameworks.device import Tensor, UnsupportedError
from tensorlift._frameworks.numpy import NumpyDevice, OutgoingArray, numpy_dtype, spec_of
from tensorlift._pump.blocks import Block


class ConvertingDevice(NumpyDevice):
    copies = True

    def __init__(
        self, name: str, dtypes: Collection[str], convert: Callable[[Any], Tensor]
    ) -> None:
        """`dtypes` are NumPy's names of those that the framework has."""
        self.name, self._dtypes, self._convert = name, dtypes, convert

    def allocate(self, entry: Entry) -> tuple[Tensor, int, int]:
        if numpy_dtype(entry.dtype).name not in self._dtypes:
            raise UnsupportedError(f"the framework has no dtype for {entry.dtype}")
        return super().allocate(entry)

    def finish(self, tensor: Tensor) -> Tensor:
        return self._convert(tensor)


class OutgoingConverted(Outgoing):
    """Converted only when its turn comes, so that a save holds few copies at once."""

    framework = "numpy"
    contiguous = False

    def __init__(self, dtype: str, shape: Collection[int], to_numpy: Callable[[], Any]) -> None:
        self.spec = spec_of(dtype, tuple(shape))
        self.identity = id(self)
        self._to_numpy = to_numpy

    def blocks(self, from_gpu: bool) -> Iterator[Block]:
        for block in OutgoingArray(self._to_numpy()).blocks(from_gpu=False):
            yield block._replace(scratch=True)
