"""On a GPU, a kernel sums the bytes where they landed."""

import threading
import time
from contextlib import closing
from types import SimpleNamespace

import pytest
import torch
from fastcrc.crc32 import iscsi as crc32c
from hypothesis import example, given, settings
from hypothesis import strategies as st
from support.damage import flip_bit
from support.files import assert_same, random_tensor
from support.jobs import CONTENT, KINDS, SETTINGS, in_memory, memory_of, on_disk, reading, table_for
from support.packed import weights

import tensorlift
from tensorlift import IO, ChecksumError, Part, TransferError
from tensorlift._load.verify import Verifier
from tensorlift._pump import Access, DirectRoute, NativeJob
from tensorlift._record.recording import Recording

pytestmark = pytest.mark.native

KERNEL = "tensorlift_checksum"
ON_GPU = KINDS["native-gpu"]
ROUND, TILE = 4 << 10, 128 << 10
TENSORS = {"norm": torch.ones(999, dtype=torch.bfloat16), "w": weights(2048, 1024)}


def near(*edges):
    return st.builds(lambda a, b: max(0, a + b), st.sampled_from(edges), st.integers(-17, 17))


@pytest.fixture
def path(tmp_path):
    tensorlift.save(TENSORS, path := tmp_path / "m.safetensors", checksums=True, durable=False)
    path.read_bytes()
    return path


@settings(max_examples=60)
@given(
    rows=st.lists(
        st.tuples(near(0, ROUND), near(0, ROUND, TILE, 2 * TILE) | st.integers(0, 900_000)),
        min_size=1,
        max_size=6,
    ),
    chunk_bytes=st.sampled_from([64 << 10, 1 << 20]),
)
@example(rows=[(n % 19, n) for n in range(400)], chunk_bytes=1 << 20)  # For several launches.
def test_any_alignment_and_length_agrees_with_another_implementation(cuda, rows, chunk_bytes):
    """Each row is a gap in memory, which must not count, and a length."""
    owner, address = memory_of(ON_GPU, b"\xff" * (1 + sum(map(sum, rows))))
    expected, start, offset = [], 0, 0
    job = NativeJob(SETTINGS._replace(chunk_bytes=chunk_bytes), checksums=True)
    with in_memory(ON_GPU, CONTENT) as file, closing(job):
        table = table_for(ON_GPU, "load", file, Access.READ)
        for gap, nbytes in rows:
            table.add(offset, nbytes, address, len(owner), owner=owner, start=start + gap)
            expected.append(crc32c(CONTENT[offset : offset + nbytes]))
            start, offset = start + gap + nbytes, offset + nbytes
        job.submit(table)
        job.wait()
        assert job.checksums(0) == expected


def recorded(path, gpu):
    targets = {name: gpu.put(torch.zeros_like(it)) for name, it in TENSORS.items()}
    with Recording() as recording:
        recording.open([str(path)])
        for name, tensor in recording.tensors([str(path)]):
            targets[name].copy_(tensor)


LOADS = {
    "ring": lambda it: tensorlift.load(it.path, device="cuda", io=IO(direct=False)),
    "direct": lambda it: tensorlift.load(it.path, device="cuda", io=IO(direct=True), select=["w"]),
    "cast": lambda it: tensorlift.load(it.path, device="cuda", dtype="float32"),
    "cast in place": lambda it: tensorlift.load(it.path, device="cuda", dtype="float16"),
    "stream": lambda it: list(tensorlift.stream(it.path, device="cuda")),
    "load_into": lambda it: tensorlift.load_into(
        {name: it.gpu.put(tensor) for name, tensor in TENSORS.items()}, it.path
    ),
    "get_tensor": lambda it: tensorlift.safe_open(it.path, "pt", "cuda").get_tensor("w"),
    "remote": lambda it: tensorlift.load(it.url, device="cuda"),
    "recorded": lambda it: recorded(it.path, it.gpu),
}


@pytest.mark.parametrize("pack", [False, True])
@pytest.mark.parametrize("load", LOADS.values(), ids=LOADS)
def test_a_copy_that_flips_a_bit_is_caught(fake_gpu, web, load, pack, monkeypatch):
    monkeypatch.setattr(Verifier, "_read", None)  # No byte may be read twice.
    path = web.root / "flipped.safetensors"
    tensorlift.save(TENSORS, path, checksums=True, pack=pack, durable=False)
    case = SimpleNamespace(path=path, url=f"{web.url}/{path.name}", gpu=fake_gpu)
    load(case)
    fake_gpu.fail("a sound copy", times=1000)
    # Unpacking may be the first to notice.
    with pytest.raises((ChecksumError, tensorlift.FormatError) if pack else ChecksumError):
        load(case)


def test_a_training_state_is_checked_where_it_lands(fake_gpu, tmp_path):
    state = {name: fake_gpu.put(it) for name, it in TENSORS.items()}
    tensorlift.save_state(state, tmp_path, durable=False)
    assert_same(tensorlift.load_state(tmp_path, device="cuda"), TENSORS)
    fake_gpu.fail("a sound copy")
    with pytest.raises(ChecksumError):
        tensorlift.load_state(tmp_path, device="cuda")


