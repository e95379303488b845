"""What writing and reading a state's tree share. docs/training.md specifies the format."""

from collections import Counter, OrderedDict, defaultdict
from pathlib import PurePosixPath, PureWindowsPath
from typing import Any, NamedTuple, TypeAlias

from tensorlift._format.state import STATE_KEY as STATE_KEY
from tensorlift._text import printable

STEP_KEY = "tensorlift.step"  # Marks each file that a history may remove.
ORDER_KEY = "tensorlift.order"  # Grows with each save of a history.
VERSION = 1

MAX_DEPTH = 64
MAX_VALUES = 1_000_000
# Escaping may double it, and a header holds 100 MB.
MAX_TREE_BYTES = 32_000_000

EXACT_IN_JSON = 1 << 53

DICTS: dict[str, type] = {
    "dict": dict,
    "ordered_dict": OrderedDict,
    "counter": Counter,
    "default_dict": defaultdict,
}
# All that a file can choose from as the factory of a defaultdict.
FACTORIES: dict[str, type] = {
    it.__name__: it
    for it in (bool, int, float, str, bytes, list, tuple, set, dict, OrderedDict, Counter)
}
PURE_PATHS: dict[str, type] = {"posix": PurePosixPath, "windows": PureWindowsPath}
SPARSE_LAYOUTS = ("coo", "csr", "csc", "bsr", "bsc")

Node: TypeAlias = Any  # A value as JSON.
KeyPath: TypeAlias = tuple[Any, ...]  # The keys and indices that lead to a value.

_LONGEST_PATH = 300


class Rank(NamedTuple):
    number: int
    world: int


def dotted(path: KeyPath) -> str:
    """The name of the tensor in this place, unless an earlier one has taken it."""
    return ".".join([key if type(key) is str else _word(key) for key in path]) or "state"


def _word(key: object) -> str:
    if isinstance(key, str):
        return str.__str__(key)
    return hex(key) if type(key) is int and abs(key) >= EXACT_IN_JSON else str(key)


def spelled(path: KeyPath) -> str:
    """The path as a program would index it, such as `state['model']`."""
    keys = (hex(it) if type(it) is int and it.bit_length() > 64 else repr(it) for it in path)
    text = printable("state" + "".join(f"[{key}]" for key in keys))
    return text if len(text) <= _LONGEST_PATH else f"{text[:_LONGEST_PATH]}..."
