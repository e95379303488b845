"""What the tests of offloading share, on a real GPU and on the fake one."""

import copy
import re

import pytest
import torch

import tensorlift
from support.files import assert_same
from tensorlift._offload.weights import components_of

REAL = torch.cuda.is_available()
# Where a model's inputs go. To torch, the fake GPU's tensors are on the CPU.
INPUTS = "cuda" if REAL else "cpu"
WIDTH = 256
LAYER_BYTES = WIDTH * WIDTH * 4
EVERYTHING = 1 << 40


class Stack(torch.nn.Module):
    """Layers of one size, which run in any order."""

    def __init__(self, count=12, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        layers = (torch.nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(count))
        self.layers = torch.nn.ModuleList(layers)

    def forward(self, x, order=None):
        for number in range(len(self.layers)) if order is None else order:
            x = x + self.layers[number](x).tanh()
        return x


class Shifted(Stack):
    """With a buffer."""

    def __init__(self, seed=0):
        super().__init__(5, seed)
        self.register_buffer("shift", torch.rand(WIDTH, WIDTH) / 10)

    def forward(self, x, order=None):
        return super().forward(x + self.shift.sum(0), order)


class Watch:
    """Takes the place of `offload`, to see that every model runs on weights that were copied."""

    def __init__(self, offload):
        self._offload, self._models = offload, []

    def __call__(self, model, *arguments, **options):
        offload, passes = self._offload(model, *arguments, **options), []
        for module in components_of(model).values():
            module.register_forward_hook(
                lambda *_: passes.append((offload.resident_bytes, offload.streamed_bytes))
            )
        self._models.append((options.get("gpu_bytes"), passes))
        return offload

    def check(self):
        """A model streams in each pass if it was given a budget, and is resident otherwise."""
        assert any(budget for budget, _ in self._models)
        for budget, passes in self._models:
            assert passes
            assert all(streamed if budget else stays for stays, streamed in passes), passes


def inputs(*shape, seed=1):
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(shape or (3, WIDTH), generator=generator).to(INPUTS)


def resident(model):
    """A copy that is wholly on the GPU."""
    return copy.deepcopy(model).to(INPUTS)


def least(model):
    with pytest.raises(ValueError, match="The least that works is") as refusal:
        tensorlift.offload(model, "cuda", gpu_bytes=1)
    return int(re.search(r"works is ([\d,]+),", str(refusal.value))[1].replace(",", ""))


def total_bytes(model):
    return sum(it.nbytes for it in (*model.parameters(), *model.buffers()))


def same_bits(found, expected):
    assert found.device == expected.device
    assert_same({"output": found.detach()}, {"output": expected.detach()})
