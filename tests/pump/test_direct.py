"""The direct route: the GPU copies from the page cache, and the bytes are those of the ring."""

import os
import signal
import threading
import time

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support.fake_gpu import OUT_OF_MEMORY
from support.files import assert_same, random_tensor, write_file
from support.libraries import gpu_for_device_maps

import tensorlift
import tensorlift.torch
from tensorlift import IO, Part
from tensorlift._load import direct
from tensorlift._pump import take_peak_pinned_bytes

pytestmark = pytest.mark.native

DIRECT = IO(direct=True)
PIN = "cuMemHostRegister_v2 read-only"
MIB = 1 << 20
USES_HOST_PAGE_TABLES = 100


def cached(location):
    """The system may drop a file from the page cache at any time."""
    if not isinstance(location, bytes):
        location.read_bytes()
    return location


def load(path, **options):
    """Returns the tensors, and how many of their bytes came from the page cache."""
    with tensorlift.open(cached(path), io=options.pop("io", DIRECT)) as checkpoint:
        return checkpoint.load(device="cuda", **options), checkpoint.report.direct_bytes


def mappings_of(path):
    with open("/proc/self/maps") as maps:
        return maps.read().count(str(path))


@pytest.fixture(scope="module")
def large():
    block = random_tensor((1024, 1021), torch.int64)
    return {f"layer.{n}": block + n for n in range(10)}


@pytest.fixture(scope="module")
def large_file(tmp_path_factory, large):
    return write_file(tmp_path_factory.mktemp("direct") / "large.safetensors", large, shift=5)


@pytest.fixture
def alone(monkeypatch):
    """Hides the test runner's own threads, and leaves too few CPUs to fill a link."""
    runners = set(direct.sys._current_frames()) - {threading.get_ident()}
    frames = direct.sys._current_frames
    monkeypatch.setattr(
        direct.sys, "_current_frames", lambda: dict.fromkeys(frames().keys() - runners)
    )
    monkeypatch.setattr("tensorlift._pump.settings.usable_cpus", lambda: 2)


@settings(max_examples=25)
@given(
    sizes=st.lists(st.sampled_from([0, 1, 4095, 4097, 70_000, 3 * MIB + 1]), max_size=12),
    shift=st.integers(0, 5000),
    threads=st.sampled_from([1, 2, 16]),
)
def test_any_sizes_at_any_offset(tmp_path, cuda, sizes, shift, threads):
    sizes = [200_000, *sizes]
    tensors = {f"t{n:02}": random_tensor((size,), torch.uint8, n) for n, size in enumerate(sizes)}
    path = write_file(tmp_path / "w.safetensors", tensors, shift=shift)
    loaded, direct_bytes = load(path, io=IO(direct=True, threads=threads))
    assert_same(loaded, tensors)
    assert 200_000 <= direct_bytes <= sum(sizes)
    assert mappings_of(path) == 0


def test_small_neighbours_share_a_window_that_is_unpinned_on_return(tmp_path, fake_gpu):
    tensors = {f"t{n:03}": random_tensor((4096,), seed=n) for n in range(120)}
    loaded, direct_bytes = load(write_file(tmp_path / "w.safetensors", tensors))
    assert_same(loaded, tensors)
    # A few may lie alone at the end of an allocation, and then take the ring.
    assert direct_bytes == fake_gpu.count("window_copied_bytes") >= 112 * 16384
    assert (fake_gpu.count(PIN), fake_gpu.count("window_bytes")) == (1, 0)


@pytest.mark.parametrize("io", [None, DIRECT])
def test_gpu_that_shares_the_hosts_page_tables_takes_the_ring(
    large_file, large, fake_gpu, alone, io
):
    fake_gpu.driver.fake_set_attribute(USES_HOST_PAGE_TABLES, 1)
    loaded, direct_bytes = load(large_file, io=io)
    assert_same(loaded, large)
    assert (direct_bytes, fake_gpu.count(PIN), fake_gpu.count("unpinned_bytes")) == (0, 0, 0)
    assert mappings_of(large_file) == 0


