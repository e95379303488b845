"""From a checkpoint's metadata to the saved tree, with a `StoredDense` in the place of each tensor.

The text is untrusted. It only ever selects among the types that are written out here.
"""

import base64
import pathlib
import struct
from typing import Any

import msgspec

from tensorlift._format.dtypes import DTYPES
from tensorlift._frameworks import UnsupportedError
from tensorlift._load.checkpoint import Checkpoint
from tensorlift._state.format import (
    DICTS,
    FACTORIES,
    MAX_DEPTH,
    MAX_TREE_BYTES,
    PURE_PATHS,
    SPARSE_LAYOUTS,
    STATE_KEY,
    VERSION,
    Node,
    Rank,
)
from tensorlift._state.stored import (
    OfOtherRanks,
    StoredDense,
    StoredGenerator,
    StoredMember,
    StoredSparse,
    StoredSubclass,
)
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


def parse_tree(checkpoint: Checkpoint, location: str, rank: Rank | None = None) -> "Saved":
    """With a rank, the tree has what that rank saved for itself."""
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
                return Saved(tree, checkpoint, metadata, rank)
            case {"version": int(version)} if version > VERSION:
                raise ValueError(f"it has version {version}, which needs a newer tensorlift")
        raise ValueError("it lacks its version or its tree")
    except _BAD_TREE as error:
        cause = printable(str(error)[:400]).removesuffix(".")
        raise FormatError(f"{printable(location)}: cannot read its state: {cause}.") from None


class Saved:
    """A tree, and what is recorded about some of its dicts, each by its id."""

    def __init__(
        self, tree: Node, checkpoint: Checkpoint, metadata: dict[str, str], rank: Rank | None
    ) -> None:
        self._holding, self._ties, self.rank = checkpoint._shards.holding, metadata, rank
        self._seen: set[str] = set()
        self._noted: list[Any] = []  # Keeps those dicts alive, so that no id is reused.
        # For each parameter of an optimizer: its dtype, and then its places in the tree.
        self.parameters: dict[int, list[list[str]]] = {}
        self.merged: set[int] = set()  # Those in which the ranks had different keys.
        self.needs_classes = False  # Whether a value takes its class from `into`.
        self.tree = self._value(tree, 0)

    def _value(self, node: Node, depth: int) -> Any:
        if depth > MAX_DEPTH:
            raise ValueError(f"it is over {MAX_DEPTH} levels deep")
        if type(node) is list:
            return [self._value(it, depth + 1) for it in node]
        if type(node) is not dict:
            return node
        if "ranks" in node:
            return self._of_ranks(node, depth)
        # Not by `match`, which takes several times as long, and a tree is mostly these.
        if type(name := node.get("tensor")) is str and type(device := node.get("device")) is str:
            return self._stored(name, device)
        for tag in DICTS:
            if tag in node:
                return self._dict(tag, node, depth + 1)
        return self._rarer_value(node, depth)

    def _rarer_value(self, node: Node, depth: int) -> Any:
        match node:
            case {"array": str(name)}:
                return self._stored(name, None)
            case {"tuple": list(items)}:
                return tuple(self._value(items, depth))
            case {"member": str(value), "of": str(kind)}:
                self.needs_classes = True
                return StoredMember(value, kind)
            case {"range": [_, _, _] as bounds}:
                return range(*self._value(bounds, depth - 1))
            case {"generator": state, "device": str(device)}:
                return StoredGenerator(self._tensor(state, depth), device)
            case {"sparse": str(layout), "shape": shape, "parts": list(parts)} if (
                layout in SPARSE_LAYOUTS and len(parts) == (2 if layout == "coo" else 3)
            ):
                sizes = msgspec.convert(shape, tuple[int, ...])
                stored = [self._tensor(it, depth + 1) for it in parts]
                return StoredSparse(layout, sizes, bool(node.get("coalesced")), stored)
            case {"subclass": str(description), "parts": list(parts)}:
                self.needs_classes = True
                return StoredSubclass(description, self._dict("dict", {"dict": parts}, depth + 1))
        return _plain_value(node)

    def _dict(self, tag: str, node: Node, depth: int) -> Any:
        made, value = DICTS[tag](), self._value
        for pair in node[tag]:
            if type(pair) is not list:
                raise ValueError("an item of a dict is not a pair")
            key, item = pair
            made[key if type(key) is str else value(key, depth)] = value(item, depth)
        if len(node) > 1:
            self._read_notes(made, tag, node, depth)
        return made

    def _read_notes(self, made: Any, tag: str, node: Node, depth: int) -> None:
        self._noted.append(made)
        if tag == "ordered_dict" and "metadata" in node:
            made._metadata = self._value(node["metadata"], depth)
        if tag == "default_dict" and "factory" in node:
            if node["factory"] not in FACTORIES:
                raise ValueError(f"the factory {quoted(str(node['factory']))} is unknown")
            made.default_factory = FACTORIES[node["factory"]]
        if "parameters" in node:
            self.parameters[id(made)] = msgspec.convert(node["parameters"], list[list[str]])
        if "merged" in node:
            self.merged.add(id(made))

    def _of_ranks(self, node: Node, depth: int) -> Any:
        """What stands beside the ranks' own values is the first rank's, and serves the others."""
        values = self._dict("dict", {"dict": node.pop("ranks")}, depth + 1)
        first = self._tensor(node, depth) if "tensor" in node else OfOtherRanks(values)
        if not self.rank or self.rank.world != node.get("world"):
            return first
        if isinstance(own := values.get(self.rank.number, first), StoredSubclass):
            own.of_a_shard = True
        return own

    def _tensor(self, node: Node, depth: int) -> StoredDense:
        if isinstance(found := self._value(node, depth), StoredDense) and found.device:
            return found
        raise ValueError("a value that must be a tensor is none")

    def _stored(self, name: str, device: str | None) -> StoredDense:
        kept = name if name in self._holding else self._ties.get(name)
        if kept is None or (shard := self._holding.get(kept)) is None:
            raise ValueError(f"the tensor {quoted(name)} is missing. Open all files of it")
        if name in self._seen:
            raise ValueError(f"the tensor {quoted(name)} has two places")
        self._seen.add(name)
        return StoredDense(kept, name, shard.header.entries[kept], device)


def _plain_value(node: dict[str, Node]) -> Any:
    match node:
        case {"int": str(digits)}:
            return int(digits, 16)
        case {"float": str(digits)}:
            return struct.unpack(">d", bytes.fromhex(digits))[0]
        case {"bytes": str(text)}:
            return base64.b64decode(text, validate=True)
        case {"path": str(text), "pure": str(kind)} if kind in PURE_PATHS:
            return PURE_PATHS[kind](text)
        case {"path": str(text)} if "pure" not in node:
            return pathlib.Path(text)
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
