"""The functions of `tensorlift.distributed`."""

import os
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Future
from typing import Any, TypeVar

import torch

from tensorlift._distributed.gather import GatheredTensors
from tensorlift._distributed.group import Ranks
from tensorlift._distributed.load import SharedCheckpoint
from tensorlift._distributed.shard_map import ShardMap
from tensorlift._distributed.state import merge_state
from tensorlift._frameworks import Tensor
from tensorlift._load.checkpoint import Checkpoint
from tensorlift._load.into.match import IncompatibleKeys, Rename
from tensorlift._load.request import Select
from tensorlift._progress import Progress
from tensorlift._pump import IO
from tensorlift._pump.settings import checked_io
from tensorlift._save.api import base_of, run_save
from tensorlift._save.base import BaseAt
from tensorlift._save.plan import DEFAULT_SHARD_BYTES, SaveCast, copy_metadata, plan_save
from tensorlift._state.format import Rank
from tensorlift._state.restore import restore
from tensorlift._storage.destination import find_destination
from tensorlift._storage.remote.threads import Requests, result_of
from tensorlift._storage.resolve import Location, Path, resolve
from tensorlift._text import printable

_Result = TypeVar("_Result")


def load(
    location: Location,
    *,
    group: Any = None,
    device: object = None,
    dtype: object = None,
    select: Select = None,
    framework: str = "torch",
    verify: bool | None = None,
    progress: Progress = False,
    variant: str | None = None,
    stem: str | None = None,
    base: Path | None = None,
    store: Any = None,
    io: IO | None = None,
) -> dict[str, Tensor]:
    """`tensorlift.load`, where bytes that several ranks need are read from storage once.

    Each rank gives its own `select`, `device` and `dtype`.
    """

    def read(checkpoint: Checkpoint) -> dict[str, Tensor]:
        return checkpoint.load(
            device=device,
            dtype=dtype,
            select=select,
            framework=framework,
            verify=verify,
            progress=progress,
        )

    return _read_together(read, group, location, variant, stem, base, store, io)


def load_into(
    target: Any,
    location: Location,
    *,
    group: Any = None,
    select: Select = None,
    strict: bool = True,
    rename: Rename = None,
    device: object = None,
    verify: bool | None = None,
    progress: Progress = False,
    variant: str | None = None,
    stem: str | None = None,
    base: Path | None = None,
    store: Any = None,
    io: IO | None = None,
) -> IncompatibleKeys:
    """`tensorlift.load_into`, shared likewise. No rank writes unless the names fit on all."""

    def read(checkpoint: Checkpoint) -> IncompatibleKeys:
        return checkpoint.load_into(
            target,
            select=select,
            strict=strict,
            rename=rename,
            device=device,
            verify=verify,
            progress=progress,
        )

    return _read_together(read, group, location, variant, stem, base, store, io)


def save(
    tensors: Any,
    location: str | os.PathLike[str],
    *,
    group: Any = None,
    base: Path | None = None,
    dtype: object = None,
    metadata: Mapping[str, str] | None = None,
    max_shard_bytes: int = DEFAULT_SHARD_BYTES,
    stem: str = "model",
    variant: str | None = None,
    checksums: bool | None = None,
    pack: bool = False,
    durable: bool = True,
    wait: bool = True,
    progress: Progress = False,
    store: Any = None,
    io: IO | None = None,
) -> Future[None] | None:
    """`tensorlift.save` of a model whose tensors may be DTensors, without gathering it anywhere.

    The location is a bucket, or a path that every rank sees. Rank 0's metadata is saved. With
    `wait=False`, each rank copies its own parts to host memory and gets a future. The rest of the
    save does not use the group. With `base=`, each rank reads and compares only its own parts.
    """
    ranks = Ranks(group, "saving")

    def write() -> Future[None] | None:
        if not isinstance(location, str | os.PathLike):
            raise TypeError("a distributed save goes to a path or a bucket")
        destination, cast = find_destination(location, stem, variant, store), SaveCast.of(dtype)
        name, summed = destination.name, None if checksums is None else bool(checksums)
        options = [name, stem, variant, max_shard_bytes, summed, cast.code, bool(pack), bool(wait)]
        earlier = base_of(base, store, cast)
        options.append(earlier.name if isinstance(earlier, BaseAt) else earlier is not None)
        everyone = ranks.gather([copy_metadata(metadata, name), options])
        if any(theirs != options for _, theirs in everyone):
            raise ValueError(
                f"{printable(name)}: the ranks differ in their location, stem, variant, "
                "max_shard_bytes, checksums, dtype, base, pack or wait"
            )
        first_metadata = everyone[0][0]
        shards = ShardMap(ranks, tensors, name, first_metadata or {})
        specs = cast.apply(shards.specs, shards.held, shards.ties)
        plan = plan_save(
            specs,
            {**(first_metadata or {}), **shards.ties} if shards.ties else first_metadata,
            destination,
            for_torch=True,
            max_shard_bytes=max_shard_bytes,
            checksums=checksums,
            durable=durable,
            pack=pack,
            delta=isinstance(earlier, BaseAt),
        )
        supply = GatheredTensors(ranks, shards, specs, checked_io(io), name)
        return run_save(plan, supply, wait, progress, earlier)

    return ranks.together(write)


