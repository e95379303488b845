"""`tensorlift.lightning`, with the real Lightning. TENSORLIFT_TEST_KILLS sets how many kills."""

import contextlib
import importlib.util
import json
import os
from pathlib import Path

import pytest
import torch
from support.fork_server import ForkServer

KILLS = int(os.environ.get("TENSORLIFT_TEST_KILLS", 2))

long = pytest.mark.skipif(KILLS <= 2, reason="runs with TENSORLIFT_TEST_KILLS=20")

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not importlib.util.find_spec("lightning"), reason="needs lightning"),
]


@pytest.fixture(scope="module")
def lightning_server():
    # An import may start the real driver, which a fork could then not use.
    modules = [] if torch.cuda.is_available() else ["pytest", "lightning", "torch._dynamo"]
    with contextlib.closing(ForkServer(modules)) as server:
        yield server


@pytest.fixture
def scenario(lightning_server, tmp_path):
    def run(*arguments, where="cpu"):
        settings = {"GLOO_SOCKET_IFNAME": "lo", "TMPDIR": str(tmp_path), "ACCELERATOR": where}
        settings |= {"CUDA_VISIBLE_DEVICES": ""} if where == "cpu" else {}
        script = Path(__file__).with_name("with_lightning.py")
        done = lightning_server.run(
            script, *arguments, environments=[settings], cwd=tmp_path, timeout=280
        )
        assert done.returncode == 0, done.stderr[-9000:]
        return done.stdout

    return run


@pytest.mark.parametrize(
    "name",
    [
        "rotation",
        "training_goes_on",
        "readers_wait",
        "failed_save",
        "no_room_for_a_snapshot",
        "weights_that_change_between_two_saves",
        "hyperparameters",
        "values_come_back",
        "what_cannot_be_stored",
        "a_file_imports_and_runs_nothing",
        "the_switch",
        "only_reading",
        "the_older_package",
        "command_line",
        "remote_files",
        "tuner",
        "fabric_on_two_ranks",
        "trainer_on_two_ranks",
        pytest.param("spawned_ranks", marks=long),
    ],
)
def test_scenario(name, scenario):
    scenario(name)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["training_goes_on", "readers_wait", "the_switch"])
def test_on_a_gpu(name, scenario):
    scenario(name, where="cuda")


@pytest.mark.parametrize("last", ["file", pytest.param("link", marks=long)])
def test_killed_run_ends_as_lightnings_own(last, scenario):
    print(hits := json.loads(scenario("kills", KILLS, last)))
    assert hits["in a save"] >= 1
    assert hits["steps resumed from"] >= 2
