"""`warm` fills the page cache in the background, and does nothing else."""

import subprocess
import sys

import pytest
from support.files import assert_same, write_sharded

import tensorlift
from tensorlift._bench import disk


@pytest.fixture
def cold_files(tmp_path, tensors):
    write_sharded(tmp_path, tensors, variant=".fp16")
    files = list(map(str, tmp_path.glob("*.safetensors")))
    disk.evict(files)
    if disk.cached_share(files) != 0:
        pytest.skip("this filesystem keeps its files cached")
    return files


def test_next_load_is_a_cached_one(tmp_path, cold_files, tensors):
    assert tensorlift.warm(tmp_path, variant="fp16").result() is None
    with tensorlift.open(tmp_path) as checkpoint:
        assert_same(checkpoint.load(), tensors)
    assert checkpoint.report.cache == "read"


def test_files_that_do_not_fit_are_left_alone(tmp_path, cold_files, monkeypatch):
    monkeypatch.setattr("tensorlift._pump.settings.available_memory", lambda: 1 << 20)
    tensorlift.warm(tmp_path).result()
    assert disk.cached_share(cold_files) < 0.5


def test_pipeline_stands_for_its_components(tmp_path, tensors):
    (tmp_path / "model_index.json").write_text("{}")
    for part in ("unet", "vae"):
        tensorlift.save(tensors, tmp_path / part, stem="diffusion_pytorch_model")
    disk.evict(files := list(map(str, tmp_path.glob("*/*.safetensors"))))
    tensorlift.warm(tmp_path).result()
    assert (len(files), disk.cached_share(files)) == (2, 1)


def test_errors_go_to_the_future(tmp_path):
    future = tensorlift.warm(tmp_path / "absent")
    with pytest.raises(FileNotFoundError, match="absent"):
        future.result()


def test_it_needs_no_framework_or_driver_and_does_not_hold_up_the_exit(model_file):
    script = """if True:
        import sys, threading, tensorlift
        from tensorlift._pump import File
        File.cached_share, reached = lambda file: 0, threading.Event()
        File.read_into_cache = lambda *_: (reached.set(), threading.Event().wait())
        future = tensorlift.warm(sys.argv[1])
        reached.wait()
        assert not future.done() and not {"torch", "numpy", "jax"} & set(sys.modules)
        assert "libcuda" not in open("/proc/self/maps").read()
    """
    subprocess.run([sys.executable, "-c", script, model_file], check=True, timeout=60)


def test_run_warms_in_its_first_process(tmp_path, cold_files):
    (tmp_path / "program.py").write_text(
        "import os, threading\n"
        "assert 'TENSORLIFT_WARM' not in os.environ\n"
        "[it.join() for it in threading.enumerate() if it.name == 'tensorlift warm']\n"
    )
    run = [sys.executable, "-m", "tensorlift", "run", "--warm"]
    subprocess.run([*run, tmp_path, tmp_path / "program.py"], check=True)
    assert disk.cached_share(cold_files) == 1
    failed = subprocess.run([*run, "absent", "program.py"], cwd=tmp_path, capture_output=True)
    assert (failed.returncode, failed.stderr) == (
        2,
        b"tensorlift: absent: No such file or directory\n",
    )
