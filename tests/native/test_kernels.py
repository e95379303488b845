"""The PTX that the library embeds."""

import runpy

import pytest
from support.fake_gpu import NATIVE

COMPILER = runpy.run_path(str(NATIVE / "cuda" / "compile_kernels.py"))


@pytest.mark.parametrize("kernel", COMPILER["KERNELS"], ids=lambda it: it.parent.name)
def test_embedded_kernel_is_compiled_from_its_sources(kernel):
    ptx = kernel.with_name("kernel_ptx.inc").read_text()
    assert COMPILER["digest_of"](kernel) in ptx, "run `make kernel`"
    # Such memory is slow, and the driver sets it aside for every thread that the GPU can run.
    assert ".local" not in ptx
