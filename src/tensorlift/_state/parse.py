"""From a checkpoint's metadata to the saved tree, with a `Stored` in the place of each tensor.

The text is untrusted. It only ever selects among the types that are written out here.
"""

import base64
import struct
from dataclasses import dataclass
from typing import Any

import msgspec

from tensorlift._format.dtypes import DTYPES
from tensorlift._format.entries import Entry
from tensorlift._frameworks import UnsupportedError
from tensorlift._load.checkpoint import Checkpoint
from tensorlift._state.format import DICTS, MAX_DEPTH, MAX_TREE_BYTES, STATE_KEY, VERSION, Node
from tensorlift._text import printable, quoted
from tensorlift.errors import FormatError, MismatchError

# In msgspec 0.19, a DecodeError is not a ValueError.
_BAD_TREE = (
    ValueError,
    msgspec.DecodeError,
    TypeError,
    RuntimeError,
    UnsupportedError,
    struct.error,
)


@dataclass(frozen=True)
class Stored:
    __hash__ = None  # type: ignore[assignment]  # It cannot be a key.

    name: str  # In the files. Tied tensors have the same.
    own_name: str
    entry: Entry
    device: str | None  # That it was saved from. None for a NumPy array.


def parse_tree(checkpoint: Checkpoint, location: str) -> Any:
    metadata = checkpoint.metadata or {}
    if (text := metadata.get(STATE_KEY)) is None:
        raise MismatchError(
            f"{printable(location)}: it holds no training state, since save_state did not write "
            "it. Read it with load or load_into."
        )
    try:
        if len(text) > MAX_TREE_BYTES:
            raise ValueError(f"it is longer than {MAX_TREE_BYTES:,} bytes")
        match msgspec.json.decode(text):
            case {"version": int(version), "tree": tree} if version == VERSION:
                return _Parser(checkpoint, metadata).value(tree, 0)
            case {"version": int(version)} if version > VERSION:
                raise ValueError(f"it has version {version}, which needs a newer tensorlift")
        raise ValueError("it lacks its version or its tree")
    except _BAD_TREE as error:
        cause = printable(str(error)[:400]).removesuffix(".")
        raise FormatError(f"{printable(location)}: cannot read its state: {cause}.") from None


class _Parser:
    def __init__(self, checkpoint: Checkpoint, metadata: dict[str, str]) -> None:
        self._checkpoint, self._ties = checkpoint, metadata
        self._seen: set[str] = set()

    def value(self, node: Node, depth: int) -> Any:
        if depth > MAX_DEPTH:
            raise ValueError(f"it is over {MAX_DEPTH} levels deep")
        if not isinstance(node, list | dict):
            return node
        match node:
            case {"int": str(digits)}:
                return int(digits, 16)
            case {"float": str(digits)}:
                return struct.unpack(">d", bytes.fromhex(digits))[0]
            case {"bytes": str(text)}:
                return base64.b64decode(text, validate=True)
            case list(items):
                return [self.value(it, depth + 1) for it in items]
            case {"tuple": list(items)}:
                return tuple(self.value(it, depth + 1) for it in items)
            case {"tensor": str(name), "device": str(device)}:
                return self._stored(name, device)
            case {"array": str(name)}:
                return self._stored(name, None)
        for tag in DICTS.keys() & node.keys():
            return self._dict(tag, node, depth + 1)
        return _value_of_a_framework(node)

    def _dict(self, tag: str, node: Node, depth: int) -> Any:
        made = DICTS[tag]()
        for pair in node[tag]:
            if not isinstance(pair, list):
                raise ValueError("an item of a dict is not a pair")
            key, item = pair
            made[self.value(key, depth)] = self.value(item, depth)
        if tag == "ordered_dict" and "metadata" in node:
            made._metadata = self.value(node["metadata"], depth)
        return made

    def _stored(self, name: str, device: str | None) -> Stored:
        kept = name if name in self._checkpoint else self._ties.get(name)
        if kept is None or kept not in self._checkpoint:
            raise ValueError(f"the tensor {quoted(name)} is missing. Open all files of it")
        if name in self._seen:
            raise ValueError(f"the tensor {quoted(name)} has two places")
        self._seen.add(name)
        info = self._checkpoint[kept]
        return Stored(kept, name, Entry(info.dtype, info.shape, (0, info.nbytes)), device)


def _value_of_a_framework(node: dict[str, Node]) -> Any:
    match node:
        case {"scalar": str(digits), "dtype": str(code)} if code in DTYPES:
            import numpy

            from tensorlift._frameworks.numpy import numpy_dtype

            (scalar,) = numpy.frombuffer(bytes.fromhex(digits), numpy_dtype(code))
            return scalar
        case {"torch.dtype": str(name)}:
            import torch

            # Not by getattr, to which torch answers by importing some of its modules.
            if isinstance(dtype := vars(torch).get(name), torch.dtype):
                return dtype
            raise ValueError(f"torch {torch.__version__} has no dtype {quoted(name)}")
        case {"torch.device": str(name)}:
            import torch

            return torch.device(name)
        case {"torch.Size": list(sizes)}:
            import torch

            return torch.Size(sizes)
    raise ValueError(f"a value with the keys {', '.join(map(quoted, list(node)[:4]))} is unknown")
