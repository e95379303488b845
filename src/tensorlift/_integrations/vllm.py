"""vLLM's `--load-format tensorlift`: its default loader, on stored tensors.

The choice of files, names, experts and each rank's part stays vLLM's. The plugin also registers the
weight-transfer backend of vllm_engine.py.
"""

import copy
import dataclasses
import functools
import importlib
import inspect
import logging
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from types import ModuleType
from typing import Any, NamedTuple

from tensorlift._integrations import servers, updates
from tensorlift._integrations.buckets import Buckets
from tensorlift._integrations.patches import UnrecognisedError, check_version, patchable, setting
from tensorlift._plan.shards import natural_order
from tensorlift._record.recording import Recording

FORMAT = "tensorlift"

_ITERATORS = ("safetensors_weights_iterator", "multi_thread_safetensors_weights_iterator")
_CONFIG_MAKERS = ("create_engine_config", "create_model_config")
_log = logging.getLogger("vllm.tensorlift")  # vLLM shows only the loggers under its own.


class _Asking(NamedTuple):
    """Our loader, as it gets an iterator."""

    loader: Any
    location: str


_asking: ContextVar[_Asking | None] = ContextVar("asking", default=None)


def register() -> None:
    """The plugin's entry point, which vLLM calls in each of its processes."""
    try:
        loaders = importlib.import_module("vllm.model_executor.model_loader")
        check_version("vllm", (0, 11), (1,))
        register_loader = patchable(loaders, "register_model_loader", "load_format")
        default = patchable(loaders, "DefaultModelLoader")
        patchable(default, "__init__", "self", "load_config")
        patchable(default, "load_model", "self", "vllm_config", "model_config")
        patchable(default, "load_weights", "self", "model", "model_config")
        patchable(default, "_get_weights_iterator", "self", "source")
        module = sys.modules[default.__module__]
        iterators = [patchable(module, name, "hf_weights_files") for name in _ITERATORS]
        arguments: Any = patchable(importlib.import_module("vllm.engine.arg_utils"), "EngineArgs")
        makers = [patchable(arguments, name, "self") for name in _CONFIG_MAKERS]
        buckets = Buckets(importlib.import_module("vllm.envs").VLLM_CACHE_ROOT)
    except (UnrecognisedError, ImportError) as error:
        message = f"tensorlift leaves vLLM alone, and adds no load format: {error}."
        warnings.warn(message, RuntimeWarning, stacklevel=2)
        return
    for name, original in zip(_ITERATORS, iterators, strict=True):
        setattr(module, name, _recorded(original, module))
    for name, original in zip(_CONFIG_MAKERS, makers, strict=True):
        setattr(arguments, name, _with_mirrors(original, buckets))
    register_loader(FORMAT)(_loader_class(default, buckets))
    _register_engine()


def _register_engine() -> None:
    try:
        module = importlib.import_module("vllm.distributed.weight_transfer.factory")
    except ImportError:
        return  # The first versions have no such engines.
    factory = module.WeightTransferEngineFactory
    if FORMAT not in factory._registry:
        factory.register_engine(FORMAT, f"{__name__}_engine", "HistoryEngine")


def _with_mirrors(make_config: Callable[..., Any], buckets: Buckets) -> Callable[..., Any]:
    """vLLM's config keeps buckets for Run:ai's formats, so with ours it sees only local folders."""

    @functools.wraps(make_config)
    def make(self: Any, *args: Any, **kwargs: Any) -> Any:
        if self.load_format == FORMAT:
            name, local = self.model, functools.cache(buckets.for_launch)
            for field in ("model", "tokenizer", "hf_config_path"):
                if isinstance(location := getattr(self, field, None), str):
                    setattr(self, field, local(location))
            if self.model != name:
                self.served_model_name = self.served_model_name or name
            draft = self.speculative_config
            if isinstance(draft, dict) and isinstance(draft.get("model"), str):
                self.speculative_config = draft | {"model": local(draft["model"])}
        return make_config(self, *args, **kwargs)

    return make


