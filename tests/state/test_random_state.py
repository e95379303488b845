"""`RandomState` in one process. on_state_ranks.py has it on several."""

import random
import subprocess
import sys

import numpy as np
import pytest
import torch

import tensorlift


def draws(device="cpu"):
    """A normal draw leaves a second one waiting, which is part of the state."""
    of_torch = [torch.randn(3, device=it).tolist() for it in ("cpu", device)]
    return [random.gauss(0, 1), random.random(), np.random.randn(), np.random.rand(), of_torch]


@pytest.mark.parametrize("wait", [True, False])
@pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_generators_go_on_where_they_were_saved(where, wait, tmp_path):
    history, state = tensorlift.History(tmp_path), {"random": tensorlift.RandomState()}
    draws(where)
    history.save(state, 1, wait=wait)
    expected = draws(where)
    assert draws(where) != expected
    history.load(into=state)
    assert draws(where) == expected


def test_state_dict_is_a_copy():
    state = tensorlift.RandomState().state_dict()
    expected = draws()
    np.random.rand(2000)
    tensorlift.RandomState().load_state_dict(state)
    assert draws() == expected


def test_gpus_that_are_absent_are_passed_over():
    state = tensorlift.RandomState().state_dict()
    gpu = torch.zeros(16, dtype=torch.uint8)
    state["cuda"] = {"current": 63, "devices": [gpu] * 64}
    expected = draws()
    tensorlift.RandomState().load_state_dict(state)
    assert draws() == expected


def test_another_state_is_refused(tmp_path):
    tensorlift.save_state({"a": 3, "b": {"lr": 0.1}}, tmp_path)
    with pytest.raises(tensorlift.MismatchError, match="int cannot fill a RandomState"):
        tensorlift.load_state(tmp_path, into={"a": tensorlift.RandomState()})
    with pytest.raises(ValueError, match="not the state of a RandomState: it has 'lr'"):
        tensorlift.load_state(tmp_path, into={"b": tensorlift.RandomState()})


def run(program, folder):
    done = subprocess.run([sys.executable, "-c", program], cwd=folder, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    return done.stdout


def test_it_imports_no_torch(tmp_path):
    program = """
import sys, tensorlift
state = {"random": tensorlift.RandomState()}
tensorlift.save_state(state, "state")
tensorlift.load_state("state", into=state)
assert "torch" not in sys.modules
"""
    run(program, tmp_path)


@pytest.mark.gpu
def test_cuda_starts_only_for_a_run_that_used_it_and_an_earlier_seed_does_not_win(tmp_path):
    start = """
import torch, tensorlift
torch.manual_seed(0)
state = {"random": tensorlift.RandomState()}
state["random"].load_state_dict(state["random"].state_dict())
assert not torch.cuda.is_initialized()
"""
    draw = "\nprint(torch.rand(3, device='cuda'))"
    saving = run(f"{start}{draw}\ntensorlift.save_state(state, 'state'){draw}", tmp_path)
    loading = run(f"{start}tensorlift.load_state('state', into=state){draw}", tmp_path)
    assert loading.splitlines() == saving.splitlines()[1:]