def save_state(
    state: Any,
    location: str | os.PathLike[str],
    *,
    group: Any = None,
    dtype: object = None,
    metadata: Mapping[str, str] | None = None,
    **options: Any,
) -> Future[None] | None:
    """`tensorlift.save_state` of a state whose tensors may be DTensors. See `save` for the rest.

    The ranks' dicts are merged. An object's state, and any leaf but a DTensor or a module's buffer,
    must be equal on all ranks that have it.
    """
    ranks = Ranks(group, "saving")
    tensors, metadata, cast = ranks.together(
        lambda: merge_state(ranks, state, location, metadata, dtype)
    )
    return save(tensors, location, group=group, dtype=cast, metadata=metadata, **options)


def load_state(
    location: Location,
    *,
    group: Any = None,
    select: Iterable[Any] | None = None,
    into: Any = None,
    device: object = None,
    strict: bool = True,
    verify: bool | None = None,
    progress: Progress = False,
    variant: str | None = None,
    stem: str | None = None,
    base: Path | None = None,
    store: Any = None,
    io: IO | None = None,
) -> Any:
    """`tensorlift.load_state`, shared like `load`. Any number of ranks may have saved it."""

    def read(checkpoint: Checkpoint) -> Any:
        rank = Rank(torch.distributed.get_rank(group), torch.distributed.get_world_size(group))
        return restore(
            checkpoint,
            select=select,
            into=into,
            device=device,
            strict=strict,
            verify=verify,
            progress=progress,
            rank=rank,
        )

    return _read_together(read, group, location, variant, stem, base, store, io)


def _read_together(
    read: Callable[[Checkpoint], _Result],
    group: Any,
    location: Location,
    variant: str | None,
    stem: str | None,
    base: Path | None,
    store: Any,
    io: IO | None,
) -> _Result:
    ranks = Ranks(group, "loading")

    def open_and_read(location: Location, io: IO | None) -> _Result:
        io = checked_io(io)
        on_the_hub = isinstance(location, str) and location.lower().startswith("hf://")
        own = [location, _commit_of(location)] if on_the_hub and ranks.rank == 0 else None
        if (first := ranks.gather(own)[0]) and first[0] == location:
            location = _at_commit(*first)
        opening = Requests(1).submit(
            lambda: resolve(location, variant, store, stem=stem, io=io, base=base)
        )
        with SharedCheckpoint(result_of(opening, ranks.look_around), io, ranks) as checkpoint:
            return read(checkpoint)

    return ranks.together(lambda: open_and_read(location, io))


def _commit_of(location: Any) -> str:
    """A branch can move between the requests of two ranks."""
    from tensorlift._storage.remote.hub import HubTree

    return HubTree(location).commit


def _at_commit(location: str, commit: str) -> str:
    from tensorlift._storage.remote.hub import AtCommit

    pinned = AtCommit(location)
    pinned.commit = commit
    return pinned
