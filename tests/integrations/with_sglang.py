"""Loads through SGLang's plugin discovery, loader, models and layers, by one rank and by two."""

import functools
import importlib.util
import os
import sys
import threading
from importlib.machinery import ModuleSpec
from unittest import mock

import pytest
import sglang
import torch
from support.damage import flip_bit
from support.files import assert_same
from support.libraries import Meter, logged, run_ranks, weight_bytes
from support.served_folders import bucket, has_servers, stored_bytes, weights_sent
from support.served_models import (
    assert_in_place,
    rewritten,
    step_folder,
    write_history,
    write_model,
    write_tokenizer,
)

import tensorlift
from tensorlift._record.copier import Copier

# SGLang imports torchvision for pictures. The one on PyPI does not work beside a CPU torch.
STUBS = ("", ".io", ".transforms", ".transforms.functional")
for name in () if importlib.util.find_spec("torchvision") else STUBS:
    stub = mock.MagicMock(__spec__=ModuleSpec(f"torchvision{name}", None))
    sys.modules[f"torchvision{name}"] = stub
# Its models with experts import the scheduler, and through that what only answers requests.
sys.modules["sglang.srt.constrained.base_grammar_backend"] = mock.MagicMock()

from sglang.srt import distributed, plugins, runtime_context  # noqa: E402
from sglang.srt.arg_groups import model_path_hook, resolution_hooks  # noqa: E402
from sglang.srt.arg_groups.model_override_base import resolving_view  # noqa: E402
from sglang.srt.configs.device_config import DeviceConfig  # noqa: E402
from sglang.srt.configs.load_config import LoadConfig  # noqa: E402
from sglang.srt.configs.model_config import ModelConfig  # noqa: E402
from sglang.srt.hf_transformers import get_tokenizer  # noqa: E402
from sglang.srt.model_executor.model_runner_components import weight_updater  # noqa: E402
from sglang.srt.model_loader import get_model_loader  # noqa: E402
from sglang.srt.models import registry  # noqa: E402, F401 (once, before the fork)
from sglang.srt.server_args import ServerArgs  # noqa: E402

# With no GPU, SGLang takes a kernel from vLLM, which only running the model needs.
sys.modules["vllm._custom_ops"] = mock.MagicMock()
# After a load it looks for LoRA layers, whose module would import the whole server.
sys.modules["sglang.srt.lora.layers"] = mock.MagicMock(BaseLayerWithLoRA=type("LoRA", (), {}))

CPU = DeviceConfig("cpu")
CASES = ["llama bf16", "qwen bf16", "deepseek bf16"]
STEPS = ["deepseek bf16 2", "deepseek bf16 3"]


def arguments_for(folder, ranks):
    options = {"device": "cpu", "tp_size": ranks, "skip_tokenizer_init": True}
    return ServerArgs(model_path=str(folder), **options)


def load(folder, ranks, gpu, model=None):
    """Into a new model, or as an update does. Returns it, and the bytes sent to the GPU."""
    config = ModelConfig.from_server_args(arguments_for(folder, ranks))
    loader = get_model_loader(LoadConfig(), config)
    if model is None:
        model = loader.construct_model(model_config=config, device_config=CPU)
        for parameter in model.parameters():
            parameter.data = gpu.put(torch.zeros_like(parameter.data))
    with Meter() as meter:
        loader.load_weights_only(model, loader._get_all_weights(config, model), CPU.device)
    return model, meter.bytes


def tensors_of(model):
    """With those that DeepSeek derives from its parameters."""
    derived = {
        f"{prefix}.{name}": value
        for prefix, module in model.named_modules()
        for name in ("w_kc", "w_vc")
        if (value := getattr(module, name, None)) is not None
    }
    return {name: it.data for name, it in model.named_parameters()} | derived


def discover_plugins():
    plugins._plugins_loaded = False
    plugins.load_plugins()


def run_rank(folder, gpu, ranks, rank):
    spawned = runtime_context.SpawnRanks(rank)
    runtime_context.publish(
        arguments_for(folder / CASES[0], ranks), role="scheduler", ranks=spawned
    )
    meeting = f"file://{folder}/meeting-of-{ranks}"
    distributed.init_distributed_environment(ranks, rank, meeting, rank, "gloo")
    distributed.initialize_model_parallel(backend="gloo")

    discover_plugins()
    by_default = {case: load(folder / case, ranks, gpu) for case in [*CASES, *STEPS, "negated"]}
    assert not any(nbytes for _, nbytes in by_default.values())

    os.environ["TENSORLIFT_SGLANG"] = "1"
    with (
        mock.patch.object(sglang, "__version__", "2.0.0"),
        pytest.warns(RuntimeWarning, match="leaves SGLang alone: it is version 2.0.0"),
    ):
        discover_plugins()
    assert load(folder / CASES[0], ranks, gpu)[1] == 0

    discover_plugins()
    threads, count = set(), Copier.count
    Copier.count = lambda *given: (threads.add(threading.get_ident()), count(*given))
    for case in CASES:
        with logged("sglang.tensorlift") as lines:
            model, nbytes = load(folder / case, ranks, gpu)
        assert_same(tensors_of(model), tensors_of(by_default[case][0]))
        assert 0.99 < nbytes / weight_bytes(model) < 1.5
        assert ". 0 of " in lines[0]
    assert len(threads) > 1  # DeepSeek's loader has threads of its own.

    model, _ = load(folder / "packed", ranks, gpu)
    assert_same(tensors_of(model), tensors_of(by_default["llama bf16"][0]))
    assert load(folder / "negated", ranks, gpu, model)[1] == weight_bytes(model)
    assert_same(tensors_of(model), tensors_of(by_default["negated"][0]))
    with pytest.raises(tensorlift.ChecksumError, match=r"model\.norm\.weight"):
        load(folder / "damaged", ranks, gpu)
    updates_from_disk(folder, ranks, gpu, {case: it[0] for case, it in by_default.items()})
    if has_servers():
        from_a_bucket(folder, ranks, gpu, {case: it[0] for case, it in by_default.items()})


