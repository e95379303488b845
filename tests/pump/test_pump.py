"""The pump's contracts with the driver, shown against the fake one."""

import gc
import os
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import safetensors.torch
import torch
from support.fake_gpu import OUT_OF_MEMORY
from support.files import (
    assert_same,
    model_like,
    open_descriptors,
    pump_threads,
    random_tensor,
    write_file,
)

import tensorlift
from tensorlift import IO

SMALL_CHUNKS = IO(chunk_bytes=64 << 10, threads=4)


def test_every_byte_goes_through_pinned_memory_once(model_file, tensors, fake_gpu):
    for device in ("cuda:0", "cuda:1"):
        assert_same(tensorlift.load(model_file, device=device), tensors)
    assert fake_gpu.count("copied_bytes") == 2 * sum(t.nbytes for t in tensors.values())
    assert fake_gpu.count("unpinned_bytes") == 0


def test_neighbouring_tensors_share_a_copy(tmp_path, fake_gpu):
    tensors = {f"t{n:04}": random_tensor((4096,), seed=n) for n in range(512)}
    path = write_file(tmp_path / "adapter.safetensors", tensors)
    assert_same(tensorlift.load(path, device="cuda"), tensors)
    assert fake_gpu.count("cuMemcpyHtoDAsync_v2") < len(tensors) / 8


def test_ring_and_threads_follow_the_job(tmp_path, model_file, fake_gpu):
    tensorlift.release()
    assert (fake_gpu.count("pinned_bytes"), pump_threads()) == (0, 0)
    tensorlift.load(model_file, device="cuda", select=["step"])
    # A worker names itself when it first runs, and the caller may do a small job before that.
    deadline = time.monotonic() + 20
    while not pump_threads() and time.monotonic() < deadline:
        time.sleep(0.01)
    assert (fake_gpu.count("pinned_bytes"), pump_threads()) == (4 << 20, 1)

    large = write_file(tmp_path / "large", {"w": torch.zeros(500 << 20, dtype=torch.uint8)})
    fake_gpu.slow_down(2000)
    tensorlift.load(large, device="cuda", io=IO(threads=64))
    assert 32 << 20 < fake_gpu.count("pinned_bytes") <= 96 << 20
    tensorlift.release()
    assert (fake_gpu.count("pinned_bytes"), fake_gpu.count("live_events")) == (0, 0)


def test_chunks_are_small_only_while_the_link_waits_for_reads(fake_gpu):
    expected = torch.arange(200 << 20, dtype=torch.int32)  # 200 chunks of 4 MiB
    data = safetensors.torch.save({"w": expected})  # A file might drop out of the page cache.
    fake_gpu.slow_down(20_000)

    def large_copies(inline_copies, threads=16):
        tensorlift.release()  # Threads of an earlier load would join in.
        before = fake_gpu.count("large_copies")
        fake_gpu.driver.fake_set_inline_copies(inline_copies)
        loaded = tensorlift.load(data, device="cuda", io=IO(threads=threads))
        assert torch.equal(loaded["w"], expected)
        return fake_gpu.count("large_copies") - before

    # The pump judges by 64 copies at a time, and its first and last chunks are small anyway.
    assert large_copies(inline_copies=0) > 185
    assert large_copies(inline_copies=1000) < 100
    assert 100 < large_copies(inline_copies=80) < 185
    assert large_copies(inline_copies=1000, threads=4) > 185


def test_short_ring_behind_a_slow_link_keeps_its_chunks(fake_gpu):
    data = safetensors.torch.save({"w": torch.ones(400 << 20, dtype=torch.uint8)})
    tensorlift.release()
    fake_gpu.fail("cuMemHostRegister_v2", times=2, code=OUT_OF_MEMORY)
    fake_gpu.slow_down(10_000)
    assert tensorlift.load(data, device="cuda", io=IO(threads=16))["w"].all()
    assert fake_gpu.count("pinned_bytes") == 3 * (4 << 20)
    assert fake_gpu.count("large_copies") > 85  # Of 100, less the small ones at both ends.
    tensorlift.release()


