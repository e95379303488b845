import importlib.util
from functools import partial
from itertools import product
from unittest import mock

import accelerate
import diffusers
import peft
import pytest
import safetensors.torch
import torch
from support.damage import flip_bit
from support.fake_gpu import ALIASES
from support.files import assert_same
from support.libraries import (
    GPU,
    Meter,
    both_ways,
    gpu_for_device_maps,
    is_mapped,
    one_rank_of_two,
    weight_bytes,
)

import tensorlift
from tensorlift._pump.compiled import NATIVE_PROBLEM


def small_unet():
    torch.manual_seed(0)
    return diffusers.UNet2DModel(
        block_out_channels=(32, 64),
        down_block_types=("DownBlock2D", "AttnDownBlock2D"),
        up_block_types=("AttnUpBlock2D", "UpBlock2D"),
    )


def small_flux():
    sizes = {"num_attention_heads": 4, "attention_head_dim": 16, "axes_dims_rope": (4, 4, 8)}
    sizes |= {"joint_attention_dim": 32, "pooled_projection_dim": 32}
    return diffusers.FluxTransformer2DModel(num_layers=1, num_single_layers=1, **sizes)


def denoise(unet):
    return unet(torch.ones(1, 3, 8, 8, device=GPU, dtype=unet.dtype), 3).sample


def with_map(folder, taken_before_enable, **options):
    def load(*args, **kwargs):
        return diffusers.UNet2DModel.from_pretrained(*args, **kwargs)

    with gpu_for_device_maps() as gpu:
        load = diffusers.UNet2DModel.from_pretrained if taken_before_enable else load
        return both_ways(partial(load, folder, device_map={"": gpu}, **options), denoise)


def model_with_a_device_map(folder):
    dtypes = (torch.float32, torch.bfloat16)
    for shard_size, early, dtype in product(("2MB", "1GB"), (False, True), dtypes):
        small_unet().save_pretrained(folder / shard_size, max_shard_size=shard_size)
        model, meter = with_map(folder / shard_size, early, torch_dtype=dtype)
        assert meter.bytes == weight_bytes(small_unet())
        assert {type(it) for it in model.parameters()} == {torch.nn.Parameter}


def tensors_for_the_cpu_stay_mapped(folder):
    small_unet().save_pretrained(folder)
    parts = dict.fromkeys(dict(small_unet().named_children()), "cpu")
    for devices in ({"": "cpu"}, parts | {"mid_block": GPU}):
        no_hooks = mock.patch.object(diffusers.models.modeling_utils, "dispatch_model")
        with tensorlift.enable(), no_hooks, Meter() as meter:
            model = diffusers.UNet2DModel.from_pretrained(folder, device_map=devices)
        assert meter.bytes == weight_bytes(model.mid_block) * ("mid_block" in devices)
        assert_same(model.state_dict(), small_unet().state_dict())
        assert is_mapped(model.conv_in.weight)


def damaged_weights(folder):
    (model := small_unet()).save_pretrained(folder)
    tensorlift.save(model, folder, stem="diffusion_pytorch_model", checksums=True)
    flip_bit(folder / "diffusion_pytorch_model.safetensors", "conv_in.weight")
    quantisers = [None]
    if importlib.util.find_spec("torchao"):
        from torchao.quantization import Int8WeightOnlyConfig

        quantisers.append(diffusers.TorchAoConfig(Int8WeightOnlyConfig()))
    for quantiser in quantisers:
        options = {"device_map": {"": GPU}, "quantization_config": quantiser}
        with tensorlift.enable(), pytest.raises(safetensors.SafetensorError, match="conv_in"):
            diffusers.UNet2DModel.from_pretrained(folder, **options)


