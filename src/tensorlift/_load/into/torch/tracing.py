"""Finding out where a conversion puts each stored tensor, by running it on the meta device.

A conversion that only stacks, joins, cuts and transposes need never run on data: each stored tensor
can be read straight into its place in the result.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from tensorlift._plan.boxes import shape_of
from tensorlift._plan.regions import Region
from tensorlift._plan.tiles import Tile, narrowed

_LOOKING = frozenset(("__get__", "__len__", "dim", "numel", "size"))


class Tracer(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        # By id. Each tensor is kept too, so that no other can get its id.
        self._known: dict[int, tuple[torch.Tensor, list[Tile]]] = {}

    def placeholder(self, stored: str, region: Region, dtype: torch.dtype) -> torch.Tensor:
        tensor = torch.empty(region.shape, dtype=dtype, device="meta")
        if shape_of(region.box) == region.shape:
            self._known[id(tensor)] = (tensor, [Tile.of(stored, region.box)])
        return tensor

    def tiles_of(self, tensor: torch.Tensor) -> list[Tile] | None:
        """Where the stored tensors lie in a result. None if it took more than rearranging."""
        return self._known[id(tensor)][1] if id(tensor) in self._known else None

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        verb = getattr(func, "__name__", "")
        if verb == "_set_grad_enabled" or (verb in _LOOKING and not torch.is_tensor(result)):
            return result
        results = result if isinstance(result, tuple) else (result,)
        try:
            tiles = getattr(self, f"_after_{verb}")(results, *args, **(kwargs or {}))
        except (AttributeError, KeyError, TypeError):
            self._known.clear()  # The call may have changed any of them in place.
        else:
            self._known |= {id(it): (it, own) for it, own in zip(results, tiles, strict=True)}
        return result

    def _after_contiguous(self, results: Any, tensor: torch.Tensor) -> list[list[Tile]]:
        return [self._known[id(tensor)][1]]

    _after_clone = _after_contiguous

    def _after_stack(
        self, results: Any, tensors: Sequence[torch.Tensor], dim: int = 0
    ) -> list[list[Tile]]:
        dim %= results[0].dim()
        each = (self._known[id(tensor)][1] for tensor in tensors)
        return [[tile.stacked(dim, index) for index, own in enumerate(each) for tile in own]]

    def _after_cat(
        self, results: Any, tensors: Sequence[torch.Tensor], dim: int = 0
    ) -> list[list[Tile]]:
        dim %= results[0].dim()
        tiles, start = [], 0
        for tensor in tensors:
            tiles += [tile.shifted(dim, start) for tile in self._known[id(tensor)][1]]
            start += tensor.shape[dim]
        return [tiles]

    def _after_chunk(
        self, results: Any, tensor: torch.Tensor, sizes: Any, dim: int = 0
    ) -> list[list[Tile]]:
        dim %= tensor.dim()
        parts, start = [], 0
        for part in results:
            kept = range(start, start := start + part.shape[dim])
            parts.append(narrowed(self._known[id(tensor)][1], dim, kept))
        return parts

    _after_split = _after_chunk

    def _after_transpose(
        self, results: Any, tensor: torch.Tensor, dim0: int, dim1: int
    ) -> list[list[Tile]]:
        order = list(range(tensor.dim()))
        order[dim0], order[dim1] = order[dim1], order[dim0]
        return [[tile.permuted(order) for tile in self._known[id(tensor)][1]]]
