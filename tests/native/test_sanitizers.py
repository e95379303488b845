"""The native pump and codec under ThreadSanitizer and AddressSanitizer."""

import json
import platform
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.fake_gpu import NATIVE, NATIVE_TESTS, build_driver, compile_cpp


def outcomes_of(*command):
    # Older sanitizers cannot cope with as much address randomisation as newer kernels apply.
    fixed_addresses = ["setarch", platform.machine(), "-R"]
    if subprocess.run([*fixed_addresses, "true"], capture_output=True).returncode:
        fixed_addresses = []
    result = subprocess.run([*fixed_addresses, *command], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-6000:]
    return json.loads(result.stdout)


@pytest.mark.slow
def test_damaged_frames_keep_every_decoder_in_bounds(tmp_path):
    flags = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all", "-g1"]
    sources = [NATIVE / it for it in ("packing/pack.cpp", "packing/unpack.cpp", "os/threads.cpp")]
    compile_cpp(*flags, NATIVE_TESTS / "fuzz_packing.cpp", *sources, "-o", tmp_path / "fuzz")
    outcomes = outcomes_of(tmp_path / "fuzz", "5000")
    assert min(outcomes["accepted"], outcomes["refused"]) > 1000


@pytest.mark.slow
def test_damaged_changes_stay_in_bounds(tmp_path):
    flags = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all", "-g1"]
    names = ("delta/apply", "delta/arrange", "delta/find", "delta/host_runner", "core/crc32c")
    sources = [NATIVE / f"{it}.cpp" for it in (*names, "os/threads")]
    compile_cpp(*flags, NATIVE_TESTS / "fuzz_delta.cpp", *sources, "-o", tmp_path / "fuzz")
    outcomes = outcomes_of(tmp_path / "fuzz", "5000")
    assert min(outcomes["accepted"], outcomes["refused"]) > 1000


@pytest.mark.slow
@pytest.mark.parametrize("sanitizer", ["thread", "address,undefined"])
def test_random_jobs_with_faults_and_cancellations(tmp_path, sanitizer):
    flags = [f"-fsanitize={sanitizer}", "-fno-sanitize-recover=all", "-g1"]
    folders = ("checksum", "core", "cuda", "os")
    of_the_pump = [it for name in folders for it in (NATIVE / name).glob("*.cpp")]
    sources = [NATIVE_TESTS / "stress.cpp", *of_the_pump]
    objects = [tmp_path / f"{source.stem}.o" for source in sources]

    def compile_one(source, target):
        compile_cpp(*flags, "-Wall", "-Wextra", "-c", source, "-o", target)

    with ThreadPoolExecutor(4) as pool:
        driver = pool.submit(build_driver, tmp_path, *flags)
        list(pool.map(compile_one, sources, objects))
    program = tmp_path / "stress"
    compile_cpp(*flags, *objects, driver.result(), f"-Wl,-rpath,{tmp_path}", "-ldl", "-o", program)

    outcomes = outcomes_of(program, tmp_path / "data", "150")
    assert outcomes["completed"] > 400
    assert outcomes["failed"] > 10
    assert outcomes["cancelled"] > 50
