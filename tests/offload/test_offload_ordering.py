"""Copies run ahead of the kernels, and never under them."""

import pytest
import torch
from support.libraries import Meter
from support.offloading import LAYER_BYTES, WIDTH, Stack, inputs, resident, same_bits

import tensorlift

ROUTES = pytest.mark.parametrize("host_bytes", [None, 6 * LAYER_BYTES, 0])
ORDERS = [None, None, None, [0, 7, 1, 11, 2], None, [5, 4, 3], None]


@ROUTES
def test_late_copies_are_waited_for(fake_gpu, host_bytes):
    model, x = Stack(), inputs()
    expected = resident(model)
    fake_gpu.slow_down(2000)
    with tensorlift.offload(model, "cuda", gpu_bytes=4 * LAYER_BYTES, host_bytes=host_bytes):
        for order in ORDERS:
            same_bits(model(x, order), expected(x, order))


@ROUTES
@pytest.mark.parametrize("changes_stream", [False, True])
def test_copy_waits_for_the_kernel_that_still_uses_its_place(fake_gpu, host_bytes, changes_stream):
    """The first layer leaves a slow kernel behind, which writes over the arena."""
    model, x, allocated = Stack(), inputs(), []
    expected = resident(model)
    fake_gpu.on_allocate = lambda address, size: allocated.append((address, size))
    fake_gpu.use_new_stream()
    with tensorlift.offload(model, "cuda", gpu_bytes=LAYER_BYTES, host_bytes=host_bytes):
        for number in (0, 1, 11):
            model(x, [5])
            fake_gpu.driver.fake_fill_later(slow := fake_gpu.stream, *allocated[-1], 20)
            if changes_stream:
                fake_gpu.use_new_stream()
            model(x, [number])
            fake_gpu.wait_for(slow)
            # This finds the layer in the arena, where a copy that came too early is now spoilt.
            same_bits(model(x, [number]), expected(x, [number]))


def test_needless_copy_ends_before_its_place_is_used_again(fake_gpu):
    """The first layers are pinned and the last are not, so their copies take different streams."""
    model, x = Stack(), inputs()
    expected = resident(model)(x, [11])
    with tensorlift.offload(model, "cuda", gpu_bytes=2 * LAYER_BYTES, host_bytes=6 * LAYER_BYTES):
        model(x, [0, 1, 2, 3, 4, 0, 1])
        model(x, [3])
        fake_gpu.slow_down(50_000)
        model(x, [4])  # Layer 0 follows it into the arena's first place, slowly.
        fake_gpu.slow_down(0)
        model(x, [11])
        fake_gpu.torch_cuda.synchronize(0)
        same_bits(model(x, [11]), expected)


def test_next_pass_is_copied_ahead_and_each_weight_once_a_pass(fake_gpu):
    model, x = Stack(), inputs()
    with tensorlift.offload(model, "cuda", gpu_bytes=7 * LAYER_BYTES) as offload, Meter() as pump:
        copied = [fake_gpu.count("copied_bytes")]
        for _ in range(4):
            model(x)
            copied.append(fake_gpu.count("copied_bytes") - sum(copied))
        assert copied[0] == offload.resident_bytes
        each = offload.streamed_bytes
        assert copied[1:] == [each, each + 3 * LAYER_BYTES, each, each]
        assert (pump.bytes, fake_gpu.count("unpinned_bytes")) == (0, 0)


@pytest.mark.native
def test_weights_that_are_not_pinned_take_the_pump(cuda):
    model = Stack()
    with tensorlift.offload(model, cuda, gpu_bytes=7 * LAYER_BYTES, host_bytes=2 * LAYER_BYTES):
        with Meter() as pump:
            model(inputs())
        assert pump.bytes == 7 * LAYER_BYTES


@pytest.mark.native
def test_pinned_weights_come_back_without_the_pump(cuda):
    with tensorlift.offload(Stack(), cuda, gpu_bytes=0) as offload, Meter() as pump:
        offload.resize(None)
        assert (offload.resident_bytes, pump.bytes) == (12 * LAYER_BYTES, 0)


def test_without_the_pump_torch_copies(cuda, monkeypatch):
    monkeypatch.setenv("TENSORLIFT_PUMP", "0")
    model, x = Stack(), inputs()
    expected = resident(model)(x)
    with Meter() as pump, tensorlift.offload(model, cuda, gpu_bytes=6 * LAYER_BYTES, host_bytes=0):
        for _ in range(3):
            same_bits(model(x), expected)
    assert pump.bytes == 0


@ROUTES
@pytest.mark.parametrize("symbol", ["cuMemcpyHtoDAsync_v2", "cuEventRecord"])
def test_failed_copy_raises_and_the_next_pass_is_right(fake_gpu, host_bytes, symbol):
    model, x = Stack(), inputs()
    expected = resident(model)(x)
    with tensorlift.offload(model, "cuda", gpu_bytes=4 * LAYER_BYTES, host_bytes=host_bytes):
        model(x), model(x)
        fake_gpu.fail(symbol, after=5)
        with pytest.raises((RuntimeError, tensorlift.TransferError), match="CUDA"):
            model(x)
        assert fake_gpu.count("pending_copies") == 0
        same_bits(model(x), expected)


@pytest.mark.gpu
@ROUTES
def test_slow_kernels_on_changing_streams(host_bytes):
    """The CPU runs far ahead here, so only events keep the copies from the kernels."""
    model, x = Stack(), inputs(4096, WIDTH)
    expected = resident(model)
    for layer in model.layers:
        layer.register_forward_pre_hook(lambda *_: torch.cuda._sleep(2_000_000))
    outputs = []
    with tensorlift.offload(model, gpu_bytes=5 * LAYER_BYTES, host_bytes=host_bytes):
        for order in ORDERS:
            with torch.cuda.stream(torch.cuda.Stream()):
                outputs.append(model(x, order))
    for order, output in zip(ORDERS, outputs, strict=True):
        same_bits(output, expected(x, order))
