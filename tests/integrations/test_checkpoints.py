"""`enable(checkpoints=True)` with the real trainers. The scenarios are in the with_*.py files.

TENSORLIFT_TEST_KILLS=20 kills each run that often, and runs every scenario on every version.
"""

import os
import subprocess
import sys

import pytest
import torch
from integrations.test_libraries import beside_ours

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")]

# One process imports the libraries, and forks for each run. It takes `file` or `file:scenarios`.
RUNNER = """
    import importlib, os, pathlib, traceback
    import peft, tensorlift, torch, transformers
    torch.set_num_threads(1)
    transformers.logging.disable_progress_bar()
    transformers.GPT2LMHeadModel, transformers.AutoModelForCausalLM
    with tensorlift.enable(checkpoints=True):
        tensorlift.save_state, tensorlift.load
    failed = []
    for file, _, wanted in (it.partition(":") for it in sys.argv[2:]):
        module = importlib.import_module(f"integrations.with_{file}")
        gc.freeze()  # Each `train` collects garbage, which would copy the heap into its fork.
        is_short = wanted and "TENSORLIFT_TEST_KILLS" not in os.environ
        for name in wanted.split() if is_short else module.SCENARIOS:
            (folder := pathlib.Path(sys.argv[1], name)).mkdir()
            try:
                getattr(module, name)(folder)
            except Exception:
                traceback.print_exc()
                failed.append(name)
    assert not failed, failed
"""
QUIET = {"USE_TF": "0", "USE_FLAX": "0", "TQDM_DISABLE": "1", "TRANSFORMERS_VERBOSITY": "error"}
QUIET |= {"HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1", "CUBLAS_WORKSPACE_CONFIG": ":4096:8"}
ON_THE_CPU = pytest.mark.skipif(torch.cuda.is_available(), reason="a fork cannot use a real GPU")


@pytest.fixture
def run_scenarios(run_python, tmp_path):
    def run(*modules, first_on_path=None):
        options = {"first_on_path": first_on_path, "environment": QUIET, "timeout": 3000}
        result = run_python(RUNNER, tmp_path, *modules, cuda=True, forked=True, **options)
        print(*(it for it in result.stdout.splitlines() if " kills, " in it), sep="\n")

    return run


@ON_THE_CPU
def test_newest_transformers_and_accelerate(run_scenarios):
    run_scenarios("checkpoints", "kills:trainer_on_two_ranks accelerate")


@ON_THE_CPU
def test_oldest_transformers(run_scenarios):
    wanted = "training_goes_on_while_the_library_s_own_files_are_written"
    wanted += " the_best_is_recorded_kept_and_loaded"
    run_scenarios(f"checkpoints:{wanted}", first_on_path=beside_ours("transformers-4"))


@pytest.mark.gpu
def test_on_a_gpu(run_scenarios):
    run_scenarios("gpu_checkpoints")


@pytest.mark.parametrize("flags", [[], ["--checkpoints"]])
def test_run_passes_the_switch_on_to_workers(tmp_path, flags):
    worker = "from tensorlift._integrations import enable; print(bool(enable._session.checkpoints))"
    script = tmp_path / "script.py"
    script.write_text(f"import subprocess, sys; subprocess.run([sys.executable, '-c', {worker!r}])")
    command = [sys.executable, "-m", "tensorlift", "run", *flags, script]
    assert subprocess.check_output(command, text=True).strip() == str(bool(flags))
