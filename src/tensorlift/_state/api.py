"""`save_state` and `load_state`."""

import os
from collections.abc import Iterable, Mapping
from concurrent.futures import Future
from typing import Any, Literal, overload

from tensorlift._load import api as loading
from tensorlift._progress import Progress
from tensorlift._pump import IO
from tensorlift._save.api import save
from tensorlift._state.flatten import Flattened, cast_of, metadata_with
from tensorlift._state.restore import restore
from tensorlift._storage.destination import SaveLocation
from tensorlift._storage.resolve import Location, Path
from tensorlift._text import without_secrets


@overload
def save_state(
    state: Any, location: SaveLocation, *, wait: Literal[False], **options: Any
) -> Future[None]: ...
@overload
def save_state(
    state: Any, location: SaveLocation, *, wait: bool = ..., **options: Any
) -> Future[None] | None: ...
def save_state(
    state: Any,
    location: SaveLocation,
    *,
    dtype: object = None,
    wait: bool = True,
    metadata: Mapping[str, str] | None = None,
    **options: Any,
) -> Future[None] | None:
    """Saves nested state as one checkpoint, with no pickle. The other keywords are `save`'s.

    Args:
        state: A tree of dicts, lists and tuples. Its leaves are tensors, NumPy arrays and scalars,
            None, bool, int, float, str, bytes, range, Path, and torch's dtype, device, Size and
            Generator. An object with a `state_dict()` stands for its result. A dict may be an
            OrderedDict, a Counter, or a defaultdict of a built-in type. A tensor may be sparse, or
            of a subclass that has `__tensor_flatten__`.
        dtype: Casts the weights, as `save` does. Those are parameters, and the tensors of modules
            and of their `state_dict()`. All else, such as an optimizer's state, keeps its bits.
        wait: With False, copies the tensors to host memory and returns a future. That memory stays
            for the next such save, until `release()`.
    """
    name = name_of(location)
    flat = Flattened(state, name)
    metadata = metadata_with(flat.tree, metadata, name)
    cast = cast_of(dtype, flat.weights, name)
    return save(flat.tensors, location, dtype=cast, wait=wait, metadata=metadata, **options)


def load_state(
    location: Location,
    *,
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
    """Returns the tree that `save_state` saved. See `load` for the other arguments.

    Args:
        select: The top-level keys to read and return. The default is all.
        into: A tree of the same shape, or a part of one. Its tensors and modules are filled in
            place, and its other objects get `load_state_dict`. The result has them in their places.
        device: For new tensors that were saved from an accelerator. The default is the device
            that they were saved from. Those saved from the CPU stay there. A module on the meta
            device is made there as a whole.
        strict: With False, a module of `into` may have names that the checkpoint lacks, and lack
            some that it has.
    """
    with loading.open(
        location, variant=variant, stem=stem, base=base, store=store, io=io
    ) as checkpoint:
        return restore(
            checkpoint,
            select=select,
            into=into,
            device=device,
            strict=strict,
            verify=verify,
            progress=progress,
        )


def name_of(location: Any) -> str:
    """The location's name, for messages that come before the save has looked at it."""
    if isinstance(location, str | os.PathLike):
        return without_secrets(os.fsdecode(location))
    return f"<{type(location).__name__}>"