def pipeline_moved_and_saved(folder):
    diffusers.DDPMPipeline(small_unet(), diffusers.DDPMScheduler()).save_pretrained(folder / "a")
    load = diffusers.DiffusionPipeline.from_pretrained
    model, meter = both_ways(lambda: load(folder / "a").to(GPU).unet, denoise)
    assert meter.bytes == weight_bytes(model)
    with tensorlift.enable():
        pipeline = load(folder / "a").to(GPU)
        with Meter() as meter:
            pipeline.save_pretrained(folder / "b")
    assert meter.bytes == weight_bytes(model)
    a, b = (folder / it / "unet" / "diffusion_pytorch_model.safetensors" for it in "ab")
    assert a.read_bytes() == b.read_bytes()


def lora_keeps_its_scale(folder):
    """Only the file's metadata has it, and diffusers takes a scale of 1 where that is missing."""
    config = peft.LoraConfig(r=4, lora_alpha=12, target_modules=["to_q"], init_lora_weights=False)
    (trained := small_flux()).add_adapter(config)
    trained.save_lora_adapter(folder / "lora")
    small_flux().save_pretrained(folder / "base")
    with tensorlift.enable(), gpu_for_device_maps() as gpu:
        model = type(trained).from_pretrained(folder / "base", device_map={"": gpu})
        model.load_lora_adapter(
            folder / "lora", prefix=None, use_safetensors=True, adapter_name="a"
        )
    assert model.transformer_blocks[0].attn.to_q.scaling == {"a": 3}
    found = peft.get_peft_model_state_dict(model, adapter_name="a")
    assert_same(found, peft.get_peft_model_state_dict(trained))


def accelerate_state_dict(folder):
    state = {name: torch.randn(300, 300) for name in ("a.weight", "b.weight")}
    safetensors.torch.save_file(state, path := folder / "w.safetensors", {"format": "pt"})
    for devices, on_gpu in (({"": "cuda:0"}, 2), ({"a": "cuda:0", "b": "cpu"}, 1)):
        with tensorlift.enable() as enabled, Meter() as meter:
            assert "accelerate" in enabled.hosts
            loaded = accelerate.utils.load_state_dict(str(path), devices)
        assert meter.bytes == on_gpu * state["a.weight"].nbytes
        assert_same(loaded, state)


def tensor_parallel(folder):
    if not hasattr(diffusers, "TensorParallelConfig"):
        return
    small_flux().save_pretrained(folder)

    def load():
        parallel = diffusers.TensorParallelConfig(tp_degree=2)
        model = diffusers.FluxTransformer2DModel.from_pretrained(folder, parallel_config=parallel)
        return {name: getattr(it, "_local_tensor", it) for name, it in model.state_dict().items()}

    # Before and after the load, diffusers insists on a real accelerator.
    one_device = mock.patch("torch.accelerator.device_count", return_value=1)
    no_forward_hooks = mock.patch("diffusers.hooks.tensor_parallel.apply_tensor_parallel")
    with one_rank_of_two(), gpu_for_device_maps(), one_device, no_forward_hooks:
        expected = load()
        ALIASES.add("cpu:0")
        with tensorlift.enable(), Meter() as meter:
            found = load()
        ALIASES.remove("cpu:0")
    assert_same(found, expected)
    assert meter.bytes == sum(it.nbytes for it in found.values())


def packed_weights(folder):
    (model := small_unet()).save_pretrained(folder)
    tensorlift.save(model, folder, stem="diffusion_pytorch_model", pack=True)
    with pytest.raises(ValueError, match="expected shape"):
        diffusers.UNet2DModel.from_pretrained(folder)
    with tensorlift.enable():
        assert_same(diffusers.UNet2DModel.from_pretrained(folder).state_dict(), model.state_dict())
        with gpu_for_device_maps() as gpu, Meter() as meter:
            found = diffusers.UNet2DModel.from_pretrained(folder, device_map={"": gpu})
    assert_same(found.state_dict(), model.state_dict())
    assert NATIVE_PROBLEM or meter.bytes < 0.9 * weight_bytes(model)