def _loader_class(default: Any, buckets: Buckets) -> type:
    class TensorliftLoader(default):  # type: ignore[misc]
        def __init__(self, load_config: Any) -> None:
            # The inherited search for files refuses a format that it does not know.
            known = copy.copy(load_config)
            known.load_format = "auto"
            super().__init__(known)
            self.recording: Recording | None = None
            self.reloading = self.takes_updates = False
            self.hf_config: Any = None

        def load_model(self, vllm_config: Any, model_config: Any, *args: Any, **kwargs: Any) -> Any:
            """A layer that is quantised as it loads may keep its tensors until after the load."""
            buckets.for_loading(model_config.model)  # Some models read files as they are built.
            self.takes_updates = getattr(vllm_config, "weight_transfer_config", None) is not None
            with _recording_of(self):
                return super().load_model(vllm_config, model_config, *args, **kwargs)

        def load_weights(self, model: Any, model_config: Any) -> None:
            with (
                _recording_of(self) as it,
                servers.filling(model, it, _log),
                _in_place(model, it) if self.takes_updates else nullcontext(),
            ):
                super().load_weights(model, model_config)

        def reload_model(self, config: Any, model_config: Any, model: Any, **options: Any) -> None:
            # vLLM takes a new default loader too. This one skips experts, which may have moved.
            new = type(self)(config.load_config)
            new.reloading = True
            with _recording_of(new) as it, servers.filling(model, it, _log), _in_place(model, it):
                default.reload_model(new, config, model_config, model, **options)

        def get_all_weights(self, model_config: Any, model: Any) -> Any:
            self.hf_config = model_config.hf_config
            return super().get_all_weights(model_config, model)

        def _get_weights_iterator(self, source: Any) -> Any:
            folder = buckets.for_loading(source.model_or_path, newest=self.reloading)
            with setting(_asking, _Asking(self, source.model_or_path)):
                local = dataclasses.replace(source, model_or_path=folder)
                return super()._get_weights_iterator(local)

    return TensorliftLoader


@contextmanager
def _in_place(model: Any, recording: Recording) -> Iterator[None]:
    """Stands between vLLM's loader and the model's `load_weights`."""
    own, load = vars(model).get("load_weights"), model.load_weights
    between = functools.partial(updates.load_in_place, model, recording, _log, load)
    model.load_weights = functools.wraps(load)(between)
    try:
        yield
    finally:
        del model.load_weights
        if own:
            model.load_weights = own


@contextmanager
def _recording_of(loader: Any) -> Iterator[Recording]:
    """The outermost call owns it."""
    if loader.recording:
        yield loader.recording
        return
    with servers.new_recording() as loader.recording:
        try:
            yield loader.recording
        finally:
            loader.recording = None


def _recorded(original: Callable[..., Any], module: ModuleType) -> Callable[..., Any]:
    """One of vLLM's ways to go through safetensors files, which for our loader is ours."""
    signature = inspect.signature(original)

    @functools.wraps(original)
    def iterate(files: list[str], *args: Any, **kwargs: Any) -> Any:
        given = signature.bind(files, *args, **kwargs).arguments
        # torchao makes its subclasses from real tensors.
        if not (asking := _asking.get()) or given.get("safetensors_load_strategy") == "torchao":
            return original(files, *args, **kwargs)
        wanted = None
        if (experts := given.get("local_expert_ids")) is not None:
            skips = importlib.import_module(f"{module.__package__}.weight_utils").should_skip_weight
            wanted = lambda name: not skips(name, experts)  # noqa: E731
        return _stored_tensors(asking, sorted(files, key=natural_order), wanted)

    return iterate


def _stored_tensors(
    asking: _Asking, files: list[str], wanted: Callable[[str], bool] | None
) -> Iterator[tuple[str, Any]]:
    """Whoever calls `get_all_weights` may use its tensors at any time, so those stay unread."""
    outer = asking.loader.recording
    recording = outer or servers.new_recording()
    recording.open(files, wanted)
    if step := updates.step_of(recording.shards(files), asking.location):
        weights = updates.weights_of(step, recording, asking.loader.hf_config)
        yield from (it for it in weights if not wanted or wanted(it[0]))
    else:
        yield from recording.tensors(files)
    if not outer:
        recording.finish()
        _log.info(recording.summary())
