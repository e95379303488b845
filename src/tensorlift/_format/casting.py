"""Which floats a cast leaves alone. Every verb that takes a dtype asks here.

Quantised weights are integers or narrow floats, and mean nothing without the scales, zero points
and tables beside them. Rounding one of those spoils a whole block of weights. Each library has its
own names for them, so they are known by their place. A float keeps its dtype if

- its name continues that of a quantised tensor, as `up_proj_scale` does `up_proj`;
- it is in a layer whose weight is quantised, or in a direct part of that layer;
- it is in a layer where a quantised tensor of any name is over twice as large as each float;
- it has one value to a row in a quantised model, as the scales of a KV cache have; or
- it is float32 beside a `weight` of 16 bits, as a router's correction is: someone has spared it.

A layer's own float `weight` and `bias` are always cast.
"""

import math
import re
from collections.abc import Mapping
from typing import Protocol

from tensorlift._format.dtypes import CASTABLE, DTYPES

# Masks are booleans, and indices and counters have 64 bits.
_QUANTISED = {code for code, it in DTYPES.items() if it.bits <= 32} - CASTABLE - {"BOOL"}
_BIAS = re.compile(r"(.*_)?bias(_.*)?")


class Described(Protocol):
    @property
    def dtype(self) -> str: ...
    @property
    def shape(self) -> tuple[int, ...]: ...


def kept_in_cast(tensors: Mapping[str, Described], code: str) -> set[str]:
    """Those that a load's or a save's cast to this dtype leaves alone."""
    return never_cast(tensors) | (never_narrowed(tensors) if code != "F64" else set())


def never_cast(tensors: Mapping[str, Described]) -> set[str]:
    """`tensors` is a whole checkpoint, since a selection may lack the weights of its scales."""
    return _beside_quantised(tensors) | _beside_narrower_weight(tensors)


def is_quantised(tensors: Mapping[str, Described]) -> bool:
    """Whether there are scales, beside which a stored value may hold several weights."""
    return bool(_beside_quantised(tensors))


def never_narrowed(tensors: Mapping[str, Described]) -> set[str]:
    """A second bias of a matrix, in float32. A router ranks its experts by its last digits."""
    found = set()
    for name, it in tensors.items():
        if it.dtype == "F32" and name.endswith("_bias"):
            layer, dot, _ = name.rpartition(".")
            weight = tensors.get(f"{layer}.weight") if dot else None
            if weight is not None and len(weight.shape) == 2 and it.shape == weight.shape[:1]:
                found.add(name)
    return found


def _beside_narrower_weight(tensors: Mapping[str, Described]) -> set[str]:
    found = set()
    for name, it in tensors.items():
        if it.dtype == "F32":
            layer, dot, part = name.rpartition(".")
            weight = tensors.get(f"{layer}.weight") if dot and part != "bias" else None
            if weight is not None and DTYPES[weight.dtype].bits <= 16:
                found.add(name)
    return found


def _beside_quantised(tensors: Mapping[str, Described]) -> set[str]:
    if not (quantised := {name for name, it in tensors.items() if it.dtype in _QUANTISED}):
        return set()
    floats = {name: it.shape for name, it in tensors.items() if it.dtype in CASTABLE}
    by_weight = {layer for layer, part in map(_split, quantised) if "weight" in part}
    layers = by_weight | _layers_led_by({it: tensors[it].shape for it in quantised}, floats)
    # bitsandbytes can keep 4-bit values in a float `weight`, with their description below it.
    disguised = {name.partition("weight.")[0] + "weight" for name in quantised if "weight." in name}

    def decodes(name: str, shape: tuple[int, ...]) -> bool:
        layer, part = _split(name)
        if part == "weight" or ("bias" in part and _BIAS.fullmatch(part)):
            return name in disguised
        if layer in layers or _continues(name, part, quantised):
            return True
        if (above := layer.rpartition(".")[0]) and above in by_weight:
            return True
        return bool(layer and by_weight) and shape[-1:] in ((), (1,))

    return {name for name, shape in floats.items() if decodes(name, shape)}


def _layers_led_by(
    quantised: Mapping[str, tuple[int, ...]], floats: Mapping[str, tuple[int, ...]]
) -> set[str]:
    """Both give shapes. A scale serves several values, so a float of like size is other data."""
    largest: dict[str, int] = {}
    for name, shape in quantised.items():
        layer, part = _split(name)
        if layer and not _BIAS.fullmatch(part):  # GPT-2 has its mask in `bias`.
            largest[layer] = max(largest.get(layer, 0), math.prod(shape))
    for name, shape in floats.items():
        if largest.get(layer := _split(name)[0], math.inf) <= 2 * math.prod(shape):
            del largest[layer]
    return set(largest)


def _split(name: str) -> tuple[str, str]:
    """Splits a name into its layer and the rest. In `weight.absmax`, `weight` is no layer."""
    if (at := f".{name}".find(".weight.")) >= 0:
        return name[: max(0, at - 1)], name[at:]
    layer, _, part = name.rpartition(".")
    return layer, part


def _continues(name: str, part: str, others: set[str]) -> bool:
    """Whether one of the others is the name up to its last dot, or to an underscore after that."""
    start = len(name) - len(part)
    ends = (start + at for at, character in enumerate(part) if character == "_")
    return name[: max(0, start - 1)] in others or any(name[:end] in others for end in ends)
