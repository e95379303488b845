"""The mode in which libraries load from memory: torch's own copies, taken over by the ring."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support.files import assert_same
from support.indices import shapes, valid_indices, wide_shapes
from support.libraries import GPU, Meter

import tensorlift
from tensorlift._move import copy_mode
from tensorlift._move.intercept import ring_copies


@pytest.fixture(autouse=True)
def small_copies_too(monkeypatch):
    monkeypatch.setattr(copy_mode, "_LEAST_BYTES", 1)


@pytest.fixture
def zeros(cuda):
    return lambda *shape, **options: tensorlift.move(torch.zeros(shape, **options), cuda)


@settings(max_examples=150)
@given(
    data=st.data(),
    shape=shapes | wide_shapes,
    dtype=st.sampled_from([torch.float32, torch.half]),
    turned=st.booleans(),
)
def test_any_view_arrives_as_torch_would_copy_it(zeros, data, shape, dtype, turned):
    source = torch.randn(shape)[data.draw(valid_indices(shape))]
    source = source.permute(data.draw(st.permutations(range(source.dim()))))
    target = zeros(*source.shape[:: -1 if turned else 1], dtype=dtype)
    target = target.permute([*range(source.dim())][:: -1 if turned else 1])
    with Meter() as meter, ring_copies():
        target.copy_(source)
        moved = source.to(GPU, dtype)
    assert meter.bytes == 2 * source.nbytes
    assert_same({"a": target, "b": moved}, dict.fromkeys("ab", source.to(dtype)))


def test_each_copy_is_complete_when_it_returns(zeros, request):
    if GPU != "cuda:0":
        request.getfixturevalue("fake_gpu").slow_down(3000)
    target, source = zeros(2, 1 << 20), torch.ones(1 << 20)
    with ring_copies():
        target[0].copy_(source)
        source.add_(1)
        target[1].copy_(source)
        target[1, -5:].copy_(source[:5] + 1)
        assert target[:, -6:].tolist() == [[1] * 6, [2] + [3] * 5]
        target[0].copy_(source)
        target[0].narrow(0, 0, 9).copy_(torch.zeros(9))
        assert (target[0] * 1).sum() == 2 * ((1 << 20) - 9)


def test_failed_copy_raises(fake_gpu):
    fake_gpu.fail("cuMemcpyHtoDAsync_v2")
    with pytest.raises(tensorlift.TransferError), ring_copies():
        torch.ones(1 << 20).to(GPU)


def test_broadcasts_and_recorded_copies_stay_torchs(zeros):
    target, leaf = zeros(3, 2), torch.ones(2, requires_grad=True)
    with Meter() as meter, ring_copies():
        target.copy_(torch.ones(2))
        target.copy_(torch.ones(2).expand(3, 2))
        leaf.to(GPU).sum().backward()
    assert (meter.bytes, leaf.grad.tolist(), target.sum()) == (0, [1, 1], 6)


def test_failure_in_the_middle_keeps_its_cause(fake_gpu):
    fake_gpu.fail("cuMemcpyHtoDAsync_v2", after=3)
    with pytest.raises(tensorlift.TransferError, match="cuMemcpy"), ring_copies():
        [torch.ones(9).to(GPU) for _ in range(600)]
