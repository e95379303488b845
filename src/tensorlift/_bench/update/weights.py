"""A model of random bf16 values, which change as a step of training changes them."""

import torch

from tensorlift._bench.checkpoints import Shapes
from tensorlift._format.entries import Entry
from tensorlift._frameworks import open_device

Weights = dict[str, torch.Tensor]

SHARE_CHANGED = 0.01
# As in AdamW steps of a real model: 85% of the changes are by one unit, and 97% by at most 7.
_LARGER_SHARE, _TAIL = 0.15, 1.16
_MOST_UNITS = 1 << 14


def allocate(shapes: Shapes, device: str) -> Weights:
    place = open_device("torch", device)
    return {
        name: place.allocate(Entry("BF16", shape, (0, 2 * torch.Size(shape).numel())))[0].zero_()
        for name, shape in shapes.items()
    }


def words(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.view(-1).view(torch.int16)


def train(weights: Weights) -> int:
    """Returns how many values have changed."""
    changed = 0
    for values in map(words, weights.values()):
        # Drawing the gaps takes a hundredth of the time of drawing a number for each value.
        gaps = torch.empty(int(len(values) * SHARE_CHANGED * 1.05) + 16, device=values.device)
        places = gaps.geometric_(SHARE_CHANGED).long().clamp_(min=1).cumsum(0) - 1
        places = places[places < len(values)]
        draws = torch.rand(2, len(places), device=values.device)
        larger = (2 * (_LARGER_SHARE / draws[0]) ** (1 / _TAIL)).clamp_(max=_MOST_UNITS)
        units = torch.where(draws[0] < _LARGER_SHARE, larger, 1)
        values[places] += torch.where(draws[1] < 0.5, units, -units).to(torch.int16)
        changed += len(places)
    return changed


def copy(target: Weights, source: Weights) -> None:
    for name, tensor in target.items():
        tensor.copy_(source[name])


def are_equal(one: Weights, other: Weights) -> bool:
    return all(torch.equal(words(it), words(other[name])) for name, it in one.items())
