"""The benchmark's offload job runs each kind of model, and notices a wrong output."""

import pytest
import torch
from support.files import assert_same
from support.libraries import GPU

import tensorlift
from tensorlift._bench import offloading
from tensorlift._bench.contenders import Task
from tensorlift._bench.jobs import make_job


def llama():
    import transformers

    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=100, num_hidden_layers=4, **sizes)
    return transformers.LlamaForCausalLM(config).bfloat16()


def flux():
    import diffusers

    sizes = {"attention_head_dim": 16, "num_attention_heads": 2, "axes_dims_rope": (4, 6, 6)}
    widths = {"joint_attention_dim": 32, "pooled_projection_dim": 32}
    model = diffusers.FluxTransformer2DModel(num_layers=2, num_single_layers=2, **sizes, **widths)
    return model.bfloat16()


@pytest.mark.parametrize("make", [llama, flux])
@pytest.mark.parametrize(("setting", "share"), [("least", 1), ("half", 0.5)])
def test_job_measures_and_checks(cuda, tmp_path, monkeypatch, make, setting, share):
    for name in ("_LONG_PROMPT", "_IMAGE_TOKENS", "_TEXT_TOKENS"):
        monkeypatch.setattr(offloading, name, 16)
    make().save_pretrained(tmp_path)
    expected = tensorlift.load(tmp_path)
    task = Task(str(tmp_path), [], GPU, sum(it.nbytes for it in expected.values()))
    field = {it.name: it for it in make_job("offload", gpu=True).contenders}
    ours = field[f"tensorlift.offload, {setting}"]
    ours.start(task)
    ours.prepare(task)
    result, details = ours.run(task), task.state["details"]
    assert share <= details["Streamed GB"] * 1e9 / task.nbytes + 1e-6 < share + 0.25
    assert ("16 tokens s" in details, "Set-up s" in details) == (make is llama, True)
    assert_same(ours.collect(task, result), expected)
    with pytest.raises(RuntimeError, match="differs"):
        ours.collect(task, {"output": torch.zeros_like(result["output"])})
    task.state.clear()
