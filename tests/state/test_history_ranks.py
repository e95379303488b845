"""`distributed.History`, on real ranks with FSDP2. TENSORLIFT_TEST_KILLS sets how many kills."""

import json
import os
from pathlib import Path

import pytest
import torch

import tensorlift

KILLS = int(os.environ.get("TENSORLIFT_TEST_KILLS", 3))

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(torch.__version__ < "2.6", reason="needs FSDP2"),
    pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]),
]


@pytest.fixture
def scenario(fork_server, where, tmp_path):
    def run(*arguments):
        settings = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
        settings |= {"CUDA_VISIBLE_DEVICES": ""} if where == "cpu" else {}
        script = Path(__file__).with_name("history_on_ranks.py")
        done = fork_server.run(
            script, where, *arguments, environments=[settings], cwd=tmp_path, timeout=280
        )
        assert done.returncode == 0, done.stderr[-9000:]
        return done.stdout

    return run


def test_ranks_save_in_the_background_and_agree(scenario):
    assert scenario("behaviour") == "done\n"


def test_in_a_bucket(scenario, s3):
    scenario("bucket", s3.url)
    assert tensorlift.History(s3.url).steps == [1, 2]


def test_killed_run_ends_with_the_same_weights(scenario):
    print(hits := json.loads(scenario("kills", KILLS)))
    assert hits["in a save"] >= 1
    assert hits["steps resumed from"] >= 2
