"""What a checkpoint tells about itself."""

from dataclasses import dataclass
from typing import Literal, TypeAlias

Route: TypeAlias = Literal["gpu", "host", "framework"]
CacheUse: TypeAlias = Literal["read", "filled", "bypassed"]


@dataclass(frozen=True)
class TensorInfo:
    """One tensor as its header describes it.

    Attributes:
        dtype: The header's code, such as "BF16".
        file: The path of the file that holds it.
    """

    name: str
    dtype: str
    shape: tuple[int, ...]
    nbytes: int
    file: str


@dataclass(frozen=True)
class Report:
    """How a call went.

    Attributes:
        route: "gpu" is the pump through its pinned ring, "host" the pump straight into host
            memory, and "framework" a host read followed by the framework's own copy.
        bytes_read: The tensor data that was read.
        seconds: How long the call took.
        cache: "filled" or "bypassed" where a file came from disk into or past the page cache,
            and "read" where plain reads served.
    """

    route: Route
    bytes_read: int
    seconds: float
    cache: CacheUse
