"""Tiny models, saved by the real libraries in the layouts that people publish."""

import json

import torch
from safetensors.torch import save_file


def llama(seed=0):
    import transformers

    torch.manual_seed(seed)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=32, num_hidden_layers=2, **sizes)
    return transformers.LlamaForCausalLM(config)


def unet(seed=0):
    import diffusers

    torch.manual_seed(seed)
    return diffusers.UNet2DModel(
        sample_size=8,
        block_out_channels=[4],
        norm_num_groups=2,
        layers_per_block=1,
        down_block_types=["DownBlock2D"],
        up_block_types=["UpBlock2D"],
        add_attention=False,
    )


def write_pipeline(folder):
    import diffusers

    torch.manual_seed(0)
    vqvae = diffusers.VQModel(block_out_channels=[4], norm_num_groups=2, num_vq_embeddings=4)
    pipeline = diffusers.LDMPipeline(vqvae=vqvae, unet=unet(), scheduler=diffusers.DDIMScheduler())
    pipeline.save_pretrained(folder)
    return pipeline


def write_sentence_transformer(folder):
    (model := llama()).save_pretrained(folder)
    paths = ["", "1_Pooling", "2_Dense"]
    (folder / "modules.json").write_text(json.dumps([{"path": it} for it in paths]))
    for path in paths[1:]:
        (folder / path).mkdir()
        (folder / path / "config.json").write_text('{"in_features": 16}')
    dense = {"linear.weight": torch.rand(16, 16), "linear.bias": torch.rand(16)}
    save_file(dense, folder / "2_Dense/model.safetensors")
    return model


def snapshot(folder):
    files = (it for it in folder.rglob("*") if it.is_file())
    return {str(it.relative_to(folder)): it.read_bytes() for it in files}
