"""The SGLang plugin, in the real SGLang. The scenario is in with_sglang.py."""

import pytest
import torch
from integrations.test_libraries import beside_ours

SCRIPT = """
    import multiprocessing, pathlib
    folder = pathlib.Path(sys.argv[1])
    sys.path.append(str(folder))
    from integrations.with_sglang import llama

    # Forks, since importing SGLang takes most of the time.
    fork = multiprocessing.get_context("fork").Process
    ranks = [
        fork(target=llama, args=[folder / str(rank), rank, folder / "meeting", gpu], daemon=True)
        for rank in range(2)
    ]
    for rank in ranks:
        rank.start()
    for rank in ranks:
        rank.join(100)
    print([rank.exitcode for rank in ranks])
"""


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.is_available(), reason="uses SGLang's CPU device")
def test_sglang_ranks_move_only_their_own_parts_once_switched_on(run_python, tmp_path, fake_driver):
    # Given a package of models, SGLang does not import its own hundreds.
    (models := tmp_path / "only_llama").mkdir()
    (models / "llama.py").write_text("from sglang.srt.models.llama import EntryClass")
    environment = {
        "SGLANG_EXTERNAL_MODEL_PACKAGE": models.name,
        "TENSORLIFT_SGLANG": "",
        "GLOO_SOCKET_IFNAME": "lo",
        "SGLANG_HOST_IP": "127.0.0.1",
        "SGLANG_USE_MESSAGE_QUEUE_BROADCASTER": "0",
        "SGLANG_CACHE_DIR": str(tmp_path / "cache"),
        "HF_HUB_OFFLINE": "1",
    }
    options = {"first_on_path": beside_ours("sglang"), "environment": environment, "timeout": 280}
    result = run_python(SCRIPT, tmp_path, cuda=True, forked=True, **options)
    assert result.stdout.endswith("[0, 0]\n"), result.stderr
