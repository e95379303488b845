"""One rank of a tensor-parallel load, through SGLang's own plugin discovery, loader and layers."""

import os
import sys
from importlib.machinery import ModuleSpec
from unittest.mock import MagicMock

import numpy as np
import pytest
import sglang
import torch
from support.files import assert_same
from support.libraries import GPU, Meter, weight_bytes
from transformers import LlamaConfig, LlamaForCausalLM

import tensorlift

# SGLang imports torchvision for pictures. The one on PyPI does not work beside a CPU torch.
for name in ("", ".io", ".transforms", ".transforms.functional"):
    sys.modules[f"torchvision{name}"] = MagicMock(__spec__=ModuleSpec(f"torchvision{name}", None))

from sglang.srt import distributed, plugins, runtime_context  # noqa: E402
from sglang.srt.configs.device_config import DeviceConfig  # noqa: E402
from sglang.srt.configs.load_config import LoadConfig  # noqa: E402
from sglang.srt.configs.model_config import ModelConfig  # noqa: E402
from sglang.srt.model_loader import get_model, get_model_loader  # noqa: E402
from sglang.srt.model_loader.weight_utils import RUNAI_STREAMER_TENSOR_ATTR  # noqa: E402
from sglang.srt.models import registry  # noqa: E402, F401 (once, before the fork)
from sglang.srt.server_args import ServerArgs  # noqa: E402

# With no GPU, SGLang takes a kernel from vLLM, which only running the model needs.
sys.modules["vllm._custom_ops"] = MagicMock()
# After a load it looks for LoRA layers, whose module would import the whole server.
sys.modules["sglang.srt.lora.layers"] = MagicMock(BaseLayerWithLoRA=type("LoRA", (), {}))

CPU = DeviceConfig("cpu")


class QuantizeMethod:
    def process_weights_after_loading(self, layer):
        """The real ones need a GPU."""


def start_rank(folder, rank, meeting):
    torch.manual_seed(0)
    sizes = {"vocab_size": 2048, "hidden_size": 256, "intermediate_size": 4096}
    shape = LlamaConfig(**sizes, num_hidden_layers=2, num_attention_heads=4)
    LlamaForCausalLM(shape).save_pretrained(folder, max_shard_size="9MB")

    arguments = ServerArgs(
        model_path=str(folder), device="cpu", tp_size=2, dtype="float32", skip_tokenizer_init=True
    )
    runtime_context.publish(arguments, role="scheduler", ranks=runtime_context.SpawnRanks(rank))
    distributed.init_distributed_environment(2, rank, f"file://{meeting}", rank, "gloo")
    distributed.initialize_model_parallel(backend="gloo")
    return ModelConfig.from_server_args(arguments)


def discover_plugins():
    plugins._plugins_loaded = False
    plugins.load_plugins()


def in_one_buffer(arrays):
    """Yields tensors as the Run:ai streamer does: torch does not see their memory being reused."""
    buffer = np.empty(max(array.size for array in arrays.values()), np.float32)
    for name, array in arrays.items():
        (view := buffer[: array.size].reshape(array.shape))[...] = array
        setattr(tensor := torch.from_numpy(view), RUNAI_STREAMER_TENSOR_ATTR, True)
        yield name, tensor


def llama(folder, rank, meeting, gpu):
    config = start_rank(folder, rank, meeting)
    model = get_model(model_config=config, load_config=LoadConfig(), device_config=CPU)
    loader = get_model_loader(LoadConfig(), config)
    expected = {name: parameter.data for name, parameter in model.named_parameters()}
    stored = {name: tensor.numpy() for name, tensor in tensorlift.load(folder).items()}

    def bytes_through_the_ring(load):
        for parameter in model.parameters():
            parameter.data = tensorlift.move(torch.zeros_like(parameter.data), GPU)
        with Meter() as meter:
            load()
        assert_same(dict(model.named_parameters()), expected)
        return meter.bytes

    def from_files():
        loader.load_weights(model=model, model_config=config, device_config=CPU)

    def from_a_streamer():
        loader.load_weights_and_postprocess(model, in_one_buffer(stored), CPU.device)

    discover_plugins()
    assert bytes_through_the_ring(from_files) == 0

    os.environ["TENSORLIFT_SGLANG"] = "1"
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sglang, "__version__", "2.0.0")
        with pytest.warns(RuntimeWarning, match="leaves SGLang alone: it is version 2.0.0"):
            discover_plugins()
    assert bytes_through_the_ring(from_files) == 0

    discover_plugins()
    assert bytes_through_the_ring(from_files) == weight_bytes(model)
    assert weight_bytes(model) < 0.51 * sum(it.nbytes for it in stored.values())

    gpu.slow_down(2000)
    assert bytes_through_the_ring(from_a_streamer) == weight_bytes(model)

    # For a quantised model each copy is awaited, which leaves the small ones to torch.
    model.model.norm.quant_method = QuantizeMethod()
    assert 0.9 * weight_bytes(model) < bytes_through_the_ring(from_files) < weight_bytes(model)
