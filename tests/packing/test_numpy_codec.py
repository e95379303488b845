"""The NumPy codec against the native one: the same bytes, and the same verdict on damage."""

import numpy as np
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support.files import random_tensor, raw
from support.packed import FRAME, weights

from tensorlift._encodings.packed import numpy_codec
from tensorlift._pump import _native, address_of

THREADS = (3, ())
MAKERS = [
    lambda count, dtype: weights(count, dtype=dtype),
    lambda count, dtype: random_tensor((count,), dtype),
    lambda count, dtype: torch.ones(count, dtype=dtype),
]
tensors = st.builds(
    lambda make, count, dtype: make(count, dtype),
    st.sampled_from(MAKERS),
    st.sampled_from([1, 1023, 1024, 5000, FRAME, 4 * FRAME + 77]),
    st.sampled_from([torch.bfloat16, torch.float32]),
)


def pack(codec, tensor, sizes=None):
    values = (tensor.data_ptr(), len(tensor), tensor.itemsize)
    sizes = sizes or codec.measure_frames(*values, *THREADS)
    frames = bytearray(b"\xff" * sum(sizes))
    same = codec.pack_frames(*values, sizes, address_of(frames), len(frames), *THREADS)
    return (sizes, frames) if same else None


def unpack(codec, tensor, sizes, frames, first, last):
    target = np.zeros((last - first) * tensor.itemsize, np.uint8)
    values = (len(tensor), tensor.itemsize, first, last)
    run = (address_of(frames), len(frames), sizes, *values, address_of(target), len(target))
    return target.tobytes() if codec.unpack_on_host([run], *THREADS) is None else None


@settings(max_examples=50)
@given(tensor=tensors, data=st.data())
def test_frames_are_the_native_ones_and_any_part_unpacks(tensor, data):
    packed = pack(numpy_codec, tensor)
    assert packed == pack(_native, tensor)
    assert unpack(numpy_codec, tensor, *packed, 0, len(tensor)) == raw(tensor)
    first = data.draw(st.integers(0, len(tensor) - 1))
    last = data.draw(st.integers(first + 1, len(tensor)))
    assert unpack(numpy_codec, tensor, *packed, first, last) == raw(tensor[first:last])


def test_damage_gets_the_native_verdict():
    tensor, verdicts = weights(3500), set()
    sizes, frames = pack(_native, tensor)
    for at in [*range(64), *range(64, len(frames), 23)]:
        damaged = frames.copy()
        damaged[at] ^= 1 << at % 8
        for part in ((0, 3500), (1100, 1200), (3400, 3500)):
            found = unpack(numpy_codec, tensor, sizes, damaged, *part)
            assert found == unpack(_native, tensor, sizes, damaged, *part), (at, part)
            verdicts.add(found is None)
    assert verdicts == {True, False}


def test_values_that_changed_after_measuring_are_noticed():
    sizes, _ = pack(numpy_codec, torch.ones(5000))
    assert pack(numpy_codec, random_tensor((5000,)), sizes) is None