def test_rows_casts_and_existing_tensors_take_it_and_columns_do_not(large_file, large, cuda):
    for dim in (0, 1):
        loaded, direct_bytes = load(large_file, select=dict.fromkeys(large, Part(dim, 1, 2)))
        assert_same(loaded, {name: it.chunk(2, dim)[1] for name, it in large.items()})
        assert (direct_bytes > 0) == (dim == 0)
    target = load(large_file, io=None)[0]
    for dtype in (torch.int64, torch.int32):
        target = {name: it.view(dtype)[:, :1021].zero_() for name, it in target.items()}
        with tensorlift.open(cached(large_file), io=DIRECT) as checkpoint:
            checkpoint.load_into(target)
        assert_same(target, {name: it.to(dtype) for name, it in large.items()})
        assert checkpoint.report.direct_bytes > 0


def test_default_for_whole_loads_and_not_for_streams(large_file, large, cuda, alone):
    loaded, direct_bytes = load(large_file, io=None)
    assert_same(loaded, large)
    assert direct_bytes > 0
    take_peak_pinned_bytes()
    assert_same(dict(tensorlift.stream(large_file, device=cuda, io=DIRECT)), large)
    assert take_peak_pinned_bytes() == 0
    assert_same(tensorlift.torch.load_file(cached(large_file), cuda), large)
    assert take_peak_pinned_bytes() > 0


def test_switches_and_small_loads_keep_the_ring(large_file, cuda, alone, monkeypatch):
    assert load(large_file, io=IO(direct=False))[1] == 0
    assert load(large_file, io=None, select=["layer.0"])[1] == 0
    assert load(large_file.read_bytes())[1] == 0
    monkeypatch.setenv("TENSORLIFT_DIRECT", "0")
    assert load(large_file)[1] == 0
    with pytest.raises(ValueError, match="direct must be"):
        IO(direct="yes")


def test_another_thread_keeps_the_ring_unless_asked(large_file, cuda, alone):
    from tqdm import TMonitor, tqdm

    over = threading.Event()
    monitor = TMonitor(tqdm, 10)
    try:
        assert load(large_file, io=None)[1] > 0
        threading.Thread(target=over.wait).start()
        assert load(large_file, io=None)[1] == 0
        assert load(large_file)[1] > 0
    finally:
        over.set()
        monitor.exit()


def test_nccl_group_keeps_the_ring(large_file, cuda, alone, monkeypatch):
    monkeypatch.setitem(torch.distributed.distributed_c10d._world.pg_map, "group", None)
    for backends, taken in (("cpu:gloo", True), ("cpu:gloo,cuda:nccl", False)):
        monkeypatch.setattr(torch.distributed, "get_backend_config", lambda _, it=backends: it)
        assert (load(large_file, io=None)[1] > 0) == taken


def test_verify_still_finds_damage(tmp_path, cuda):
    tensors = {"w": random_tensor((MIB,))}
    tensorlift.save(tensors, path := tmp_path / "w.safetensors", checksums=True, durable=False)
    assert_same(load(path, verify=True)[0], tensors)
    with path.open("r+b") as file:
        file.seek(MIB)
        file.write(b"damage")
    with pytest.raises(tensorlift.ChecksumError, match="'w'"):
        load(path, verify=True)


def test_load_larger_than_the_cap_goes_in_rounds(large_file, large, cuda, monkeypatch):
    monkeypatch.setattr(direct, "available_memory", lambda: 32 * MIB)
    take_peak_pinned_bytes()
    # With chunks this small, the ring never has enough queued to make a window needless.
    loaded, direct_bytes = load(large_file, io=IO(direct=True, threads=1, chunk_bytes=64 << 10))
    assert_same(loaded, large)
    assert 0 < take_peak_pinned_bytes() <= 8 * MIB < direct_bytes