def test_copies_wait_for_work_queued_on_the_callers_stream(tmp_path, fake_gpu):
    tensors = {f"t{n}": random_tensor((100_000,), seed=n) for n in range(4)}
    path = write_file(tmp_path / "model.safetensors", tensors)
    fake_gpu.use_new_stream()
    fake_gpu.on_allocate = lambda address, size: fake_gpu.driver.fake_fill_later(
        fake_gpu.stream, address, size, 30
    )
    loaded = tensorlift.load(path, device="cuda")
    # This one returns only once the stream is idle, so any late write has landed.
    fake_gpu.on_allocate = lambda address, size: None
    tensorlift.load(path, device="cuda")
    assert_same(loaded, tensors)


def test_capturing_stream_is_refused(model_file, fake_gpu):
    fake_gpu.use_new_stream()
    fake_gpu.driver.fake_set_capturing(fake_gpu.stream, 1)
    with pytest.raises(tensorlift.TransferError, match=r"model\.safetensors.*capturing"):
        tensorlift.load(model_file, device="cuda")


@pytest.mark.parametrize(
    ("symbol", "after"),
    [
        *[("cuMemcpyHtoDAsync_v2", after) for after in (0, 1, 150)],
        *[("cuEventQuery", after) for after in (0, 150)],
        ("cuEventRecord", 20),
        ("cuEventCreate", 1),
        ("cuStreamQuery", 1),
        ("cuStreamIsCapturing", 0),
    ],
)
def test_driver_fault_names_its_cause_and_leaks_nothing(
    model_file, tensors, fake_gpu, symbol, after
):
    tensorlift.release()
    gc.collect()
    before = (open_descriptors(), fake_gpu.count("live_bytes"))
    fake_gpu.fail(symbol, after=after)
    expected = rf"model\.safetensors.*{symbol} gave CUDA_ERROR_ILLEGAL_ADDRESS.*earlier work"
    with pytest.raises(tensorlift.TransferError, match=expected) as held:
        tensorlift.load(model_file, device="cuda", io=SMALL_CHUNKS)
    assert fake_gpu.count("pending_copies") == 0
    assert (open_descriptors(), fake_gpu.count("live_bytes")) == before, held
    assert_same(tensorlift.load(model_file, device="cuda"), tensors)


def test_full_gpu_raises_torchs_error_and_frees_what_was_loaded(model_file, tensors, fake_gpu):
    gc.collect()
    live = fake_gpu.count("live_bytes")
    fake_gpu.capacity = live + sum(t.nbytes for t in tensors.values()) - 1
    with pytest.raises(torch.OutOfMemoryError, match=r"model\.safetensors.*'mask'.*cuda:0") as held:
        tensorlift.load(model_file, device="cuda")
    assert isinstance(held.value, tensorlift.TransferError)
    assert fake_gpu.count("live_bytes") == live
    fake_gpu.capacity += 1
    assert_same(tensorlift.load(model_file, device="cuda"), tensors)


@pytest.mark.parametrize(("refusals", "slots"), [(0, 8), (2, 2), (1000, 0)])
def test_load_survives_a_limit_on_pinned_memory(model_file, tensors, fake_gpu, refusals, slots):
    tensorlift.release()
    fake_gpu.fail("cuMemHostRegister_v2", times=refusals, code=OUT_OF_MEMORY)
    assert_same(tensorlift.load(model_file, device="cuda", io=SMALL_CHUNKS), tensors)
    assert fake_gpu.count("pinned_bytes") == slots * SMALL_CHUNKS.chunk_bytes
    assert fake_gpu.count("unpinned_bytes") == (0 if slots else fake_gpu.count("copied_bytes"))
    tensorlift.release()


def test_unusable_driver_warns_once_and_uses_the_framework(model_file, fake_driver, run_python):
    script = """
        import warnings, safetensors.torch, tensorlift
        from support.files import assert_same
        warnings.simplefilter("always")
        gpu.fail("cuInit", times=100, code=34)
        expected = safetensors.torch.load_file(sys.argv[1])
        for _ in range(2):
            with tensorlift.open(sys.argv[1]) as checkpoint:
                assert_same(checkpoint.load(device="cuda"), expected)
                print(checkpoint.report.route)
    """
    result = run_python(script, model_file, cuda=True)
    assert result.stdout.split() == ["framework"] * 2
    assert result.stderr.count("CUDA_ERROR_STUB_LIBRARY") == 1


