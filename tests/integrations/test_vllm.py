"""The load format, in the real vLLM. The scenarios are in with_vllm.py and with_gpu_vllm.py."""

import os
from pathlib import Path

import pytest
import torch
from integrations.test_libraries import beside_ours
from support.served_folders import server_variables

SCRIPT = """
    import pathlib
    from integrations.with_vllm import main
    main(pathlib.Path(sys.argv[1]), gpu)
"""


def variables(tmp_path, request):
    return {
        "GLOO_SOCKET_IFNAME": "lo",
        "VLLM_HOST_IP": "127.0.0.1",
        "VLLM_NO_USAGE_STATS": "1",
        "VLLM_CACHE_ROOT": str(tmp_path / "cache"),
        "HF_HUB_OFFLINE": "1",
        "TQDM_DISABLE": "1",
    } | server_variables(request)


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.is_available(), reason="uses vLLM's CPU platform")
def test_vllm_gets_the_parameters_of_its_default_loader(run_python, tmp_path, fake_driver, request):
    environment = variables(tmp_path, request)
    options = {"first_on_path": beside_ours("vllm"), "environment": environment, "timeout": 280}
    result = run_python(SCRIPT, tmp_path, cuda=True, forked=True, **options)
    assert result.stdout.endswith("[0, 0, 0]\n"), result.stderr
    assert "GB by the direct route" in result.stdout  # vLLM shows the line with its own.


@pytest.mark.gpu
@pytest.mark.slow
def test_a_model_on_a_gpu_starts_from_a_bucket(run_python, tmp_path, request):
    script = """
        import pathlib
        from integrations.with_gpu_vllm import main
        assert main(pathlib.Path(sys.argv[1]), "cuda") > 0.99  # The share that the pump copied.
    """
    paths = f"{beside_ours('vllm')}{os.pathsep}{Path(__file__).with_name('without_kernels')}"
    request.getfixturevalue("minio")
    run_python(script, tmp_path, first_on_path=paths, environment=variables(tmp_path, request))
