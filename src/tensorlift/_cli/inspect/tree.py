"""Tensors as a tree of their dotted names, in which repeated layers stand once."""

import math
import re
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from tensorlift._load.checkpoint import TensorInfo
from tensorlift._plan.shards import natural_order

_MOST_LEVELS = 32  # The rest of a name stays in one piece.
_LEAST_NUMBERED_NAMES = 4  # `fc1` and `fc2` read better than `fc[1-2]`.
_NUMBER = re.compile("([0-9]+)")


class Line(NamedTuple):
    branch: str
    label: str
    tensor: TensorInfo | None
    parameters: int  # Of all that the line stands for.
    nbytes: int


@dataclass(slots=True)
class _Branch:
    tensor: TensorInfo | None = None
    children: dict[str, "_Branch"] = field(default_factory=dict)
    folded: list[tuple[str, int, "_Branch"]] = field(default_factory=list)  # With their repeats.
    form: int = 0  # Equal for equal subtrees.
    parameters: int = 0
    nbytes: int = 0


def tree_lines(tensors: Iterable[TensorInfo]) -> Iterator[Line]:
    root = _Branch()
    for tensor in tensors:
        node = root
        for part in tensor.name.split(".", _MOST_LEVELS):
            node = node.children.get(part) or node.children.setdefault(part, _Branch())
        node.tensor = tensor
    _fold(root, {})
    return _lines(root, None, 1)


def _fold(node: _Branch, forms: dict[Hashable, int]) -> None:
    if tensor := node.tensor:
        node.parameters, node.nbytes = math.prod(tensor.shape), tensor.nbytes
    alike: dict[Hashable, list[tuple[list[str], _Branch]]] = {}
    for name in sorted(node.children, key=natural_order):
        _fold(child := node.children[name], forms)
        node.parameters += child.parameters
        node.nbytes += child.nbytes
        parts = _NUMBER.split(name)
        foldable = len(parts) > 1 and len(parts[-2]) < 10 and parts[-2] == str(int(parts[-2]))
        key = (*parts[:-2], parts[-1], child.form) if foldable else name
        alike.setdefault(key, []).append((parts, child))
    for group in alike.values():
        parts, child = group[0]
        if len(group) < (2 if parts[::2] == ["", ""] else _LEAST_NUMBERED_NAMES):
            node.folded += [("".join(parts), 1, child) for parts, child in group]
        else:
            numbers = _as_ranges([int(parts[-2]) for parts, _ in group])
            node.folded.append((f"{''.join(parts[:-2])}[{numbers}]{parts[-1]}", len(group), child))
    inside = [(label, repeats, child.form) for label, repeats, child in node.folded]
    node.form = forms.setdefault((tensor and (tensor.dtype, tensor.shape), *inside), len(forms))
    node.children.clear()


def _as_ranges(numbers: list[int]) -> str:
    runs = [[numbers[0]] * 2]
    for number in numbers[1:]:
        if number == runs[-1][1] + 1:
            runs[-1][1] = number
        else:
            runs.append([number] * 2)
    return ",".join(str(first) if first == last else f"{first}-{last}" for first, last in runs)


def _lines(node: _Branch, indent: str | None, copies: int) -> Iterator[Line]:
    for place, (label, repeats, child) in enumerate(node.folded, 1):
        while not child.tensor and len(child.folded) == 1:
            ((inner, more, child),) = child.folded
            label, repeats = f"{label}.{inner}", repeats * more
        fork, below = ("└─ ", "   ") if place == len(node.folded) else ("├─ ", "│  ")
        branch, deeper = ("", "") if indent is None else (indent + fork, indent + below)
        total = copies * repeats
        yield Line(branch, label, child.tensor, child.parameters * total, child.nbytes * total)
        yield from _lines(child, deeper, total)
