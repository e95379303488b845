"""Budgets on the GPU and in host memory, and models that take turns."""

import weakref
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch
from support.offloading import EVERYTHING, LAYER_BYTES, Stack, inputs, resident, same_bits

import tensorlift
from tensorlift._frameworks import torch as adapter


def in_layers(offload):
    sizes = (offload.resident_bytes, offload.streamed_bytes, offload.pinned_bytes)
    return tuple(size / LAYER_BYTES for size in sizes)


def test_budget_is_used_and_never_passed(gpu_bytes, cuda):
    model, x = Stack(), inputs()
    resident(model)(x)  # cuBLAS takes its workspace.
    before = gpu_bytes()
    with tensorlift.offload(model, cuda, gpu_bytes=0) as offload:
        for layers, resident_layers in [(1, 0), (9, 5), (6, 2), (12, 12), (11, 7)]:
            offload.resize(layers * LAYER_BYTES)
            for _ in range(2):
                model(x)
                assert gpu_bytes() - before == layers * LAYER_BYTES
            assert in_layers(offload)[:2] == (resident_layers, 12 - resident_layers)


def test_budget_holds_during_a_resize(fake_gpu, gpu_bytes):
    model = Stack()
    fake_gpu.capacity = gpu_bytes() + 12 * LAYER_BYTES
    with tensorlift.offload(model, "cuda", gpu_bytes=11 * LAYER_BYTES) as offload:
        for layers in (12, 11, 7, 12):
            offload.resize(layers * LAYER_BYTES)
        assert in_layers(offload)[:2] == (12, 0)


@pytest.mark.native
def test_usual_budget_leaves_a_quarter_of_what_is_free(fake_gpu, gpu_bytes):
    fake_gpu.capacity = gpu_bytes() + 12 * LAYER_BYTES
    with tensorlift.offload(Stack(), "cuda") as offload:
        assert in_layers(offload) == (5, 7, 7)
        offload.resize(None)
        assert in_layers(offload) == (5, 7, 7)
        assert str(offload) == (
            "1.31 MB resident on cuda:0, 1.84 MB streamed, 1.84 MB pinned in host memory"
        )


@pytest.mark.native
def test_streamed_weights_are_in_host_memory_once(cuda):
    model = Stack()
    storages = [weakref.ref(it.untyped_storage()) for it in model.parameters()]
    with tensorlift.offload(model, cuda, gpu_bytes=9 * LAYER_BYTES) as offload:
        assert in_layers(offload) == (5, 7, 7)
        assert sum(it() is not None for it in storages) == 5


@pytest.mark.gpu
@pytest.mark.native
def test_torch_sees_streamed_weights_as_pinned():
    model = Stack()
    with tensorlift.offload(model, gpu_bytes=LAYER_BYTES):
        assert all(it.is_pinned() for it in model.state_dict().values())


@pytest.mark.parametrize(("host_layers", "pinned"), [(0, 0), (3.5, 3), (100, 10)])
def test_driver_pins_no_more_than_host_bytes(fake_gpu, host_layers, pinned):
    host_bytes = int(host_layers * LAYER_BYTES)
    offload = tensorlift.offload(Stack(), "cuda", gpu_bytes=6 * LAYER_BYTES, host_bytes=host_bytes)
    before = fake_gpu.count("pinned_bytes")
    assert offload.pinned_bytes == pinned * LAYER_BYTES
    offload.remove()
    assert before - fake_gpu.count("pinned_bytes") == pinned * LAYER_BYTES


def test_weights_that_cannot_be_pinned_take_the_pump(fake_gpu):
    model = Stack()
    expected = resident(model)
    fake_gpu.fail("cuMemHostRegister_v2", after=3, times=1000, code=2)
    with tensorlift.offload(model, "cuda", gpu_bytes=4 * LAYER_BYTES) as offload:
        assert in_layers(offload) == (0, 12, 3)
        for _ in range(3):
            same_bits(model(inputs()), expected(inputs()))
    tensorlift.release()  # Its ring is not pinned either.


