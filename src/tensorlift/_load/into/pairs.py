"""A tensor of the target, together with what fills it."""

import msgspec

from tensorlift._frameworks import TargetTensor
from tensorlift._load.into.origins import Converted
from tensorlift._plan.regions import Region


class Pair(msgspec.Struct, gc=False):
    names: tuple[str, ...]  # In the target. More than one where they are tied.
    source: str  # In the file.
    region: Region | None  # None for all of it, in the dtype that it is stored in.
    tensor: TargetTensor


class ConvertedPair(msgspec.Struct, gc=False):
    names: tuple[str, ...]
    source: Converted
    tensor: TargetTensor
