"""A save is refused, or warns, where the folder's library would go on reading older weights."""

import json
import warnings

import diffusers
import pytest
import torch
from support.files import assert_same, write_file

import tensorlift

WEIGHTS = {"w": torch.ones(2)}
DIFFUSERS, TRANSFORMERS = {"_class_name": "UNet2DModel"}, {"model_type": "clip"}
UNET = "diffusion_pytorch_model"


def folder_with(folder, config, *names):
    if config is not None:
        (folder / "config.json").write_text(json.dumps(config))
    for name in names:
        write_file(folder / name, WEIGHTS)
    return folder


def test_advice_makes_diffusers_read_the_new_weights(tmp_path):
    model = diffusers.AutoencoderKL(block_out_channels=[4], norm_num_groups=2)
    model.save_pretrained(tmp_path)
    torch.nn.init.ones_(model.encoder.conv_in.weight)
    with pytest.raises(FileExistsError, match=f'diffusers.*stem="{UNET}"'):
        tensorlift.save(model, tmp_path)
    with pytest.warns(UserWarning, match=f'diffusers.*stem="{UNET}"') as caught:
        tensorlift.save(model, tmp_path, stem="tuned")
    assert [it.filename for it in caught] == [__file__]
    with warnings.catch_warnings(action="error"):
        tensorlift.save(model, tmp_path, stem=UNET)
    assert_same(type(model).from_pretrained(tmp_path).state_dict(), model.state_dict())


@pytest.mark.parametrize(
    ("config", "names", "options", "advice"),
    [
        (None, [f"{UNET}.safetensors"], {}, UNET),
        (DIFFUSERS, [f"{UNET}.bin"], {}, UNET),
        (DIFFUSERS, [f"{UNET}.fp16-00001-of-00002.safetensors"], {"variant": "fp16"}, UNET),
        (DIFFUSERS, [f"{UNET}.safetensors.fp16.index.json"], {"stem": UNET, "variant": "fp16"}, ""),
        (None, ["model_index.json"], {}, UNET),
        (None, ["adapter_config.json", "adapter_model.safetensors"], {}, "adapter_model"),
        (TRANSFORMERS, ["pytorch_model.bin"], {"stem": UNET}, "model"),
        (TRANSFORMERS, ["model.safetensors"], {"stem": "tuned"}, "model"),
        (TRANSFORMERS | {"transformers_weights": "x.safetensors"}, ["x.safetensors"], {}, "x"),
    ],
)
def test_advice_names_the_stem_before_anything_is_written(tmp_path, config, names, options, advice):
    before = set(folder_with(tmp_path, config, *names).iterdir())
    for save in (
        lambda: tensorlift.save(WEIGHTS, tmp_path, **options),
        lambda: tensorlift.save(WEIGHTS, tmp_path, wait=False, **options),
        lambda: tensorlift.Writer(tmp_path, {"w": ("F32", [2])}, **options),
    ):
        expected = f'stem="{advice}"' if advice else "stem="
        kind = UserWarning if advice and "stem" in options else FileExistsError
        with warnings.catch_warnings(action="error"), pytest.raises(kind, match=expected):
            save()
    assert set(tmp_path.iterdir()) == before


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("config", "names", "stem"),
    [
        (DIFFUSERS, [], "model"),
        (TRANSFORMERS, ["pytorch_model.bin"], "model"),
        (TRANSFORMERS, ["model.safetensors"], "optimizer"),
        (TRANSFORMERS, ["model.safetensors", "adapter_config.json"], "adapter_model"),
        (TRANSFORMERS, ["adapter_model.safetensors", "adapter_config.json"], "model"),
        ([], ["optimizer.safetensors"], "model"),
    ],
)
def test_no_warning_where_nothing_older_stands_in_the_way(tmp_path, config, names, stem):
    tensorlift.save({"other": torch.ones(1)}, folder_with(tmp_path, config, *names), stem=stem)
    assert list(tensorlift.load(tmp_path / f"{stem}.safetensors")) == ["other"]


def test_bucket(tmp_path, s3):
    s3.upload(folder_with(tmp_path, DIFFUSERS, f"{UNET}.safetensors"))
    with pytest.raises(FileExistsError, match=f'stem="{UNET}"'):
        tensorlift.save(WEIGHTS, s3.url)


@pytest.mark.filterwarnings("ignore:.*will go on reading")
def test_other_tensors_and_a_named_file_are_not_refused(tmp_path):
    folder_with(tmp_path, DIFFUSERS, f"{UNET}.safetensors")
    tensorlift.save({"other": torch.ones(1)}, tmp_path)
    tensorlift.save(WEIGHTS, tmp_path / "model.safetensors")
    assert_same(tensorlift.load(tmp_path, stem="model"), WEIGHTS)


@pytest.mark.parametrize(
    ("config", "name", "stem"),
    [
        (TRANSFORMERS, "pytorch_model.bin", "model"),
        (TRANSFORMERS, "pytorch_model-00001-of-00002.bin", "model"),
        (DIFFUSERS, f"{UNET}.bin", UNET),
        (TRANSFORMERS, "model.sft", "model"),
    ],
)
def test_state_does_not_hide_weights_of_another_form(tmp_path, config, name, stem):
    before = set(folder_with(tmp_path, config, name).iterdir())
    with pytest.raises(FileExistsError, match=f'in place of .{name}.*stem="state"'):
        tensorlift.save_state({"step": 1}, tmp_path, stem=stem)
    assert set(tmp_path.iterdir()) == before
    with warnings.catch_warnings(action="error"):
        tensorlift.save_state({"step": 1}, tmp_path, stem="state")


def test_state_is_never_advised_to_replace_the_weights(tmp_path):
    folder_with(tmp_path, DIFFUSERS, f"{UNET}.safetensors")
    with pytest.warns(UserWarning, match='stem="state"'):
        tensorlift.save_state(WEIGHTS, tmp_path)
    assert_same(tensorlift.load_state(tmp_path, stem="model"), WEIGHTS)
