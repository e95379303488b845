"""`save`."""

from collections.abc import Mapping
from concurrent.futures import Future
from contextlib import closing
from io import BytesIO
from typing import Any, Literal, overload

from tensorlift._api.copier import Copier
from tensorlift._api.progress import progress_bar
from tensorlift._api.save_plan import (
    Destination,
    Target,
    borrow_tensor,
    check_names,
    copy_metadata,
    find_target,
    find_ties,
    lay_out,
)
from tensorlift._api.saving import Saving
from tensorlift._format.header import IN_MEMORY
from tensorlift._format.layout import Layout
from tensorlift._frameworks import Outgoing, state_of
from tensorlift._pump import IO, File
from tensorlift._pump.settings import checked_io
from tensorlift._storage.sink import Place

DEFAULT_SHARD_BYTES = 5 * 10**9


@overload
def save(
    tensors: Any,
    location: Destination,
    *,
    metadata: Mapping[str, str] | None = ...,
    max_shard_bytes: int = ...,
    stem: str = ...,
    variant: str | None = ...,
    checksums: bool = ...,
    durable: bool = ...,
    wait: Literal[False],
    progress: bool = ...,
    store: Any = ...,
    io: IO | None = ...,
) -> Future[None]: ...
@overload
def save(
    tensors: Any,
    location: Destination,
    *,
    metadata: Mapping[str, str] | None = ...,
    max_shard_bytes: int = ...,
    stem: str = ...,
    variant: str | None = ...,
    checksums: bool = ...,
    durable: bool = ...,
    wait: bool = ...,
    progress: bool = ...,
    store: Any = ...,
    io: IO | None = ...,
) -> Future[None] | None: ...
def save(
    tensors: Any,
    location: Destination,
    *,
    metadata: Mapping[str, str] | None = None,
    max_shard_bytes: int = DEFAULT_SHARD_BYTES,
    stem: str = "model",
    variant: str | None = None,
    checksums: bool = False,
    durable: bool = True,
    wait: bool = True,
    progress: bool = False,
    store: Any = None,
    io: IO | None = None,
) -> Future[None] | None:
    """Saves tensors. A path then holds the whole new checkpoint, or after a failure a whole one.

    Args:
        tensors: A mapping of name to torch tensor, NumPy array or JAX array, or a torch module.
        location: A name that ends in ".safetensors" is one file, and any other name is a folder.
            It may be the URL of a bucket. A writable file object gets one file's bytes.
        metadata: Strings to keep in each file's header.
        max_shard_bytes: The most tensor data in one of a folder's files.
        stem: What a folder's file names start with.
        variant: Goes into a folder's file names, such as "fp16".
        checksums: Keeps a CRC32C of each tensor, for `load(verify=True)`.
        durable: Syncs the data to the disk before it is published.
        wait: With False, copies the checkpoint to host memory and returns a future.
        progress: Shows a progress bar on standard error.
        store: An obstore store, in which the location is then a key.
        io: Tuning. The defaults are the fast settings.
    """
    target = find_target(location, stem, variant, store)
    values, twins = state_of(tensors)
    check_names(values, target)
    metadata = copy_metadata(metadata, target)
    stored = {name: borrow_tensor(name, value, target) for name, value in values.items()}
    if ties := find_ties(stored, twins, metadata or {}):
        metadata = {**(metadata or {}), **ties}
        stored = {name: tensor for name, tensor in stored.items() if name not in ties}
    layouts = lay_out(
        {name: tensor.spec for name, tensor in stored.items()},
        metadata,
        target,
        for_torch=any(tensor.framework == "torch" for tensor in stored.values()),
        max_shard_bytes=max_shard_bytes,
        checksums=checksums,
    )

    saving = Saving(location, target, layouts, checked_io(io), checksums, durable)
    with progress_bar(progress, "Saving", sum(t.spec.nbytes for t in stored.values())) as report:
        if not wait:
            return saving.in_background(stored, report)
        if target.place:
            saving.to_path(stored, report)
        else:
            saving.to_stream(stored, report)
    return None


def save_plainly(
    tensors: Mapping[str, Outgoing], path: str | None, metadata: Mapping[str, str] | None
) -> bytes:
    """One file as safetensors saves it: any name, no ties, no sync. Without a path, its bytes."""
    target = Target(path, Place(path, None)) if path is not None else Target(IN_MEMORY, None)
    check_names(tensors, target)
    specs = {name: tensor.spec for name, tensor in tensors.items()}
    layout = Layout(specs, copy_metadata(metadata, target), checksums=False)
    if path is not None:
        Saving(path, target, [layout], IO(), False, False).to_path(tensors, None)
        return b""
    # A BytesIO gives its content as bytes without a copy.
    content = BytesIO()
    content.seek(layout.size - 1)
    content.write(b"\0")
    with closing(File.in_memory(content.getbuffer())) as file:
        Copier(target.name, IO()).fill([file], [layout], tensors)
    return content.getvalue()
