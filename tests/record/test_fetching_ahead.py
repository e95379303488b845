"""A server's loader, on the files of a bucket."""

import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from record.test_reading_ahead import later_stage, model, rank_of_four, whole
from support.damage import flip_bit
from support.files import assert_same
from support.served_folders import stored_bytes, weights_sent

import tensorlift
from tensorlift._load.reader import TensorReader
from tensorlift._record import fetcher
from tensorlift._record.recording import Recording
from tensorlift._storage.mirror import make_mirror
from tensorlift._storage.model_files import Wanted

AHEAD, MOST = 512 << 10, 2 << 20


@pytest.fixture
def watch(monkeypatch):
    """With limits that a small model meets. Gives what was not fetched ahead, and what was held."""
    for name, value in (("AHEAD", AHEAD), ("MOST_HELD", MOST), ("WAVE", 128 << 10)):
        monkeypatch.setattr(fetcher, f"_{name}_BYTES", value)
    missed, held, run, serve = [], [], TensorReader.run, fetcher.Fetcher.serve
    monkeypatch.setattr(
        TensorReader, "run", lambda self, read: (missed.append(read.name), run(self, read))
    )
    monkeypatch.setattr(
        fetcher.Fetcher, "serve", lambda it, *more: (held.append(it._held_bytes), serve(it, *more))
    )
    return missed, held


@pytest.fixture
def mirrored(s3, tmp_path):
    def mirror(tensors, spoil=lambda folder: None, **options):
        tensorlift.save(tensors, folder := tmp_path / "model", **options)
        spoil(folder)
        s3.upload(folder)
        path = make_mirror(s3.url, tmp_path / "mirror", Wanted()).path
        weights_sent(s3.proxy)
        return sorted(f"{path}/{it.name}" for it in folder.glob("*.safetensors"))

    return mirror


def load(files, real, place=dict, cut=whole, each=map, order=iter, dtype=None, **options):
    parts = {name: it.to(dtype) for name in real if (it := cut(name, real[name])) is not None}
    targets = place({name: torch.zeros(it.shape, dtype=it.dtype) for name, it in parts.items()})

    def fill(pair):
        if (part := cut(*pair)) is not None:
            targets[pair[0]].copy_(part)

    with Recording(**options) as recording:
        recording.open(files)
        list(each(fill, order(recording.tensors(files))))
    assert_same(targets, parts)
    return sum(it.nbytes for it in parts.values())


@pytest.mark.parametrize(
    ("dtype", "options"), [(None, {}), (torch.float32, {"pack": True, "checksums": True})]
)
def test_each_byte_is_fetched_once_and_ahead(mirrored, s3, watch, place, tmp_path, dtype, options):
    load(mirrored(real := model(), max_shard_bytes=2 << 20, **options), real, place, dtype=dtype)
    assert weights_sent(s3.proxy) == pytest.approx(stored_bytes(tmp_path / "model"), rel=0.01)
    missed, held = watch
    assert not missed
    assert sorted(held)[len(held) // 4] > AHEAD // 2
    assert max(held) <= MOST


def test_a_rank_fetches_its_part_ahead(mirrored, s3, watch, place):
    files = mirrored(real := model(), max_shard_bytes=2 << 20)
    wanted = load(files, real, place, rank_of_four, sharded=True)
    rest_of_rows = sum(it.nbytes for name, it in real.items() if name.endswith(".o")) * 3 / 4
    assert weights_sent(s3.proxy) == pytest.approx(wanted + rest_of_rows, rel=0.01)
    assert sorted(watch[1])[len(watch[1]) // 2] > AHEAD // 2


def test_unused_tensors_are_soon_left_alone(mirrored, s3, watch):
    def without_up(name, tensor):
        return None if name.endswith("up") else tensor

    files = mirrored(real := model(24))
    for cut in (without_up, later_stage):
        wanted = load(files, real, cut=cut)
        assert weights_sent(s3.proxy) <= wanted + 2 * AHEAD


def test_threads_in_any_order_stay_right_and_bounded(mirrored, s3, watch):
    def shuffled(pairs):
        return random.Random(0).sample(pairs := list(pairs), len(pairs))

    with ThreadPoolExecutor(4) as pool:
        load(mirrored(real := model()), real, each=pool.map, order=shuffled)
    assert max(watch[1]) <= MOST


def test_what_is_too_large_to_hold_is_read_into_place(mirrored, s3, watch, place, monkeypatch):
    monkeypatch.setattr(fetcher, "_LARGEST_BYTES", 300 << 10)
    wanted = load(mirrored(real := model(2)), real, place)
    assert watch[0] == ["embed"]
    assert weights_sent(s3.proxy) == wanted


def test_any_part_comes_from_the_whole_tensor(mirrored, s3):
    (file,) = mirrored({"w": (real := torch.rand(6, 5, 8))}, checksums=True)

    @settings(max_examples=25)
    @given(st.tuples(*[st.builds(slice, *map(st.integers, (0, 3, 1), (2, 8, 3)))] * 3))
    def check(index):
        with Recording() as recording:
            recording.open([file])
            part = torch.zeros(real[index].shape).copy_(recording.tensor(file, "w")[index])
        assert torch.equal(part, real[index])
        assert weights_sent(s3.proxy) in (0, real.nbytes)

    check()


def test_fused_tensors_with_checksums_are_fetched_once(mirrored, s3):
    (file,) = mirrored({"qkv": (real := torch.rand(96, 64))}, checksums=True)
    with Recording() as recording:
        recording.open([file])
        parts = [torch.zeros(96, 32).copy_(it) for it in recording.tensor(file, "qkv").chunk(2, 1)]
    assert torch.equal(torch.cat(parts, 1), real)
    assert weights_sent(s3.proxy) == real.nbytes


def test_damage_and_change_are_errors(mirrored, s3, watch):
    def spoil(folder):
        flip_bit(folder / "model.safetensors", "layers.1.q")

    files = mirrored(real := model(2), spoil, checksums=True)
    with pytest.raises(tensorlift.ChecksumError, match=r"s3://.*layers\.1\.q"):
        load(files, real)
    tensorlift.save(real, s3.url)
    with pytest.raises(tensorlift.TransferError, match="changed after it was opened"):
        load(files, real)
