"""A long mixed run. ENDURANCE_OPERATIONS=1000 gives the full one."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

OPERATIONS = int(os.environ.get("ENDURANCE_OPERATIONS", 200))


@pytest.mark.timeout(300 + OPERATIONS)
@pytest.mark.native
def test_many_threads_with_cancellations_and_faults(tmp_path, cuda, request):
    fake = [] if torch.cuda.is_available() else [request.getfixturevalue("fake_driver").path]
    script = Path(__file__).with_name("endurance.py")
    command = [sys.executable, script, tmp_path, str(OPERATIONS), *fake]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    print(result.stdout)
    seen = json.loads(result.stdout)
    assert sum(seen["outcomes"].values()) == OPERATIONS
    assert {"load", "save", "cancelled", "fault"} <= seen["outcomes"].keys()
    assert seen["leftovers"] == []
    _, early, *_, last = seen["samples"]
    assert last["host_mib"] <= early["host_mib"] + 16
    assert last["threads"] <= early["threads"] + 1  # A background save's may be ending.
    assert last["descriptors"] == early["descriptors"]
    assert (last["gpu_bytes"], last["pinned_bytes"]) == (0, 0)
    assert any(sample["peak_window_bytes"] for sample in seen["samples"])
    assert not any(sample["window_bytes"] for sample in seen["samples"])


def test_forked_data_loader_workers_load_on_the_cpu(model_file, cuda, run_python):
    script = """
        import safetensors.torch, tensorlift, tensorlift.torch, torch
        from support.files import assert_same

        path = sys.argv[1]
        stream = tensorlift.stream(path, device="cuda", read_ahead_bytes=0)
        taken = dict([next(stream)])
        calls = [tensorlift.load, tensorlift.torch.load_file]
        loader = torch.utils.data.DataLoader(
            calls * 3,
            batch_size=None,
            collate_fn=lambda call: {"head": call(path)["head"].clone()},
            num_workers=2,
            multiprocessing_context="fork",
        )
        expected = safetensors.torch.load_file(path)
        for loaded in loader:
            assert_same(loaded, {"head": expected["head"]})
            print("right")
        assert_same(taken | dict(stream), expected)
    """
    assert run_python(script, model_file, cuda=True).stdout.split() == ["right"] * 6


@pytest.mark.parametrize("ending", ["pass", "for _ in stream: sys.exit()"])
def test_exit_in_the_middle_of_a_stream_is_clean(model_file, cuda, run_python, ending):
    script = f"""
        import tensorlift
        slowly = tensorlift.IO(threads=1, chunk_bytes=65536)
        streams = [
            tensorlift.stream(sys.argv[1], device="cuda", dtype=dtype, io=slowly)
            for dtype in (None, "float16")
        ]
        for stream in streams:
            print(next(stream)[0])
        {ending}
    """
    result = run_python(script, model_file, cuda=True)
    assert (result.stdout.split(), result.stderr) == (["step", "step"], "")
