"""A server's loader: it takes tensors in order, and copies its rank's part of each."""

import contextlib
import os
import random
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support.damage import flip_bit
from support.files import assert_same
from support.libraries import Meter

import tensorlift
from tensorlift._load import direct
from tensorlift._load.reader import TensorReader
from tensorlift._pump import settings
from tensorlift._pump.compiled import NATIVE_PROBLEM
from tensorlift._record import ahead
from tensorlift._record.recording import Recording
from tensorlift._storage.resolve import open_shard

pytestmark = pytest.mark.usefixtures("small_slabs")

LAYER = {"norm": (64,), "q": (256, 128), "o": (128, 256), "up": (1024, 128)}
LAYER |= {f"experts.{number}": (64, 64) for number in range(4)}


def model(layers=12):
    generator = torch.Generator().manual_seed(0)
    shapes = {f"layers.{n}.{name}": it for n in range(layers) for name, it in LAYER.items()}
    shapes = {"embed": (2048, 128), **shapes}
    return {k: torch.randn(v, generator=generator).bfloat16() for k, v in shapes.items()}


def whole(name, tensor):
    return tensor


def rank_of_four(name, tensor):
    """With one expert for each rank. None is a tensor that it does not use."""
    if "experts" in name:
        return tensor if name.endswith("2") else None
    return tensor if tensor.dim() == 1 else tensor.chunk(4, int(name.endswith(".o")))[2]


def later_stage(name, tensor):
    return tensor if name.split(".")[1:2] >= ["4"] else None


@pytest.fixture
def load(cuda, request, monkeypatch):
    """Fills a model, and checks it. Returns the names that were not read ahead."""
    put = getattr(
        None if torch.cuda.is_available() else request.getfixturevalue("fake_gpu"), "put", None
    )
    missed, run = [], TensorReader.run
    monkeypatch.setattr(
        TensorReader, "run", lambda self, read, _: (missed.append(read.name), run(self, read, _))
    )

    def load(files, real, cut=whole, each=map, order=lambda pairs: pairs, dtype=None, **options):
        parts = {name: cut(name, tensor) for name, tensor in real.items()}
        parts = {name: it.to(dtype) for name, it in parts.items() if it is not None}
        targets = {
            k: (put or torch.Tensor.cuda)(torch.zeros(v.shape, dtype=v.dtype))
            for k, v in parts.items()
        }

        def fill(pair):
            if (part := cut(*pair)) is not None:
                targets[pair[0]].copy_(part)

        with Recording(**options) as recording:
            recording.open(files)
            list(each(fill, order(recording.tensors(files))))
        assert_same(targets, parts)
        return missed

    return load


@pytest.mark.parametrize("dtype", [None, torch.float32])
@pytest.mark.parametrize("options", [{}, {"checksums": True}, {"pack": True, "checksums": True}])
def test_one_rank_gets_everything_read_ahead_once(saved, load, options, dtype):
    files = saved(real := model(), max_shard_bytes=2 << 20, **options)
    with Meter() as meter:
        # The first cast of a packed tensor shows that none can be unpacked in place.
        casts_packed = dtype and options.get("pack") and not NATIVE_PROBLEM
        assert load(files, real, dtype=dtype) == ["embed"] * bool(casts_packed)
    stored = sum(it.stored_nbytes for it in tensorlift.open(files).values())
    assert meter.bytes == stored or (options.get("pack") and (dtype or NATIVE_PROBLEM))


@pytest.mark.native
def test_the_direct_route_serves_a_server_that_is_starting(saved, fake_gpu, monkeypatch):
    """It is taken only while the loader waits, as that does for what was not read ahead."""
    monkeypatch.setattr(direct, "LEAST_DIRECT_BYTES", 0)
    monkeypatch.setattr(settings, "usable_cpus", lambda: 1)
    files = saved(real := {name: torch.rand(8 << 20) for name in "abcd"})
    targets = {name: fake_gpu.put(torch.zeros_like(it)) for name, it in real.items()}
    with ThreadPoolExecutor(1) as another_thread:
        another_thread.submit(int)
        for starting in (False, True):
            with Recording(sharded=True) as recording:
                recording.copier.gpu_is_idle = starting
                recording.open(files)
                for name in real:
                    targets[name].zero_().copy_(recording.tensor(files[0], name))
            assert_same(targets, real)
            assert (recording.copier.direct_bytes > 0) == starting


