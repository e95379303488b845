"""What fills one tensor of a target: a stored tensor, or one that is converted from such."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import msgspec

from tensorlift._frameworks import TargetTensor, Tensor
from tensorlift._plan.regions import Region
from tensorlift._plan.tiles import Tile


@dataclass(frozen=True, eq=False)
class ConvertedTensor:
    """A tensor that the file does not hold as it is."""

    shape: tuple[int, ...]
    compute: Callable[[], Mapping[str, Tensor]]  # On the host. Several results may share one call.
    key: str  # Which of the results it is.
    tiles: Sequence[Tile] | None = None  # Where these are known, nothing need be computed.


class FromHook(ConvertedTensor):
    """A tensor that a module's load hook has made, or has had in its hands."""


Origin: TypeAlias = str | ConvertedTensor  # A string is a name in the file.


class Pair(msgspec.Struct, gc=False):
    """A tensor of the target, together with the stored tensor that fills it."""

    names: tuple[str, ...]  # In the target. More than one where they are tied.
    source: str  # In the file.
    region: Region | None  # None for all of it, in the dtype that it is stored in.
    tensor: TargetTensor


class ConvertedPair(msgspec.Struct, gc=False):
    names: tuple[str, ...]
    source: ConvertedTensor
    tensor: TargetTensor
