"""The SGLang plugin, in the real SGLang. The scenario is in with_sglang.py."""

import pytest
import torch
from integrations.test_libraries import beside_ours
from support.served_folders import server_variables

SCRIPT = """
    import pathlib
    sys.path.append(sys.argv[1])
    from integrations.with_sglang import main
    main(pathlib.Path(sys.argv[1]), gpu)
"""


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.is_available(), reason="uses SGLang's CPU device")
def test_sglang_gets_the_parameters_of_its_default_loader(
    run_python, tmp_path, fake_driver, request
):
    # Given a package of models, SGLang does not import its own hundreds.
    (models := tmp_path / "few_models").mkdir()
    for name in ("llama", "qwen3_moe", "deepseek_v2"):
        (models / f"{name}.py").write_text(f"from sglang.srt.models.{name} import EntryClass")
    environment = {
        "SGLANG_EXTERNAL_MODEL_PACKAGE": models.name,
        "TENSORLIFT_SGLANG": "",
        "GLOO_SOCKET_IFNAME": "lo",
        "SGLANG_HOST_IP": "127.0.0.1",
        "SGLANG_USE_MESSAGE_QUEUE_BROADCASTER": "0",
        "SGLANG_CACHE_DIR": str(tmp_path / "cache"),
        "HF_HUB_OFFLINE": "1",
    } | server_variables(request)
    options = {"first_on_path": beside_ours("sglang"), "environment": environment, "timeout": 280}
    result = run_python(SCRIPT, tmp_path, cuda=True, forked=True, **options)
    assert result.stdout.endswith("[0, 0, 0]\n"), result.stderr
