"""Saves a model in shards, loads a part of it, and fills a new model in place."""

import torch

import tensorlift

device = "cuda" if torch.cuda.is_available() else "cpu"


def build():
    return torch.nn.Sequential(*(torch.nn.Linear(512, 512) for _ in range(4)))


model = build()
tensorlift.save(model, "model/", max_shard_bytes=3 << 20, checksums=True)

# Opening reads only the headers. This load then reads one half of one tensor.
with tensorlift.open("model/") as checkpoint:
    print(f"{len(checkpoint)} tensors in {len(checkpoint.files)} files")
    second_half = tensorlift.Part(dim=0, index=1, of=2)
    tensors = checkpoint.load(device=device, select={"0.weight": second_half})
    print(checkpoint.report)
assert torch.equal(tensors["0.weight"].cpu(), model[0].weight[256:])

# On the meta device a model takes no memory, and no time goes into its random values.
with torch.device("meta"):
    loaded = build()
tensorlift.load_into(loaded, "model/", device=device)
assert torch.equal(loaded[3].weight.cpu(), model[3].weight)
