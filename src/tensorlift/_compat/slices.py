"""The object that `get_slice` returns."""

from typing import Any

from tensorlift._compat.handle import OpenFile
from tensorlift._compat.strict_index import checked_index
from tensorlift._frameworks import Tensor, open_device
from tensorlift._plan.regions import as_integer


class PySafeSlice:
    """A tensor that has not been read. Indexing it reads the selected bytes, also after a close."""

    def __init__(self, handle: OpenFile, name: str) -> None:
        self._handle = handle
        self._name = name

    def get_shape(self) -> list[int]:
        """The shape, as the header gives it."""
        return list(self._handle.entries[self._name].shape)

    def get_dtype(self) -> str:
        """The header's code, such as "BF16"."""
        return self._handle.entries[self._name].dtype

    def __getitem__(self, index: Any) -> Tensor:
        handle, name = self._handle, self._name
        if handle.framework == "torch":
            from tensorlift._compat.torch_slices import slice_of

            return slice_of(handle, name, index)
        items = index if isinstance(index, tuple) else (index,)
        # Paddle does its own indexing in safetensors, and so takes more than the others.
        if handle.framework == "paddle" and not all(map(_is_plain, items)):
            return handle.tensor(name)[index]
        if any(isinstance(item, bool) for item in items):
            checked_index(tuple(i for i in items if not isinstance(i, bool)), self.get_shape())
            whole = handle.reader.read(name, open_device("numpy", None))
            return handle.device.finish(whole[items].copy())
        if handle.framework != "paddle":
            index = checked_index(index, self.get_shape())
        device = handle.device
        return handle.reader.read(name, device, handle.reader.region_of(name, device, index))


def _is_plain(item: Any) -> bool:
    if isinstance(item, slice):
        return item.step is None or item.step > 0
    return item is None or item is ... or as_integer(item) is not None
