"""The codec on the CPU, on the GPU and in NumPy: all give the same bytes, and the right ones."""

import itertools
import math
import random

import numpy as np
import pytest
import torch
from fastcrc.crc32 import iscsi
from hypothesis import given, settings
from hypothesis import strategies as st
from support.deltas import (
    Bench,
    bytes_of,
    changes_by_the_page,
    hash_by_the_page,
    shares_by_the_page,
    stepped,
    view_of,
)

from tensorlift._encodings.delta.codec import DeltaCodec, ViewPair, WordView, add_hashes
from tensorlift._encodings.delta.record import ChangeBlock
from tensorlift._pump import IO, DriverStream
from tensorlift.errors import FormatError, TransferError

DTYPES = [torch.uint8, torch.int16, torch.int32, torch.int64]  # They copy every bit pattern.
BLOCK = 1 << 22


def noise(shape, dtype=torch.int16, seed=0):
    raw = np.random.default_rng(seed).bytes(math.prod(shape) * dtype.itemsize + 8)
    return torch.frombuffer(bytearray(raw), dtype=torch.uint8)[:-8].view(dtype).view(shape)


def words_of(tensor):
    return np.frombuffer(bytes_of(tensor), f"<u{min(4, tensor.itemsize)}")


def laid_out(bench, values, order, gap, shift):
    """A copy with its dimensions in any order, gaps between its rows, and a shifted start."""
    strides, size = [0] * values.ndim, 1
    for dimension in order:
        strides[dimension], size = size, size * values.shape[dimension] + gap
    memory = bench.put(noise([size + shift], values.dtype, seed=9))
    return memory.as_strided(values.shape, strides, shift).copy_(values), memory


