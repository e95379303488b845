"""The native module where this installation has one, and otherwise the reason why not."""

from importlib import import_module
from typing import TYPE_CHECKING

__all__ = ["NATIVE_PROBLEM", "Failure", "_native", "without_native_module"]

NATIVE_PROBLEM: str | None = None

if TYPE_CHECKING:
    from tensorlift._pump import _native
    from tensorlift._pump._native import Failure
else:
    try:
        _native = import_module("tensorlift._pump._native")
        Failure = _native.Failure
    except ImportError as error:
        _native = None
        absent = isinstance(error, ModuleNotFoundError)
        NATIVE_PROBLEM = "is not installed" if absent else f"does not load ({error})"

        class Failure(Exception):  # noqa: N818
            """Its arguments are a kind, a detail, an errno, a table's number and a file offset."""


def without_native_module() -> str:
    """What a user on Linux loses, and how to get it back."""
    return (
        f"tensorlift's native module {NATIVE_PROBLEM}, so copies to and from an NVIDIA GPU are "
        "several times slower, and the CPU unpacks packed tensors. To get it, install a C++17 "
        "compiler and Python's headers, then install tensorlift again with pip's options "
        "--force-reinstall --no-deps --no-cache-dir and with TENSORLIFT_REQUIRE_NATIVE=1 set."
    )