def test_ring_and_windows_share_a_load(tmp_path, large, fake_gpu):
    tensors = {f"{name}.{copy}": it.clone() for name, it in large.items() for copy in range(4)}
    target = {name: fake_gpu.empty(it.shape, it.dtype) for name, it in tensors.items()}
    fake_gpu.slow_down(40_000)
    path = cached(write_file(tmp_path / "w", tensors))
    with tensorlift.open(path, io=IO(direct=True, threads=4)) as checkpoint:
        checkpoint.load_into(target)
    assert_same(target, tensors)
    # The split follows the machine, and so its load.
    assert 0 < checkpoint.report.direct_bytes <= checkpoint.report.bytes_read - 8 * MIB


@pytest.mark.parametrize("after", [0, 1])
def test_refusal_falls_back_to_the_ring_without_a_word(large_file, large, fake_gpu, after):
    fake_gpu.fail(PIN, after=after, times=1000, code=OUT_OF_MEMORY)
    loaded, direct_bytes = load(large_file, io=IO(direct=True, threads=1))
    assert_same(loaded, large)
    assert (direct_bytes > 0, fake_gpu.count(PIN)) == (after > 0, after + 1)
    assert fake_gpu.count("copied_bytes") == sum(it.nbytes for it in large.values())


@pytest.mark.parametrize("symbol", ["cuMemcpyHtoDAsync_v2", "cuEventRecord", "cuEventQuery"])
def test_driver_fault_leaves_nothing_pinned(large_file, fake_gpu, symbol):
    fake_gpu.fail(symbol, after=1)
    with pytest.raises(tensorlift.TransferError, match=symbol):
        load(large_file)
    assert (fake_gpu.count("window_bytes"), mappings_of(large_file)) == (0, 0)
    assert fake_gpu.count("peak_window_bytes") > 0


def test_what_cannot_be_unpinned_keeps_its_addresses(large_file, fake_gpu, run_python):
    """The driver would serve a copy from the next memory at those addresses with the old pages."""
    script = """
        import pathlib, tensorlift
        from tensorlift._pump import take_peak_pinned_bytes
        for failures in (1000, 0):
            gpu.fail("cuMemHostUnregister", times=failures)
            pathlib.Path(sys.argv[1]).read_bytes()
            with tensorlift.open(sys.argv[1], io=tensorlift.IO(direct=True)) as checkpoint:
                checkpoint.load(device="cuda")
            tensorlift.release()
            assert gpu.driver.fake_violation() is None
            assert checkpoint.report.direct_bytes > 0
        take_peak_pinned_bytes()
        assert take_peak_pinned_bytes() == gpu.count("window_bytes") > 0
    """
    run_python(script, large_file, cuda=True)


def test_ctrl_c_leaves_nothing_pinned(large_file, fake_gpu):
    def interrupt_once_pinned():
        deadline = time.monotonic() + 10
        while not fake_gpu.count("peak_window_bytes") and time.monotonic() < deadline:
            time.sleep(0.001)
        os.kill(os.getpid(), signal.SIGINT)

    fake_gpu.slow_down(300_000)
    threading.Thread(target=interrupt_once_pinned).start()
    with pytest.raises(KeyboardInterrupt):
        load(large_file)
    assert fake_gpu.count("peak_window_bytes") > 0
    assert (fake_gpu.count("window_bytes"), fake_gpu.count("pending_copies")) == (0, 0)


