"""The indices that safetensors refuses outside torch, in its words, which callers match on."""

import operator
from typing import Any, NoReturn

from tensorlift._plan.regions import as_integer
from tensorlift.errors import SafetensorError


def checked_index(index: Any, shape: list[int]) -> tuple[int | slice, ...]:
    if isinstance(index, list):
        if index:
            raise SafetensorError("Non empty lists are not implemented")
        index = slice(0, 0)
    given = index if isinstance(index, tuple) else (index,)
    if sum(item is ... for item in given) > 1:
        raise SafetensorError("Only one ellipsis (...) is allowed in slice index")
    items: list[int | slice] = []
    for item in given:
        if item is ...:
            items += [slice(None)] * (len(shape) - len(given) + 1)
        else:
            size = shape[len(items)] if len(items) < len(shape) else 0
            items.append(_checked_item(item, len(items), size))

    if len(items) > len(shape):
        _refuse(items, shape, "more slicing indexes than dimensions in tensor")
    for dimension, (item, size) in reversed(list(enumerate(zip(items, shape, strict=False)))):
        start, stop = (item.start, item.stop) if isinstance(item, slice) else (item, item + 1)
        # Taking all of an empty dimension is no mistake, though safetensors refuses that too.
        starts_outside = (start or 0) >= size and (size or start or not isinstance(item, slice))
        if starts_outside or (stop or 0) > size:
            asked = start or 0 if (start or 0) >= size else stop - 1
            where = f"tensor dimension #{dimension} of size {size}"
            _refuse(items, shape, f"index {asked} out of bounds for {where}")
    return tuple(items)


def _checked_item(item: Any, dimension: int, size: int) -> int | slice:
    if isinstance(item, slice):
        start, stop, step = (
            None if part is None else operator.index(part)
            for part in (item.start, item.stop, item.step)
        )
        if step is not None and step <= 0:
            raise SafetensorError(f"Slice step must be a positive integer, got {step}")
        return slice(start, stop, step)
    number = as_integer(item)
    if number is None:
        raise SafetensorError(
            f"Unsupported slice index at position {dimension}: expected slice, int, or ellipsis"
        )
    if number < -size:
        raise SafetensorError(f"Invalid index {number} for dimension {dimension} of size {size}")
    return number + size if number < 0 else number


def _refuse(items: list[int | slice], shape: list[int], cause: str) -> NoReturn:
    shown = ", ".join(map(_shown, items))
    raise SafetensorError(f"Error during slicing [{shown}] with shape {shape}: {cause}")


def _shown(item: int | slice) -> str:
    if not isinstance(item, slice):
        return str(item)
    bounds = ":".join("" if bound is None else str(bound) for bound in (item.start, item.stop))
    return bounds if item.step in (None, 1) else f"{bounds}:{item.step}"
