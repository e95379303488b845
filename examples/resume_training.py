"""Trains a small model, and goes on from the last checkpoint each time it is started."""

import torch

import tensorlift

device = "cuda" if torch.cuda.is_available() else "cpu"
model = torch.nn.Linear(16, 1).to(device)
optimizer = torch.optim.AdamW(model.parameters(), lr=0.05)
generator = torch.Generator().manual_seed(0)
state = {"model": model, "optimizer": optimizer, "generator": generator}

history = tensorlift.History("run/", keep=2)
done = 0 if history.latest is None else history.load(into=state)["step"]
print(f"Starting after step {done}")

for step in range(done + 1, done + 51):
    inputs = torch.randn(32, 16, generator=generator).to(device)
    loss = torch.nn.functional.mse_loss(model(inputs), inputs.sum(dim=1, keepdim=True))
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    if step % 10 == 0:
        # Training goes on while the files are written. The program waits for them at its exit.
        history.save({**state, "step": step}, step, wait=False)
        print(f"Step {step}: loss {loss.item():.4f}")
