"""A whole program, which imports transformers, loads a model and makes one token.

It prints a line after its imports and one at its token, and then the digests of its weights.
"""

import importlib
import json
import sys

import torch


def main(location: str, device: str) -> None:
    loader = importlib.import_module("transformers").AutoModelForCausalLM
    importlib.import_module("transformers.modeling_utils")
    print("imported", flush=True)
    if not location:
        return
    model = loader.from_pretrained(location, device_map=device.removesuffix(":0"))
    with torch.no_grad():
        token = model(torch.tensor([[1, 2, 3]], device=device)).logits[0, -1].argmax().item()
    print(token, flush=True)
    from tensorlift._bench.digest import digests_of_tensors

    print(json.dumps(digests_of_tensors(dict(model.state_dict()))))


if __name__ == "__main__":
    main(*sys.argv[1:])
