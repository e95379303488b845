"""A small model, and a chain of deltas of it."""

import shutil

import torch

import tensorlift
from support.deltas import stepped
from support.files import random_tensor


def weights(seed=0):
    normal = torch.randn((300, 517), generator=torch.Generator().manual_seed(seed))
    return {
        "matrix": normal.bfloat16(),
        "cube": normal[:150].reshape(10, 15, 517).clone(),
        "wide": random_tensor((40, 50), torch.int64, seed),
        "bytes": random_tensor((999,), torch.float8_e4m3fn, seed),
        "frozen": random_tensor((64, 64), torch.float16, 0),
        "moment": random_tensor((100, 20), torch.float32, seed),
        "count": torch.tensor(seed),
        "empty": torch.empty(0, 3),
    }


def trained(tensors, step):
    changed = {name: stepped(it, 0.02, step) for name, it in tensors.items()}
    fresh = weights(step + 100)
    return changed | {name: fresh[name] for name in ("frozen", "moment", "count")}


def save_delta(tensors, path, base):
    tensorlift.save(tensors, path, base=base, durable=False)


def save_trained(old, new):
    """A model's folder after one more step: as a delta in `new`, and plain in "whole" beside it."""
    before = tensorlift.load(old)
    after = {name: stepped(it, 0.02) for name, it in before.items()}
    for folder in (new, new.with_name("whole")):
        shutil.copytree(old, folder, ignore=shutil.ignore_patterns("*.safetensors*"))
    tensorlift.save(after, new.with_name("whole"))
    tensorlift.save(after, new, base=old)


class Chain:
    """`0.safetensors` is saved with the options, and each later file is a delta of the last."""

    def __init__(self, folder, deltas, **options):
        self.paths = [folder / f"{step}.safetensors" for step in range(deltas + 1)]
        self.versions = [weights()]
        tensorlift.save(self.versions[0], self.paths[0], durable=False, **options)
        for step in range(1, deltas + 1):
            self.versions.append(trained(self.versions[-1], step))
            save_delta(self.versions[-1], self.paths[step], self.paths[step - 1])
        self.last, self.values = self.paths[-1], self.versions[-1]
