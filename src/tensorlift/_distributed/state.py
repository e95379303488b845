"""Merging the ranks' states into one tree, and checking that they agree where they overlap."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

import msgspec
import torch

from tensorlift._distributed.group import Ranks
from tensorlift._format.layout import Layout
from tensorlift._frameworks import borrow
from tensorlift._frameworks.torch import torch_dtype
from tensorlift._frameworks.torch.dtensor import is_sharded
from tensorlift._pump import IO
from tensorlift._save.copier import Copier
from tensorlift._save.plan import borrow_tensor
from tensorlift._state.api import name_of
from tensorlift._state.flatten import Flattened, metadata_with
from tensorlift._state.format import DICTS, Node, Path, spelled
from tensorlift._text import printable
from tensorlift.errors import MismatchError


def merge_state(
    ranks: Ranks, state: Any, location: Any, metadata: Mapping[str, str] | None
) -> tuple[dict[str, torch.Tensor], dict[str, str]]:
    """This rank's tensors, and metadata that holds the tree of all ranks."""
    name = name_of(location)
    flat = Flattened(state, name)
    merger = _Merger(name)
    tree, *others = ranks.gather(flat.tree)
    merger.adopt(tree, ())
    for rank, theirs in enumerate(others, 1):
        merger.merge(tree, theirs, (), rank)

    _compare_copies(ranks, merger, flat.tensors, name)
    tensors = {tensor: _as_tensor(value) for tensor, value in flat.tensors.items()}
    return tensors, metadata_with(tree, metadata, name)


def _compare_copies(
    ranks: Ranks, merger: "_Merger", tensors: Mapping[str, Any], location: str
) -> None:
    """Only one copy is stored of what several ranks hold, so they must all be equal."""
    copies, positions = {}, {}
    for name, value in tensors.items():
        mesh = value.device_mesh if is_sharded(value) else None
        # A DTensor vouches only for its own mesh. Each stage of a pipeline has another.
        if merger.holders[name] > (1 if mesh is None else mesh.size()):
            local = value if mesh is None else value._local_tensor
            copies[name] = borrow_tensor(name, local, location)
            positions[name] = "" if mesh is None else str(mesh.get_coordinate())
    copier = Copier(IO(), checksums=True)
    layout = Layout({name: it.spec for name, it in copies.items()}, None, checksums=False)
    for _ in copier.windows(location, layout, copies):
        ranks.look_around()
    own = [(name, positions[name], checksum) for name, checksum in copier.checksums.items()]
    first: dict[tuple[str, str], int] = {}
    for rank, theirs in enumerate(ranks.gather(own)):
        for name, position, checksum in theirs:
            if first.setdefault((name, position), checksum) != checksum:
                raise merger.differs(merger.paths[name], rank)


class _Merger:
    """Works on trees as JSON. Every rank comes to the same result, or to the same error."""

    def __init__(self, location: str) -> None:
        self._location = location
        self.paths: dict[str, Path] = {}  # Of each tensor.
        self.holders: Counter[str] = Counter()

    def adopt(self, node: Node, path: Path) -> Node:
        """For a part that no earlier rank has."""
        if name := _tensor_name(node):
            if self.paths.setdefault(name, path) != path:
                cause = f"it would get the same name as {spelled(self.paths[name])}"
                raise self._refusal(path, cause)
            self.holders[name] += 1
            if "device" in node:  # Each rank has its own GPU, and will have one when it resumes.
                node["device"] = node["device"].partition(":")[0]
        for key, item in _children(node):
            self.adopt(item, (*path, key))
        return node

    def merge(self, ours: Node, theirs: Node, path: Path, rank: int) -> None:
        """Adds a rank's tree to ours."""
        if (tag := _tag(ours)) != _tag(theirs):
            raise self.differs(path, rank)
        if tag in DICTS:
            known = {_text(pair[0]): pair for pair in ours[tag]}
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
        elif _text(ours) != _text(self.adopt(theirs, path)):
            raise self.differs(path, rank)

    def differs(self, path: Path, rank: int) -> MismatchError:
        cause = (
            f"it differs between rank {rank} and an earlier one. Put what is a rank's own, "
            "such as its random state or its stage of a pipeline, under a key that holds the "
            "rank or the stage"
        )
        return self._refusal(path, cause)

    def _refusal(self, path: Path, cause: str) -> MismatchError:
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
