"""Which tensors `--dtype` changes: those that a load casts, less what a model holds in float32."""

import math
from collections.abc import Collection, Mapping

from tensorlift._cli.convert.libraries import kept_in_float32, library_of
from tensorlift._format.casting import never_cast, never_narrowed
from tensorlift._format.dtypes import CASTABLE, DTYPES
from tensorlift._format.layout import Spec
from tensorlift._text import listed

_BY_RANGE = ["F16", "BF16", "F32", "F64"]
# Where float32 holds no more of the values than this, someone has cast the rest and spared it.
_SPARED_SHARE = 1 / 4
_WAY_OUT = ". --cast-all casts them too"


class CastChoice:
    def __init__(self, specs: Mapping[str, Spec], wanted: Collection[str], dtype: str) -> None:
        """`specs` is the whole source, and `wanted` the part of it that is converted."""
        self._specs, self._dtype = specs, dtype
        others = CASTABLE - {dtype}
        self.names = [name for name in wanted if specs[name].dtype in others]  # Those that change.
        self.notes: list[str] = []
        self._keep(never_cast(specs), "the scales and the like beside narrower weights")

    def spare_float32_of(self, config: Mapping[str, object]) -> None:
        wide = [name for name in self.names if self._specs[name].dtype == "F32"]
        if not wide or DTYPES[self._dtype].bits > 16:
            return
        if library := library_of(config):
            self._ask(library, config, wide)
        self._keep(never_narrowed(self._specs), "the second biases of routers", _WAY_OUT)

    def _ask(self, library: str, config: Mapping[str, object], wide: list[str]) -> None:
        """Spares what the model's library names. Without one, it goes by the source's dtypes."""
        if (kept := kept_in_float32(config, self._dtype, wide)) is not None:
            self._keep(kept, f"the tensors that {library} holds in float32", _WAY_OUT)
        elif _has_little_float32(self._specs):
            self._keep(set(wide), "the few float32 tensors among narrower ones", _WAY_OUT)
        else:
            self.notes.append(
                f"every float32 weight is cast, since {library}, which would say if any must "
                "stay, is not installed or does not know this model"
            )

    def _keep(self, kept: Collection[str], what: str, way_out: str = "") -> None:
        if found := [name for name in self.names if name in kept]:
            self.names = [name for name in self.names if name not in kept]
            self.notes.append(f"{what} keep their dtype: {listed(found)}{way_out}")


def _has_little_float32(specs: Mapping[str, Spec]) -> bool:
    floats = [it for it in specs.values() if it.dtype.startswith(("F", "BF"))]
    wide = sum(math.prod(it.shape) for it in floats if it.dtype == "F32")
    return wide <= _SPARED_SHARE * sum(math.prod(it.shape) for it in floats)


def may_overflow(code: str, new_code: str) -> bool:
    """float32's largest values round up to infinity even in bfloat16."""
    return code != new_code and _BY_RANGE.index(new_code) < _BY_RANGE.index(code)
