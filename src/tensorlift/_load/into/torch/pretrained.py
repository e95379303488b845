"""Asking transformers how `from_pretrained` would fill a model.

The rules stay in transformers, where most are private. Where a version has no such function, the
answer is that there is no rule.
"""

import contextlib
import copy
import importlib
import sys
from collections.abc import Callable, Collection, Iterator, Mapping
from functools import partial
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch

from tensorlift._frameworks.device import UnsupportedError
from tensorlift._load.into.origins import ConvertedTensor
from tensorlift._load.into.stored import StoredTensors
from tensorlift._load.into.torch.initial import initial_values
from tensorlift._load.into.torch.tracing import Tracer

_NO_SUCH_RULE = (AttributeError, ImportError, TypeError)


class NameInModel(NamedTuple):
    """Where a tensor of the checkpoint goes."""

    name: str  # In the model. For a conversion with several results, the first.
    converter: Any = None
    pattern: str | None = None  # Which of the converter's inputs it is.


class Pretrained:
    """A transformers model. All names are its own, without those of wrappers."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self._is_version_4 = sys.modules["transformers"].__version__.startswith("4.")

    def routes(self, names: Collection[str], state: Mapping[str, Any]) -> dict[str, NameInModel]:
        """Where each name goes in the model, in the order in which converters take them."""
        with contextlib.suppress(*_NO_SUCH_RULE):
            return (self._routes_in_4 if self._is_version_4 else self._routes)(names, state)
        return {name: NameInModel(name) for name in names}

    def convert(
        self, inputs: Mapping[str, NameInModel], dtype: torch.dtype, stored: StoredTensors
    ) -> dict[str, ConvertedTensor]:
        """The results of one conversion, whose inputs go by their names in the file.

        Reads nothing. Raises UnsupportedError where the inputs do not go together.
        """
        first = next(iter(inputs.values()))

        def run(get: Callable[[str], torch.Tensor]) -> dict[str, torch.Tensor]:
            converter = copy.deepcopy(first.converter)
            for name, route in inputs.items():
                converter.add_tensor(first.name, name, route.pattern, partial(get, name))
            results = converter.convert(first.name, model=self._model, config=self._model.config)
            return {name: it[0] if isinstance(it, list) else it for name, it in results.items()}

        tracer = Tracer()
        empty = {name: tracer.placeholder(name, stored.region(name), dtype) for name in inputs}
        try:
            with tracer:
                results = run(empty.__getitem__)
        except Exception as error:
            raise UnsupportedError(str(error).partition("\n")[0]) from error
        compute = partial(run, partial(stored.read, dtype=str(dtype).removeprefix("torch.")))
        return {
            name: ConvertedTensor(tuple(result.shape), compute, name, tracer.tiles_of(result))
            for name, result in results.items()
        }

    def ignored(self, missing: Collection[str] = (), unexpected: Collection[str] = ()) -> set[str]:
        """Those of these names that the model says not to report."""
        left = SimpleNamespace(missing_keys=set(missing), unexpected_keys=set(unexpected))
        with contextlib.suppress(*_NO_SUCH_RULE):
            adjust = self._model._adjust_missing_and_unexpected_keys
            if self._is_version_4:
                buffers = dict(self._model.named_buffers())
                others = [name for name in unexpected if name not in buffers]
                left.missing_keys, left.unexpected_keys = adjust(list(missing), others, False)
            else:
                adjust(left)
        return {*missing, *unexpected} - {*left.missing_keys, *left.unexpected_keys}

    def of_other_heads(self, names: Collection[str]) -> set[str]:
        """The names that belong to the class that was saved, or to the one that was pretrained."""
        library: Any = sys.modules["transformers"]
        config, found = self._model.config, set[str]()
        classes = [getattr(library, name, None) for name in config.architectures or ()]
        classes.append(library.MODEL_FOR_PRETRAINING_MAPPING.get(type(config), None))
        for other in dict.fromkeys(classes):
            if other in (None, type(self._model)) or len(found) == len(names):
                continue
            with contextlib.suppress(Exception):  # Not every class can be built from the config.
                with torch.device("meta"):
                    model = other(copy.deepcopy(config))
                state = model.state_dict()
                routes = Pretrained(model).routes(names, state)
                found |= {name for name, route in routes.items() if route.name in state}
        return found

    def ties(self) -> dict[str, str]:
        """What the config ties, whether or not the model has that tie now: from copy to origin."""
        with contextlib.suppress(*_NO_SUCH_RULE, ValueError):
            return dict(self._model.get_expanded_tied_weights_keys(all_submodels=True))
        return {}

    def forget_tie(self, name: str) -> None:
        getattr(self._model, "all_tied_weights_keys", {}).pop(name, None)

    def dtypes(self, names: Collection[str]) -> dict[str, torch.dtype]:
        """The dtypes of the tensors that it keeps in higher precision than the rest."""
        with contextlib.suppress(*_NO_SUCH_RULE):
            if plan := self._model._get_dtype_plan(self._model.dtype):
                pattern, globs, _ = _module("core_model_loading").build_glob_alternation(list(plan))
                matches = {name: pattern.search(name) for name in names}
                return {name: plan[globs[it.lastgroup]] for name, it in matches.items() if it}
        return {}

    def compute(self, wanted: Collection[torch.Tensor]) -> dict[int, torch.Tensor]:
        """Host tensors, by id, for those on the meta device that the model can initialise."""
        if self._is_version_4:  # It computes all other buffers only in its constructors.
            rotary = (it for it in self._model.modules() if hasattr(it, "rope_init_fn"))
            return initial_values(((it, partial(_compute_rotary, it)) for it in rotary), wanted)
        modules = _bottom_up(self._model, self._model)
        calls = ((module, partial(owner._init_weights, module)) for owner, module in modules)
        return initial_values(calls, wanted)

    def _routes(self, names: Collection[str], state: Mapping[str, Any]) -> dict[str, NameInModel]:
        core, prefix = _module("core_model_loading"), self._model.base_model_prefix
        rules = _module("conversion_mapping").get_model_conversion_mapping(self._model)
        renamings = [rule for rule in rules if isinstance(rule, core.WeightRenaming)]
        converters = [rule for rule in rules if isinstance(rule, core.WeightConverter)]
        by_pattern = {pattern: it for it in converters for pattern in it.source_patterns}
        routes = {}
        for name in sorted(names, key=core.dot_natural_key):
            new, pattern = core.rename_source_key(name, renamings, converters, prefix, state)
            if new not in state and name in state:
                new, pattern = name, None
            routes[name] = NameInModel(new, by_pattern.get(pattern), pattern)
        return routes

    def _routes_in_4(
        self, names: Collection[str], state: Mapping[str, Any]
    ) -> dict[str, NameInModel]:
        model, prefix = self._model, f"{self._model.base_model_prefix}."
        known = {*state, *dict(model.named_buffers())}
        renamed = model._get_key_renaming_mapping(list(names), model._checkpoint_conversion_mapping)
        routes = {}
        for name, new in renamed.items():
            choices = (new, new.removeprefix(prefix), prefix + new, name)
            routes[name] = NameInModel(next(filter(known.__contains__, choices), new))
        return routes


def outermost_models(module: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """The transformers models in a module that no other holds, with the prefix of their names."""
    if isinstance(module, sys.modules["transformers.modeling_utils"].PreTrainedModel):
        yield prefix, module
        return
    for name, child in module._modules.items():
        if child is not None:
            yield from outermost_models(child, f"{prefix}{name}.")


def _compute_rotary(module: Any) -> None:
    module.inv_freq.copy_(module.rope_init_fn(module.config, "cpu")[0])


def _module(name: str) -> Any:
    return importlib.import_module(f"transformers.{name}")


def _bottom_up(owner: Any, module: torch.nn.Module) -> Iterator[tuple[Any, torch.nn.Module]]:
    """Each module, with the nearest transformers model that holds it."""
    if isinstance(module, _module("modeling_utils").PreTrainedModel):
        owner = module
    for child in module.children():
        yield from _bottom_up(owner, child)
    yield owner, module
