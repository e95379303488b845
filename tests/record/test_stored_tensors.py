"""Whatever a loader does with a stored tensor gives what it would with the real one."""

import contextlib
import copy
import gc
import io
import os
import weakref

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support.damage import flip_bit
from support.files import assert_same
from support.indices import valid_indices
from support.libraries import GPU, is_mapped
from torch.utils._python_dispatch import TorchDispatchMode

import tensorlift
from tensorlift._record import recording as recording_module
from tensorlift._record.recording import Recording

FLOATS = [torch.bfloat16, torch.float16, torch.float32]


def weights(shape=(4, 6, 10), dtype=torch.bfloat16):
    generator = torch.Generator().manual_seed(0)
    return {name: torch.randn(shape, generator=generator).to(dtype) for name in "ab"}


@contextlib.contextmanager
def recorded(files):
    with Recording() as recording:
        recording.open(files)
        yield recording, dict(recording.tensors(files))


def bytes_read(recording):
    return sum(recording.copier.bytes_to.values())


def unrecorded(recording):
    return int(recording.summary().rpartition("memory. ")[2].split()[0])


@st.composite
def operations(draw, like):
    """A function of two tensors that are like this one."""
    rank, dims = like.dim(), st.integers(-like.dim(), max(like.dim() - 1, 0))
    index, order = draw(valid_indices(tuple(like.shape))), draw(st.permutations(range(rank)))
    dim, dtype = draw(dims), draw(st.sampled_from(FLOATS))
    choices = [
        lambda a, b: a[index],
        lambda a, b: a.permute(order),
        lambda a, b: a.to(dtype),
        lambda a, b: a.contiguous(),
        lambda a, b: a.clone(),
        lambda a, b: a.reshape(-1),
        lambda a, b: torch.stack([a, b, a], dim),
        lambda a, b: a.unsqueeze(0).expand(2, *a.shape),
        lambda a, b: a.data,
        lambda a, b: a * 2,
    ]
    if rank and like.numel():
        choices += [
            lambda a, b: torch.cat([a, b.narrow(dim, 0, 1), a], dim),
            lambda a, b: a.chunk(3, dim)[-1],
            lambda a, b: a.unbind(dim)[-1],
            lambda a, b: a.unflatten(dim, (2 - a.shape[dim] % 2, -1)),
        ]
    return draw(st.sampled_from(choices))


@pytest.mark.parametrize(
    "options", [{}, {"pack": True, "checksums": True}], ids=["plain", "packed"]
)
def test_any_chain_of_operations_gives_torchs_bits(saved, place, options):
    real = weights((4, 6, 1000 if options else 10))
    files = saved(real, **options)
    assert all(it.stored_nbytes < it.nbytes for it in tensorlift.open(files).values()) == bool(
        options
    )

    @settings(max_examples=150)
    @given(st.data(), st.sampled_from(FLOATS), st.booleans(), st.booleans())
    def check(data, dtype, turned, inference):
        with recorded(files) as (_, stored), torch.inference_mode(inference):
            pairs = [list(real.values()), list(stored.values())]
            for _ in range(data.draw(st.integers(0, 4))):
                operation = data.draw(operations(pairs[0][0]))
                pairs = [[operation(a, b), operation(b, a)] for a, b in pairs]
            (expected, _), (source, _) = pairs
            assert (source.shape, source.dtype) == (expected.shape, expected.dtype)
            order = [*range(source.dim())][:: -1 if turned else 1]
            blank = torch.zeros([source.shape[d] for d in order], dtype=dtype)
            target = place({"target": blank})["target"].permute(order)
            target.copy_(source)
            assert_same({"copy": target}, {"copy": expected.to(dtype)})

    check()


