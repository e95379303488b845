"""The native pump under ThreadSanitizer and AddressSanitizer."""

import json
import platform
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.fake_gpu import NATIVE_TESTS, build_driver, compile_cpp

NATIVE = NATIVE_TESTS.parent.parent / "native"


@pytest.mark.slow
@pytest.mark.parametrize("sanitizer", ["thread", "address,undefined"])
def test_random_jobs_with_faults_and_cancellations(tmp_path, sanitizer):
    flags = [f"-fsanitize={sanitizer}", "-fno-sanitize-recover=all", "-g1"]
    sources = [NATIVE_TESTS / "stress.cpp", *set(NATIVE.rglob("*.cpp")) - {NATIVE / "module.cpp"}]
    objects = [tmp_path / f"{source.stem}.o" for source in sources]

    def compile_one(source, target):
        compile_cpp(*flags, "-Wall", "-Wextra", f"-I{NATIVE}", "-c", source, "-o", target)

    with ThreadPoolExecutor(4) as pool:
        driver = pool.submit(build_driver, tmp_path, *flags)
        list(pool.map(compile_one, sources, objects))
    program = tmp_path / "stress"
    compile_cpp(*flags, *objects, driver.result(), f"-Wl,-rpath,{tmp_path}", "-ldl", "-o", program)

    # Older sanitizers cannot cope with as much address randomisation as newer kernels apply.
    fixed_addresses = ["setarch", platform.machine(), "-R"]
    if subprocess.run([*fixed_addresses, "true"], capture_output=True).returncode:
        fixed_addresses = []
    command = [*fixed_addresses, program, tmp_path / "data", "150"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-6000:]
    outcomes = json.loads(result.stdout)
    assert outcomes["completed"] > 400
    assert outcomes["failed"] > 10
    assert outcomes["cancelled"] > 50
