import gc
import weakref

import pytest
import torch
from support.offloading import REAL
from support.quantised import fp8_matmul

from tensorlift._offload import cache, loan, manager, sources, streamer, weights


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


@pytest.fixture
def weight_bytes(monkeypatch):
    """Returns the most that weights have taken on the GPU since its last call."""
    made, live, peak = loan._Copy.allocate, weakref.WeakSet(), [0]
    sizes, allocate = weakref.WeakKeyDictionary(), weights.empty_bytes

    def now():
        held = sum(sizes.values())
        peak[0] = max(peak[0], held + sum(it.storage.nbytes() for it in live))

    def allocate_copy(copy):
        made(copy)
        live.add(copy)
        now()

    def empty_bytes(device, nbytes):
        memory = allocate(device, nbytes)
        sizes[memory.untyped_storage()] = nbytes * (device.kind == "gpu")
        now()
        return memory

    monkeypatch.setattr(loan._Copy, "allocate", allocate_copy)
    for module in (cache, manager, streamer):
        monkeypatch.setattr(module, "empty_bytes", empty_bytes)

    def most():
        now()
        found, peak[0] = peak[0], 0
        return found

    return most


@pytest.fixture
def sent(monkeypatch):
    """Lists the size of each copy from host memory."""
    sizes = []
    for kind in (sources.Pinned, sources.Unpinned):

        def copy(source, link, pairs, real=kind.copy):
            sizes.extend(target.nbytes for target, _ in pairs)
            return real(source, link, pairs)

        monkeypatch.setattr(kind, "copy", copy)
    return sizes


@pytest.fixture
def fp8_kernel(monkeypatch):
    """transformers would fetch it from the Hub."""
    from transformers.integrations import finegrained_fp8

    def linear(x, weight, scales, block_size=None, *_, **__):
        return fp8_matmul(x, weight, scales, block_size, x.dtype)

    monkeypatch.setattr(finegrained_fp8, "fp8_linear", linear)