@pytest.mark.parametrize(
    "operation",
    [
        lambda a, b: a.narrow(0, 1, 2),
        lambda a, b: a.narrow(2, 5, 5).transpose(0, 2),
        lambda a, b: a[1].t().contiguous(),
        lambda a, b: a.view(24, 10)[3:9],
        lambda a, b: a[..., ::2].float(),
        lambda a, b: a.view(torch.int16)[2],
        lambda a, b: torch.cat([torch.stack([a[0], a[1]]), torch.stack([b[0], b[1]])], 1),
        lambda a, b: torch.cat([a, b], 1).narrow(1, 4, 4),
        lambda a, b: torch.stack([a, b], 1).flatten(0, 1),
    ],
)
@pytest.mark.parametrize("inference", [False, True])
def test_views_casts_and_joins_read_only_what_is_copied(saved, place, operation, inference):
    real = weights()
    expected = operation(*real.values())
    target = place({"target": torch.zeros(expected.shape, dtype=expected.dtype)})["target"]
    with recorded(saved(real)) as (recording, stored), torch.inference_mode(inference):
        source = operation(*stored.values())
        assert bytes_read(recording) == 0
        target.copy_(source)
        assert (bytes_read(recording), unrecorded(recording)) == (2 * expected.numel(), 0)
        del source, stored
    assert_same({"copy": target}, {"copy": expected})


