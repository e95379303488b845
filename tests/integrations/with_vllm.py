"""Loads through vLLM's own loader, models and layers, by one rank and by two."""

import contextlib
import copy
import functools
import importlib
import re
import shutil
import threading
from pathlib import Path
from unittest import mock

import pytest
import torch
from support.damage import flip_bit
from support.files import assert_same
from support.libraries import Meter, logged, run_ranks
from support.served_folders import bucket, has_servers, stored_bytes, weights_sent
from support.served_models import (
    MODELS,
    assert_in_place,
    rewritten,
    step_folder,
    write_history,
    write_model,
    write_tokenizer,
)
from transformers import AutoTokenizer
from vllm import envs, platforms
from vllm.platforms.cpu import CpuPlatform


class PlatformForLoadingOnly(CpuPlatform):
    @classmethod
    def check_and_update_config(cls, config):
        """The real one asks for Triton, which only running the model needs."""


platforms._current_platform = PlatformForLoadingOnly()

from vllm import ModelRegistry, distributed  # noqa: E402
from vllm.config import WeightTransferConfig, get_current_vllm_config, set_current_vllm_config  # noqa: E402
from vllm.distributed.weight_transfer import WeightTransferEngineFactory  # noqa: E402
from vllm.engine.arg_utils import EngineArgs  # noqa: E402
from vllm.model_executor.model_loader import get_model_loader, weight_utils  # noqa: E402
from vllm.model_executor.model_loader.utils import initialize_model  # noqa: E402
from vllm.plugins import load_general_plugins  # noqa: E402

import tensorlift  # noqa: E402
from tensorlift._integrations.buckets import Buckets  # noqa: E402
from tensorlift._load import direct  # noqa: E402
from tensorlift._pump.compiled import NATIVE_PROBLEM  # noqa: E402
from tensorlift._state.following import Follower  # noqa: E402
from tensorlift._storage.remote import client  # noqa: E402

CASES = [f"{model} bf16" for model in MODELS] + ["gpt-oss mxfp4", "qwen fp8-static"]
CASES += [f"{model} {form}" for model in ("llama", "qwen", "deepseek") for form in ("fp8", "int4")]
CASES += ["llama fp8-static"]
IN_PLACE = ["llama bf16", "deepseek bf16", "paligemma bf16"]
FOLLOWED = [*IN_PLACE, "qwen bf16", "llama fp8-static"]


def without_kernels():
    """A quantised layer chooses its kernel when it is built, and needs none to be loaded."""

    def module(name):
        return importlib.import_module(f"vllm.model_executor.{name}")

    def no_backend(*_, **__):
        return mock.Mock(), mock.Mock()

    module("kernels.linear.scaled_mm.cpu").CPUFp8BlockScaledMMKernel.is_supported = lambda *_: (
        True,
        None,
    )
    module("layers.fused_moe.experts.cpu_moe").cpu_prepack_moe_weight = lambda it, _: it
    # Some kernels take experts as they are, as here DeepSeek's 16. Others rearrange them.
    module("layers.fused_moe.unquantized_fused_moe_method").convert_to_unquantized_kernel_format = (
        lambda *_, w13_weight, w2_weight, **__: (
            w13_weight if len(w13_weight) == 16 else w13_weight.flip(1),
            w2_weight,
        )
    )
    importlib.import_module("vllm._custom_ops").scaled_fp8_quant = lambda tensor, scale: (
        (tensor / scale).to(torch.float8_e4m3fn),
        scale,
    )
    compressed = "compressed_tensors.compressed_tensors_moe.compressed_tensors_moe"
    for name, kind in (
        ("fp8", "fp8"),
        ("mxfp4", "mxfp4"),
        (f"{compressed}_wna16", "wna16"),
        (f"{compressed}_w8a8_fp8", "fp8"),
    ):
        setattr(module(f"layers.quantization.{name}"), f"select_{kind}_moe_backend", no_backend)


def configured(folder, ranks, load_format="tensorlift", **options):
    return EngineArgs(
        model=str(folder),
        load_format=load_format,
        tensor_parallel_size=ranks,
        skip_tokenizer_init=True,
        enforce_eager=True,
        max_model_len=64,
        **options,
    ).create_engine_config()


