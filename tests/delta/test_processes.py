"""Deltas among real processes. TENSORLIFT_TEST_KILLS sets how many kills."""

import json
import os
from pathlib import Path

import pytest
import torch

KILLS = int(os.environ.get("TENSORLIFT_TEST_KILLS", 2))

pytestmark = pytest.mark.slow
GPU = pytest.param("cuda", marks=pytest.mark.gpu)


@pytest.fixture
def run_script(fork_server, tmp_path):
    def run(name, where, *arguments):
        settings = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
        settings |= {} if where == "cuda" else {"CUDA_VISIBLE_DEVICES": ""}
        script = Path(__file__).with_name(name)
        done = fork_server.run(
            script, *arguments, environments=[settings], cwd=tmp_path, timeout=280
        )
        assert done.returncode == 0, done.stderr[-9000:]
        return done.stdout

    return run


@pytest.mark.parametrize("where", ["cpu", "bucket", GPU])
def test_follower_has_the_trainers_bits_whoever_is_killed(run_script, request, where):
    url = request.getfixturevalue("s3").url if where == "bucket" else ""
    print(hits := json.loads(run_script("killed_pair.py", where, KILLS, url).splitlines()[-1]))
    assert hits["updates"] > 2 * KILLS
    assert hits["in place"] >= KILLS


@pytest.mark.skipif(torch.__version__ < "2.5", reason="needs torch.distributed.tensor")
@pytest.mark.parametrize("where", ["cpu", GPU])
def test_ranks_compare_publish_and_follow_their_own_parts(run_script, where):
    assert run_script("deltas_on_ranks.py", where, where) == "done\n"
