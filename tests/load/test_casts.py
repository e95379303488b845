"""A cast leaves alone what decodes quantised weights, in `load`, `stream` and `convert` alike."""

import pytest
import torch
from safetensors.torch import load_file
from support.files import assert_same, write_file, write_sharded

import tensorlift
from tensorlift._load import request

FP8, I32, I8, U8 = torch.float8_e4m3fn, torch.int32, torch.int8, torch.uint8


def narrow(dtype, *shape):
    return torch.ones(shape or (8, 8)).to(dtype)


def floats(names, *shape):
    return {name: 1 + torch.rand(shape or (8,)) / 1000 for name in names.split()}


# For each quantiser: what must stay as it is, and the names of floats beside it that are cast.
LAYOUTS = {
    "fp8": (
        {"l.q.weight": narrow(FP8)}
        | floats("l.q.weight_scale_inv l.q.input_scale l.q.any_name")
        | floats("l.k_scale", 1)
        | floats("l.v_scale", 8, 1, 1),
        "l.q.bias l.q.lora_A.weight l.norm.weight l.norm.scale logit_scale",
    ),
    "fp8 experts": (
        {"e.up": narrow(FP8)} | floats("e.up_scale_inv", 8, 8),
        "e.up_bias",
    ),
    "one layer": ({"weight": narrow(I8)} | floats("SCB"), "bias"),
    "flat names": ({"w": narrow(FP8)} | floats("w_scale w.factor"), "x wide"),
    "GPTQ and AWQ": (
        {"l.qweight": narrow(I32, 1, 8), "l.qzeros": narrow(I32, 1, 1)} | floats("l.scales", 1, 8),
        "l.bias",
    ),
    "MLX": ({"l.weight": narrow(torch.uint32)} | floats("l.scales l.biases"), "l.bias"),
    "HQQ": ({"l.W_q": narrow(U8)} | floats("l.scale l.zero"), "l.bias"),
    "mxfp4": ({"e.up_blocks": narrow(U8), "e.up_scales": narrow(U8, 8)}, "e.up_bias"),
    "quanto": (
        {"l.weight._data._data": narrow(U8)} | floats("l.weight._scale l.weight._shift l.in"),
        "l.bias",
    ),
    "ModelOpt": ({"l.weight": narrow(U8)} | floats("l.input_quantizer._amax"), "l.bias"),
    "a router": (
        {"gate.weight": narrow(torch.bfloat16)} | floats("gate.e_score_correction_bias"),
        "gate.bias norm.weight norm.scale",
    ),
    "not quantised": (
        {
            "bn.num_batches_tracked": narrow(I32, 1),
            "attn.bias": narrow(U8),
            "attn.index": narrow(torch.int64),
            "embed.ids": narrow(I32, 4),
            "tokens": narrow(I32),
        },
        "bn.weight bn.running_var attn.masked attn.table embed.cls scale",
    ),
}


def halved(tensors):
    return {name: it.bfloat16() for name, it in tensors.items()}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_verb_keeps_what_decodes_quantised_weights(tmp_path, cli, layout):
    kept, cast = LAYOUTS[layout][0], floats(LAYOUTS[layout][1])
    path, expected = write_file(tmp_path / "a.safetensors", kept | cast), kept | halved(cast)
    assert_same(tensorlift.load(path, dtype="bfloat16"), expected)
    assert_same(dict(tensorlift.stream(path, dtype="bfloat16")), expected)
    cli("convert", path, out := tmp_path / "b.safetensors", "--dtype", "bf16")
    assert_same(load_file(out), expected)


@pytest.mark.parametrize("storage", [U8, torch.float32])
def test_weights_of_bitsandbytes(tmp_path, storage):
    import bitsandbytes

    layer = bitsandbytes.nn.Linear4bit(64, 64, quant_type="nf4", quant_storage=storage)
    state = torch.nn.Sequential(layer).to("cpu").state_dict()
    assert state["0.weight"].dtype == storage
    loaded = tensorlift.load(write_file(tmp_path / "a.safetensors", state), dtype="bfloat16")
    assert_same(loaded, dict(state) | {"0.bias": state["0.bias"].bfloat16()})


def test_selection_is_judged_by_the_whole_checkpoint_and_once(tmp_path, device, monkeypatch):
    tensors = {"l.weight": narrow(FP8)} | floats("l.weight_scale_inv l.bias")
    judged, judge = [], request.kept_in_cast
    monkeypatch.setattr(request, "kept_in_cast", lambda *it: judged.append(1) or judge(*it))
    with tensorlift.open(write_sharded(tmp_path, tensors, 3)) as checkpoint:
        for name, dtype in [("l.weight_scale_inv", torch.float32), ("l.bias", torch.float16)]:
            assert checkpoint.load(select=[name], dtype="F16", device=device)[name].dtype == dtype
    assert len(judged) == 1
