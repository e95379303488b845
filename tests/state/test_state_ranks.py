"""`distributed.save_state` and `load_state`, on real ranks."""

import os
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.slow
@pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_fsdp_run_resumes_on_another_number_of_ranks(where, tmp_path):
    settings = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    if where == "cpu":
        settings["CUDA_VISIBLE_DEVICES"] = ""
    result = subprocess.run(
        [sys.executable, Path(__file__).with_name("on_state_ranks.py"), where, tmp_path],
        env=os.environ | settings,
        capture_output=True,
        text=True,
        timeout=200,
    )
    assert result.stdout.endswith("done\n"), result.stderr[:9000]
