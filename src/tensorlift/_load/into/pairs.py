"""A tensor of the target, together with what fills it."""

from typing import NamedTuple

from tensorlift._frameworks import TargetTensor
from tensorlift._frameworks.sources import Converted
from tensorlift._plan.regions import Region


class Pair(NamedTuple):
    names: list[str]  # In the target. More than one where they are tied.
    source: str  # In the file.
    region: Region
    tensor: TargetTensor


class ConvertedPair(NamedTuple):
    names: list[str]
    source: Converted
    tensor: TargetTensor
