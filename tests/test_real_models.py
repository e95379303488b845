"""Published files, bit for bit against safetensors."""

from pathlib import Path

import pytest
import safetensors.torch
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