def blank_model(config, put=torch.clone):
    torch.set_default_dtype(config.model_config.dtype)
    config.compilation_config.static_forward_context.clear()  # The layers of the last model.
    model = initialize_model(config)
    for parameter in model.parameters():
        parameter.data = put(torch.ones_like(parameter.data))
    return model


def parameters(model):
    return {name: parameter.data for name, parameter in model.named_parameters()}


def by_default(config):
    (load_config := copy.copy(config.load_config)).load_format = "auto"
    get_model_loader(load_config).load_weights(model := blank_model(config), config.model_config)
    return parameters(model)


@contextlib.contextmanager
def loading(folder, ranks, **options):
    with set_current_vllm_config(config := configured(folder, ranks, **options)):
        yield config, get_model_loader(config.load_config)


def every_case(folder, ranks, gpu):
    for case in CASES:
        with loading(folder / case, ranks) as (config, loader):
            expected = by_default(config)
            for put in (torch.clone, gpu.put):
                with Meter() as meter, logged("vllm.tensorlift") as lines:
                    loader.load_weights(model := blank_model(config, put), config.model_config)
                assert_same(parameters(model), expected)

        (line,) = lines
        unrecorded = int(re.search(r"([0-9]+) of [0-9]+ tensors", line)[1])
        # gpt-oss writes to a bias of each layer on its second rank. Some scales need values.
        assert unrecorded <= 2 or not case.endswith("bf16"), (case, line)
        share = meter.bytes / sum(it.nbytes for it in expected.values())
        assert 0.99 < share < 1.15, (case, share)


def packed_and_damaged(folder, ranks, gpu):
    with loading(folder / "qwen bf16", ranks) as (config, _):
        expected = by_default(config)
    with loading(folder / "packed", ranks) as (config, loader), Meter() as meter:
        loader.load_weights(model := blank_model(config, gpu.put), config.model_config)
    assert_same(parameters(model), expected)
    assert (
        NATIVE_PROBLEM
        or ranks > 1
        or meter.bytes < 0.8 * sum(it.nbytes for it in expected.values())
    )

    with loading(folder / "damaged", ranks) as (config, loader):
        model = blank_model(config, gpu.put)
        with pytest.raises(tensorlift.ChecksumError, match=r"model\.norm\.weight"):
            loader.load_weights(model, config.model_config)


def experts_of_one_rank(folder, ranks, gpu):
    for skipping in (False, True):
        options = {"enable_expert_parallel": True, "enable_ep_weight_filter": skipping}
        with loading(folder / "qwen bf16", ranks, **options) as (config, loader), Meter() as meter:
            loader.load_weights(model := blank_model(config, gpu.put), config.model_config)
            assert_same(parameters(model), expected := by_default(config))
        assert meter.bytes == sum(it.nbytes for it in expected.values())


def reloading(folder, ranks, gpu):
    with loading(folder / "negated", ranks) as (config, _):
        expected = by_default(config)
    with loading(folder / "llama bf16", ranks) as (config, loader):
        with mock.patch("torch.accelerator.empty_cache"):
            model = loader.load_model(config, config.model_config)
        for parameter in model.parameters():
            parameter.data = gpu.put(parameter.data)
        addresses = {name: it.data_ptr() for name, it in parameters(model).items()}
        config.model_config.model = str(folder / "negated")
        with logged("vllm.tensorlift") as lines:
            loader.reload_model(config, config.model_config, model)
        assert_same(parameters(model), expected)
        assert addresses == {name: it.data_ptr() for name, it in parameters(model).items()}
        assert "0 of 30 tensors" in lines[0]

        # Others take the tensors from the loader, and use them whenever they like.
        stored = dict(loader.get_all_weights(config.model_config, model))
        assert_same({k: v + 0 for k, v in stored.items()}, tensorlift.load(folder / "negated"))


