"""The native module where this installation has one, and otherwise the reason why not."""

import os
from importlib import import_module
from typing import TYPE_CHECKING

__all__ = ["NATIVE_PROBLEM", "TURNED_OFF", "Failure", "_native", "without_native_module"]

NATIVE_PROBLEM: str | None = None
TURNED_OFF = os.environ.get("TENSORLIFT_NATIVE") == "0"

if TYPE_CHECKING:
    from tensorlift._pump import _native
    from tensorlift._pump._native import Failure
else:
    try:
        _native = None if TURNED_OFF else import_module("tensorlift._pump._native")
    except ImportError as error:
        _native = None
        absent = isinstance(error, ModuleNotFoundError)
        NATIVE_PROBLEM = "is not installed" if absent else f"does not load ({error})"
    if TURNED_OFF:
        NATIVE_PROBLEM = "is turned off by TENSORLIFT_NATIVE=0"

    class Failure(Exception):  # noqa: N818
        """Its arguments are a kind, a detail, an errno, a table's number and a file offset."""

    Failure = _native.Failure if _native else Failure


def without_native_module() -> str:
    """What a user on Linux loses, and how to get it back."""
    loss = (
        f"tensorlift's native module {NATIVE_PROBLEM}, so copies to and from an NVIDIA GPU are "
        "slower, offloading pins no memory, and the CPU unpacks packed tensors."
    )
    remedy = (
        "To get it, install a C++17 compiler and Python's headers. Then set "
        "TENSORLIFT_REQUIRE_NATIVE=1, and install tensorlift again with pip's options "
        "--no-binary tensorlift --force-reinstall --no-deps --no-cache-dir."
    )
    return loss if TURNED_OFF else f"{loss} {remedy}"
