import contextlib
from types import SimpleNamespace

import pytest
import torch

import tensorlift


@pytest.fixture(autouse=True)
def pinning(monkeypatch):
    """What torch has pinned. Calls reach the real runtime where there is one."""
    seen = SimpleNamespace(ranges={}, calls=0, allowed=None)
    real = torch.cuda.cudart() if torch.cuda.is_available() else None

    def register(address, size, flags):
        seen.calls += 1
        if seen.allowed is not None and len(seen.ranges) >= seen.allowed:
            return real.cudaHostRegister(0, size, flags) if real else 2  # It refuses that.
        seen.ranges[address] = size
        return real.cudaHostRegister(address, size, flags) if real else 0

    def unregister(address):
        del seen.ranges[address]
        return real.cudaHostUnregister(address) if real else 0

    runtime = SimpleNamespace(cudaHostRegister=register, cudaHostUnregister=unregister)
    monkeypatch.setattr("tensorlift._frameworks.torch.pinned._runtime", lambda: runtime)
    if not real:
        monkeypatch.setattr(torch.cuda, "device", lambda gpu: contextlib.nullcontext())
    yield seen
    tensorlift.release()
    assert not seen.ranges