def round_trip(tensor):
    torch.save(tensor, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


def as_data(tensor):
    parameter = torch.nn.Parameter(torch.zeros(1))
    parameter.data = tensor
    return parameter.detach()


@pytest.mark.parametrize(
    "use",
    [
        lambda w: torch.tensor(w[0, 0, 0].item()),
        lambda w: torch.tensor(float(w[1, 1, 1])),
        lambda w: torch.tensor(w.tolist()),
        lambda w: torch.from_numpy(w.numpy()),
        lambda w: torch.from_numpy(np.asarray(w[1])),
        lambda w: torch.from_dlpack(w),
        lambda w: torch.tensor(len(repr(w) + f"{w[0, 0, 0]:.3f}")),
        lambda w: w.to(torch.float8_e4m3fn).float(),
        lambda w: w.to(torch.int32),
        lambda w: w.half().float() + 0,
        lambda w: w.view(torch.uint8),
        lambda w: w[torch.tensor([2, 0])],
        lambda w: torch.nn.functional.pad(w, (0, 3)),
        lambda w: torch.cat([w, torch.ones(1, 6, 10)]),
        lambda w: torch.zeros(2, 4, 6, 10).copy_(w),
        lambda w: torch.zeros(3).fill_(w[0, 0, 1]),
        lambda w: w.as_strided((5, 5), (1, 2), 3),
        lambda w: w.unsqueeze_(0).transpose_(0, 2),
        lambda w: torch.add(torch.ones(2), 1, out=w.resize_(0)),
        lambda w: torch.nn.Parameter(w) * 1,
        lambda w: torch.nn.Parameter(w.mul_(2)) * 1,
        lambda w: copy.deepcopy(w),
        round_trip,
        as_data,
    ],
)
@pytest.mark.parametrize("inference", [False, True])
def test_anything_else_gets_real_values(saved, use, inference):
    real = weights(dtype=torch.float32)
    with recorded(saved(real)) as (_, stored), torch.inference_mode(inference):
        found, expected = use(stored["a"]), use(real["a"])
        assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
        assert torch.equal(found, expected)


def test_arithmetic_on_a_part_reads_that_part_and_is_counted(saved):
    with recorded(saved(real := weights())) as (recording, stored):
        assert torch.equal(stored["a"][1] * 2, real["a"][1] * 2)
        assert (bytes_read(recording), unrecorded(recording)) == (real["a"][1].nbytes, 1)


def test_a_loop_over_one_tensor_does_not_read_it_again_each_time(saved):
    with recorded(saved(real := weights())) as (recording, stored):
        for _ in range(20):
            stored["a"].sum()
        assert bytes_read(recording) == 2 * real["a"].nbytes


def test_a_write_shows_in_every_view_and_in_no_earlier_copy(saved, place):
    def program(a, b):
        view, joined, cast = a[1], torch.cat([a, b]), a.float()
        a[1, 2].mul_(3)
        b.data[0] = 7
        b[1:3].copy_(a[:2])
        results = {"view": view, "joined": joined, "cast": cast, "later": torch.stack([a, b])}
        targets = place({k: torch.zeros(v.shape, dtype=v.dtype) for k, v in results.items()})
        return {name: targets[name].copy_(it) for name, it in results.items()}

    with recorded(saved(real := weights())) as (_, stored):
        assert_same(program(**stored), program(**real))


def test_a_move_to_the_gpu_gives_a_real_tensor(saved, cuda):
    with recorded(saved(real := weights())) as (recording, stored):
        moved = stored["a"][1:3].transpose(0, 1).to(GPU, torch.float32)
        assert (type(moved), moved.stride()) == (torch.Tensor, (10, 60, 1))
        assert [(it.kind, n) for it, n in recording.copier.bytes_to.items()] == [("gpu", 240)]
    assert_same({"a": moved}, {"a": real["a"][1:3].transpose(0, 1).float()})


def test_a_dispatch_mode_sees_the_copy_and_a_meta_target_reads_nothing(saved):
    class Counting(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.append(func)
            return func(*args, **kwargs or {})

    seen, target = [], torch.empty(4, 6, 10, device="meta")
    with recorded(saved(weights())) as (recording, stored):
        with Counting():
            target.copy_(stored["a"])
        assert (seen, bytes_read(recording)) == ([torch.ops.aten.copy_.default], 0)


def test_memory_that_is_taken_past_every_hook_is_refused(saved):
    with recorded(saved(weights())) as (_, stored), pytest.raises(RuntimeError, match="pointer"):
        torch.utils.dlpack.to_dlpack(stored["a"])


def test_tensors_that_a_loader_keeps_outlive_their_file(saved):
    (file,) = saved(real := weights(dtype=torch.float32))
    with recorded([file]) as (_, stored):
        kept = {"a": stored["a"], "row": stored["a"][1], "both": torch.cat([*stored.values()])}
        kept["a"].note = "mine"
        kept["parameter"] = torch.nn.Parameter(stored.pop("b"))
    os.truncate(file, 0)

    expected = {"row": real["a"][1], "both": torch.cat([*real.values()]), "parameter": real["b"]}
    assert_same({k: v.detach() for k, v in kept.items()}, {"a": real["a"]} | expected)
    assert [type(it) for it in kept.values()] == [torch.Tensor] * 3 + [torch.nn.Parameter]
    assert kept["a"].note == "mine"
    kept["row"].zero_()
    assert kept["a"][1].count_nonzero() == 0


@pytest.mark.parametrize("keep", [lambda a: [a], lambda a: [it.float() for it in a.chunk(2)]])
def test_tensors_that_a_loader_keeps_are_checked(saved, keep):
    (file,) = saved(weights(), checksums=True)
    flip_bit(file, "a")
    kept = []
    with pytest.raises(tensorlift.ChecksumError), recorded([file]) as (_, stored):
        kept += keep(stored.pop("a"))


def test_the_memory_of_a_large_tensor_is_that_of_its_file(saved, monkeypatch):
    monkeypatch.setattr(recording_module, "_MOST_BYTES_HELD", 100)
    (file,) = saved(real := weights(), checksums=True)
    flip_bit(file, "b")
    with recorded([file]) as (recording, stored):
        rows = stored["a"][1:3].view(torch.uint8)
        assert is_mapped(rows) == is_mapped(stored["b"][0]) is True
        assert (bytes_read(recording), unrecorded(recording)) == (0, 2)
        assert torch.equal(rows, real["a"][1:3].view(torch.uint8))
    with pytest.raises(tensorlift.ChecksumError), recorded([file]) as (_, stored):
        stored["b"].data_ptr()


def test_a_recording_keeps_no_target_alive(saved, place):
    target = place({"target": torch.zeros(4, 6, 10, dtype=torch.bfloat16)})["target"]
    with recorded(saved(weights())) as (recording, stored):
        target[2:].copy_(stored["b"][:2])
        del stored
    assert bytes_read(recording) == target[2:].nbytes
    storage = weakref.ref(target.untyped_storage())
    del target
    gc.collect()
    assert storage() is None
