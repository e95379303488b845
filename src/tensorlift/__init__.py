"""Load safetensors checkpoints onto a GPU as fast as the hardware allows."""

from importlib import import_module as _import_module

from tensorlift._compat.prefetch_loader import PrefetchLoader
from tensorlift._compat.raw import TensorSpec, deserialize, serialize, serialize_file
from tensorlift._compat.safe_open import TensorMeta, safe_open
from tensorlift._compat.safe_open import _safe_open_handle as _safe_open_handle
from tensorlift._compat.slices import PySafeSlice
from tensorlift._integrations.enable import Enabled, disable, enable
from tensorlift._load.api import load, load_into, stream
from tensorlift._load.api import open as open  # noqa: A004
from tensorlift._load.checkpoint import Checkpoint, Report, TensorInfo
from tensorlift._load.prefetch import stop_all as _stop_prefetching
from tensorlift._load.warm import warm
from tensorlift._move.api import move
from tensorlift._offload.api import Offload, offload
from tensorlift._plan.regions import Part
from tensorlift._pump import IO
from tensorlift._pump import release as _release
from tensorlift._save.api import save
from tensorlift._save.background import release_snapshot as _release_snapshot
from tensorlift._save.writer import Writer
from tensorlift._state.api import load_state, save_state
from tensorlift._state.history import History
from tensorlift._state.publisher import release_host_copies as _release_host_copies
from tensorlift._state.random_state import RandomState
from tensorlift.errors import (
    ChecksumError,
    FormatError,
    MismatchError,
    SafetensorError,
    TransferError,
)

# Other libraries compare this with safetensors' versions. The package has numbers of its own.
__version__ = "0.8.0"

# `open` is left out, so that `import *` does not hide the built-in.
__all__ = [
    "IO",
    "Checkpoint",
    "ChecksumError",
    "Enabled",
    "FormatError",
    "History",
    "MismatchError",
    "Offload",
    "Part",
    "PrefetchLoader",
    "PySafeSlice",
    "RandomState",
    "Report",
    "SafetensorError",
    "TensorInfo",
    "TensorMeta",
    "TensorSpec",
    "TransferError",
    "Writer",
    "deserialize",
    "disable",
    "enable",
    "load",
    "load_into",
    "load_state",
    "move",
    "offload",
    "release",
    "safe_open",
    "save",
    "save_state",
    "serialize",
    "serialize_file",
    "stream",
    "warm",
]


def __getattr__(name: str) -> object:
    """These modules need torch, and so are imported when they are first used."""
    if name not in ("distributed", "lightning"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return _import_module(f"{__name__}.{name}")


def release() -> None:
    """Frees the pinned ring, the threads and the saves' host copies, once no call is using them.

    The next call makes them again. The ring takes up to 96 MiB, or two chunks if those are larger.
    """
    _stop_prefetching()
    _release_snapshot()
    _release_host_copies()
    _release()
