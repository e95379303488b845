"""The public API on a GPU that only torch's own calls reach, such as AMD's and Intel's."""

import threading

import pytest
import torch
from support.files import assert_same, random_tensor, write_file
from support.offloading import LAYER_BYTES, Stack, inputs, resident, same_bits
from support.packed import packable_model

import tensorlift
from tensorlift import IO, Part
from tensorlift._frameworks import torch as adapter
from tensorlift._frameworks.torch import ring
from tensorlift._move.intercept import ring_copies as intercepting

pytestmark = pytest.mark.usefixtures("ring_copies")

REAL_GPU = torch.cuda.is_available()
LONG_KERNEL_CYCLES = 400_000_000


def size_of(tensors):
    return sum(it.nbytes for it in tensors.values())


def on_gpu(tensors):
    gpu = adapter.open_device("cuda")
    return {name: gpu.empty_like(it).copy_(it) for name, it in tensors.items()}


@pytest.mark.parametrize("io", [IO(), IO(chunk_bytes=64 << 10), IO(threads=1, cache="bypass")])
def test_every_byte_of_a_load_takes_the_ring(model_file, tensors, ring_copies, io):
    with tensorlift.open(model_file, io=io) as checkpoint:
        loaded = checkpoint.load(device="cuda")
    assert_same(loaded, tensors)
    assert (checkpoint.report.route, sum(ring_copies)) == ("framework", size_of(tensors))
    assert max(ring_copies) == ring.SLOT_BYTES


def test_without_the_pump_the_caller_does_it_all(model_file, tensors, ring_copies):
    before = threading.active_count()
    assert_same(tensorlift.load(model_file, device="cuda", io=IO(pump=False)), tensors)
    assert not ring_copies
    assert threading.active_count() <= before


def test_parts_casts_streams_and_loops(tmp_path, ring_copies):
    model = {f"w{n}": torch.randn(600, 1000).bfloat16() for n in range(8)}
    tensorlift.save(model, path := tmp_path / "model.safetensors", checksums=True)

    def check(found, change=lambda it: it):
        assert_same(found, {name: change(it) for name, it in model.items()})
        assert sum(ring_copies) == sum(2 * it.numel() for it in found.values())
        ring_copies.clear()

    check(tensorlift.load(path, device="cuda", verify=True))
    check(dict(tensorlift.stream(path, device="cuda")))
    for dtype in (torch.float16, torch.float32):
        check(tensorlift.load(path, device="cuda", dtype=dtype), lambda it, to=dtype: it.to(to))
    columns = dict.fromkeys(model, Part(1, 1, 4))
    check(tensorlift.load(path, device="cuda", select=columns), lambda it: it.chunk(4, 1)[1])
    with tensorlift.safe_open(path, "pt", device="cuda") as file:
        check({name: file.get_tensor(name) for name in model})


@pytest.mark.parametrize("inference", [False, True])
def test_load_into_views_and_parameters(tmp_path, ring_copies, inference):
    model = {name: torch.randn(700, 600) for name in ("inside", "transposed", "parameter")}
    path = write_file(tmp_path / "model.safetensors", model)
    with torch.inference_mode(inference):
        made = on_gpu(
            {"large": torch.ones(900, 600), "t": torch.ones(600, 700), "p": model["inside"]}
        )
    targets = {"inside": made["large"][100:800], "transposed": made["t"].t()}
    targets["parameter"] = torch.nn.Parameter(made["p"], requires_grad=not inference)
    tensorlift.load_into(targets, path)
    assert_same({name: it.detach() for name, it in targets.items()}, model)
    assert made["large"][:100].eq(1).all() & made["large"][800:].eq(1).all()
    assert sum(ring_copies) == size_of(model)


def test_one_load_to_the_host_and_the_gpu(tmp_path, ring_copies):
    model = {name: random_tensor((3 << 20,)) for name in "ab"}
    path = write_file(tmp_path / "model.safetensors", model)
    assert_same(tensorlift.load(path, device={"a": "cpu", "b": "cuda"}), model)
    assert sum(ring_copies) == model["b"].nbytes


def test_a_bucket_in_both_directions(s3, tensors, ring_copies):
    tensorlift.save(on_gpu(tensors), f"{s3.url}/model")
    assert_same(tensorlift.load(f"{s3.url}/model", device="cuda"), tensors)
    assert sum(ring_copies) == 2 * size_of(tensors)


@pytest.mark.parametrize("options", [{}, {"wait": False}, {"pack": True}], ids=str)
def test_saves_equal_those_from_the_host(tmp_path, ring_copies, options):
    model = packable_model() | {"strided": torch.randn(900, 700)}
    placed = on_gpu(model) | {"host": model["norm"] + 1}
    model |= {"host": placed["host"], "strided": model["strided"].t()}
    placed["strided"] = placed["strided"].t()
    for name, source in {"host": model, "gpu": placed}.items():
        done = tensorlift.save(source, tmp_path / f"{name}.safetensors", checksums=True, **options)
        assert done is None or done.result() is None
    ours, theirs = ((tmp_path / f"{it}.safetensors").read_bytes() for it in ("gpu", "host"))
    assert ours == theirs
    assert sum(ring_copies) >= size_of(model) - model["host"].nbytes
    assert_same(tensorlift.load(tmp_path / "gpu.safetensors", device="cuda"), model)


