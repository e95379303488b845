"""What the layers below `_state/` must know of a training state."""

import re
from collections.abc import Callable
from typing import Literal, TypeAlias

import msgspec

from tensorlift._format.header import LENGTH_BYTES, MAX_HEADER_BYTES

STATE_KEY = "tensorlift.state"

Kind: TypeAlias = Literal["weights", "state"]

# A quote inside a JSON string is escaped, so only a key of the tree's own can match.
_NAMED = re.compile(r'[{,]\s*"(?:tensor|array)"\s*:\s*("(?:[^"\\]|\\.)*+")')
# The key, or the start of its value: damage rarely takes both.
_MARK = re.compile(rb'"tensorlift\.state"\s*:\s*"|"\{\\"version\\":[0-9]+,\\"tree\\":')


def tensors_of_tree(text: str) -> list[str]:
    """The names that a state's tree refers to. Empty where they are not JSON."""
    try:
        return msgspec.json.decode(f"[{','.join(_NAMED.findall(text))}]", type=list[str])
    except msgspec.DecodeError:
        return []


def kind_of_file(size: int, read: Callable[[int, int], bytearray]) -> Kind | None:
    """What a file holds, even a damaged one. None where too little is left to tell."""
    if size <= LENGTH_BYTES:
        return None
    length = int.from_bytes(read(0, LENGTH_BYTES), "little")
    if length > MAX_HEADER_BYTES:
        return None
    text = read(LENGTH_BYTES, min(length, size - LENGTH_BYTES))
    if _MARK.search(text):
        return "state"
    try:
        return "weights" if msgspec.json.decode(text, type=dict[str, msgspec.Raw]) else None
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        return None
