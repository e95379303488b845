"""Models of transformers, diffusers and peft. Only those marked `hub` are downloaded."""

import copy

import pytest
import torch
from support.files import assert_same
from support.offloading import INPUTS, inputs, least, resident, same_bits, total_bytes

import tensorlift

diffusers = pytest.importorskip("diffusers")
transformers = pytest.importorskip("transformers")

SMALL = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 3, "vocab_size": 300}
HEADS = {"num_attention_heads": 4, "num_key_value_heads": 2}


def tokens():
    return torch.tensor([[5, 17, 250, 3, 99], [8, 8, 41, 77, 6]], device=INPUTS)


def generate(model, prompt=None):
    options = {"do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    prompt = tokens() if prompt is None else prompt
    return torch.stack(model.generate(prompt, max_new_tokens=3, **options).logits)


def check(model, run, cuda):
    """At the least budget, and with more than half of the model resident."""
    expected, smallest = run(resident(model.eval())), least(model)
    with tensorlift.offload(model, cuda, gpu_bytes=smallest) as offload:
        assert model.device == expected.device
        for _ in range(2):
            assert offload.streamed_bytes
            same_bits(run(model), expected)
            offload.resize(max(smallest, total_bytes(model) * 4 // 5))


def llama(**options):
    torch.manual_seed(0)
    config = transformers.LlamaConfig(**SMALL, **HEADS, **options)
    return transformers.LlamaForCausalLM(config).eval()


def unet():
    return diffusers.UNet2DModel(
        sample_size=8,
        block_out_channels=(32, 32),
        layers_per_block=1,
        down_block_types=("DownBlock2D", "AttnDownBlock2D"),
        up_block_types=("AttnUpBlock2D", "UpBlock2D"),
    )


def dit():
    sizes = {"num_attention_heads": 2, "attention_head_dim": 16, "num_layers": 3, "sample_size": 8}
    return diffusers.DiTTransformer2DModel(**sizes, out_channels=8).eval()


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_llama_from_its_files(cuda, tmp_path, mode):
    llama(tie_word_embeddings=True).bfloat16().save_pretrained(tmp_path / "in")
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "in")
    with mode():
        check(model, generate, cuda)
    with tensorlift.offload(model, cuda, gpu_bytes=total_bytes(model) * 2 // 3):
        model.save_pretrained(tmp_path / "out")
    assert_same(tensorlift.load(tmp_path / "out"), tensorlift.load(tmp_path / "in"))


def test_mixtral(cuda):
    config = transformers.MixtralConfig(**SMALL, **HEADS, num_local_experts=4)
    check(transformers.MixtralForCausalLM(config).bfloat16(), generate, cuda)


def test_unet(cuda):
    check(unet(), lambda model: model(inputs(2, 3, 8, 8), 10).sample, cuda)


def test_dit(cuda):
    labels = torch.tensor([1, 7], device=INPUTS)
    check(dit(), lambda model: model(inputs(2, 4, 8, 8), labels, labels).sample, cuda)


def test_components_of_a_pipeline_share_the_budget(cuda):
    vae = diffusers.AutoencoderKL(block_out_channels=(64,)).eval()
    pipeline = diffusers.DiTPipeline(dit(), vae, diffusers.DDIMScheduler())
    pipeline.set_progress_bar_config(disable=True)

    def run(it):
        options = {"generator": torch.Generator().manual_seed(0), "output_type": "np"}
        return torch.from_numpy(it([1], num_inference_steps=3, **options).images)

    expected = run(copy.deepcopy(pipeline).to(INPUTS))
    denoiser = total_bytes(pipeline.transformer)
    budget = denoiser + total_bytes(vae) // 2
    with tensorlift.offload(pipeline, cuda, gpu_bytes=budget) as offload:
        assert pipeline.device.type == INPUTS
        assert denoiser <= offload.resident_bytes < budget
        assert all(it.data_ptr() for it in pipeline.transformer.parameters())
        same_bits(run(pipeline), expected)


@pytest.mark.parametrize("added", ["before", "after"])
def test_peft_adapter_is_used_and_merged(cuda, added):
    peft = pytest.importorskip("peft")

    def adapt(model):
        torch.manual_seed(1)
        config = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)
        return peft.get_peft_model(model, config).eval()

    expected = adapt(resident(llama()))
    model = adapt(llama()) if added == "before" else llama()
    with tensorlift.offload(model, cuda, gpu_bytes=total_bytes(model) * 3 // 4) as offload:
        model = model if added == "before" else adapt(model)
        same_bits(generate(model), generate(expected))
        offload.resize(0)
        offload.resize(total_bytes(model) * 3 // 4)
        with model.disable_adapter(), expected.disable_adapter():
            same_bits(generate(model), generate(expected))
        model, expected = model.merge_and_unload(), expected.merge_and_unload()
        same_bits(generate(model), generate(expected))
    assert_same(model.state_dict(), expected.state_dict())


@pytest.mark.hub
@pytest.mark.parametrize(
    ("name", "kind", "prompt"),
    [
        ("openai-community/gpt2", "AutoModelForCausalLM", tokens),
        ("google-t5/t5-small", "AutoModelForSeq2SeqLM", tokens),
        ("openai/whisper-tiny", "AutoModelForSpeechSeq2Seq", lambda: inputs(1, 80, 3000)),
    ],
)
def test_published_model(cuda, name, kind, prompt):
    model = getattr(transformers, kind).from_pretrained(name)
    check(model, lambda it: generate(it, prompt()), cuda)