def updates_from_disk(folder, ranks, gpu, by_default):
    def update(path):
        config = ModelConfig.from_server_args(arguments_for(folder / case, ranks))
        updater = weight_updater.WeightUpdater(
            tp_rank=0,
            device="cpu",
            gpu_id=0,
            model_config=config,
            custom_weight_loaders={},
            get_model=lambda: model,
            update_model_fields=mock.Mock(),
            recapture_cuda_graph=None,
            get_model_runner=None,
        )
        with (
            logged("sglang.tensorlift") as lines,
            mock.patch.object(weight_updater, "get_available_gpu_memory", return_value=0),
        ):
            succeeded, message = updater.update_weights_from_disk(str(path), "auto")
        assert succeeded, message
        return lines

    model, _ = load(folder / (case := "deepseek bf16"), ranks, gpu)
    update(step_folder(folder, case, 0))
    for step in (2, 3):  # Past a missed step, and to a full one.
        assert_in_place(update(step_folder(folder, case, step)))
        assert_same(tensors_of(model), tensors_of(by_default[f"{case} {step}"]))

    if has_servers():
        with bucket(folder / f"{case} history") as s3:
            for step in (0, 2, 3):
                weights_sent(s3.proxy)
                lines = update(f"{s3.url}/{case} history/step-{step:08}")
                if step:
                    assert_in_place(lines)
                    assert weights_sent(s3.proxy) < 0.1 * stored_bytes(folder / case)
                    assert_same(tensors_of(model), tensors_of(by_default[f"{case} {step}"]))

    # Deltas of the published weights, each in one file.
    update(folder / "first.safetensors")
    assert_in_place(update(folder / "second.safetensors"))
    assert_same(tensors_of(model), tensors_of(by_default[STEPS[1]]))

    started, _ = load(step_folder(folder, case, 2), ranks, gpu)
    assert_same(tensors_of(started), tensors_of(by_default[STEPS[0]]))


def from_a_bucket(folder, ranks, gpu, by_default):
    with bucket(folder / "deepseek bf16", folder / "llama bf16", folder / "negated") as s3:
        for case in ("deepseek bf16", "llama bf16"):
            arguments = arguments_for(url := f"{s3.url}/{case}", ranks)
            resolution_hooks.run_hook(model_path_hook.handle_model_source_paths, arguments)
            resolved = resolving_view(arguments)
            assert resolved.served_model_name == url
            weights_sent(s3.proxy)
            model, _ = load(resolved.model_path, ranks, gpu)
            assert_same(tensors_of(model), tensors_of(by_default[case]))
            share = weights_sent(s3.proxy) / stored_bytes(folder / case)
            assert 0.99 < share < 1.02 if ranks == 1 else 0.5 < share < 0.9, (case, share)

        (arguments := arguments_for(url, ranks)).resolve_once()
        resolved = resolving_view(arguments)
        assert resolved.load_format == "auto"
        assert get_tokenizer(resolved.tokenizer_path)("w2").input_ids == [2]

        config = ModelConfig.from_server_args(arguments)
        config.model_path = f"{s3.url}/negated"  # As an update from the disk sets it.
        loader = get_model_loader(LoadConfig(), config)
        loader.load_weights_only(model, loader._get_all_weights(config, model), CPU.device)
        assert_same(tensors_of(model), tensors_of(by_default["negated"]))


def write_models(folder):
    for case in CASES:
        write_model(folder / case, case)
    write_history(folder, "deepseek bf16")
    tensorlift.save(tensorlift.load(folder / CASES[2]), base := folder / "base.safetensors")
    for name, step in zip(("first", "second"), STEPS, strict=True):
        path = folder / f"{name}.safetensors"
        tensorlift.save(tensorlift.load(folder / step), path, base=base)
        base = path
    write_tokenizer(folder / "llama bf16")
    rewritten(folder / "llama bf16", folder / "packed", pack=True)
    rewritten(folder / "llama bf16", folder / "negated", torch.neg)
    rewritten(folder / "deepseek bf16", folder / "damaged", checksums=True)
    flip_bit(folder / "damaged" / "model.safetensors", "model.norm.weight")


def main(folder, gpu):
    run_ranks(functools.partial(write_models, folder), functools.partial(run_rank, folder, gpu))
