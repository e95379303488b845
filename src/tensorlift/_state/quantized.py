"""Resuming the layers of bitsandbytes, which save scales that their `load_state_dict` refuses."""

import json
from collections.abc import Mapping
from typing import Any

import torch

from tensorlift._state import tensors
from tensorlift._state.format import KeyPath
from tensorlift._state.stored import StoredDense
from tensorlift._state.values import TreeValues

_SETTINGS = "weight.quant_state."  # The start of the name of a tensor that holds JSON.
_OFFSET = "nested_offset"  # The one setting that depends on the weights.


def is_layer(module: torch.nn.Module) -> bool:
    own = module._parameters  # A scripted module's is no dict.
    return "weight" in own and type(own["weight"]).__module__.startswith("bitsandbytes.")


class Scales:
    """What such layers save beside their parameters."""

    def __init__(
        self, values: TreeValues, layers: Mapping[str, Any], own: Mapping[str, Any]
    ) -> None:
        self._values, self._own = values, own
        self._layers: dict[str, tuple[Any, str]] = {}  # By name: the layer, and the name in that.
        for prefix, layer in layers.items():
            state = getattr(layer.weight, "quant_state", None)
            inner = [f"weight.{it}" for it in state.as_dict(packed=True)] if state else []
            for name in inner or ["SCB", "weight_format"]:
                if prefix + name in own:
                    self._layers[prefix + name] = layer, name

    def __contains__(self, name: object) -> bool:
        return name in self._layers

    def pair(self, name: str, saved: Any, path: KeyPath) -> None:
        values, (layer, inner) = self._values, self._layers[name]
        if type(saved) is not StoredDense:
            values.differs(saved, self._own[name], path)
        elif inner.startswith(_SETTINGS):
            self._settings(layer, values.private(saved, path, None), self._own[name], path)
        elif not tensors.can_take(self._own[name], saved.entry):
            values.problem(path, "the checkpoint was quantized in another way")
        elif inner in ("SCB", "weight.absmax", "weight.nested_absmax"):
            values.existing(saved, self._own[name], path)
        else:  # Tables, which layers may share.
            self._compare(values.private(saved, path, None), self._own[name], path)

    def _settings(self, layer: Any, saved: torch.Tensor, own: torch.Tensor, path: KeyPath) -> None:
        """Compares them as JSON. `QuantState.from_dict` would look up what the file names."""

        def check() -> None:
            then, now = (dict(json.loads(bytes(it.tolist()))) for it in (saved, own))
            if {**then, _OFFSET: None} != {**now, _OFFSET: None}:
                self._values.problem(path, "the checkpoint was quantized in another way")
            elif _OFFSET in now:
                state, offset = layer.weight.quant_state, float(then.get(_OFFSET, ""))
                self._values.handovers.append((path, lambda: state.offset.fill_(offset)))

        self._values.once_filled(path, check)

    def _compare(self, saved: torch.Tensor, own: torch.Tensor, path: KeyPath) -> None:
        def check() -> None:
            if not torch.equal(saved, own.cpu()):
                self._values.problem(path, "the checkpoint was quantized in another way")

        self._values.once_filled(path, check)
