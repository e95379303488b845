"""Stores bfloat16 weights in fewer bytes, and gets every bit back."""

import torch

import tensorlift

device = "cuda" if torch.cuda.is_available() else "cpu"
weight = torch.randn(1024, 1024).bfloat16()
tensorlift.save({"weight": weight}, "packed.safetensors", pack=True)

with tensorlift.open("packed.safetensors") as checkpoint:
    info = checkpoint["weight"]
    print(f"The file stores {info.nbytes:,} bytes in {info.stored_nbytes:,}")
    loaded = checkpoint.load(device=device)["weight"]

assert info.stored_nbytes < info.nbytes
assert torch.equal(loaded.cpu(), weight)
