"""The real libraries, with and without `enable`. The scenarios are in the with_*.py files."""

import os
import sys
from pathlib import Path

import pytest
import torch
from support.served_folders import server_variables

pytestmark = [pytest.mark.slow, *[pytest.mark.gpu] * torch.cuda.is_available()]

RUNNER = """
    import importlib, pathlib, tempfile
    from support.served_folders import has_servers
    module = importlib.import_module(f"integrations.with_{sys.argv[1]}")
    for scenario in sys.argv[3:]:
        (folder := pathlib.Path(sys.argv[2], scenario)).mkdir()
        getattr(module, scenario)(folder)
    if has_servers():
        urls = importlib.import_module(f"{module.__name__}_urls")
        tempfile.tempdir = sys.argv[2]
        for scenario in urls.SCENARIOS:
            (folder := pathlib.Path(sys.argv[2], f"url of {scenario.__name__}")).mkdir()
            scenario(folder)
"""
EVERY_VERSION = ["sharded_experts", "disk_offload", "moving_later", "saving", "damaged_shard"]
EVERY_VERSION += ["filling_models", "packed_weights", "delta_weights", "flipped_bit"]


def beside_ours(name):
    """`make libraries` installs the versions that cannot share an environment with the others."""
    folder = Path(os.environ.get("OTHER_LIBRARIES", Path(sys.prefix, "libraries")), name)
    if not folder.exists():
        pytest.skip("needs `make libraries`")
    return folder


@pytest.fixture
def run_scenarios(run_python, tmp_path, request):
    def run(library, scenarios, first_on_path=None, urls=True):
        quiet = {"USE_TF": "0", "USE_FLAX": "0", "TQDM_DISABLE": "1", "LOCAL_RANK": "0"}
        quiet["HF_MODULES_CACHE"] = str(tmp_path / "modules")
        quiet |= server_variables(request) if urls else {}
        options = {"first_on_path": first_on_path, "environment": quiet, "timeout": 280}
        run_python(RUNNER, library, tmp_path, *scenarios, cuda=True, forked=True, **options)

    return run


def test_newest_transformers_and_peft(run_scenarios):
    run_scenarios(
        "transformers",
        [
            *EVERY_VERSION,
            "lora_adapter",
            "converted_weights",
            "quantised_while_loading",
            "tensor_parallel",
            "to_behaves_as_before",
            "without_mapping",
            "from_a_state_dict",
            "filling_sharded_experts",
        ],
    )


def test_oldest_transformers(run_scenarios):
    run_scenarios("transformers", EVERY_VERSION, beside_ours("transformers-4"))


@pytest.mark.hub
@pytest.mark.parametrize("oldest", [False, True])
def test_hub_models(run_scenarios, oldest):
    scenarios = ["hub_model"] + ["misaligned_hub_model"] * (not os.environ.get("HF_HUB_OFFLINE"))
    folder = beside_ours("transformers-4") if oldest else None
    run_scenarios("transformers", scenarios, folder, urls=False)


def test_diffusers_and_accelerate(run_scenarios):
    scenarios = ["model_with_a_device_map", "pipeline_moved_and_saved", "accelerate_state_dict"]
    scenarios += ["tensor_parallel", "packed_weights", "damaged_weights"]
    scenarios += ["tensors_for_the_cpu_stay_mapped", "lora_keeps_its_scale"]
    run_scenarios("diffusers", scenarios)
