"""What fills one tensor of a target: a stored tensor, or one that is converted from such."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol, TypeAlias

from tensorlift._frameworks.device import Tensor
from tensorlift._plan.regions import Region
from tensorlift._plan.tiles import Tile


@dataclass(frozen=True, eq=False)
class Converted:
    """A tensor that the file does not hold as it is."""

    shape: tuple[int, ...]
    compute: Callable[[], Mapping[str, Tensor]]  # On the host. Several results may share one call.
    key: str  # Which of the results it is.
    tiles: Sequence[Tile] | None = None  # Where these are known, nothing need be computed.


class FromHook(Converted):
    """A tensor that a module's load hook has made, or has had in its hands."""


Origin: TypeAlias = str | Converted  # A string is a name in the file.


class Selection(Protocol):
    """The selected tensors of a checkpoint, for code that has to look at them."""

    def region(self, name: str) -> Region: ...

    def read(self, name: str, dtype: str | None = None) -> Tensor:
        """Into host memory, and cast to the dtype that torch calls so."""
