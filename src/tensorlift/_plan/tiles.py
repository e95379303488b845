"""Tiles: where parts of stored tensors lie in a tensor that is stacked, cut or turned from them."""

from collections.abc import Iterable
from typing import NamedTuple

from tensorlift._plan.boxes import Box, shape_of, whole


class Tile(NamedTuple):
    stored: str  # The name in the file.
    source: Box  # In the stored tensor.
    place: Box  # In the result.
    # For each dimension of the result, that of the source. None where stacking added it.
    axes: tuple[int | None, ...]

    @classmethod
    def of(cls, stored: str, source: Box) -> "Tile":
        return cls(stored, source, whole(shape_of(source)), tuple(range(len(source))))

    def stacked(self, dim: int, index: int) -> "Tile":
        return self._replace(
            place=(*self.place[:dim], range(index, index + 1), *self.place[dim:]),
            axes=(*self.axes[:dim], None, *self.axes[dim:]),
        )

    def shifted(self, dim: int, by: int) -> "Tile":
        moved = range(self.place[dim].start + by, self.place[dim].stop + by)
        return self._replace(place=_with(self.place, dim, moved))

    def permuted(self, order: list[int]) -> "Tile":
        return self._replace(
            place=tuple(self.place[dim] for dim in order),
            axes=tuple(self.axes[dim] for dim in order),
        )


def narrowed(tiles: Iterable[Tile], dim: int, kept: range) -> list[Tile]:
    """The tiles of the tensor that has only these indices of one dimension."""
    result = []
    for tile in tiles:
        own, axis, source = tile.place[dim], tile.axes[dim], tile.source
        if common := range(max(own.start, kept.start), min(own.stop, kept.stop)):
            if axis is not None:
                taken = source[axis][common.start - own.start : common.stop - own.start]
                source = _with(source, axis, taken)
            cut = tile._replace(source=source, place=_with(tile.place, dim, common))
            result.append(cut.shifted(dim, -kept.start))
    return result


def _with(box: Box, dim: int, indices: range) -> Box:
    return (*box[:dim], indices, *box[dim + 1 :])
