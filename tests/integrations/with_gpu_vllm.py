"""vLLM's loader from a bucket into a model on a real GPU. It needs none of vLLM's kernels."""

import os

import torch
from support.files import assert_same
from support.libraries import Meter
from support.served_folders import bucket, stored_bytes, weights_sent
from support.served_models import write_model
from vllm import distributed
from vllm.config import set_current_vllm_config
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.model_loader import get_model_loader
from vllm.model_executor.model_loader.utils import initialize_model
from vllm.model_executor.models import ModelRegistry
from vllm.model_executor.models.llama import LlamaForCausalLM
from vllm.plugins import load_general_plugins


def configured(location, load_format):
    options = {"skip_tokenizer_init": True, "enforce_eager": True, "max_model_len": 64}
    return EngineArgs(str(location), load_format=load_format, **options).create_engine_config()


def parameters_from(location, load_format, device):
    with set_current_vllm_config(config := configured(location, load_format)):
        torch.set_default_dtype(config.model_config.dtype)
        with torch.device(device):
            model = initialize_model(config)
        for parameter in model.parameters():
            parameter.data.fill_(1)
        get_model_loader(config.load_config).load_weights(model, config.model_config)
    return {name: it.data for name, it in model.named_parameters()}


def main(folder, device):
    write_model(local := folder / "llama", "llama bf16")
    ModelRegistry.register_model("LlamaForCausalLM", LlamaForCausalLM)
    load_general_plugins()
    with set_current_vllm_config(configured(local, "auto")):
        distributed.init_distributed_environment(1, 0, f"file://{folder}/meeting", 0, "gloo")
        distributed.initialize_model_parallel(1, backend="gloo")
    expected = parameters_from(local, "auto", device)
    with bucket(local) as s3:
        for download_dir, on_the_wire in (("0", 1), (folder / "kept", 1), (folder / "kept", 0)):
            os.environ["TENSORLIFT_DOWNLOAD_DIR"] = str(download_dir)
            with Meter() as meter:
                assert_same(parameters_from(f"{s3.url}/llama", "tensorlift", device), expected)
            assert abs(weights_sent(s3.proxy) / stored_bytes(local) - on_the_wire) < 0.02
    return meter.bytes / stored_bytes(local)
