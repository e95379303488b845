"""One rank of a tensor-parallel load, through vLLM's own loader, model and layers."""

import os

import torch
import transformers
from support.files import assert_same
from support.libraries import GPU, Meter, weight_bytes
from vllm import platforms
from vllm.platforms.cpu import CpuPlatform


class PlatformForLoadingOnly(CpuPlatform):
    @classmethod
    def check_and_update_config(cls, config):
        """The real one asks for Triton, which only running the model needs."""


platforms._current_platform = PlatformForLoadingOnly()

from vllm import distributed  # noqa: E402
from vllm.config import set_current_vllm_config  # noqa: E402
from vllm.engine.arg_utils import EngineArgs  # noqa: E402
from vllm.model_executor.model_loader import DefaultModelLoader, get_model_loader  # noqa: E402
from vllm.model_executor.models.llama import LlamaForCausalLM  # noqa: E402
from vllm.plugins import load_general_plugins  # noqa: E402

import tensorlift  # noqa: E402


def llama(folder):
    torch.manual_seed(0)
    sizes = {"vocab_size": 2048, "hidden_size": 256, "intermediate_size": 4096}
    shape = transformers.LlamaConfig(**sizes, num_hidden_layers=2, num_attention_heads=4)
    transformers.LlamaForCausalLM(shape).save_pretrained(folder, max_shard_size="9MB")

    load_general_plugins()
    config = EngineArgs(
        model=str(folder),
        load_format="tensorlift",
        tensor_parallel_size=2,
        skip_tokenizer_init=True,
        enforce_eager=True,
        dtype="float32",
    ).create_engine_config()
    with set_current_vllm_config(config):
        rank, meeting = int(os.environ["RANK"]), f"file://{os.environ['MEETING']}"
        distributed.init_distributed_environment(2, rank, meeting, rank, "gloo")
        distributed.initialize_model_parallel(2, backend="gloo")
        model = LlamaForCausalLM(vllm_config=config)
        DefaultModelLoader(type(config.load_config)()).load_weights(model, config.model_config)
        expected = {name: parameter.data for name, parameter in model.named_parameters()}
        for parameter in model.parameters():
            parameter.data = tensorlift.move(torch.zeros_like(parameter.data), GPU)

        loader = get_model_loader(config.load_config)
        assert type(loader).__name__ == "TensorliftLoader"
        with Meter() as meter:
            loader.load_weights(model, config.model_config)

    assert_same(dict(model.named_parameters()), expected)
    assert meter.bytes == weight_bytes(model)
    assert meter.bytes < 0.51 * sum(it.nbytes for it in tensorlift.open(folder).values())
    assert config.load_config.load_format == "tensorlift"
