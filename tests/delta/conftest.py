import pytest
from support.deltas import Bench

from tensorlift._encodings.delta import numpy_codec


@pytest.fixture
def bench(device, place):
    """The codec on the CPU or on the GPU, with memory there."""
    bench = Bench(device, lambda tensor: place({"it": tensor})["it"])
    if bench.codec is None:
        pytest.skip("only the native module has kernels")
    return bench


@pytest.fixture
def portable():
    bench = Bench()
    bench.codec._calls = numpy_codec
    return bench
