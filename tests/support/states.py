"""Small training runs, and an exact comparison of nested state."""

import struct

import numpy as np
import torch

from support.files import raw


def assert_same_tree(found, expected, path=()):
    """Types, order and every bit."""
    assert type(found) is type(expected), path
    if isinstance(expected, dict):
        assert_same_tree(list(found), list(expected), path)
        assert getattr(found, "_metadata", None) == getattr(expected, "_metadata", None), path
        factories = [getattr(it, "default_factory", None) for it in (found, expected)]
        assert factories[0] is factories[1], path
        for key, one, other in zip(expected, found.values(), expected.values(), strict=True):
            assert_same_tree(one, other, (*path, key))
    elif isinstance(expected, list | tuple):
        assert len(found) == len(expected), path
        for at, pair in enumerate(zip(found, expected, strict=True)):
            assert_same_tree(*pair, (*path, at))
    elif isinstance(expected, torch.Tensor) and (parts := _parts(expected)):
        assert_same_tree(_parts(found), parts, path)
    elif isinstance(expected, torch.Tensor):
        facts = [(it.dtype, it.shape, it.device) for it in (found, expected)]
        assert facts[0] == facts[1], path
        identical = raw(found) == raw(expected)
        assert identical, path
    elif isinstance(expected, np.ndarray | np.generic):
        facts = [(it.dtype, it.shape, it.tobytes()) for it in (found, expected)]
        assert facts[0] == facts[1], path
    elif isinstance(expected, float):
        assert struct.pack("d", found) == struct.pack("d", expected), path
    else:
        assert found == expected, path


def _parts(tensor):
    facts = [tensor.dtype, tensor.shape, str(tensor.layout)]
    if hasattr(tensor, "__tensor_flatten__"):
        names, settings = tensor.__tensor_flatten__()
        return [*facts, settings, *(getattr(tensor, it) for it in names)]
    if tensor.is_sparse:
        return [*facts, tensor.is_coalesced(), tensor._indices(), tensor._values()]
    return None if tensor.layout == torch.strided else [*facts, tensor.to_dense()]


class Scaled(torch.Tensor):
    """A tensor subclass that can be flattened."""

    def __new__(cls, codes, scale, bits):
        return torch.Tensor._make_wrapper_subclass(cls, codes.shape, device=codes.device)

    def __init__(self, codes, scale, bits):
        self.codes, self.scale, self.bits = codes, scale, bits

    def __repr__(self):
        return "Scaled"

    def __tensor_flatten__(self):
        return ["codes", "scale"], self.bits

    @staticmethod
    def __tensor_unflatten__(parts, bits, *_):
        return Scaled(parts["codes"], parts["scale"], bits)

    @classmethod
    def __torch_dispatch__(cls, function, types, arguments, options=None):
        assert function in (torch.ops.aten.detach.default, torch.ops.aten.view.default), function
        return Scaled(arguments[0].codes, arguments[0].scale, arguments[0].bits)


def new_run(seed, place=None, optimizer=torch.optim.AdamW, width=8, **options):
    """`place` is the fixture that puts tensors on a device."""
    torch.manual_seed(seed)
    model = torch.nn.Sequential(
        torch.nn.Linear(8, width), torch.nn.BatchNorm1d(width), torch.nn.Linear(width, 8)
    )
    if place:
        model.load_state_dict(place(model.state_dict()), assign=True)
    optimizer = optimizer(model.parameters(), lr=0.01, **options)
    scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [1, 3])
    return {"model": model, "optimizer": optimizer, "scheduler": scheduler}


def train(run, steps=2):
    model = run["model"]
    inputs = torch.arange(32.0, device=model[0].weight.device).view(4, 8).sin()

    def loss():
        model.zero_grad()
        (value := model(inputs).square().mean()).backward()
        return value

    for _ in range(steps):
        run["optimizer"].step(loss)
        run["scheduler"].step()
    return run


def state_dicts(run):
    return {name: it.state_dict() for name, it in run.items()}
