"""`open`, `load`, `stream` and `load_into`. The last three open a `Checkpoint` and call it."""

from collections.abc import Generator
from typing import Any

from tensorlift._frameworks import Tensor
from tensorlift._load.checkpoint import READ_AHEAD_BYTES, Checkpoint
from tensorlift._load.into.match import IncompatibleKeys, Rename
from tensorlift._load.request import Select
from tensorlift._progress import Progress
from tensorlift._pump import IO
from tensorlift._pump.settings import checked_io
from tensorlift._storage.resolve import Location, Path, resolve


def open(
    location: Location,
    *,
    variant: str | None = None,
    stem: str | None = None,
    base: Path | None = None,
    store: Any = None,
    io: IO | None = None,
) -> Checkpoint:
    """Opens a checkpoint and reads its headers, but no tensor data.

    Args:
        location: A safetensors file, a shard index, a model folder, a list of files, or a file's
            content as `bytes`, `bytearray` or `memoryview`. A path may be a URL: `s3://`, `gs://`,
            `az://`, `https://`, `http://` or `hf://org/repo[@revision][/path]`.
        variant: Picks one of a folder's checkpoints: "fp16" means `model.fp16.safetensors` or its
            index.
        stem: Picks one by what its file names start with, such as "consolidated".
        base: For a delta whose base is no longer beside it, where that is.
        store: An obstore store, in which the location is then a key.
        io: A download folder, and tuning. The defaults are the fast settings.
    """
    io = checked_io(io)
    return Checkpoint(resolve(location, variant, store, stem=stem, io=io, base=base), io)


def load(
    location: Location,
    *,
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
    """Loads a checkpoint into a dict of tensors, or raises. Ctrl-C stops it.

    Each tensor is complete, owns its memory and is ready for use on any CUDA stream.

    Args:
        location: As for `open`, and so are `variant`, `stem`, `base`, `store` and `io`.
        device: Whatever `torch.device` takes, or for JAX a `jax.Device` or a name. The default is
            the CPU. A map such as `{"": "cuda:0", "lm_head": "cpu"}` places each tensor by the
            longest key that is its name or a dotted prefix of it, and `""` matches the rest. Every
            tensor needs a device, and "disk" is refused.
        dtype: A floating dtype, or a name such as "bfloat16". Floats of 16 bits and more are cast
            as by `.to(dtype)`, apart from those that quantised weights depend on.
        select: The names to load, or a mapping of each to a `Part` or to a NumPy index of integers,
            slices with a positive step, `None` and `...`. The result keeps that order. The default
            is every tensor, in the order of the data.
        framework: "torch", "numpy" or "jax". NumPy gets bf16 and fp8 through ml_dtypes.
        verify: By default, checks each tensor that is read whole and has a checksum. True also
            checks parts, and raises where there is no checksum. False checks nothing.
        progress: True shows a bar on standard error. A function is called as
            `progress(done, total)`, in bytes and on the calling thread: first with 0, and then
            whenever `done` has grown. If it raises, the call stops.
    """
    with open(location, variant=variant, stem=stem, base=base, store=store, io=io) as checkpoint:
        return checkpoint.load(
            device=device,
            dtype=dtype,
            select=select,
            framework=framework,
            verify=verify,
            progress=progress,
        )


def stream(
    location: Location,
    *,
    read_ahead_bytes: int = READ_AHEAD_BYTES,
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
) -> Generator[tuple[str, Tensor], None, None]:
    """Yields each name with its complete tensor, while later ones are loading.

    Closing or dropping the iterator stops the work. The other arguments are those of `load`.

    Args:
        read_ahead_bytes: The most memory for tensors that have not been yielded yet. A larger
            tensor is loaded when it is asked for, and none is read ahead beside it.
    """
    with open(location, variant=variant, stem=stem, base=base, store=store, io=io) as checkpoint:
        return checkpoint.stream(
            read_ahead_bytes=read_ahead_bytes,
            device=device,
            dtype=dtype,
            select=select,
            framework=framework,
            verify=verify,
            progress=progress,
        )


def load_into(
    target: Any,
    location: Location,
    *,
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
    """Fills tensors in place, after checking every name and shape. See `load` for the rest.

    Returns the missing and the unexpected names, as `load_state_dict` does. If it fails midway,
    the error's `unreliable` lists the tensors that hold neither their old nor their new values.
    From a delta, a tensor that holds an earlier version gets only its changes.

    Args:
        target: A torch module, or a mapping of name to torch tensor or NumPy array. A peft model
            also takes an adapter's folder, and its base model then does not count as missing.
        strict: Whether a missing or an unexpected name is an error.
        rename: A mapping or a function from a name in the file to one in the target, or to None
            for a tensor to leave out. `select` uses the file's names.
        device: Where to create tensors that are on the meta device. A map uses the target's names.
    """
    with open(location, variant=variant, stem=stem, base=base, store=store, io=io) as checkpoint:
        return checkpoint.load_into(
            target,
            select=select,
            strict=strict,
            rename=rename,
            device=device,
            verify=verify,
            progress=progress,
        )
