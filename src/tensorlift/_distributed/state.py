"""Merging the ranks' states into one tree, and checking that they agree where they overlap."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

import msgspec
import torch

from tensorlift._distributed.copies import differing_copies
from tensorlift._distributed.group import Ranks
from tensorlift._frameworks import borrow
from tensorlift._frameworks.torch import torch_dtype
from tensorlift._frameworks.torch.dtensor import is_sharded
from tensorlift._save.plan import SaveCast
from tensorlift._state.api import name_of
from tensorlift._state.flatten import Flattened, cast_of, metadata_with
from tensorlift._state.format import DICTS, KeyPath, Node, Rank, spelled
from tensorlift._text import printable
from tensorlift.errors import MismatchError


def merge_state(
    ranks: Ranks, state: Any, location: Any, metadata: Mapping[str, str] | None, dtype: object
) -> tuple[dict[str, torch.Tensor], dict[str, str], SaveCast]:
    """This rank's tensors, metadata that holds the tree of all ranks, and what to cast."""
    name = name_of(location)
    flat = Flattened(state, name, Rank(ranks.rank, ranks.world))
    merger = _Merger(name)
    tree, *others = ranks.gather(flat.tree)
    merger.adopt(tree, ())
    for rank, theirs in enumerate(others, 1):
        merger.merge(tree, theirs, (), rank)

    _settle_copies(ranks, merger, flat, name)
    tensors = {tensor: _as_tensor(value) for tensor, value in flat.tensors.items()}
    weights = flat.weights.union(*ranks.gather([] if dtype is None else list(flat.weights)))
    return tensors, metadata_with(tree, metadata, name), cast_of(dtype, weights, name)


def _settle_copies(ranks: Ranks, merger: "_Merger", flat: Flattened, location: str) -> None:
    """Only the first rank's copy of a tensor is stored under its name, so no other may be lost."""
    copies = {
        name: value
        for name, value in flat.tensors.items()
        # A DTensor vouches only for its own mesh. Each stage of a pipeline has another.
        if merger.holders[name] > (value.device_mesh.size() if is_sharded(value) else 1)
    }
    for it in differing_copies(ranks, copies, flat.modules, location):
        if not it.is_buffer:
            raise merger.differs(merger.paths[it.name], it.rank)
        own_name = merger.add_copy(it.name, Rank(it.rank, ranks.world))
        if it.rank == ranks.rank:
            flat.tensors[own_name] = flat.tensors.pop(it.name)
            flat.weights.add(own_name)


class _Merger:
    """Works on trees as JSON. Every rank comes to the same result, or to the same error."""

    def __init__(self, location: str) -> None:
        self._location = location
        self.paths: dict[str, KeyPath] = {}  # Of each tensor.
        self.holders: Counter[str] = Counter()
        self._nodes: dict[str, Node] = {}  # Of each tensor, in the merged tree.

    def adopt(self, node: Node, path: KeyPath) -> Node:
        """For a part that no earlier rank has."""
        if name := _tensor_name(node):
            if self.paths.setdefault(name, path) != path:
                cause = f"it would get the same name as {spelled(self.paths[name])}"
                raise self._refusal(path, cause)
            self.holders[name] += 1
            self._nodes.setdefault(name, node)
        if isinstance(node, dict):
            node.pop("whole", None)
            if "device" in node:  # Each rank has its own GPU, and will have one when it resumes.
                node["device"] = node["device"].partition(":")[0]
            for key, item in _inner_values(node):
                self.adopt(item, (*path, *key))
        for key, item in _children(node):
            self.adopt(item, (*path, key))
        return node

    def merge(self, ours: Node, theirs: Node, path: KeyPath, rank: int) -> None:
        """Adds a rank's tree to ours."""
        if (tag := _tag(ours)) != _tag(theirs):
            raise self.differs(path, rank)
        if tag in DICTS:
            known = {_text(pair[0]): pair for pair in ours[tag]}
            if odd := known.keys() ^ {_text(pair[0]) for pair in theirs[tag]}:
                if "whole" in theirs:
                    raise self.differs((*path, msgspec.json.decode(min(odd))), rank)
                ours["merged"] = True
            for key, item in theirs[tag]:
                if pair := known.get(_text(key)):
                    self.merge(pair[1], item, (*path, key), rank)
                else:
                    ours[tag].append([key, self.adopt(item, (*path, key))])
        elif tag:
            own, other = _children(ours), _children(theirs)
            if len(own) != len(other):
                raise self.differs(path, rank)
            for (at, one), (_, another) in zip(own, other, strict=True):
                self.merge(one, another, (*path, at), rank)
        elif (
            isinstance(ours, dict) and isinstance(theirs, dict) and "ranks" in ours.keys() & theirs
        ):
            ours["ranks"] += self.adopt(theirs, path)["ranks"]
        elif _text(ours) != _text(self.adopt(theirs, path)):
            raise self.differs(path, rank)

    def add_copy(self, name: str, rank: Rank) -> str:
        """Gives a rank a tensor of its own in that one's place, and returns its name."""
        node, own_name = self._nodes[name], f"{name}~rank{rank.number}"
        own = self.adopt(
            {"tensor": own_name, "device": node["device"]}, (*self.paths[name], rank.number)
        )
        node.setdefault("ranks", []).append([rank.number, own])
        node["world"] = rank.world
        return own_name

    def differs(self, path: KeyPath, rank: int) -> MismatchError:
        cause = (
            f"it differs between rank {rank} and an earlier one. Put what is a rank's own, "
            "such as its random state or its stage of a pipeline, under a key that holds the "
            "rank or the stage. An object with DTensors must stay in one place, so take that "
            "value out of its state"
        )
        return self._refusal(path, cause)

    def _refusal(self, path: KeyPath, cause: str) -> MismatchError:
        return MismatchError(f"{printable(self._location)}: cannot save {spelled(path)}: {cause}.")


def _tag(node: Node) -> str | None:
    """The kind of a container. None for a leaf."""
    if isinstance(node, dict):
        return next((tag for tag in (*DICTS, "tuple") if tag in node), None)
    return "list" if isinstance(node, list) else None


def _children(node: Node) -> list[Any]:
    if (tag := _tag(node)) in DICTS:
        return list(node[tag])
    return list(enumerate(node[tag] if tag == "tuple" else node)) if tag else []


def _inner_values(node: dict[str, Node]) -> list[tuple[KeyPath, Node]]:
    """The tensors that a leaf is made of, each with the keys that lead to it."""
    if "generator" in node:
        return [((), node["generator"])]
    if "sparse" in node:
        return [((at,), it) for at, it in enumerate(node["parts"])]
    return [((key,), it) for key, it in node.get("parts") or node.get("ranks") or ()]


def _tensor_name(node: Node) -> str | None:
    return node.get("tensor") or node.get("array") if isinstance(node, dict) else None


def _text(node: Node) -> bytes:
    """Tells 1 from 1.0 and from True, as == does not."""
    return msgspec.json.encode(node)


def _as_tensor(value: Any) -> torch.Tensor:
    """A distributed save takes torch tensors only."""
    if isinstance(value, torch.Tensor):
        return value
    dtype = torch_dtype(borrow(value).spec.dtype)
    if not value.size:
        return torch.empty(value.shape, dtype=dtype, device="cpu")
    content = bytearray(value.astype(value.dtype.newbyteorder("=")).tobytes())
    return torch.frombuffer(content, dtype=dtype).view(value.shape)