@pytest.mark.native
def test_slabs_are_wider_than_a_window_where_readers_are_few(saved, fake_gpu, monkeypatch):
    monkeypatch.setattr(ahead, "_AHEAD_BYTES", 192 << 20)
    monkeypatch.setattr(settings, "usable_cpus", lambda: 2)
    files = saved(real := {"w": torch.rand(20 << 10, 1024)})
    target = fake_gpu.put(torch.zeros_like(real["w"]))
    with Recording() as recording, Meter() as meter:
        recording.copier.gpu_is_idle = True
        recording.open(files)
        target.copy_(recording.tensor(files[0], "w"))
    assert_same({"w": target}, real)
    assert meter.sizes == [56 << 20, 24 << 20]


def test_a_gpu_that_only_torch_reaches_is_read_ahead_too(saved, load, ring_copies):
    assert load(saved(real := model()), real) == []
    assert sum(ring_copies) == sum(it.nbytes for it in real.values())


@pytest.mark.parametrize("options", [{}, {"pack": True}])
def test_a_rank_learns_its_part_from_the_first_layer(saved, load, options):
    with Meter() as meter:
        missed = load(saved(real := model(), **options), real, rank_of_four, sharded=True)
    assert {name.split(".")[1] for name in missed[1:]} == {"0"}
    parts = (rank_of_four(*pair) for pair in real.items())
    assert options or meter.bytes == sum(it.nbytes for it in parts if it is not None)


def test_a_later_stage_of_a_pipeline_reads_only_its_layers(saved, load):
    with Meter() as meter:
        missed = load(saved(real := model(10)), real, later_stage, sharded=True)
    assert {name.split(".")[1] for name in missed} == {"4"}
    assert meter.bytes == sum(it.nbytes for k, it in real.items() if later_stage(k, it) is not None)


def test_a_wrong_guess_is_corrected(saved, load, small_slabs):
    with Meter() as meter:
        missed = load(saved(real := model()), real, rank_of_four)
    assert len(missed) < 16
    parts = (rank_of_four(*pair) for pair in real.items())
    assert meter.bytes < 4 * small_slabs + sum(it.nbytes for it in parts if it is not None)


@pytest.mark.parametrize("seed", range(4))
def test_any_order_gives_the_right_bytes(saved, load, seed):
    def shuffled(pairs):
        pairs, chance = list(pairs), random.Random(seed)
        reach = [2, 9, 40, len(pairs)][seed]
        keys = {name: place + chance.uniform(0, reach) for place, (name, _) in enumerate(pairs)}
        return sorted(pairs, key=lambda pair: keys[pair[0]])

    load(saved(real := model(), checksums=True), real, order=shuffled)


def test_a_loader_with_threads_is_served(saved, load):
    with ThreadPoolExecutor(8) as pool:
        missed = load(saved(real := model(), checksums=True), real, each=pool.map)
    assert len(missed) < len(real)


def test_a_copy_is_complete_for_another_thread_when_it_returns(saved, fake_gpu):
    fake_gpu.slow_down(2000)
    files, seen = saved(real := model(2)), {}
    with Recording() as recording:
        recording.open(files)
        for name, tensor in recording.tensors(files):
            target = fake_gpu.put(torch.zeros_like(real[name])).copy_(tensor)
            look = threading.Thread(target=seen.update, args=[{name: target.clone()}])
            look.start()
            look.join()
        del tensor
    assert_same(dict(sorted(seen.items())), dict(sorted(real.items())))


def test_two_writes_to_one_place_keep_their_order(saved, place, cuda):
    files = saved(real := model(3))
    target = place({"it": torch.zeros(256, 128, dtype=torch.bfloat16)})["it"]
    with Recording() as recording:
        recording.open(files)
        stored = dict(recording.tensors(files))
        target.copy_(stored["layers.0.q"])
        target[:100].copy_(stored["embed"][:100])
        target[50:60].zero_()
        target[55:].copy_(stored["layers.1.q"][55:])
        stored.clear()
    rows = [real["embed"][:50], torch.zeros(5, 128).bfloat16(), real["layers.1.q"][55:]]
    assert_same({"it": target}, {"it": torch.cat(rows)})


