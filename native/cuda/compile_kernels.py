"""Compiles each native/*/kernel.cu to kernel_ptx.inc. Its argument is NVIDIA's libnvrtc."""

import ctypes
import hashlib
import re
import sys
from pathlib import Path

NATIVE = Path(__file__).parent.parent
KERNELS = sorted(NATIVE.glob("*/kernel.cu"))
# The driver compiles PTX for the GPU at hand, if that is of this generation (Turing) or later.
OPTIONS = (b"--gpu-architecture=compute_75", b"--std=c++17", b"-I" + bytes(NATIVE))


def with_includes(source: Path) -> bytes:
    text = source.read_bytes()
    names = re.findall(r'^#include "(.+)"', text.decode(), re.MULTILINE)
    return text + b"".join(with_includes(NATIVE / name) for name in names)


def digest_of(kernel: Path) -> str:
    """A test compares it, so that an embedded kernel cannot fall behind its sources."""
    return hashlib.sha256(with_includes(kernel)).hexdigest()


def compile_to_ptx(kernel: Path, library: str) -> str:
    nvrtc, program = ctypes.CDLL(library), ctypes.c_void_p()

    def result(kind: str) -> str:
        size = ctypes.c_size_t()
        getattr(nvrtc, f"nvrtcGet{kind}Size")(program, ctypes.byref(size))
        getattr(nvrtc, f"nvrtcGet{kind}")(program, text := ctypes.create_string_buffer(size.value))
        return text.value.decode()

    source = kernel.read_bytes()
    nvrtc.nvrtcCreateProgram(ctypes.byref(program), source, bytes(kernel), 0, None, None)
    options = (ctypes.c_char_p * len(OPTIONS))(*OPTIONS)
    if nvrtc.nvrtcCompileProgram(program, len(OPTIONS), options):
        sys.exit(result("ProgramLog"))
    return result("PTX")


def embed(kernel: Path, library: str) -> None:
    ptx = compile_to_ptx(kernel, library).splitlines()
    # Constants are inlined, and yet the driver would allocate memory for each.
    lines = [line.rstrip() for line in ptx if line.strip() and not line.startswith(".global")]
    assert not any("_INTERNAL_" in line for line in lines), f"{kernel} uses a global"
    heading = f"// Written by `make kernel`, from sources with the digest\n// {digest_of(kernel)}"
    text = "\n".join([heading, 'R"ptx(', *lines, ')ptx"\n'])
    kernel.with_name("kernel_ptx.inc").write_text(text)


if __name__ == "__main__":
    for it in KERNELS:
        embed(it, sys.argv[1])