@pytest.mark.native
def test_models_take_turns(gpu_bytes, cuda):
    models, x = [Stack(seed=seed) for seed in range(2)], inputs()
    expected = [resident(model)(x) for model in models]
    before, offloads = gpu_bytes(), []
    for model in models:
        offloads.append(offload := tensorlift.offload(model, cuda, gpu_bytes=EVERYTHING))
        assert in_layers(offload) == (12, 0, 0)
        offload.resize(0)
    for model, offload, output in [*zip(models, offloads, expected, strict=True)] * 2:
        assert gpu_bytes() == before
        assert str(offload).startswith("parked")
        for call in (model, model.layers[3]):
            with pytest.raises(RuntimeError, match=r"parked.*resize"):
                call(x)
        offload.resize(EVERYTHING)
        assert in_layers(offload) == (12, 0, 12)
        same_bits(model(x), output)
        offload.resize(0)
    for offload in offloads:
        offload.remove()


def test_resize_that_runs_out_of_memory_changes_nothing(fake_gpu, gpu_bytes):
    model = Stack()
    expected, before = resident(model), gpu_bytes()
    parameters = list(map(id, model.parameters()))
    fake_gpu.capacity = before + 8 * LAYER_BYTES
    with pytest.raises(torch.OutOfMemoryError):
        tensorlift.offload(model, "cuda", gpu_bytes=EVERYTHING)
    assert list(map(id, model.parameters())) == parameters
    assert (gpu_bytes(), len(model._forward_pre_hooks)) == (before, 0)
    with tensorlift.offload(model, "cuda", gpu_bytes=6 * LAYER_BYTES) as offload:
        with pytest.raises(torch.OutOfMemoryError):
            offload.resize(EVERYTHING)
        assert in_layers(offload)[:2] == (2, 10)
        same_bits(model(inputs()), expected(inputs()))


def test_model_outlives_its_offload_and_takes_everything_with_it(gpu_bytes, cuda):
    model, x = Stack(), inputs()
    expected = resident(model)(x)
    before = gpu_bytes()
    tensorlift.offload(model, cuda, gpu_bytes=6 * LAYER_BYTES)
    for _ in range(3):
        same_bits(model(x), expected)
    del model
    assert gpu_bytes() == before


@pytest.mark.parametrize("flag", ["is_integrated", "is_integrated_gpu"])
@pytest.mark.parametrize(
    ("integrated", "reported", "available", "total", "free"),
    [
        (False, 2, 90, 100, 2),
        (True, 2, 90, 100, 90),  # The page cache holds the rest.
        (True, None, 90, 50, 50),  # It may take only half of the host's memory.
        (True, 96, 20, 100, 96),  # Its memory was set aside at boot.
    ],
)
def test_free_memory_of_a_gpu(monkeypatch, flag, integrated, reported, available, total, free):
    calls = Mock(device_count=lambda: 1)
    calls.get_device_properties = lambda _: SimpleNamespace(
        total_memory=total, **{flag: integrated}
    )
    calls.mem_get_info = Mock(side_effect=[(reported, total) if reported else RuntimeError])
    monkeypatch.setattr(torch, "xpu", calls)
    monkeypatch.setattr(adapter, "available_memory", lambda: available)
    gpu = adapter.TorchGpu(torch.device("xpu", 0))
    assert (gpu.shares_host_memory(), gpu.free_bytes()) == (integrated, free)


@pytest.mark.parametrize(("integrated", "pinned"), [(False, 6), (True, 3)])
def test_integrated_gpu_and_pinning_share_one_memory(fake_gpu, monkeypatch, integrated, pinned):
    fake_gpu.integrated = integrated
    monkeypatch.setattr("tensorlift._offload.manager.available_memory", lambda: 12 * LAYER_BYTES)
    with tensorlift.offload(Stack(), "cuda", gpu_bytes=6 * LAYER_BYTES) as offload:
        assert in_layers(offload) == (2, 10, pinned)