def test_memory_on_the_gpu_is_bounded_and_given_back(saved, fake_gpu, small_slabs):
    files = saved(real := model())
    targets = {name: fake_gpu.put(torch.zeros_like(it)) for name, it in real.items()}
    before, peak = fake_gpu.count("live_bytes"), []
    fake_gpu.on_allocate = lambda *_: peak.append(fake_gpu.count("live_bytes") - before)
    with Recording() as recording:
        recording.open(files)
        for name, tensor in recording.tensors(files):
            targets[name].copy_(tensor)
    assert small_slabs / 2 < max(peak) <= small_slabs
    assert fake_gpu.count("live_bytes") == before


def in_halves(name, tensor):
    return torch.cat(tensor.chunk(2)[::-1])


@pytest.mark.parametrize("cut", [whole, in_halves])
@pytest.mark.parametrize("name", ["embed", "layers.7.norm"])
def test_a_flipped_bit_is_found_in_a_tensor_that_is_used_whole(saved, load, name, cut):
    (file,) = saved(real := model(), checksums=True)
    flip_bit(file, name)
    with pytest.raises(tensorlift.ChecksumError, match=name):
        load([file], real, cut)


def test_an_error_that_the_library_swallows_still_fails_the_load(saved, place):
    (file,) = saved(real := model(1), checksums=True)
    flip_bit(file, "embed")
    (recording := Recording()).open([file])
    with contextlib.suppress(Exception):
        place(real)["embed"].copy_(recording.tensor(file, "embed"))
    with pytest.raises(tensorlift.ChecksumError, match="embed"):
        recording.finish()


def test_a_file_that_is_written_to_meanwhile_gives_an_error(saved, load):
    def overwriting(pairs):
        for number, pair in enumerate(pairs):
            if number == 5:
                flip_bit(file, "layers.9.up")
                os.utime(file, ns=(0, 0))  # The clock of a file's times may be coarse.
            yield pair

    (file,) = saved(real := model())
    with pytest.raises(tensorlift.TransferError, match="changed after it was opened"):
        load([file], real, order=overwriting)


@pytest.mark.native
def test_a_copy_on_another_stream_does_not_use_the_slabs(saved, load, fake_gpu):
    """They are used again in the order of their own stream."""

    def one_on_a_side_stream(pairs):
        for name, tensor in pairs:
            if name == "layers.3.q":
                fake_gpu.use_new_stream()
            yield name, tensor
            fake_gpu.stream = 0

    assert load(saved(real := model()), real, order=one_on_a_side_stream)[0] == "layers.3.q"


def test_a_file_that_shrinks_gives_an_error(saved, load):
    def shrinking(pairs):
        for number, pair in enumerate(pairs):
            if number == 5:
                os.truncate(file, 4096)
            yield pair

    (file,) = saved(real := model())
    with pytest.raises(tensorlift.TransferError, match=r"model\.safetensors"):
        load([file], real, order=shrinking)


def test_shards_of_two_saves_are_refused(saved):
    real = model()
    old = saved(real, max_shard_bytes=2 << 20, checksums=True)
    new = saved({k: -v for k, v in real.items()}, max_shard_bytes=2 << 20, checksums=True)
    os.replace(new[1], old[1])
    with pytest.raises(tensorlift.ChecksumError, match="not from the same save"):
        Recording().open(old)


def test_a_save_that_overlaps_the_opening_is_noticed(saved, monkeypatch):
    files = saved(real := model(), max_shard_bytes=2 << 20)
    folder, others = os.path.dirname(files[0]), {k: -v for k, v in real.items()}

    def while_a_save_runs():
        yield files[0]
        tensorlift.save(others, folder, max_shard_bytes=2 << 20)
        yield from files[1:]

    with pytest.raises(tensorlift.TransferError, match="replaced while"):
        Recording().add([open_shard(it) for it in while_a_save_runs()])

    outcomes, replace = [], os.replace

    def open_after(*names, **options):
        replace(*names, **options)
        try:
            with Recording() as recording:
                recording.open(files)
                outcomes.append({torch.equal(v, real[k]) for k, v in recording.tensors(files)})
        except tensorlift.TransferError:
            outcomes.append("refused")

    monkeypatch.setattr(os, "replace", open_after)
    tensorlift.save(real, folder, max_shard_bytes=2 << 20)
    assert "refused" in outcomes
    assert {True, False} not in outcomes
    assert outcomes[-1] == {True}
