"""Importing, forking and exiting."""

import importlib.metadata
import os
import subprocess
import sys

import pytest
import torch
from support.files import write_file

import tensorlift


def test_import_brings_no_framework_driver_or_thread(model_file, run_python):
    script = """
        import os, tensorlift
        with tensorlift.open(sys.argv[1]) as checkpoint:
            assert checkpoint["step"].dtype == "I64"
        assert not {"torch", "numpy", "jax", "safetensors", "tqdm", "typer"} & set(sys.modules)
        assert len(os.listdir("/proc/self/task")) == 1
        tensorlift.load(sys.argv[1], framework="numpy")
        assert "torch" not in sys.modules
        print("libcuda" in open("/proc/self/maps").read())
    """
    assert run_python(script, model_file).stdout == "False\n"


def test_the_package_has_its_own_version_beside_that_of_the_safetensors_api(cli, monkeypatch):
    assert tensorlift.__version__ == importlib.metadata.version("safetensors")
    monkeypatch.setattr(importlib.metadata, "version", {"tensorlift": "1.2.3"}.get)
    assert cli("--version").out == "tensorlift 1.2.3\n"
    assert cli("doctor", "--json").json["version"] == "1.2.3"


def test_forked_children_load_on_the_cpu_while_the_parent_pumps(model_file, cuda, run_python):
    script = """
        import os, threading, safetensors.torch, tensorlift
        from support.files import assert_same, raw

        path = sys.argv[1]
        expected = safetensors.torch.load_file(path)
        head = raw(expected["head"])
        inherited = tensorlift.open(path)
        inherited.load(device="cuda")
        over = threading.Event()
        loads = []

        def keep_loading():
            while not over.is_set():
                loads[:] = [tensorlift.load(path, device="cuda")]

        thread = threading.Thread(target=keep_loading)
        thread.start()
        for _ in range(8):
            if (child := os.fork()) == 0:
                right = inherited.load(framework="numpy")["head"].tobytes() == head
                tensorlift.release()
                os._exit(0 if right else 1)
            print(os.waitpid(child, 0)[1])
        over.set()
        thread.join()
        assert_same(loads[0], expected)
    """
    assert run_python(script, model_file, cuda=True).stdout.split() == ["0"] * 8


def test_forked_child_never_touches_the_parents_driver(model_file, fake_driver, run_python):
    script = """
        import os, tensorlift
        tensorlift.load(sys.argv[1], device="cuda")
        if os.fork() == 0:
            calls = gpu.count("cuCtxPushCurrent_v2")
            try:
                tensorlift.load(sys.argv[1], device="cuda", select=["step"])
            except tensorlift.TransferError as error:
                print(error, file=sys.stderr)
            print(gpu.count("cuCtxPushCurrent_v2") - calls)
            sys.exit()
        assert os.wait()[1] == 0
    """
    result = run_python(script, model_file, cuda=True)
    assert result.stdout == "0\n"
    assert "forked child" in result.stderr


def test_exit_in_the_middle_of_loads_is_clean(tmp_path, device, run_python):
    path = write_file(tmp_path / "large", {"w": torch.zeros(256 << 20, dtype=torch.uint8)})
    script = """
        import atexit, threading, torch
        # On the CPU this comes before the import, and so runs after tensorlift's own handler.
        atexit.register(lambda: print(len(tensorlift.load(sys.argv[1]))))
        import tensorlift
        from tensorlift._pump import NativeJob
        from tensorlift._pump.compiled import NATIVE_PROBLEM
        from tensorlift._pump.portable.threads import ThreadedJob

        waiting, job = threading.Semaphore(0), ThreadedJob if NATIVE_PROBLEM else NativeJob
        wait = job.wait
        job.wait = lambda *arguments: (waiting.release(), wait(*arguments))
        slowly = tensorlift.IO(threads=1, chunk_bytes=65536)

        def load():
            tensorlift.load(sys.argv[1], device=sys.argv[2], io=slowly)

        for _ in range(3):
            threading.Thread(target=load, daemon=True).start()
        for _ in range(3):
            waiting.acquire()
    """
    result = run_python(script, path, device, cuda=device == "cuda")
    assert (result.stdout, result.stderr) == ("1\n", "")


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two CPUs")
@pytest.mark.parametrize("limit", ["affinity", "cpu.max", "cfs_quota", "none"])
def test_threads_follow_the_cpus_that_the_process_may_use(model_file, tmp_path, run_python, limit):
    (tmp_path / "a/b").mkdir(parents=True)
    (tmp_path / "cpu").mkdir()
    (tmp_path / "membership").write_text("3:cpu,cpuacct:/x\n0::/a/b\n")
    (tmp_path / "a/b/cpu.max").write_text("max 100000\n")
    (tmp_path / "a/cpu.max").write_text(f"{50000 if limit == 'cpu.max' else 'max'} 100000\n")
    (tmp_path / "cpu/cpu.cfs_quota_us").write_text("100000" if limit == "cfs_quota" else "-1")
    (tmp_path / "cpu/cpu.cfs_period_us").write_text("100000")
    script = """
        import os, pathlib, tensorlift
        from tensorlift._os.system import machine
        machine._CGROUPS = pathlib.Path(sys.argv[2])
        machine._MEMBERSHIP = machine._CGROUPS / "membership"
        cpus = sorted(os.sched_getaffinity(0))
        os.sched_setaffinity(0, cpus[: 1 if sys.argv[3] == "affinity" else 2])
        import numpy, ml_dtypes
        before = len(os.listdir("/proc/self/task"))
        # From memory, since a file that the kernel has partly evicted would get more threads.
        tensorlift.load(pathlib.Path(sys.argv[1]).read_bytes(), framework="numpy")
        print(len(os.listdir("/proc/self/task")) - before)
    """
    threads = int(run_python(script, model_file, tmp_path, limit).stdout)
    assert threads == (2 if limit == "none" else 1)


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two CPUs")
@pytest.mark.parametrize("count", [1, 2])
def test_workers_get_the_cpus_of_the_process_under_openmp_binding(model_file, count):
    script = """if True:
        import os, pathlib, sys
        os.sched_setaffinity(0, given := set(sorted(os.sched_getaffinity(0))[: int(sys.argv[2])]))
        import torch, tensorlift
        assert len(os.sched_getaffinity(0)) == 1
        tensorlift.load(pathlib.Path(sys.argv[1]).read_bytes())
        tasks = pathlib.Path("/proc/self/task").iterdir()
        workers = [int(it.name) for it in tasks if (it / "comm").read_text() == "tensorlift\\n"]
        assert workers and all(os.sched_getaffinity(it) == given for it in workers)
        assert len(os.sched_getaffinity(0)) == 1

        # The benchmark starts its trials with all CPUs, and `--cpus` then takes some away.
        from tensorlift._os import machine
        machine.undo_binding()
        assert os.sched_getaffinity(0) == given
        machine.restrict_to_cpus(1)
        assert machine.usable_cpus() == 1
    """
    environment = os.environ | {"OMP_PROC_BIND": "true"}
    subprocess.run(
        [sys.executable, "-c", script, model_file, str(count)], env=environment, check=True
    )
