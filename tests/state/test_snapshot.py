"""Background saves share one snapshot, which `save_state` keeps and pins."""

import io
import os
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support.files import random_tensor
from support.states import assert_same_tree

import tensorlift
from tensorlift import load_state, save_state
from tensorlift._os import memory
from tensorlift._pump.blocks import BlockWriter
from tensorlift._save import snapshot


@pytest.fixture
def snapshots(monkeypatch):
    """A weak reference to the memory of each snapshot so far."""
    tensorlift.release()
    made, allocate = [], memory.allocate

    def allocate_the_only_one(nbytes, **options):
        assert not any(it() for it in made)
        made.append(weakref.ref(mapping := allocate(nbytes, **options)))
        return mapping

    monkeypatch.setattr(memory, "allocate", allocate_the_only_one)
    return made


@pytest.fixture
def put(cuda, request):
    return (
        torch.Tensor.cuda if torch.cuda.is_available() else request.getfixturevalue("fake_gpu").put
    )


@pytest.fixture
def through_ring(monkeypatch):
    """The names of the tensors that the pump has copied from a GPU."""
    names, real = set(), BlockWriter.put

    def watch(self, file, offset, name, block, *rest):
        names.update([name] * (block.gpu is not None))
        real(self, file, offset, name, block, *rest)

    monkeypatch.setattr(BlockWriter, "put", watch)
    monkeypatch.setattr(snapshot, "PIN_BYTES", 1 << 20)
    return names


def new_state(put):
    return {
        "large": put(torch.rand(700_001)),
        "odd": put(torch.rand(3) < 0.5),
        "step": put(torch.rand(())),
        "turned": put(torch.rand(300, 500).bfloat16()).T,
        "fp8": put(random_tensor((1, 9), torch.float8_e4m3fn)),
        "empty": put(torch.ones(0)),
        "host": torch.rand(1000),
    }


def save_and_check(state, folder):
    expected, calls = {name: it.to("cpu", copy=True) for name, it in state.items()}, []
    options = {"checksums": True, "max_shard_bytes": 1 << 20}
    saving = save_state(state, folder, wait=False, progress=lambda *it: calls.append(it), **options)
    assert calls[-1] == (sum(it.nbytes for it in state.values()),) * 2
    for tensor in state.values():
        tensor.copy_(torch.zeros_like(tensor))
    saving.result()
    assert_same_tree(load_state(folder, device="cpu", verify=True), expected)


@pytest.mark.native
def test_later_saves_go_straight_into_pinned_memory(
    put, snapshots, pinning, through_ring, tmp_path
):
    with torch.inference_mode():
        save_and_check(new_state(put), tmp_path)
    assert "large" in through_ring
    assert sum(pinning.ranges.values()) == len(snapshots[0]())
    through_ring.clear()
    for _ in range(2):
        save_and_check(new_state(put), tmp_path)
    assert (len(snapshots), pinning.calls, through_ring) == (1, 4, set())
    tensorlift.release()
    assert (snapshots[0](), pinning.ranges) == (None, {})


@pytest.mark.native
def test_casts_go_straight_into_pinned_memory(put, snapshots, through_ring, tmp_path):
    for _ in range(2):
        through_ring.clear()
        weight = torch.nn.Parameter(put(torch.rand(1 << 20)))
        save_state([weight], tmp_path, dtype="bfloat16", wait=False).result()
        assert load_state(tmp_path, device="cpu")[0].equal(weight.bfloat16().cpu())
    assert not through_ring
    assert len(snapshots[0]()) < 0.6 * weight.nbytes


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.native
def test_forked_child_leaves_the_pinned_snapshot_alone(put, pinning, tmp_path):
    save_and_check(state := new_state(put), tmp_path)
    if not (child := os.fork()):
        os._exit(len(pinning.ranges))
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == len(pinning.ranges) == 1
    save_and_check(state, tmp_path)


