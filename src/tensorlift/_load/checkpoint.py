"""`Checkpoint`: a resolved location, whose methods plan a load and run it."""

import numbers
import threading
import time
from collections.abc import Generator, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any, Self, cast

from tensorlift._frameworks import Device, Tensor
from tensorlift._load.deltas.versions import remember_parts
from tensorlift._load.direct import going_direct
from tensorlift._load.into.fill import Filling
from tensorlift._load.into.match import IncompatibleKeys, Matching, Rename
from tensorlift._load.into.stored import StoredTensors
from tensorlift._load.into.target import Target
from tensorlift._load.plan import LoadPlan, Planner
from tensorlift._load.request import Request, Select
from tensorlift._load.route import RouteName, reported_route
from tensorlift._load.run import LoadRun, Run
from tensorlift._load.settings import CacheUse
from tensorlift._progress import Progress, Reporter, progress_bar
from tensorlift._pump import IO
from tensorlift._pump.native import pinning_ring
from tensorlift._pump.settings import choose_settings
from tensorlift._storage.shards import Shards
from tensorlift._text import printable
from tensorlift.errors import SafetensorError

READ_AHEAD_BYTES = 512 << 20

_LEAST_BYTES_TO_PIN_EARLY = 64 << 20


@dataclass(frozen=True)
class TensorInfo:
    """One tensor as its header describes it.

    Attributes:
        dtype: The header's code, such as "BF16".
        file: The path of the file that holds it.
        stored_nbytes: What it takes in the file, which is less than `nbytes` where it is packed.
    """

    name: str
    dtype: str
    shape: tuple[int, ...]
    nbytes: int
    file: str
    stored_nbytes: int = -1

    def __post_init__(self) -> None:
        if self.stored_nbytes < 0:
            object.__setattr__(self, "stored_nbytes", self.nbytes)


@dataclass(frozen=True)
class Report:
    """How a call went.

    Attributes:
        route: "gpu" is the native route to an NVIDIA GPU, "framework" means that the framework did
            the copies, and "host" is a read into host memory. Of several, the first is given.
        bytes_read: The tensor data that was read, as the files store it.
        seconds: How long the call took.
        cache: "filled" or "bypassed" where a file came from disk into or past the page cache,
            and "read" where plain reads served.
        direct_bytes: How many of `bytes_read` the GPU copied straight from the page cache.
        unchanged_bytes: Of a delta, the tensors that the target held already, in this version or
            an earlier one. Only their changes were read.
    """

    route: RouteName
    bytes_read: int
    seconds: float
    cache: CacheUse
    direct_bytes: int = 0
    unchanged_bytes: int = 0


