"""What peft says of one adapter in a model: which tensor it saves under which name.

Its rules differ by method and by version, so they are not copied. peft is asked for the adapter's
state, and each tensor in the answer is recognised as one of the model's.
"""

import sys
from collections.abc import Mapping
from functools import cached_property
from typing import Any

import torch

from tensorlift._frameworks.torch.dtensor import is_sharded
from tensorlift._load.into.wrappers import WRAPPERS

# A PeftModel's names start with it, and those of a model that was given adapters in place do not.
_PREFIX = "base_model.model."


def with_adapters(module: Any) -> Any:
    """The model inside any wrappers, if it has adapters. Otherwise None."""
    while len(children := module._modules) == 1 and children.keys() <= WRAPPERS:
        (module,) = children.values()
    configs = getattr(module, "peft_config", None)
    return module if isinstance(configs, Mapping) and configs else None


def active_adapters(model: Any) -> list[str]:
    active = getattr(model, "active_adapters", None)
    if active is None:  # Only its layers know.
        layers = (it for it in model.modules() if hasattr(it, "adapter_layer_names"))
        active = next((it.active_adapters for it in layers), [])
    return list(active() if callable(active) else active)


def short(name: str) -> str:
    return name.removeprefix(_PREFIX)


class Adapter:
    """Saved names are given in their `short` form."""

    def __init__(self, model: Any, name: str) -> None:
        self._model, self.name = model, name
        self._peft: Any = sys.modules["peft"]
        # A new object for each name, so that ties stay apart. peft would gather a DTensor.
        self._state = {
            name: torch.empty(it.shape, device="meta") if is_sharded(it) else it.detach()
            for name, it in model.state_dict().items()
            if isinstance(it, torch.Tensor)
        }
        self._names = {id(it): name for name, it in self._state.items()}
        self.saved = self._ask(with_embeddings=False)
        # The model's name for each of those, unless peft has computed it.
        self.required = self._places_of(self.saved)
        self.is_computed = len(self.required) < len(self.saved)

    @cached_property
    def places(self) -> dict[str, str]:
        """`required`, and the base model's tensors, of which a file may have the embeddings."""
        has_embeddings = hasattr(self._model, "get_input_embeddings")
        optional = self._places_of(self._ask(with_embeddings=True)) if has_embeddings else {}
        return {short(name): name for name in self._state} | optional | self.required

    @property
    def is_merged(self) -> bool:
        parts = self._model.modules()
        return any(self.name in vars(it).get("merged_adapters", ()) for it in parts)

    def convert(self, tensors: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        """From the layout of an older transformers, such as one LoRA for each expert."""
        try:
            from peft.utils.transformers_weight_conversion import (
                convert_peft_adapter_state_dict_for_transformers as convert,
            )
        except ImportError:  # Before transformers 5, layouts did not change.
            return dict(tensors)
        return convert(self._model, self._model.peft_config[self.name], dict(tensors), self.name)

    def load(self, tensors: dict[str, torch.Tensor]) -> None:
        self._peft.set_peft_model_state_dict(self._model, tensors, adapter_name=self.name)

    def _ask(self, with_embeddings: bool) -> dict[str, torch.Tensor]:
        # A prompt's encoder may have dropout, and a load must not move the random state.
        gpus = {it.device for it in self._state.values() if it.is_cuda}
        with torch.no_grad(), torch.random.fork_rng(gpus):
            saved = self._peft.get_peft_model_state_dict(
                self._model, dict(self._state), self.name, save_embedding_layers=with_embeddings
            )
        return {short(name): it for name, it in saved.items()}

    def _places_of(self, saved: Mapping[str, torch.Tensor]) -> dict[str, str]:
        return {name: self._names[id(it)] for name, it in saved.items() if id(it) in self._names}