def test_move_there_and_back(tensors, ring_copies):
    moved = tensorlift.move(dict(tensors), "cuda")
    assert_same(moved, tensors)
    assert_same(tensorlift.move(moved, "cpu"), tensors)
    assert sum(ring_copies) == 2 * size_of(tensors)


def test_a_small_copy_is_awaited_inside_the_mode_that_took_it(ring_copies):
    source = random_tensor((1 << 16,))
    target = on_gpu({"": torch.zeros(1 << 16)})[""]
    with intercepting():
        target.copy_(source)
        assert ring_copies == [source.nbytes]
    assert_same({"": target}, {"": source})


@pytest.mark.parametrize("pack", [False, True])
def test_offload_streams_through_it(ring_copies, pack):
    model, x = Stack(), inputs()
    expected = resident(model)(x)
    with tensorlift.offload(model, "cuda", gpu_bytes=4 * LAYER_BYTES, pack=pack) as offload:
        for _ in range(3):
            ring_copies.clear()
            same_bits(model(x), expected)
            assert sum(ring_copies) >= offload.streamed_bytes // 2 > 0
        assert not offload.pinned_bytes


def test_many_loads_at_once_share_the_slots(model_file, tensors):
    loaded, io = [], IO(threads=16, chunk_bytes=256 << 10)
    threads = [
        threading.Thread(
            target=lambda: loaded.append(tensorlift.load(model_file, device="cuda", io=io))
        )
        for _ in range(4)
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert len(loaded) == 4
    for each in loaded:
        assert_same(each, tensors)
    assert len(ring._pool._free) == ring._pool._made <= ring.SLOTS


def test_a_load_waits_for_work_that_is_queued_on_its_target(request, tmp_path):
    model = {"w": random_tensor((8 << 20,), torch.uint8)}
    path, targets = write_file(tmp_path / "w.safetensors", model), on_gpu(model)
    if REAL_GPU:
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(LONG_KERNEL_CYCLES)
            targets["w"].fill_(2)
            tensorlift.load_into(targets, path)
        torch.cuda.synchronize()
    else:
        gpu = request.getfixturevalue("fake_gpu")
        gpu.use_new_stream()
        gpu.driver.fake_fill_later(gpu.stream, targets["w"].data_ptr(), 8 << 20, 200)
        tensorlift.load_into(targets, path)
        gpu.wait_for(gpu.stream)
    assert_same(targets, model)


def test_a_tensor_may_give_its_address_as_a_negative_number(model_file, tensors, monkeypatch):
    """Intel's addresses have the top bit set. Before torch 2.6, only a storage's is unsigned."""
    view_of = ring._view_of
    monkeypatch.setattr(
        ring, "_view_of", lambda it: view_of(it._replace(address=it.address - 2**64))
    )
    assert_same(tensorlift.load(model_file, device="cuda"), tensors)


def test_a_failed_copy_names_the_file_and_the_next_load_works(model_file, tensors, fake_gpu):
    fake_gpu.fail("cuMemcpyHtoDAsync_v2", after=2)
    with pytest.raises(
        tensorlift.TransferError, match=r"model\.safetensors: cannot load .*error 700"
    ):
        tensorlift.load(model_file, device="cuda")
    assert (fake_gpu.count("pending_copies"), len(ring._pool._free)) == (0, ring._pool._made)
    assert_same(tensorlift.load(model_file, device="cuda"), tensors)


def test_a_capturing_stream_is_refused(model_file, fake_gpu):
    fake_gpu.use_new_stream()
    fake_gpu.driver.fake_set_capturing(fake_gpu.stream, 1)
    with pytest.raises(tensorlift.TransferError, match="capturing a graph"):
        tensorlift.load(model_file, device="cuda")


@pytest.mark.parametrize("thread", ["main", "daemon"])
def test_a_process_may_exit_while_it_copies(model_file, run_python, thread):
    script = """
        import atexit, threading, tensorlift, torch
        from support.fake_gpu import hide_driver

        hide_driver()
        io = tensorlift.IO(chunk_bytes=64 << 10)
        going, exiting = threading.Event(), threading.Event()

        # The exit must find it in the load. Outside one, any daemon thread in torch can abort it.
        def stay_in_torch(done, total):
            if done and not going.is_set():
                going.set()
                exiting.wait()
                for _ in range(5000):
                    torch.ones(10_000).sum()

        def load():
            tensorlift.load(sys.argv[1], device="cuda", io=io, progress=stay_in_torch)

        if sys.argv[2] == "main":
            next(unfinished := tensorlift.stream(sys.argv[1], device="cuda", io=io))
        else:
            threading.Thread(target=load, daemon=True).start()
            going.wait()
            atexit.register(exiting.set)  # It runs before tensorlift's handler.
    """
    assert run_python(script, model_file, thread, cuda=True).stderr == ""