@pytest.mark.parametrize("windows", [0, 3])
@pytest.mark.native
def test_ring_serves_where_pinning_is_refused(windows, put, pinning, through_ring, tmp_path):
    pinning.allowed = windows
    for _ in range(3):
        through_ring.clear()
        save_and_check(new_state(put) | {"last": put(torch.rand(300_000))}, tmp_path)
    assert pinning.calls == windows + 1
    assert "last" in through_ring
    assert ("large" in through_ring) == (not windows)


@pytest.mark.gpu
def test_snapshot_follows_the_work_on_the_current_stream(tmp_path):
    weight = torch.zeros(64 << 20, device="cuda")
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        for step in (1, 2, 3):
            torch.cuda._sleep(200_000_000)
            weight.fill_(step)
            saving = save_state(weight, tmp_path, wait=False, durable=False)
            with torch.cuda.stream(torch.cuda.Stream()):
                weight.fill_(-1)
            torch.cuda.synchronize()
            saving.result()
            assert load_state(tmp_path).unique().tolist() == [step]


def test_only_save_state_keeps_the_memory(snapshots, tmp_path):
    def alive_after(save, size):
        save({"w": torch.ones(size)}, folder := tmp_path / save.__name__, wait=False).result()
        assert tensorlift.load(folder)["w"].sum() == size
        return [bool(it()) for it in snapshots]

    assert alive_after(tensorlift.save, 100_000) == [False]
    assert alive_after(save_state, 100_000) == [False, True]
    assert alive_after(save_state, 101_000) == [False, True]
    assert alive_after(tensorlift.save, 10) == [False, True]
    assert alive_after(save_state, 200_000) == [False, False, True]
    assert alive_after(tensorlift.save, 300_000) == [False] * 4


def test_threads_never_have_two(snapshots, tmp_path):
    def save(number):
        tensors = {"w": torch.full((1 << 20,), number)}
        tensorlift.save(tensors, tmp_path / str(number), wait=False, durable=False).result()
        return tensorlift.load(tmp_path / str(number))["w"].unique().item()

    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(save, range(8))) == list(range(8))
    assert len(snapshots) == 8


def test_release_during_a_save_takes_effect_after_it(snapshots):
    allowed = threading.Event()

    class Slow(io.BytesIO):
        def write(self, content):
            allowed.wait()
            return super().write(content)

    saving = save_state([torch.ones(3)], file := Slow(), wait=False)
    tensorlift.release()
    allowed.set()
    saving.result()
    assert not snapshots[0]()
    assert load_state(file.getvalue())[0].tolist() == [1, 1, 1]


def test_bad_path_raises_at_the_call_and_the_memory_stays(put, snapshots, tmp_path):
    save_and_check(new_state(put), tmp_path)
    with pytest.raises(NotADirectoryError):
        save_state(new_state(put), tmp_path / "model.safetensors.index.json/in", wait=False)
    save_and_check(new_state(put), tmp_path)
    assert len(snapshots) == 1


def test_forked_child_has_no_snapshot_and_makes_its_own(run_python, tmp_path):
    script = """
        import os, numpy, tensorlift

        def resident():
            return int(open("/proc/self/status").read().partition("VmRSS:")[2].split()[0]) << 10

        def save(value):
            state = [numpy.broadcast_to(numpy.uint8(value), 128 << 20)]
            tensorlift.save_state(state, sys.argv[1], wait=False, durable=False).result()
            assert tensorlift.load_state(sys.argv[1])[0][::4096].tolist() == [value] * (32 << 10)

        save(1)
        in_parent = resident()
        if not os.fork():
            assert resident() < in_parent - (120 << 20)
            save(2)
            tensorlift.release()
            sys.exit()
        assert os.wait()[1] == 0
        save(3)
    """
    run_python(script, tmp_path)
    assert os.listdir(tmp_path) == ["model.safetensors"]
