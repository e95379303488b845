"""Loading and saving on torch.distributed. Every rank of the group makes the same call.

When one rank fails, every rank raises, naming that rank and the cause.
"""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypeVar

import torch

from tensorlift._distributed.gather import gathered, writer_of
from tensorlift._distributed.group import Ranks
from tensorlift._distributed.load import SharedCheckpoint
from tensorlift._distributed.save import save_locally, save_to_bucket
from tensorlift._distributed.shard_map import ShardMap
from tensorlift._distributed.state import merge_state
from tensorlift._frameworks import Tensor
from tensorlift._load.checkpoint import Checkpoint
from tensorlift._load.into.match import IncompatibleKeys, Rename
from tensorlift._load.request import Select
from tensorlift._progress import Progress, progress_bar
from tensorlift._pump import IO
from tensorlift._pump.settings import checked_io
from tensorlift._save.older_weights import warn_of_older_weights
from tensorlift._save.plan import DEFAULT_SHARD_BYTES, copy_metadata, keeps_checksums, lay_out
from tensorlift._state.format import Rank
from tensorlift._state.restore import restore
from tensorlift._storage.destination import find_destination
from tensorlift._storage.local.sink import LocalDestination
from tensorlift._storage.remote.sink import BucketDestination
from tensorlift._storage.remote.threads import Requests, result_of
from tensorlift._storage.resolve import Location, resolve
from tensorlift._text import printable

__all__ = ["load", "load_into", "load_state", "save", "save_state"]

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

    return _read_together(read, group, location, variant, stem, store, io)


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

    return _read_together(read, group, location, variant, stem, store, io)


def save(
    tensors: Any,
    location: str | os.PathLike[str],
    *,
    group: Any = None,
    metadata: Mapping[str, str] | None = None,
    max_shard_bytes: int = DEFAULT_SHARD_BYTES,
    stem: str = "model",
    variant: str | None = None,
    checksums: bool | None = None,
    durable: bool = True,
    wait: bool = True,
    progress: Progress = False,
    store: Any = None,
    io: IO | None = None,
) -> None:
    """`tensorlift.save` of a model whose tensors may be DTensors, without gathering it anywhere.

    The location is a bucket, or a path that every rank sees. Rank 0's metadata is saved.
    """
    ranks = Ranks(group, "saving")

    def write(metadata: Mapping[str, str] | None, io: IO | None) -> None:
        if not wait:
            raise ValueError("a distributed save cannot finish in the background")
        if not isinstance(location, str | os.PathLike):
            raise TypeError("a distributed save goes to a path or a bucket")
        destination, io = find_destination(location, stem, variant, store), checked_io(io)
        own = [
            copy_metadata(metadata, destination.name),
            destination.name,
            stem,
            variant,
            max_shard_bytes,
            None if checksums is None else bool(checksums),
        ]
        everyone = ranks.gather(own)
        if any(theirs[1:] != own[1:] for theirs in everyone):
            raise ValueError(
                f"{printable(destination.name)}: the ranks differ in their location, stem, "
                "variant, max_shard_bytes or checksums"
            )
        metadata = everyone[0][0]
        held = ShardMap(ranks, tensors, destination.name, metadata or {})
        summed = keeps_checksums(checksums, metadata)
        options: Any = {"max_shard_bytes": max_shard_bytes, "checksums": summed}
        metadata = {**(metadata or {}), **held.ties} if held.ties else metadata
        layouts = lay_out(held.specs, metadata, destination, for_torch=True, **options)
        if ranks.rank == 0:
            warn_of_older_weights(destination, layouts)
        mine = (it for n, it in enumerate(layouts) if writer_of(n, ranks.world) == ranks.rank)
        with progress_bar(
            progress, "Saving", sum(it.size - it.data_start for it in mine)
        ) as report:

            def stretches() -> Iterator[tuple[int, str, torch.Tensor]]:
                done = 0
                for stretch in gathered(ranks, layouts, held.holders, held.own):
                    yield stretch
                    if report:
                        report(done := done + stretch[2].nbytes)

            if isinstance(destination, BucketDestination):
                save_to_bucket(ranks, destination, layouts, stretches, summed)
            else:
                assert isinstance(destination, LocalDestination)
                save_locally(
                    ranks, destination, layouts, stretches, io, checksums=summed, durable=durable
                )

    ranks.together(lambda: write(metadata, io))


def save_state(
    state: Any,
    location: str | os.PathLike[str],
    *,
    group: Any = None,
    metadata: Mapping[str, str] | None = None,
    **options: Any,
) -> None:
    """`tensorlift.save_state` of a state whose tensors may be DTensors. See `save` for the rest.

    The ranks' dicts are merged. An object's state, and any leaf but a DTensor or a module's buffer,
    must be equal on all ranks that have it.
    """
    ranks = Ranks(group, "saving")
    tensors, metadata = ranks.together(lambda: merge_state(ranks, state, location, metadata))
    save(tensors, location, group=group, metadata=metadata, **options)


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

    return _read_together(read, group, location, variant, stem, store, io)


def _read_together(
    read: Callable[[Checkpoint], _Result],
    group: Any,
    location: Location,
    variant: str | None,
    stem: str | None,
    store: Any,
    io: IO | None,
) -> _Result:
    ranks = Ranks(group, "loading")

    def open_and_read(location: Location, io: IO | None) -> _Result:
        io = checked_io(io)
        on_the_hub = isinstance(location, str) and location.lower().startswith("hf://")
        own = [location, _at_its_commit(location)] if on_the_hub and ranks.rank == 0 else None
        if (first := ranks.gather(own)[0]) and first[0] == location:
            location = first[1]
        opening = Requests(1).submit(lambda: resolve(location, variant, store, stem=stem, io=io))
        with SharedCheckpoint(result_of(opening, ranks.look_around), io, ranks) as checkpoint:
            return read(checkpoint)

    return ranks.together(lambda: open_and_read(location, io))


def _at_its_commit(location: Any) -> str:
    """A branch can move between the requests of two ranks."""
    from tensorlift._storage.remote.hub import HubTree

    tree = HubTree(location)
    return tree.name(tree.key)
