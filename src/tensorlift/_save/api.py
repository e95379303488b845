"""`save`, and the plainer save behind safetensors' calls."""

from collections.abc import Mapping
from concurrent.futures import Future
from contextlib import closing
from io import BytesIO
from typing import Any, Literal, TypedDict, Unpack, overload

from tensorlift._encodings.supply import Supply, Team
from tensorlift._format.header import IN_MEMORY
from tensorlift._format.layout import Layout
from tensorlift._frameworks import Outgoing, state_of
from tensorlift._progress import Progress
from tensorlift._pump import IO, File
from tensorlift._pump.settings import checked_io
from tensorlift._save.background import save_in_background
from tensorlift._save.base import BaseAt, Publishing
from tensorlift._save.outcome import wait_for_saves
from tensorlift._save.plan import (
    DEFAULT_SHARD_BYTES,
    SaveCast,
    SavePlan,
    borrow_tensor,
    check_names,
    copy_metadata,
    find_ties,
    plan_save,
)
from tensorlift._save.run import finish_save, open_sink
from tensorlift._save.supply import OwnTensors
from tensorlift._save.write import SeekableFiles
from tensorlift._storage.destination import SaveLocation, find_destination
from tensorlift._storage.local.sink import LocalDestination
from tensorlift._storage.resolve import Path


class _Options(TypedDict, total=False):
    """The keywords of `save`, other than `wait`."""

    base: Path | None
    dtype: object
    metadata: Mapping[str, str] | None
    max_shard_bytes: int
    stem: str
    variant: str | None
    checksums: bool | None
    pack: bool
    durable: bool
    progress: Progress
    store: Any
    io: IO | None


@overload
def save(
    tensors: Any, location: SaveLocation, *, wait: Literal[False], **options: Unpack[_Options]
) -> Future[None]: ...
@overload
def save(
    tensors: Any, location: SaveLocation, *, wait: bool = ..., **options: Unpack[_Options]
) -> Future[None] | None: ...
def save(
    tensors: Any,
    location: SaveLocation,
    *,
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
    """Saves tensors. A path then holds the whole new checkpoint, or after a failure a whole one.

    Args:
        tensors: A mapping of name to torch tensor, NumPy array or JAX array, or a torch module.
        location: A name that ends in ".safetensors" or ".sft" is one file, and any other a folder.
            It may be the URL of a bucket. A writable file object gets one file's bytes.
        base: An earlier checkpoint. The save is then a delta, which stores only what has changed
            since, and needs the base beside it to load. With `store=`, a key or a URL.
        dtype: Stores floating tensors in this dtype, by the rules of `load`'s. They are cast a
            piece at a time, and the caller's stay as they are.
        metadata: Strings to keep in each file's header.
        max_shard_bytes: The most tensor data in one of a folder's files.
        stem: What a folder's file names start with.
        variant: Goes into a folder's file names, such as "fp16".
        checksums: Keeps checksums of the tensors and the header, which every load then checks.
            By default, only a training state, a packed checkpoint and a delta have them.
        pack: Stores BF16 and F32 tensors in fewer bytes, without loss. Other programs cannot use
            those until `tensorlift convert --unpack` has restored them.
        durable: Syncs the data to the disk before it is published.
        wait: With False, copies the checkpoint to host memory and returns a future.
        progress: True shows a bar on standard error. A function is called with the bytes done and
            the bytes in all.
        store: An obstore store, in which the location is then a key.
        io: Tuning. The defaults are the fast settings.
    """
    destination = find_destination(location, stem, variant, store)
    cast = SaveCast.of(dtype)
    earlier = base_of(base, store, cast)
    values, twins = state_of(tensors)
    check_names(values, destination.name)
    metadata = copy_metadata(metadata, destination.name)
    stored = {name: borrow_tensor(name, value, destination.name) for name, value in values.items()}
    if ties := find_ties(stored, twins, metadata or {}):
        metadata = {**(metadata or {}), **ties}
        stored = {name: tensor for name, tensor in stored.items() if name not in ties}
    plan = plan_save(
        cast.apply({name: it.spec for name, it in stored.items()}, stored, ties),
        metadata,
        destination,
        for_torch=any(tensor.framework == "torch" for tensor in stored.values()),
        max_shard_bytes=max_shard_bytes,
        checksums=checksums,
        durable=durable,
        pack=pack,
        delta=isinstance(earlier, BaseAt),
    )
    supply = OwnTensors(stored, checked_io(io), destination.name)
    return run_save(plan, supply, wait, progress, earlier)


def base_of(base: Any, store: Any, cast: SaveCast) -> BaseAt | Publishing | None:
    if isinstance(base, Publishing):
        base.weights = cast.among or ()
        return base
    return None if base is None else BaseAt(base, store)


def run_save(
    plan: SavePlan,
    supply: Supply,
    wait: bool = True,
    progress: Progress = False,
    base: BaseAt | Publishing | None = None,
) -> Future[None] | None:
    if isinstance(base, Publishing):
        return base.save(plan, supply, wait, progress)
    supply = base.encode(supply, plan.destination) if base else plan.encoded(supply)
    plan = plan.cut_for(supply)
    if not wait:
        return save_in_background(plan, supply, progress)
    wait_for_saves(plan.destination.checkpoint_name)  # A bucket has no lock to keep the order.
    with closing(open_sink(plan, supply.team)) as sink:
        finish_save(plan, sink, supply, progress)
    return None


def save_plainly(
    tensors: Mapping[str, Outgoing], path: str | None, metadata: Mapping[str, str] | None
) -> bytes:
    """One file as safetensors saves it: any name, no ties, no sync. Without a path, its bytes."""
    location = IN_MEMORY if path is None else path
    check_names(tensors, location)
    supply = OwnTensors(tensors, IO(), location)
    layout = Layout(supply.specs, copy_metadata(metadata, location), checksums=False)
    if path is not None:
        run_save(SavePlan(LocalDestination(path, None), [layout], durable=False), supply)
        return b""
    # A BytesIO gives its content as bytes without a copy.
    content = BytesIO()
    content.seek(layout.size - 1)
    content.write(b"\0")
    with closing(File.in_memory(location, content.getbuffer())) as file:
        files = SeekableFiles({0: file}, {0: layout}, supply.io, durable=False)
        files.write(supply.read_side_by_side([list(layout.entries)]))
        files.write_headers(Team())
    return content.getvalue()
