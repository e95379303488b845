"""What writing and reading a state's tree share. docs/training.md specifies the format."""

from collections import Counter, OrderedDict
from typing import Any, TypeAlias

from tensorlift._format.state import STATE_KEY as STATE_KEY
from tensorlift._text import printable

STEP_KEY = "tensorlift.step"  # Marks each file that a history may remove.
ORDER_KEY = "tensorlift.order"  # Grows with each save of a history.
VERSION = 1

MAX_DEPTH = 64
MAX_VALUES = 1_000_000
# Escaping may double it, and a header holds 100 MB.
MAX_TREE_BYTES = 32_000_000

DICTS: dict[str, type] = {"dict": dict, "ordered_dict": OrderedDict, "counter": Counter}

Node: TypeAlias = Any  # A value as JSON.
Path: TypeAlias = tuple[Any, ...]  # The keys and indices that lead to a value.

_LONGEST_PATH = 300


def spelled(path: Path) -> str:
    """As a program would index it."""
    keys = (hex(it) if type(it) is int and it.bit_length() > 64 else repr(it) for it in path)
    text = printable("state" + "".join(f"[{key}]" for key in keys))
    return text if len(text) <= _LONGEST_PATH else f"{text[:_LONGEST_PATH]}..."
