import gc

import pytest
import torch
from support.offloading import REAL


@pytest.fixture(autouse=True)
def without_gradients():
    with torch.no_grad():
        yield


@pytest.fixture(autouse=True)
def one_thread():
    """torch's idle threads spin, and would starve those of the fake driver."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture
def gpu_bytes(request, cuda):
    """Returns how many bytes tensors now take on the GPU."""

    def measure():
        if REAL:
            return torch.cuda.memory_stats()["requested_bytes.all.current"]
        return request.getfixturevalue("fake_gpu").count("live_bytes")

    if REAL:
        torch.zeros(1, device="cuda")
    gc.collect()
    return measure