@pytest.mark.parametrize("size", [64, 3000, 60_000, 131_073, MIB])
def test_file_that_shrinks_gives_an_error_and_no_signal(tmp_path, cuda, size):
    """Small copies matter: a driver may make those with the CPU."""
    sizes = [size, 200_001] * min(100, 12 * MIB // size)
    tensors = {f"t{n:03}": torch.full((it,), n, dtype=torch.uint8) for n, it in enumerate(sizes)}
    content, errors = write_file(path := tmp_path / "w", tensors).read_bytes(), 0

    def cut_once_pinned():
        deadline = time.monotonic() + 5
        while not take_peak_pinned_bytes() and time.monotonic() < deadline:
            time.sleep(1e-5)
        os.truncate(path, 8)

    for _ in range(4):
        path.write_bytes(content)
        take_peak_pinned_bytes()
        (cutter := threading.Thread(target=cut_once_pinned)).start()
        try:
            assert_same(load(path)[0], tensors)
        except tensorlift.TransferError:
            errors += 1
        cutter.join()
    assert errors


def test_doctor_says_why_the_route_is_not_taken(large_file, fake_gpu, cli, monkeypatch):
    from tensorlift._cli.doctor import diagnose
    from tensorlift._frameworks import open_device

    monkeypatch.setattr(diagnose, "_examine_gpu", lambda found: open_device("torch", "cuda"))
    storage = cli("doctor", cached(large_file), "--json").json["storage"]
    assert storage["direct_bytes_per_second"] > 0
    assert storage["direct_problem"] is None
    fake_gpu.fail(PIN, code=OUT_OF_MEMORY)
    assert (
        "cannot be pinned (cuMemHostRegister_v2 gave CUDA_ERROR_OUT"
        in cli("doctor", cached(large_file)).out
    )
    fake_gpu.driver.fake_set_attribute(USES_HOST_PAGE_TABLES, 1)
    assert "shares the host's page tables" in cli("doctor", cached(large_file)).out
    monkeypatch.setenv("TENSORLIFT_DIRECT", "0")
    assert "not taken, since TENSORLIFT_DIRECT=0" in cli("doctor", cached(large_file)).out


def test_transformers_pins_for_the_whole_load_and_unpins_at_its_end(tmp_path, cuda, alone):
    import transformers

    sizes = {"hidden_size": 1024, "intermediate_size": 1024, "num_attention_heads": 2}
    model = transformers.LlamaModel(
        transformers.LlamaConfig(vocab_size=4096, num_hidden_layers=2, **sizes)
    )
    model.save_pretrained(tmp_path)
    cached(tmp_path / "model.safetensors")
    take_peak_pinned_bytes()
    with tensorlift.enable(), gpu_for_device_maps() as gpu:
        loaded = transformers.LlamaModel.from_pretrained(tmp_path, device_map=gpu)
    assert_same(loaded.state_dict(), model.state_dict())
    assert take_peak_pinned_bytes() > model.embed_tokens.weight.nbytes + MIB
    assert take_peak_pinned_bytes() == 0


@pytest.mark.gpu
@pytest.mark.parametrize("work", ["long kernel", "graph capture", "collective"])
def test_busy_gpu_is_left_alone(large_file, work, run_python):
    script = """
        import os, threading, time, torch, tensorlift, torch.distributed as dist
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:4])
        path, work = sys.argv[1:]
        def load():
            with tensorlift.open(path) as checkpoint:
                checkpoint.load(device="cuda")
            return checkpoint.report.direct_bytes
        counter, stream = torch.zeros(1, device="cuda"), torch.cuda.Stream()
        assert load() > 0
        if work == "collective":
            dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
            pending = dist.all_reduce(counter.add_(1), async_op=True)
            assert load() == 0
            pending.wait()
            dist.destroy_process_group()
        else:
            direct, graph = [], torch.cuda.CUDAGraph()
            loader = threading.Thread(target=lambda: direct.append(load()))
            with torch.cuda.stream(stream):
                graph.capture_begin() if work == "graph capture" else torch.cuda._sleep(1 << 32)
                loader.start()
                loader.join()
                assert work == "graph capture" or not stream.query()
                counter += 1
                if work == "graph capture":
                    graph.capture_end()
                    graph.replay()
            assert direct == [0]
        torch.cuda.synchronize()
        assert counter.item() == 1
    """
    run_python(script, cached(large_file), work, environment={"NCCL_SOCKET_IFNAME": "lo"})
