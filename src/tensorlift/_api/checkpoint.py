"""An open checkpoint."""

import numbers
import threading
from collections.abc import Generator, Iterable, Iterator, Mapping
from contextlib import closing, contextmanager
from typing import Any, Self, cast

from tensorlift._api.call import Call
from tensorlift._api.filling import Filling
from tensorlift._api.loader import warn_of_narrowing
from tensorlift._api.loading import Loading
from tensorlift._api.matching import IncompatibleKeys, Matching, Rename
from tensorlift._api.peers import Peers
from tensorlift._api.reads import Read
from tensorlift._api.records import Report, TensorInfo
from tensorlift._api.selection import (
    CASTABLE,
    DeviceMap,
    Select,
    cast_code,
    estimated_bytes,
    indices_of,
    selected_region,
)
from tensorlift._api.target import Target
from tensorlift._frameworks import Device, Tensor
from tensorlift._pump import IO
from tensorlift._storage.shards import Shard
from tensorlift._text import listed, printable
from tensorlift.errors import FormatError, SafetensorError

READ_AHEAD_BYTES = 512 << 20


class Checkpoint(Mapping[str, TensorInfo]):
    """The headers of one checkpoint: a mapping of name to `TensorInfo`, in the order of the data.

    `tensorlift.open` makes one. Several threads may use it at once.
    """

    # A handle is equal only to itself, unlike a Mapping: equal headers do not mean equal tensors.
    __eq__ = object.__eq__
    __hash__ = object.__hash__

    def __init__(self, name: str, shards: list[Shard], io: IO, peers: Peers | None = None) -> None:
        self._peers = peers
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
        dtype: object = None,
        select: Select = None,
        framework: str = "torch",
        verify: bool = False,
        progress: bool = False,
    ) -> dict[str, Tensor]:
        """Loads tensors. The arguments are those of `tensorlift.load`."""
        with self._call(device, framework, progress) as call:
            indices = self._selected(call, select, call.devices.used)
            names = indices if select is None else sorted(indices, key=self._position)
            reads = self._reads(call, names, indices, cast_code(dtype))
            loader, report = call.begin(reads)
            # A checksum covers a whole tensor, which no rank of an exchange need ever see.
            if exchange := call.exchange(loader, reads, possible=not verify):
                tensors = exchange.run(report)
            else:
                tensors = Loading(loader, reads, verify=verify, report=report).take_all()
        return tensors if select is None else {name: tensors[name] for name in indices}

    def stream(
        self,
        *,
        read_ahead_bytes: int = READ_AHEAD_BYTES,
        device: object = None,
        dtype: object = None,
        select: Select = None,
        framework: str = "torch",
        verify: bool = False,
        progress: bool = False,
    ) -> Generator[tuple[str, Tensor], None, None]:
        """Yields tensors as they arrive. The arguments are those of `tensorlift.stream`."""
        if not isinstance(read_ahead_bytes, numbers.Real) or not read_ahead_bytes >= 0:
            raise ValueError(f"read_ahead_bytes must be 0 or more, not {read_ahead_bytes!r}")

        def tensors() -> Generator[tuple[str, Tensor] | None, None, None]:
            with self._call(device, framework, progress) as call:
                indices = self._selected(call, select, call.devices.used)
                reads = self._reads(call, indices, indices, cast_code(dtype))
                loader, report = call.begin(reads)
                loading = Loading(
                    loader,
                    reads,
                    verify=verify,
                    read_ahead=read_ahead_bytes,
                    alone_above=read_ahead_bytes,
                    report=report,
                )
                with closing(loading):
                    yield None
                    yield from iter(loading.take, None)

        # The first step is taken here, so that bad arguments raise at the call.
        next(iterator := tensors())
        return cast(Generator[tuple[str, Tensor], None, None], iterator)

    def load_into(
        self,
        target: Any,
        *,
        select: Select = None,
        strict: bool = True,
        rename: Rename = None,
        device: object = None,
        verify: bool = False,
        progress: bool = False,
    ) -> IncompatibleKeys:
        """Fills tensors in place. The arguments are those of `tensorlift.load_into`."""
        with self._call(device, "numpy" if device is None else "torch", progress) as call:
            filled = Target(target)
            indices = self._selected(call, select, [*filled.first_device(), *call.devices.used])
            shard_of = {name: call.shards[number] for name, number in self._shard_of.items()}
            matching = Matching(filled, shard_of, indices, rename, can_create=device is not None)
            matching.check(self._name, strict)
            filling = Filling(matching.pairs, shard_of, self._position, call.devices, call.routes)
            loader, report = call.begin(filling.reads)
            if exchange := call.exchange(loader, filling.reads, filling.at_once and not verify):
                filling.run_shared(filled, exchange, report)
            else:
                filling.run(filled, loader, verify, report)
        return matching.keys

    def close(self) -> None:
        """Closes the files. Loads that are running finish first, and loaded tensors stay valid."""
        with self._lock:
            self._closed = True
            for shard in self._shards:
                shard.source.close()

    @contextmanager
    def _call(self, device: object, framework: str, progress: bool) -> Iterator[Call]:
        with self._lock:
            if self._closed:
                raise SafetensorError(f"File is closed: {printable(self._name)}")
            shards = [Shard(source.share(), header) for source, header in self._shards]
        with Call(shards, self._io, progress, self._peers) as call:
            call.devices = DeviceMap(device, framework, self._name)
            yield call
        self._report = call.report()

    def _selected(self, call: Call, select: Select, devices: Iterable[Device]) -> dict[str, Any]:
        """Each selected name with its index. The ring is pinned from here on."""
        indices = indices_of(select, self._shard_of, self._name)
        nbytes = None
        if select is not None:
            entries = (self._shards[self._shard_of[name]].header.entries[name] for name in indices)
            nbytes = sum(map(estimated_bytes, entries, indices.values()))
        call.warm_up(devices, nbytes)
        return indices

    def _reads(
        self, call: Call, names: Iterable[str], indices: Mapping[str, Any], code: str | None
    ) -> list[Read]:
        call.devices.check_covers(indices)
        reads = []
        for name in names:
            shard, device, index = (
                call.shards[self._shard_of[name]],
                call.devices[name],
                indices[name],
            )
            region = None if index is ... else selected_region(shard, name, device, index)
            stored = code and shard.header.entries[name].dtype
            wanted = code if stored in CASTABLE and stored != code else None
            reads.append(call.routes.read(shard, name, device, region, wanted))
        warn_of_narrowing(reads, call.devices.used)
        return reads

    def _position(self, name: str) -> tuple[int, tuple[int, int]]:
        number = self._shard_of[name]
        return number, self._shards[number].header.entries[name].data_offsets

    def _repeated_names(self, shard: Shard) -> FormatError:
        repeated = [name for name in shard.header.entries if name in self._shard_of]
        return FormatError(
            f"{printable(shard.source.name)}: it repeats {listed(repeated)}, already seen in "
            f"{printable(self[repeated[0]].file)}. Files of one checkpoint hold different tensors."
        )