@st.composite
def cases(draw):
    shape = draw(st.sampled_from([(), (1,), (3000,), (40, 96), (300, 7), (5, 6, 64), (3, 4, 5, 9)]))

    def part():
        starts = [draw(st.sampled_from([0, 0, 1, size // 2])) for size in shape]
        return [
            range(start, size - draw(st.integers(0, 1)), draw(st.sampled_from([1, 1, 1, 3])))
            for start, size in zip(starts, shape, strict=True)
        ]

    def layout():
        plain = list(range(len(shape)))[::-1]
        order = draw(st.just(plain) | st.permutations(plain))
        return order, draw(st.sampled_from([0, 0, 3, 16])), draw(st.sampled_from([0, 0, 1]))

    old = noise(shape, draw(st.sampled_from(DTYPES)), draw(st.integers(0, 99)))
    share = draw(st.sampled_from([0.3, 0.02, 1, 0, None]))
    new = noise(shape, old.dtype, 100) if share is None else stepped(old, share)
    return old, new, part(), part(), [layout() for _ in range(3)]


def cut(part):
    return tuple(slice(it.start, it.stop, it.step) for it in part)


@settings(max_examples=80)
@given(cases())
def test_changes_found_in_any_part_apply_to_any_other(bench, portable, case):
    old, new, written, read, layouts = case
    expected = old.clone()
    expected[cut(written)] = new[cut(written)]
    results = []
    for it in (bench, portable):
        (before, _), (after, _), (target, memory) = (
            laid_out(it, values, *layout)
            for values, layout in zip(
                (old[cut(written)], new[cut(written)], old[cut(read)]), layouts, strict=True
            )
        )
        views = [view_of(tensor, old.shape, written) for tensor in (before, after)]
        [found] = it.find(views, most=1 << 40)
        assert [found.before, found.after] == it.hash(*views)
        assert found.changes == (words_of(old) != words_of(expected)).sum()
        whole = [hash_by_the_page(words_of(tensor)) for tensor in (old, expected)]
        assert add_hashes([whole[0], found.after, -found.before]) == whole[1]

        changes, view = it.changes(found.blocks, found.content), view_of(target, old.shape, read)
        [held] = it.hash(view)
        [[added]] = it.codec.apply([[(changes, view)]])
        assert bytes_of(memory) == bytes_of(laid_out(it, expected[cut(read)], *layouts[2])[1])
        assert [add_hashes([held, added])] == it.hash(view)
        results.append((found, held, added))
    assert results[0] == results[1]


@pytest.mark.parametrize("dtype", DTYPES[:3], ids=str)
def test_extreme_differences_are_exact(bench, portable, dtype):
    top = 1 << 8 * dtype.itemsize
    edges = [0, 1, 2, top // 2 - 1, top // 2, top // 2 + 1, top - 2, top - 1]
    pairs = np.array(list(itertools.product(edges, edges)), f"<u{dtype.itemsize}")
    for it in (bench, portable):
        old, new = (it.put(torch.frombuffer(bytearray(x.tobytes()), dtype=dtype)) for x in pairs.T)
        [found] = it.find((view_of(old), view_of(new)), most=64)
        assert changes_by_the_page(found.content, 64) == [
            (at, (b - a + top // 2) % top - top // 2)
            for at, (a, b) in enumerate(pairs.tolist())
            if a != b
        ]
        it.codec.apply([[(it.changes(found.blocks, found.content), view_of(old))]])
        assert bytes_of(old) == bytes_of(new)


def test_large_tensor_has_a_block_for_each_run_with_changes(bench, portable):
    old = noise([2 * BLOCK + 1000])
    new = stepped(old, 0.02)
    new[BLOCK : 2 * BLOCK] = old[BLOCK : 2 * BLOCK]
    held, wanted = bench.put(old), bench.put(new)
    [found] = bench.find((view_of(held), view_of(wanted)))
    assert [(it.first, it.words) for it in found.blocks] == [(0, BLOCK), (2 * BLOCK, 1000)]
    assert [found] == portable.find((view_of(old), view_of(new)))
    assert 8 * len(found.content) < 11.5 * found.changes
    changes = bench.changes(found.blocks, found.content)
    bench.codec.apply([[(changes, view_of(held))]])
    assert torch.equal(held, wanted)
    assert bench.hash(view_of(held)) == [hash_by_the_page(words_of(new))]


@pytest.mark.native
def test_more_changes_than_the_scratch_holds_go_in_waves(bench):
    old, new = (bench.put(noise([BLOCK + 300_000], torch.int32, seed)) for seed in (1, 2))
    [found] = bench.find((view_of(old), view_of(new)), most=1 << 40)
    assert len(found.content) > 4 * old.numel()
    bench.codec.apply([[(bench.changes(found.blocks, found.content), view_of(old))]])
    assert torch.equal(old, new)


def test_ranks_encode_their_own_columns(bench):
    old = noise([64, 96])
    new = stepped(old, 0.1)
    parts = [[range(64), range(start, start + 32)] for start in (64, 0, 32)]
    pieces = [[bench.put(it[cut(part)].contiguous()) for it in (old, new)] for part in parts]
    found = bench.find(
        *(
            [view_of(it, old.shape, part) for it in two]
            for two, part in zip(pieces, parts, strict=True)
        )
    )
    assert add_hashes(it.after for it in found) == hash_by_the_page(words_of(new))
    blocks = [block for it in found for block in it.blocks]
    held = bench.put(old)
    changes = bench.changes(blocks, b"".join(it.content for it in found))
    bench.codec.apply([[(changes, view_of(held))]])
    assert torch.equal(held.cpu(), new)


def test_indices_beyond_32_bits_and_falling_addresses(bench, portable):
    old, new, results = noise([7]), noise([7], seed=1), []
    for it in (bench, portable):
        tensors = it.put(old), it.put(new)
        views = [WordView(t.data_ptr() + 12, 2, 1 << 40, [(7, (1 << 31) - 1, -1)]) for t in tensors]
        results += it.find(views, most=7)
        it.codec.apply([[(it.changes(*results[-1][3:]), views[0])]])
        assert torch.equal(*tensors)
    assert results[0] == results[1]
    assert [it.words for it in results[0].blocks] == [(1 << 32) - 1, 1 << 31, 1 << 31]


def test_too_many_changes_give_both_hashes_and_no_blocks(bench, portable):
    old = noise([1000])
    for it, (changed, kept) in itertools.product((bench, portable), [(500, True), (501, False)]):
        new = old.clone()
        new[:changed] += 1
        tensors = it.put(old), it.put(new)
        [found] = it.find(map(view_of, tensors))
        assert (found.blocks is not None, bool(found.content)) == (kept, kept)
        assert found[:3] == (*(hash_by_the_page(words_of(t)) for t in (old, new)), changed)


def test_chain_of_many_tensors_takes_one_launch_a_step(request, bench, device):
    versions = [noise([300, 200])]
    for seed in range(4):
        versions.append(stepped(versions[-1], 0.3, seed))
    versions = list(map(bench.put, versions))
    steps = []
    for old, new in itertools.pairwise(versions):
        found = bench.find(*zip(map(view_of, old), map(view_of, new), strict=True))
        changes = [bench.changes(it.blocks, it.content) for it in found]
        steps.append(list(zip(changes, map(view_of, versions[0]), strict=True)))
    before = bench.hash(*map(view_of, versions[0]))
    fake = device == "cuda" and not versions[0].is_cuda and request.getfixturevalue("fake_gpu")
    if fake:
        fake.reset()
    added = bench.codec.apply(steps)
    if fake:
        assert (fake.count("tensorlift_delta"), fake.count("cuStreamSynchronize")) == (4, 1)
    assert torch.equal(versions[0], versions[-1])
    after = bench.hash(*map(view_of, versions[-1]))
    assert list(map(add_hashes, zip(before, *added, strict=True))) == after


def test_more_tasks_than_one_launch_takes(bench):
    values = noise([50_000])
    held = bench.put(values)
    views = [WordView.of_bytes(held.data_ptr() + at, "I16", 2, at) for at in range(0, 100_000, 2)]
    assert bench.hash(*views) == shares_by_the_page(np.arange(50_000), words_of(values)).tolist()


def damaged(content, choose):
    content = bytearray(content)
    content[choose.randrange(len(content))] ^= 1 << choose.randrange(8)
    if choose.random() < 0.4:
        at = choose.randrange(choose.choice([min(40, len(content)), len(content)]) - 3)
        word = int.from_bytes(content[at : at + 4], "little")
        word = choose.choice([0, -1, word + 1, word - 1, word ^ 1 << choose.randrange(32)])
        content[at : at + 4] = (word % (1 << 32)).to_bytes(4, "little")
    return bytes(content[: -1 if choose.random() < 0.1 else None])


def test_damaged_blocks_are_refused_as_the_page_says_and_stay_in_bounds(bench, portable):
    """On a GPU, run it under compute-sanitizer with PYTORCH_NO_CUDA_MEMORY_CACHING=1."""
    choose, outcomes = random.Random(0), []
    for seed in range(100):
        old = noise([choose.choice([40, 3000])], choose.choice(DTYPES[:3]), seed)
        new = stepped(old, 0.12, seed)
        new[0] += 1
        [found] = Bench().find((view_of(old), view_of(new)))
        content, words = damaged(found.content, choose), len(old) - 20 * (seed % 8 == 0)
        expected = words_of(old).copy()
        try:
            for at, difference in changes_by_the_page(content, words):
                expected[at] = (int(expected[at]) + difference) % 256**old.itemsize
        except ValueError:
            expected = None
        outcomes.append(expected is None)
        for it in (bench, portable):
            target = it.put(old)
            changes = it.changes([ChangeBlock(0, words, len(content), iscsi(content))], content)
            if expected is None:
                with pytest.raises(FormatError, match="file: the changes to 'w' are damaged"):
                    it.codec.apply([[(changes, view_of(target))]])
                assert torch.equal(target[words:].cpu(), old[words:])
            else:
                it.codec.apply([[(changes, view_of(target))]])
                assert bytes_of(target) == expected.tobytes()
    assert 15 < sum(outcomes) < 85


def test_views_that_make_no_sense_are_refused(bench, portable):
    for it in (bench, portable):
        tensor = it.put(noise([100]))
        with pytest.raises(TransferError, match="overlap"):
            it.hash(WordView(tensor.data_ptr(), 2, 0, [(10, 1, 1), (10, 9, 10)]))
        with pytest.raises(TransferError, match="different words"):
            it.find((view_of(tensor), view_of(tensor[1:])))


@pytest.mark.native
def test_gpu_refuses_what_would_fault(cuda, request):
    memory = (
        torch.zeros(4096, dtype=torch.uint8, device=cuda)
        if torch.cuda.is_available()
        else request.getfixturevalue("fake_gpu").empty([4096], torch.uint8)
    )
    codec, address = DeltaCodec(IO(), DriverStream(0)), memory.data_ptr()
    assert codec.runs_on(0)
    with pytest.raises(TransferError, match="not aligned"):
        codec.hash("file", [WordView.of_bytes(address + 1, "BF16", 10)])
    view = WordView.of_bytes(address, "BF16", 10)
    with pytest.raises(TransferError, match="too small"):
        codec.find("file", [ViewPair("w", view, view)], address + 1024, 0)


@pytest.mark.native
def test_values_that_change_between_the_two_passes_are_refused(fake_gpu):
    """The scratch memory is part of the new values here, so the first pass changes them."""
    old, new = (fake_gpu.put(torch.zeros(1 << 16, dtype=torch.int16)) for _ in range(2))
    new[300] = new[-1] = 1
    codec = DeltaCodec(IO(), DriverStream(0))
    work = [ViewPair("w", view_of(old), view_of(new))]
    with pytest.raises(TransferError, match="'w': its values changed"):
        codec.find("file", work, new.data_ptr() + 512, 4096)


@pytest.mark.native
def test_nothing_still_runs_after_a_launch_fails(fake_gpu):
    bench, old = Bench("cuda", fake_gpu.put), noise([500])
    held, new = bench.put(old), bench.put(stepped(old, 0.1))
    [found] = bench.find((view_of(held), view_of(new)))
    step = [(bench.changes(found.blocks, found.content), view_of(held))]
    fake_gpu.slow_down(50_000)
    fake_gpu.fail("tensorlift_delta", after=1)
    with pytest.raises(TransferError, match="CUDA"):
        bench.codec.apply([step, step])
    assert fake_gpu.count("pending_copies") == 0


def repeats(numbers):
    return (np.diff(np.sort(numbers)) == 0).sum()


@pytest.mark.parametrize("flip", [1, 1 << 15, 1 << 16, 1 << 31])
@pytest.mark.parametrize("word", [0, 0x3F80])
def test_what_a_change_adds_to_the_hash_is_as_good_as_random(word, flip):
    """Otherwise a change in one place would often cancel its opposite in another."""
    count = 1 << 20
    before, after = (
        shares_by_the_page(np.arange(count), np.uint64(it)) for it in (word, word ^ flip)
    )
    added = after - before
    assert repeats(added) == 0
    for high, low in itertools.combinations(added.view("<u2").reshape(-1, 4).T, 2):
        assert 80 < repeats(high.astype(np.uint32) << 16 | low) < 175  # Chance gives 128.
