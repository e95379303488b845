"""An open checkpoint, and the calls that open one."""

import threading
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Self

from tensorlift._api.devices import device_for
from tensorlift._api.loader import Loader, Routes, warn_of_narrowing
from tensorlift._api.loading import Loading
from tensorlift._api.progress import progress_bar
from tensorlift._api.records import Report, TensorInfo
from tensorlift._frameworks import FRAMEWORKS, Tensor
from tensorlift._pump import IO
from tensorlift._pump.settings import checked_io
from tensorlift._storage.shards import Location, Shard, open_shards
from tensorlift._text import listed, printable
from tensorlift.errors import FormatError, MismatchError, SafetensorError


class Checkpoint(Mapping[str, TensorInfo]):
    """The headers of one checkpoint: a mapping of name to `TensorInfo`, in the order of the data.

    `tensorlift.open` makes one. Several threads may use it at once.
    """

    # A handle is equal only to itself, unlike a Mapping: equal headers do not mean equal tensors.
    __eq__ = object.__eq__
    __hash__ = object.__hash__

    def __init__(self, name: str, shards: list[Shard], io: IO) -> None:
        self._name = name
        self._shards = shards
        self._io = io
        self._lock = threading.Lock()
        self._closed = False
        self._report: Report | None = None
        self._shard_of: dict[str, int] = {}
        for number, shard in enumerate(shards):
            if not self._shard_of.keys().isdisjoint(shard.header.entries):
                self.close()
                raise self._repeated_names(shard)
            self._shard_of.update(dict.fromkeys(shard.header.entries, number))

    def __getitem__(self, name: str) -> TensorInfo:
        source, header = self._shards[self._shard_of[name]]
        entry = header.entries[name]
        return TensorInfo(name, entry.dtype, entry.shape, entry.nbytes, source.name)

    def __iter__(self) -> Iterator[str]:
        return iter(self._shard_of)

    def __len__(self) -> int:
        return len(self._shard_of)

    def __repr__(self) -> str:
        return f"<Checkpoint {self._name!r}: {len(self):,} tensors in {len(self._shards)} file(s)>"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @property
    def files(self) -> dict[str, dict[str, str] | None]:
        """Each file's path, with that file's own metadata."""
        return {source.name: header.metadata for source, header in self._shards}

    @property
    def metadata(self) -> dict[str, str] | None:
        """The keys on which all files agree, or None where no file has metadata."""
        each = [shard.header.metadata for shard in self._shards]
        if all(metadata is None for metadata in each):
            return None
        first, *others = (metadata or {} for metadata in each)
        return {k: v for k, v in first.items() if all(other.get(k) == v for other in others)}

    @property
    def report(self) -> Report | None:
        """How the last successful load went, or None before the first."""
        return self._report

    def load(
        self,
        *,
        device: object = None,
        select: Iterable[str] | None = None,
        framework: str = "torch",
        verify: bool = False,
        progress: bool = False,
    ) -> dict[str, Tensor]:
        """Loads tensors. The arguments are those of `tensorlift.load`."""
        started = time.perf_counter()
        if framework not in FRAMEWORKS:
            raise ValueError(f"framework must be one of {FRAMEWORKS}, not {framework!r}")
        names = None if select is None else self._selected(select)
        with self._borrowed_shards() as shards:
            target, routes = device_for(self._name, framework, device), Routes(self._io)
            in_order = self if names is None else sorted(names, key=self._position)
            reads = [routes.read(shards[self._shard_of[name]], name, target) for name in in_order]
            warn_of_narrowing(reads, [target])
            loader, total = Loader.for_reads(reads, routes), sum(read.nbytes for read in reads)
            with progress_bar(progress, "Loading", total) as report:
                tensors = Loading(loader, reads, verify=verify, report=report).take_all()
        route = routes.of({read.device for read in reads} or [target])
        self._report = Report(route, total, time.perf_counter() - started, loader.cache)
        return tensors if names is None else {name: tensors[name] for name in names}

    def close(self) -> None:
        """Closes the files. Loads that are running finish first, and loaded tensors stay valid."""
        with self._lock:
            self._closed = True
            for shard in self._shards:
                shard.source.close()

    @contextmanager
    def _borrowed_shards(self) -> Iterator[list[Shard]]:
        with self._lock:
            if self._closed:
                raise SafetensorError(f"File is closed: {printable(self._name)}")
            shards = [Shard(source.share(), header) for source, header in self._shards]
        try:
            yield shards
        finally:
            for shard in shards:
                shard.source.close()

    def _selected(self, select: Iterable[str]) -> list[str]:
        if isinstance(select, Mapping) and any(index is not ... for index in select.values()):
            raise TypeError("select= takes whole tensors: names, or a mapping of name to `...`")
        names = [select] if isinstance(select, str) else list(dict.fromkeys(select))
        if not all(isinstance(name, str) for name in names):
            raise TypeError("select= takes the names of tensors, as strings")
        if unknown := [name for name in names if name not in self._shard_of]:
            raise MismatchError(f"{printable(self._name)}: it has no tensor {listed(unknown)}.")
        return names

    def _position(self, name: str) -> tuple[int, tuple[int, int]]:
        number = self._shard_of[name]
        return number, self._shards[number].header.entries[name].data_offsets

    def _repeated_names(self, shard: Shard) -> FormatError:
        repeated = [name for name in shard.header.entries if name in self._shard_of]
        return FormatError(
            f"{printable(shard.source.name)}: it repeats {listed(repeated)}, already seen in "
            f"{printable(self[repeated[0]].file)}. Files of one checkpoint hold different tensors."
        )


def open(location: Location, *, variant: str | None = None, io: IO | None = None) -> Checkpoint:
    """Opens a checkpoint and reads its headers, but no tensor data.

    Args:
        location: A safetensors file, a shard index, a model folder, a list of files, or a file's
            content as `bytes`, `bytearray` or `memoryview`.
        variant: Picks one of a folder's checkpoints, such as "fp16".
        io: Tuning. The defaults are the fast settings.
    """
    io = checked_io(io)
    name, shards = open_shards(location, variant)
    return Checkpoint(name, shards, io)


def load(
    location: Location,
    *,
    device: object = None,
    select: Iterable[str] | None = None,
    framework: str = "torch",
    verify: bool = False,
    progress: bool = False,
    variant: str | None = None,
    io: IO | None = None,
) -> dict[str, Tensor]:
    """Loads a checkpoint. The tensors are complete on return, and each owns its memory.

    Args:
        location: As for `open`, and so are `variant` and `io`.
        device: Whatever the framework takes for a device. The default is the CPU.
        select: The names to load. The default is all, in the order of the data.
        framework: "torch", "numpy" or "jax".
        verify: Checks each tensor against its stored checksum, and raises where there is none.
        progress: Shows a progress bar on standard error.
    """
    with open(location, variant=variant, io=io) as checkpoint:
        return checkpoint.load(
            device=device, select=select, framework=framework, verify=verify, progress=progress
        )
