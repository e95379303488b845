"""A trainer's weights, by the names and in the shapes under which its model is published."""

import importlib
from collections.abc import Mapping
from typing import Any, TypeAlias

import torch

from tensorlift._format.state import STATE_KEY
from tensorlift._load.checkpoint import Checkpoint
from tensorlift._load.into.wrappers import Unwrapped
from tensorlift._pump import IO
from tensorlift._state.parse import parse_tree
from tensorlift._state.stored import StoredDense
from tensorlift._storage.shards import Shards
from tensorlift._text import printable
from tensorlift.errors import MismatchError

Tensors: TypeAlias = dict[str, torch.Tensor]


def weights_in(shards: Shards) -> dict[str, str]:
    """For each of the model's own names, the name in the files. Tied weights have the same."""
    checkpoint = Checkpoint(shards, IO())
    if STATE_KEY in (metadata := checkpoint.metadata or {}):
        names = _model_in(parse_tree(checkpoint, shards.name).tree, shards.name)
    else:
        ties = {name: kept for name, kept in metadata.items() if kept in shards.holding}
        names = ties | {name: name for name in shards.holding}
    bare = Unwrapped(names).bare
    return {bare[name]: stored for name, stored in names.items()}


def _model_in(state: Any, location: str) -> dict[str, str]:
    model = state.get("model", state) if isinstance(state, dict) else None
    if not (
        isinstance(model, dict)
        and model
        and all(type(k) is str and type(v) is StoredDense for k, v in model.items())
    ):
        raise MismatchError(
            f"{printable(location)}: a server cannot tell which part of this state is its model. "
            'Save {"model": model}, or only the weights, and all as plain tensors.'
        )
    return {name: stored.name for name, stored in model.items()}


class PretrainedForm:
    """Does to stored tensors what `save_pretrained` does, such as splitting fused experts."""

    def __init__(self, config: Any) -> None:
        """`config` is the server's, from the model's config.json."""
        self.config, self._model = config, _on_meta(config)
        own = self._model.state_dict() if self._model else {}
        shapes = {name: it.shape for name, it in self._reverted(own).items()} if own else {}
        # The weights that are published under other names, or in other shapes.
        self._converted = {(k, v.shape) for k, v in own.items() if shapes.get(k) != v.shape}

    def published(self, tensors: Tensors, stored_as: Mapping[str, str]) -> Tensors:
        """Weights that have their published names already keep them."""
        ties = self._model.all_tied_weights_keys if self._model else {}
        tied = {it for it in ties if it in stored_as and stored_as[it] == stored_as.get(ties[it])}
        tensors = {name: it for name, it in tensors.items() if name not in tied}
        if any(name in tensors and tensors[name].shape == it for name, it in self._converted):
            return self._reverted(tensors)
        return tensors

    def _reverted(self, tensors: Tensors) -> Tensors:
        loading = importlib.import_module("transformers.core_model_loading")
        return dict(loading.revert_weight_conversion(self._model, tensors))


def _on_meta(config: Any) -> Any:
    """The trainer's model. None where nothing converts weights: transformers 4, or custom code."""
    if not (names := getattr(config, "architectures", None)):
        return None
    transformers = importlib.import_module("transformers")
    kind = getattr(transformers, names[0], None)
    if not kind or transformers.__version__.startswith("4."):
        return None
    with torch.device("meta"):
        model = kind(kind.config_class.from_dict(_without_rope(config.to_dict())))
    # As `from_pretrained` leaves them. A new model would drop prefixes that the servers expect.
    mappings = importlib.import_module("transformers.conversion_mapping")
    model._weight_conversions = mappings.get_model_conversion_mapping(model, add_legacy=False)
    return model


def _without_rope(settings: dict[Any, Any]) -> dict[Any, Any]:
    """The servers rewrite these in their own terms, and no weight depends on them."""
    kept = {k: v for k, v in settings.items() if k not in ("rope_parameters", "rope_scaling")}
    return {k: _without_rope(v) if isinstance(v, dict) else v for k, v in kept.items()}
