"""One process trains a small language model and publishes each step, and another follows it.

Run `follow_training.py train` and `follow_training.py follow` side by side, and kill either one
whenever you like. With no argument, it runs both.
"""

import hashlib
import subprocess
import sys

import torch

import tensorlift

device = "cuda" if torch.cuda.is_available() else "cpu"


def new_model():
    return torch.nn.Sequential(
        torch.nn.Embedding(256, 64),
        torch.nn.TransformerEncoderLayer(64, 4, 128, batch_first=True),
        torch.nn.Linear(64, 256),
    ).to(device)


def fingerprint(model):
    """Of the weights in bfloat16. It only shows that the follower has the trainer's very bits."""
    weights = torch.cat([it.flatten().bfloat16() for it in model.state_dict().values()])
    return hashlib.sha256(weights.view(torch.uint8).cpu().numpy()).hexdigest()


def train(last_step):
    model = new_model()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)
    history = tensorlift.History("weights/", keep=4, full_every=5, dtype="bfloat16")
    done = 0 if history.latest is None else history.load(into={"model": model})["step"]
    for step in range(done + 1, last_step + 1):
        tokens = torch.randint(256, (4, 16), device=device)
        loss = torch.nn.functional.cross_entropy(model(tokens).flatten(0, 1), tokens.flatten())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        state = {"model": model, "step": step, "fingerprint": fingerprint(model)}
        history.save(state, step, wait=False)


def follow(last_step):
    model, history, step = new_model().bfloat16(), tensorlift.History("weights/"), 0
    while step < last_step:
        step = history.wait()  # A server goes on serving meanwhile.
        try:
            state = history.load(step, into={"model": model})
        except FileNotFoundError:  # The trainer is so far ahead that it has removed this step.
            continue
        assert fingerprint(model) == state["fingerprint"]
        print(f"Serving step {step}", flush=True)


if __name__ == "__main__":
    if sys.argv[1:]:
        {"train": train, "follow": follow}[sys.argv[1]](last_step=20)
    else:
        with subprocess.Popen([sys.executable, __file__, "train"]):
            follow(last_step=20)
