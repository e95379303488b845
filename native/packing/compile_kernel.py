"""Compiles kernel.cu to kernel_ptx.inc. Its argument is the path of NVIDIA's libnvrtc."""

import ctypes
import hashlib
import sys
from pathlib import Path

HERE = Path(__file__).parent
SOURCES = ("kernel.cu", "kernel.h", "frame.h")
# The driver compiles PTX for the GPU at hand, if that is of this generation (Turing) or later.
OPTIONS = (b"--gpu-architecture=compute_75", b"--std=c++17", b"-I" + bytes(HERE))


def digest_of_sources() -> str:
    """A test compares it, so that the embedded kernel cannot fall behind its source."""
    return hashlib.sha256(b"".join((HERE / name).read_bytes() for name in SOURCES)).hexdigest()


def compile_to_ptx(library: str) -> str:
    nvrtc, program = ctypes.CDLL(library), ctypes.c_void_p()

    def result(kind: str) -> str:
        size = ctypes.c_size_t()
        getattr(nvrtc, f"nvrtcGet{kind}Size")(program, ctypes.byref(size))
        getattr(nvrtc, f"nvrtcGet{kind}")(program, text := ctypes.create_string_buffer(size.value))
        return text.value.decode()

    source = (HERE / "kernel.cu").read_bytes()
    nvrtc.nvrtcCreateProgram(ctypes.byref(program), source, b"kernel.cu", 0, None, None)
    options = (ctypes.c_char_p * len(OPTIONS))(*OPTIONS)
    if nvrtc.nvrtcCompileProgram(program, len(OPTIONS), options):
        sys.exit(result("ProgramLog"))
    return result("PTX")


if __name__ == "__main__":
    ptx = compile_to_ptx(sys.argv[1]).splitlines()
    # Constants are inlined, and yet the driver would allocate memory for each.
    lines = [line.rstrip() for line in ptx if line.strip() and not line.startswith(".global")]
    assert not any("_INTERNAL_" in line for line in lines), "the kernel uses a global"
    heading = f"// Written by `make kernel`, from sources with the digest\n// {digest_of_sources()}"
    (HERE / "kernel_ptx.inc").write_text("\n".join([heading, 'R"ptx(', *lines, ')ptx"\n']))
