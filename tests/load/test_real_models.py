"""Published files, bit for bit against safetensors."""

from pathlib import Path

import pytest
import safetensors.torch
import torch
from huggingface_hub import hf_hub_download
from support.files import assert_same

import tensorlift
import tensorlift.torch

pytestmark = pytest.mark.hub


@pytest.mark.parametrize(
    ("repository", "data_start_mod_8"),
    [("openai-community/gpt2", 3), ("google-t5/t5-small", 0), ("timm/resnet18.a1_in1k", 6)],
)
def test_published_model(repository, data_start_mod_8, device, route):
    path = Path(hf_hub_download(repository, "model.safetensors"))
    with path.open("rb") as file:
        assert int.from_bytes(file.read(8), "little") % 8 == data_start_mod_8
    expected = safetensors.torch.load_file(path)
    with tensorlift.open(path.parent) as checkpoint:
        assert_same(checkpoint.load(device=device), expected)
    assert checkpoint.report.route == route
    assert_same(tensorlift.torch.load_file(path, device), expected)


@pytest.mark.parametrize("as_module", [True, False])
@pytest.mark.parametrize("repository", ["distilbert/distilgpt2", "google-t5/t5-small"])
def test_transformers_loads_a_sharded_save_with_ties(tmp_path, repository, as_module):
    import transformers

    kind = (
        transformers.AutoModelForSeq2SeqLM
        if "t5" in repository
        else transformers.AutoModelForCausalLM
    )
    model = kind.from_pretrained(repository)
    model.config.save_pretrained(tmp_path)
    tensors = model if as_module else model.state_dict()
    tensorlift.save(tensors, tmp_path, max_shard_bytes=10**8, checksums=True, durable=False)
    assert len(tensorlift.open(tmp_path).files) > 2
    assert len(tensorlift.open(tmp_path)) < len(model.state_dict())
    assert_same(kind.from_pretrained(tmp_path).state_dict(), model.state_dict())


@pytest.mark.parametrize("variant", [None, "fp16"])
def test_diffusers_loads_a_sharded_save(tmp_path, variant):
    from diffusers import UNet2DModel

    model = UNet2DModel(
        block_out_channels=(32, 32),
        down_block_types=("DownBlock2D",) * 2,
        up_block_types=("UpBlock2D",) * 2,
    )
    model.save_config(tmp_path)
    stem = "diffusion_pytorch_model"
    tensorlift.save(model, tmp_path, max_shard_bytes=500_000, stem=stem, variant=variant)
    assert len(tensorlift.open(tmp_path).files) > 2
    loaded = UNet2DModel.from_pretrained(tmp_path, variant=variant)
    assert_same(loaded.state_dict(), model.state_dict())


@pytest.mark.parametrize("on_meta", [False, True])
@pytest.mark.parametrize("repository", ["openai-community/gpt2", "google-t5/t5-small"])
def test_filled_model_gives_the_logits_of_from_pretrained(repository, on_meta):
    import transformers

    t5, tokens = "t5" in repository, torch.tensor([[5, 60, 700, 1]])
    kind = transformers.AutoModelForSeq2SeqLM if t5 else transformers.AutoModelForCausalLM
    expected = kind.from_pretrained(repository)
    with torch.device("meta"):
        model = kind.from_config(expected.config).eval()
    if not on_meta:
        model.to_empty(device="cpu").tie_weights()
    path = hf_hub_download(repository, "model.safetensors")
    assert tensorlift.load_into(model, path, device="cpu") == ([], [])
    # Kernels round differently on the misaligned views that from_pretrained leaves of gpt2.
    expected._apply(torch.clone)
    inputs = {"input_ids": tokens} | ({"decoder_input_ids": tokens} if t5 else {})
    assert torch.equal(model(**inputs).logits, expected(**inputs).logits)