def from_a_bucket(folder, ranks, gpu):
    with loading(folder / "negated", ranks) as (config, _):
        negated = by_default(config)
    with loading(folder / "llama bf16", ranks) as (config, _):
        expected = by_default(config)
    with bucket(folder / "llama bf16") as s3:
        url = f"{s3.url}/llama bf16"
        # As a worker that is forked later would find it.
        with mock.patch.object(client, "_user", -1):
            config = configured(url, ranks, tokenizer=url)
        described = config.model_config
        assert described.served_model_name == url
        assert AutoTokenizer.from_pretrained(described.tokenizer)("w2").input_ids == [2]

        shutil.rmtree(described.model.rpartition("/")[0])  # As on another machine.
        with set_current_vllm_config(config):
            loader = get_model_loader(config.load_config)
            for put in (torch.clone, gpu.put):
                weights_sent(s3.proxy)
                loader.load_weights(model := blank_model(config, put), described)
                assert_same(parameters(model), expected)
                share = weights_sent(s3.proxy) / stored_bytes(folder / "llama bf16")
                assert 0.99 < share < 1.01 if ranks == 1 else 0.5 < share < 0.75, share
            shard = next(Path(described.model).glob("*.safetensors"))
            assert shard.stat().st_size < 10_000
            with weight_utils.safe_open(shard, framework="pt") as file:
                assert file.keys()

            config.compilation_config.static_forward_context.clear()
            with mock.patch("torch.accelerator.empty_cache"):
                model = loader.load_model(config, described)
            tensorlift.save(tensorlift.load(folder / "negated"), url)
            loader.reload_model(config, described, model)
            assert_same(parameters(model), negated)
        with pytest.raises(tensorlift.TransferError, match="changed after the server had read"):
            Buckets(envs.VLLM_CACHE_ROOT).for_loading(described.model)
        with pytest.raises(FileNotFoundError, match="absent"):
            configured(f"{s3.url}/absent", ranks)


def tensors_of(model):
    """With all that vLLM has derived from the parameters."""
    return {
        f"{prefix}.{name}": it.data
        for prefix, module in model.named_modules()
        for name, it in (vars(module) | module._parameters | module._buffers).items()
        if isinstance(it, torch.Tensor)
    }


@contextlib.contextmanager
def serving(folder, ranks, load_format, **options):
    with (
        loading(folder, ranks, load_format=load_format, **options) as (config, loader),
        mock.patch("torch.accelerator.empty_cache"),
        mock.patch("torch.accelerator.synchronize"),
        mock.patch("gc.collect"),
    ):
        yield config, loader.load_model(config, config.model_config)


@functools.cache
def served_by_default(folder, ranks):
    with serving(folder, ranks, "auto") as (_, model):
        return tensors_of(model)


@contextlib.contextmanager
def following(folder, history, ranks, load_format):
    """Yields the model, and a function that updates it as a worker does, and returns the log."""

    def update(step):
        with logged("vllm.tensorlift") as lines:
            engine.start_weight_update()
            engine.update_weights({"step": step})
            engine.finish_weight_update()
        return lines

    backend = WeightTransferConfig(backend="tensorlift")
    with serving(folder, ranks, load_format, weight_transfer_config=backend) as (config, model):
        cpu = torch.device("cpu")
        engine = WeightTransferEngineFactory.create_engine(backend, config, cpu, model)
        engine.init_transfer_engine(engine.parse_init_info({"history": str(history)}))
        yield model, update
        engine.shutdown()


def addresses_of(model):
    return {name: it.data_ptr() for name, it in parameters(model).items()}


def follows_a_history(folder, ranks, gpu):
    for case in FOLLOWED:
        expected = {it: served_by_default(folder / f"{case} {it}", ranks) for it in (2, 3)}
        with following(folder / case, folder / f"{case} history", ranks, "auto") as (model, update):
            for parameter in model.parameters() if case == "llama bf16" else ():
                parameter.data = gpu.put(parameter.data)
            addresses = addresses_of(model)
            update(0)
            for step in (2, 3):  # Past a missed step, and to a full one.
                lines = update(step)
                assert_same(tensors_of(model), expected[step])
                if case in IN_PLACE:
                    assert_in_place(lines)
            assert addresses_of(model) == addresses
            with pytest.raises(FileNotFoundError, match="no checkpoint of step 9"):
                update(9)
            update(2)
            assert_same(tensors_of(model), expected[2])


def starts_from_a_step(folder, ranks, gpu):
    case = "deepseek bf16"
    start, history = step_folder(folder, case, 2), folder / f"{case} history"
    expected = {it: served_by_default(folder / f"{case} {it}", ranks) for it in (2, 3)}
    with following(start, history, ranks, "tensorlift") as (model, update):
        assert_same(tensors_of(model), expected[2])
        assert_in_place(update(3))
        assert_same(tensors_of(model), expected[3])

        config = get_current_vllm_config()  # As `reload_weights` does, which needs no engine.
        for step in (1, 2):
            config.model_config.model = str(step_folder(folder, case, step))
            with logged("vllm.tensorlift") as lines:
                get_model_loader(config.load_config).reload_model(
                    config, config.model_config, model
                )
        assert_in_place(lines)
        assert_same(tensors_of(model), expected[2])


