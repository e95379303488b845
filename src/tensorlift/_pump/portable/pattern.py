"""Gathering runs of bytes that lie apart in a file, such as some columns of a matrix."""

from typing import NamedTuple

from tensorlift._pump.failures import misuse
from tensorlift._pump.portable.content import FileContent
from tensorlift._pump.portable.memory import view_at
from tensorlift._pump.table import Pattern

# A gap of up to a page is read and thrown away, as the native pump does.
_GAP_BYTES = 4 << 10
_WINDOW_BYTES = 1 << 20


class _Level(NamedTuple):
    """So many items, a stride apart. An item is a run, or all of the next level inwards."""

    items: int
    stride: int
    item_bytes: int
    item_extent: int  # From its first byte to its last.
    dense: bool  # No gap here or further in is worth a read.


class Grid:
    """A checked `Pattern`. A position counts the bytes of its runs alone."""

    def __init__(self, pattern: Pattern) -> None:
        if len(pattern) < 4 or len(pattern) % 2 or not pattern[1]:
            raise misuse("a pattern is empty")
        self.first, self._run = pattern[:2]
        self._levels: list[_Level] = []  # Outermost first.
        nbytes, extent, dense = self._run, self._run, True
        for items, stride in zip(pattern[-2:1:-2], pattern[-1:2:-2], strict=True):
            if not items or stride < extent:
                raise misuse("the runs of a pattern do not ascend")
            if items > 1:
                dense = dense and stride - extent <= _GAP_BYTES
                self._levels.insert(0, _Level(items, stride, nbytes, extent, dense))
                nbytes, extent = nbytes * items, extent + (items - 1) * stride
        self._nbytes = nbytes
        self.cost_per_byte = min(extent // nbytes, 1 + _GAP_BYTES // self._run)

    def check(self, content: FileContent, offset: int, nbytes: int) -> None:
        if self.first + nbytes > self._nbytes:
            raise misuse("a copy outruns its pattern")
        if nbytes:
            begin, last = self._offset_of(self.first), self._offset_of(self.first + nbytes - 1)
            content.check_range(offset + begin, last + 1 - begin)

    def gather(
        self,
        content: FileContent,
        offset: int,
        position: int,
        target: int,
        nbytes: int,
        depth: int = 0,
    ) -> None:
        """Copies from `position` on, of the levels from `depth` inwards that start at `offset`."""
        if depth == len(self._levels):
            return content.copy(offset + position, [(target, nbytes)])
        _, stride, item_bytes, item_extent, dense = self._levels[depth]
        in_window = 1 + (_WINDOW_BYTES - item_extent) // stride if dense else 0
        while nbytes:
            index, within = divmod(position, item_bytes)
            start = offset + index * stride
            if not within and (items := min(in_window, nbytes // item_bytes)) > 1:
                done = items * item_bytes
                self._pick(content, start, items, target, depth)
            else:
                done = min(nbytes, item_bytes - within)
                self.gather(content, start, within, target, done, depth + 1)
            position, target, nbytes = position + done, target + done, nbytes - done

    def _pick(self, content: FileContent, offset: int, items: int, target: int, depth: int) -> None:
        """Reads some whole items with their gaps, and keeps the runs."""
        import numpy as np

        level, *inner = self._levels[depth:]
        window = np.empty((items - 1) * level.stride + level.item_extent, np.uint8)
        content.copy(offset, [(window.ctypes.data, len(window))])
        shape, run = (items, *(it.items for it in inner)), np.dtype(f"V{self._run}")
        runs = np.ndarray(shape, run, window, strides=[it.stride for it in (level, *inner)])
        np.ndarray(shape, run, view_at(target, items * level.item_bytes))[...] = runs

    def _offset_of(self, position: int) -> int:
        offset = 0
        for level in self._levels:
            index, position = divmod(position, level.item_bytes)
            offset += index * level.stride
        return offset + position
