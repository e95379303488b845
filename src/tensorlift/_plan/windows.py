"""Cutting a tensor into parts that fit a scratch buffer."""

import itertools
import math
from collections.abc import Iterator, Sequence


def windows(shape: Sequence[int], most_elements: int) -> Iterator[tuple[slice, ...]]:
    """Indices that cover a tensor in row-major order, each at most so many elements."""
    return (window for window, _ in windows_with_sizes(shape, most_elements))


def windows_with_sizes(
    shape: Sequence[int], most_elements: int
) -> Iterator[tuple[tuple[slice, ...], int]]:
    if (whole := math.prod(shape)) <= most_elements:
        yield (), whole
        return
    cut = next(d for d in range(len(shape)) if math.prod(shape[d + 1 :]) <= most_elements)
    inner = math.prod(shape[cut + 1 :])
    step = most_elements // inner
    for outer in itertools.product(*map(range, shape[:cut])):
        leading = tuple(slice(at, at + 1) for at in outer)
        for start in range(0, shape[cut], step):
            yield (*leading, slice(start, start + step)), inner * min(step, shape[cut] - start)