def follows_layer_by_layer(folder, ranks, gpu):
    """As with LoRA or offloading, where vLLM loads into new tensors."""
    case = "llama bf16"
    expected = {it: served_by_default(folder / f"{case} {it}", ranks) for it in (2, 3)}
    with serving(step_folder(folder, case, 2), ranks, "tensorlift") as (_, model):
        assert_same(tensors_of(model), expected[2])
    with (
        mock.patch.object(envs, "VLLM_RELOAD_MODE", "layerwise"),
        following(folder / case, folder / f"{case} history", ranks, "dummy") as (model, update),
    ):
        addresses = addresses_of(model)
        for step in (2, 3):
            assert not any("in place" in it for it in update(step))
            assert_same(tensors_of(model), expected[step])
        assert addresses_of(model) == addresses


def follows_a_bucket(folder, ranks, gpu):
    """The changes have crossed the network before the update begins."""
    case = "llama bf16"
    expected = {it: served_by_default(folder / f"{case} {it}", ranks) for it in (2, 3)}
    fetched, fetch = threading.Event(), Follower._fetch_deltas
    with (
        bucket(folder / f"{case} history") as s3,
        following(folder / case, f"{s3.url}/{case} history", ranks, "dummy") as (model, update),
        mock.patch.object(Follower, "_fetch_deltas", lambda *it: (fetch(*it), fetched.set())),
    ):
        update(2)
        assert_same(tensors_of(model), expected[2])
        assert fetched.wait(30)
        s3.proxy.requests = []
        update(3)
        assert_same(tensors_of(model), expected[3])
        assert not [it.path for it in s3.proxy.requests if ".safetensors" in it.path]


def direct_route_only_at_the_start(folder, ranks, gpu):
    def takes_it(model):
        with (
            mock.patch.object(direct, "LEAST_DIRECT_BYTES", 0),
            mock.patch.object(direct, "DirectRoute", wraps=direct.DirectRoute) as opened,
        ):
            loader.load_weights(model, config.model_config)
        return opened.called

    threading.Thread(target=threading.Event().wait, daemon=True).start()
    with loading(folder / "llama bf16", ranks) as (config, loader):
        assert takes_it(model := blank_model(config, gpu.put)) == (not NATIVE_PROBLEM)
        assert not takes_it(model)
        assert not takes_it(blank_model(config, gpu.put).eval())  # As after a dummy load.


def run_rank(folder, gpu, ranks, rank):
    with set_current_vllm_config(configured(folder / "qwen bf16", ranks)):
        meeting = f"file://{folder}/meeting-of-{ranks}"
        distributed.init_distributed_environment(ranks, rank, meeting, rank, "gloo")
        distributed.initialize_model_parallel(ranks, backend="gloo")
    for scenario in (every_case, packed_and_damaged, experts_of_one_rank, reloading):
        scenario(folder, ranks, gpu)
    direct_route_only_at_the_start(folder, ranks, gpu)
    for scenario in (follows_a_history, starts_from_a_step, follows_layer_by_layer):
        scenario(folder, ranks, gpu)
    if has_servers():
        from_a_bucket(folder, ranks, gpu)
        follows_a_bucket(folder, ranks, gpu)


def write_models(folder):
    for case in CASES:
        write_model(folder / case, case)
    for case in FOLLOWED:
        write_history(folder, case)
    write_tokenizer(folder / "llama bf16")
    rewritten(folder / "qwen bf16", folder / "packed", pack=True, max_shard_bytes=4 << 20)
    rewritten(folder / "llama bf16", folder / "negated", torch.neg)
    rewritten(folder / "llama bf16", folder / "damaged", checksums=True)
    flip_bit(folder / "damaged" / "model.safetensors", "model.norm.weight")


def main(folder, gpu):
    load_general_plugins()
    without_kernels()
    for name, _ in MODELS.values():  # Or vLLM would start a process, only to look at each class.
        ModelRegistry.register_model(name, ModelRegistry._try_load_model_cls(name))
    run_ranks(functools.partial(write_models, folder), functools.partial(run_rank, folder, gpu))