class Checkpoint(Mapping[str, TensorInfo]):
    """The headers of one checkpoint: a mapping of name to `TensorInfo`, in the order of the data.

    `tensorlift.open` makes one. Several threads may use it at once.
    """

    # A handle is equal only to itself, unlike a Mapping: equal headers do not mean equal tensors.
    __eq__ = object.__eq__
    __hash__ = object.__hash__

    def __init__(self, shards: Shards, io: IO) -> None:
        self._shards = shards
        self._io = io
        self._lock = threading.RLock()  # The garbage collector may end a stream at any moment.
        self._closed = False
        self._calls = 0  # The files stay open until the last has ended.
        self._report: Report | None = None

    def __getitem__(self, name: str) -> TensorInfo:
        source, header = self._shards.holding[name]
        entry = header.entries[name]
        return TensorInfo(
            name, entry.dtype, entry.shape, entry.nbytes, source.name, entry.stored_nbytes
        )

    def __iter__(self) -> Iterator[str]:
        return iter(self._shards.holding)

    def __len__(self) -> int:
        return len(self._shards.holding)

    def __repr__(self) -> str:
        name, files = self._shards.name, len(self._shards.files)
        return f"<Checkpoint {name!r}: {len(self):,} tensors in {files} file(s)>"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @property
    def files(self) -> dict[str, dict[str, str] | None]:
        """Each file's path, with that file's own metadata."""
        return {source.name: header.metadata for source, header in self._shards.files}

    @property
    def metadata(self) -> dict[str, str] | None:
        """The keys on which all files agree, or None where no file has metadata."""
        each = [shard.header.metadata for shard in self._shards.files]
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
        verify: bool | None = None,
        progress: Progress = False,
    ) -> dict[str, Tensor]:
        """Loads tensors. The arguments are those of `tensorlift.load`."""
        started, planner = time.perf_counter(), Planner(self._io)
        with self._in_use():
            self._check_records(verify)
            request = Request(self._shards, select, device, framework)
            with _pinning_early(planner, request):
                names = request.names_in_data_order()
                plan = planner.plan(request.reads(planner, names, dtype), verify=verify)
                with _showing(progress, plan) as reporter, going_direct(plan) as plan:
                    tensors = self._run(planner, plan, reporter).take_all()
        self._report = _report_of(planner, request, plan, started)
        loaded = dict(zip(names, tensors, strict=True))
        return loaded if select is None else {name: loaded[name] for name in request.indices}

    def stream(
        self,
        *,
        read_ahead_bytes: int = READ_AHEAD_BYTES,
        device: object = None,
        dtype: object = None,
        select: Select = None,
        framework: str = "torch",
        verify: bool | None = None,
        progress: Progress = False,
    ) -> Generator[tuple[str, Tensor], None, None]:
        """Yields tensors as they arrive. The arguments are those of `tensorlift.stream`."""
        if not isinstance(read_ahead_bytes, numbers.Real) or not read_ahead_bytes >= 0:
            raise ValueError(f"read_ahead_bytes must be 0 or more, not {read_ahead_bytes!r}")

        def tensors() -> Generator[tuple[str, Tensor] | None, None, None]:
            started, planner = time.perf_counter(), Planner(self._io)
            with self._in_use():
                self._check_records(verify)
                request = Request(self._shards, select, device, framework)
                with _pinning_early(planner, request):
                    reads = request.reads(planner, request.indices, dtype)
                    plan = planner.plan(reads, verify=verify, read_ahead=read_ahead_bytes)
                    with (
                        _showing(progress, plan) as reporter,
                        closing(LoadRun(plan, reporter, alone_above=read_ahead_bytes)) as run,
                    ):
                        yield None
                        yield from iter(run.take, None)
            self._report = _report_of(planner, request, plan, started)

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
        verify: bool | None = None,
        progress: Progress = False,
    ) -> IncompatibleKeys:
        """Fills tensors in place. The arguments are those of `tensorlift.load_into`."""
        started, planner = time.perf_counter(), Planner(self._io)
        with self._in_use():
            self._check_records(verify)
            filled = Target(target)
            request = Request(self._shards, select, device, "numpy" if device is None else "torch")
            with _pinning_early(planner, request, filled.first_device()), filled.undoing_on_error():
                stored = StoredTensors(request, planner, verify)
                matching = Matching(filled, stored, rename, strict, can_create=device is not None)
                matching.check()
                filling = Filling(filled, matching, request, planner)
                plan = planner.plan(list(filling.reads), verify=verify)
                with _showing(progress, plan) as reporter, going_direct(plan) as plan:
                    filling.finish(self._run(planner, plan, reporter))
        keys = matching.finish()
        remember_parts(plan)
        plan.tally.bytes_read += stored.bytes_read
        self._report = _report_of(planner, request, plan, started)
        return keys

    def close(self) -> None:
        """Closes the files. Loads that are running finish first, and loaded tensors stay valid."""
        with self._lock:
            self._closed = True
            if not self._calls:
                self._shards.close()

    def _check_records(self, verify: bool | None) -> None:
        """Call it before relying on a name, a shape or a record. It reads no data."""
        if verify is None or verify:
            self._shards.check_records()

    def _run(self, planner: Planner, plan: LoadPlan, reporter: Reporter) -> Run:
        """A distributed load overrides this, to share the reading among its ranks."""
        return LoadRun(plan, reporter)

    @contextmanager
    def _in_use(self) -> Iterator[None]:
        with self._lock:
            if self._closed:
                raise SafetensorError(f"File is closed: {printable(self._shards.name)}")
            self._calls += 1
        try:
            yield
        finally:
            with self._lock:
                self._calls -= 1
                if self._closed:
                    self.close()


def _pinning_early(
    planner: Planner, request: Request, more_devices: Iterable[Device] = ()
) -> AbstractContextManager[None]:
    """Planning takes 5 to 20 ms, which is time enough to pin the ring."""
    for device in (*more_devices, *request.devices.used):
        if planner.route(device).name == "gpu":
            if (nbytes := request.estimated_bytes()) < _LEAST_BYTES_TO_PIN_EARLY:
                break
            settings = choose_settings(planner.io, nbytes, [device.gpu_stream()])
            return pinning_ring(settings, device.ordinal)
    return nullcontext()


def _showing(progress: Progress, plan: LoadPlan) -> AbstractContextManager[Reporter]:
    return nullcontext() if progress is False else progress_bar(progress, "Loading", plan.nbytes)


def _report_of(planner: Planner, request: Request, plan: LoadPlan, started: float) -> Report:
    route = reported_route({it: planner.route(it) for it in plan.devices or request.devices.used})
    seconds, tally = time.perf_counter() - started, plan.tally
    direct_bytes = plan.settings.direct_bytes + tally.direct_bytes
    return Report(
        route, tally.bytes_read, seconds, plan.settings.cache, direct_bytes, tally.unchanged_bytes
    )
