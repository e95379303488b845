"""Tensors that several ranks hold under one name, of which a save stores only the first rank's."""

from collections.abc import Hashable, Iterable, Iterator, Mapping
from typing import Any, Literal, NamedTuple, TypeAlias

import torch

from tensorlift._distributed.group import Ranks
from tensorlift._frameworks.torch.dtensor import is_sharded, local_tensor
from tensorlift._pump import IO
from tensorlift._save.plan import borrow_tensor
from tensorlift._save.supply import OwnTensors
from tensorlift._save.write import checksums_of
from tensorlift._state.tensors import identity_of

_BATCH_NORM_BUFFERS = ("running_mean", "running_var", "num_batches_tracked")

# The first rank's buffer serves all for BatchNorm, and where DistributedDataParallel sends it.
# Any other buffer may be a rank's own. Nothing else may differ.
_Role: TypeAlias = Literal["served by the first", "own buffer", "shared"]


class DifferingCopy(NamedTuple):
    name: str
    rank: int
    first_rank: int
    is_buffer: bool


def differing_copies(
    ranks: Ranks, copies: Mapping[str, Any], modules: Iterable[torch.nn.Module], location: str
) -> Iterator[DifferingCopy]:
    """Those of all ranks that storing only the first would lose, found by their checksums."""
    tensors = {name: borrow_tensor(name, local_tensor(it), location) for name, it in copies.items()}
    nbytes = sum(it.spec.nbytes for it in tensors.values())
    sums = checksums_of(OwnTensors(tensors, IO(), location, ranks), list(tensors), nbytes)
    buffers = _roles_of_buffers(modules)
    own = [
        (name, _position(it), [sums.get(name), *tensors[name].spec], _role(name, it, buffers))
        for name, it in copies.items()
    ]
    first: dict[tuple[str, str], tuple[int, Any]] = {}
    for rank, theirs in enumerate(ranks.gather(own)):
        for name, position, content, role in theirs:
            first_rank, expected = first.setdefault((name, position), (rank, content))
            if content != expected and role != "served by the first":
                yield DifferingCopy(name, rank, first_rank, role == "own buffer")


def _position(value: Any) -> str:
    return str(value.device_mesh.get_coordinate()) if is_sharded(value) else ""


def _roles_of_buffers(modules: Iterable[torch.nn.Module]) -> dict[Hashable, _Role]:
    roles: dict[Hashable, _Role] = {}
    parts = [part for module in modules for part in module.modules()]
    for part in parts:
        is_norm = isinstance(part, torch.nn.modules.batchnorm._NormBase)
        for buffer in part.buffers(recurse=False):
            roles[identity_of(buffer)] = "served by the first" if is_norm else "own buffer"
    for part in parts:
        if isinstance(part, torch.nn.parallel.DistributedDataParallel):
            for name, buffer in part.module.named_buffers():
                sent = part.broadcast_buffers and name not in part.parameters_to_ignore
                roles[identity_of(buffer)] = "served by the first" if sent else "own buffer"
    return roles


def _role(name: str, value: Any, buffers: Mapping[Hashable, _Role]) -> _Role:
    if not isinstance(value, torch.Tensor) or is_sharded(value):
        return "shared"
    if buffers and (role := buffers.get(identity_of(value))):
        return role
    # In the result of a `state_dict()`, only the name tells.
    return "served by the first" if name.rpartition(".")[2] in _BATCH_NORM_BUFFERS else "shared"