@pytest.mark.parametrize("select", [None, {"norm": ..., "w": Part(0, 1, 2)}])
def test_a_checked_load_keeps_the_direct_route(path, cuda, select, monkeypatch):
    monkeypatch.setattr(Verifier, "_read", None)
    expected = TENSORS | {"w": TENSORS["w"][1024 if select else 0 :]}
    with tensorlift.open(path, io=IO(direct=True)) as checkpoint:
        assert_same(checkpoint.load(device=cuda, select=select), expected)
        assert checkpoint.report.direct_bytes
    flip_bit(path, name := "norm" if select else "w")
    with pytest.raises(ChecksumError, match=f"'{name}'"):
        tensorlift.load(path, device=cuda, select=select, io=IO(direct=True))


@pytest.mark.parametrize("refused", [False, True])
def test_pieces_that_a_window_leaves_to_the_ring_are_summed_in_place(fake_gpu, tmp_path, refused):
    """A window of 512 KiB ends just inside the second tensor."""
    sizes = [(512 << 10) - 9000, 700_001, 5000, 1 << 20]
    (path := tmp_path / "data").write_bytes(CONTENT)
    rows = [(sum(sizes[:number]), size) for number, size in enumerate(sizes)]
    fake_gpu.fail("cuMemHostRegister_v2 read-only", after=1, times=refused)
    with closing(DirectRoute(1 << 20, True, False)) as route, on_disk(ON_GPU, path) as file:
        with closing(NativeJob(SETTINGS._replace(threads=1, direct=route), True)) as job:
            job.submit(reading(ON_GPU, file, *rows))
            job.wait()
            assert job.checksums(0) == [crc32c(CONTENT[at : at + size]) for at, size in rows]
        assert route.copied_bytes()


def test_a_large_table_is_summed_while_it_is_copied(fake_gpu, tmp_path):
    tensors = {"w": random_tensor((1 << 20,), torch.uint8).repeat(140)}
    tensorlift.save(tensors, tmp_path, checksums=True, durable=False)
    assert_same(tensorlift.load(tmp_path, device="cuda", io=IO(direct=False)), tensors)
    assert fake_gpu.count(KERNEL) == 2


def test_an_unchecked_load_and_a_save_launch_nothing(path, fake_gpu):
    loaded = tensorlift.load(path, device="cuda", verify=False)
    tensorlift.save(loaded, path, checksums=True, durable=False)
    assert not fake_gpu.count(KERNEL)


def test_no_copy_waits_for_the_kernel_and_closing_does(fake_gpu):
    fake_gpu.driver.fake_hold_kernels(1)
    job = NativeJob(SETTINGS, checksums=True)
    with in_memory(ON_GPU, CONTENT) as file:
        for _ in range(8):
            job.submit(reading(ON_GPU, file, (0, 1 << 20)))
        deadline = time.monotonic() + 30
        while fake_gpu.count(KERNEL) < 8 and time.monotonic() < deadline:
            time.sleep(0.01)
        copied = fake_gpu.count("copied_bytes")
        (closer := threading.Thread(target=job.close)).start()
        closer.join(0.2)
        waited = closer.is_alive()
        fake_gpu.driver.fake_hold_kernels(0)
        closer.join()
    assert (copied, waited) == (8 << 20, True)


def test_a_small_job_hears_of_ctrl_c_while_its_kernel_waits(fake_gpu):
    def interrupt(done):
        fake_gpu.driver.fake_hold_kernels(0)
        raise KeyboardInterrupt(done)

    fake_gpu.driver.fake_hold_kernels(1)
    with in_memory(ON_GPU, CONTENT) as file, closing(NativeJob(SETTINGS, checksums=True)) as job:
        job.submit(reading(ON_GPU, file, (0, 100)))
        with pytest.raises(KeyboardInterrupt, match="0"):
            job.wait(None, interrupt)


def test_a_launch_that_fails_is_an_error(path, fake_gpu):
    fake_gpu.fail(KERNEL)
    with pytest.raises(TransferError, match=r"m\.safetensors.*cuLaunchKernel"):
        tensorlift.load(path, device="cuda")


def test_the_cpu_sums_where_the_driver_refuses_the_kernel(path, fake_driver, run_python):
    script = """
        import pytest, tensorlift
        from support.damage import flip_bit

        gpu.fail("cuModuleLoadData", times=1000)
        with tensorlift.open(sys.argv[1], io=tensorlift.IO(direct=True)) as checkpoint:
            checkpoint.load(device="cuda")
            assert (checkpoint.report.route, checkpoint.report.direct_bytes) == ("gpu", 0)
        assert (gpu.count("cuModuleLoadData"), gpu.count("cuLaunchKernel")) == (1, 0)
        flip_bit(sys.argv[1], "w")
        with pytest.raises(tensorlift.ChecksumError, match="'w'"):
            tensorlift.load(sys.argv[1], device="cuda")
    """
    run_python(script, path, cuda=True, forked=True)
