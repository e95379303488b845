"""The benchmark's offload jobs run each kind of model, and notice a wrong output."""

import pytest
import torch
from support.libraries import GPU
from test_offload_experts import qwen

from tensorlift._bench.offload import cases
from tensorlift._bench.offload.run import OffloadBench


def llama():
    import transformers

    sizes = {"hidden_size": 256, "intermediate_size": 512, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=100, num_hidden_layers=8, **sizes)
    return transformers.LlamaForCausalLM(config).bfloat16()


def flux():
    import diffusers

    sizes = {"attention_head_dim": 16, "num_attention_heads": 2, "axes_dims_rope": (4, 6, 6)}
    widths = {"joint_attention_dim": 32, "pooled_projection_dim": 32}
    model = diffusers.FluxTransformer2DModel(num_layers=2, num_single_layers=2, **sizes, **widths)
    return model.bfloat16()


@pytest.fixture
def run(cuda, tmp_path, monkeypatch):
    for name in ("LONG_PROMPT", "CHECKED_PROMPT", "IMAGE_TOKENS", "TEXT_TOKENS", "ROUTED_TOKENS"):
        monkeypatch.setattr(cases, name, 4)
    monkeypatch.setattr(cases, "LORA_BYTES", 4 << 20)

    def rows(job, make, setting):
        make().save_pretrained(tmp_path)
        with torch.enable_grad():
            bench = OffloadBench(str(tmp_path), GPU, 1, print)
            return bench.run(job, lambda it: it.name == f"tensorlift.offload, {setting}")["rows"]

    return rows


@pytest.mark.parametrize(
    ("job", "make", "setting"),
    [
        ("offload", llama, "least"),
        ("offload", flux, "half"),
        pytest.param("offload-4bit", llama, "a quarter", marks=pytest.mark.gpu),
        pytest.param("offload-fp8", llama, "a quarter", marks=pytest.mark.gpu),
        ("offload-experts", qwen, "a quarter of the experts"),
        ("offload-lora", llama, "4 GiB"),
    ],
)
def test_job_measures_and_checks(run, job, make, setting):
    resident, ours = run(job, make, setting)[-2:]
    assert (ours["error"], ours["bytes_correct"], len(ours["seconds"])) == (None, True, 1)
    assert ours["details"]["Streamed GB"] > resident["details"]["Streamed GB"] == 0
    assert ("Long prompt s" in ours["details"]) == (make is not flux and "lora" not in job)


def test_wrong_result_gets_no_figure(run, monkeypatch):
    def spoil(model, *_, **__):
        model.lm_head.weight.data.neg_()
        return offload(model, *_, **__)

    offload = cases.tensorlift.offload
    monkeypatch.setattr(cases.tensorlift, "offload", spoil)
    ours = run("offload", llama, "half")[-1]
    assert (ours["median_seconds"], ours["bytes_correct"]) == (None, False)