@pytest.mark.parametrize("held_up_by", ["slow copies", "a long kernel"])
def test_ctrl_c_stops_the_copies_and_the_next_load_works(model_file, tensors, fake_gpu, held_up_by):
    if held_up_by == "slow copies":
        fake_gpu.slow_down(100_000)
    else:
        fake_gpu.use_new_stream()
        fake_gpu.driver.fake_fill_later(fake_gpu.stream, None, 0, 600_000)
    threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)).start()
    with pytest.raises(KeyboardInterrupt):
        tensorlift.load(model_file, device="cuda", io=SMALL_CHUNKS)
    assert fake_gpu.count("pending_copies") == 0
    assert fake_gpu.count("copied_bytes") < tensors["head"].nbytes
    fake_gpu.reset()
    assert_same(tensorlift.load(model_file, device="cuda"), tensors)


def test_many_threads_load_at_once(tmp_path, device):
    models = [model_like(megabytes=2, seed=seed) for seed in range(8)]
    paths = [write_file(tmp_path / str(n), model, shift=n) for n, model in enumerate(models)]

    def load_repeatedly(n):
        for turn in range(6):
            io = IO(chunk_bytes=(64 << 10) * (1 + n)) if turn % 2 else None
            assert_same(tensorlift.load(paths[n], device=device, io=io), models[n])
            if n == 0:
                tensorlift.release()

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(load_repeatedly, range(8)))


def test_closing_during_a_load_lets_it_finish(model_file, tensors, fake_gpu):
    checkpoint = tensorlift.open(model_file)
    fake_gpu.on_allocate = lambda address, size: checkpoint.close()
    assert_same(checkpoint.load(device="cuda"), tensors)


def test_ring_keeps_its_budget_beside_a_job_with_other_chunks(tmp_path, fake_gpu):
    tensors = {name: torch.zeros(32 << 20, dtype=torch.uint8) for name in "ab"}
    path = write_file(tmp_path / "model.safetensors", tensors)
    tensorlift.release()
    with tensorlift.safe_open(path, "pt", device="cuda") as file:
        file.get_tensor("a")
        tensorlift.load(path, device="cuda", io=IO(chunk_bytes=64 << 10, threads=64, direct=False))
    assert fake_gpu.count("pinned_bytes") <= 16 << 20


def test_threads_share_one_handle_that_reads_ahead(tmp_path, cuda):
    tensors = {f"t{n}": random_tensor((1 << 20,), torch.uint8, n) for n in range(10)}
    path = write_file(tmp_path / "model.safetensors", tensors)
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with tensorlift.safe_open(path, "pt", device=cuda) as file, ThreadPoolExecutor(4) as pool:
            names = list(tensors) * 50
            for name, tensor in zip(names, pool.map(file.get_tensor, names), strict=True):
                assert torch.equal(tensor.cpu(), tensors[name])
    finally:
        sys.setswitchinterval(interval)


@pytest.mark.parametrize("select", [None, ["w"], {"w": tensorlift.Part(0, 0, 1)}])
@pytest.mark.parametrize("fault", [False, True])
def test_ring_is_pinned_while_the_load_is_planned(tmp_path, fake_gpu, fault, select):
    tensors = {"w": random_tensor((70 << 20,), torch.uint8)}
    target = {"w": fake_gpu.empty((70 << 20,), torch.uint8)}
    tensorlift.release()
    fake_gpu.fail("cuMemHostRegister_v2", times=fault, code=OUT_OF_MEMORY)

    def rename(name):
        while not fake_gpu.count("pinned_bytes"):
            time.sleep(0.001)
        return name

    tensorlift.load_into(target, write_file(tmp_path / "w", tensors), rename=rename, select=select)
    assert_same(target, tensors)
    assert fake_gpu.count("unpinned_bytes") == 0
    tensorlift.release()
