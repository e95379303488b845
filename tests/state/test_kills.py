"""The manual's training loop survives kills. TENSORLIFT_TEST_KILLS sets how many."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

KILLS = int(os.environ.get("TENSORLIFT_TEST_KILLS", 6))


@pytest.mark.slow
@pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_killed_run_ends_with_the_same_weights(where, tmp_path):
    settings = {"CUBLAS_WORKSPACE_CONFIG": ":4096:8"}
    if where == "cpu" and torch.cuda.is_available():
        settings["CUDA_VISIBLE_DEVICES"] = ""
    result = subprocess.run(
        [sys.executable, Path(__file__).with_name("killed_run.py"), where, str(KILLS)],
        cwd=tmp_path,
        env=os.environ | settings,
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    print(hits := json.loads(result.stdout))
    assert hits["in a save"] >= 1
    assert hits["steps resumed from"] >= 2
