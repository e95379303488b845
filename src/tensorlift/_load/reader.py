"""Reading the tensors of one file a few at a time, as `safe_open` does."""

import threading
from collections.abc import Mapping, Sequence
from typing import Any

from tensorlift._encodings import DerivedEntry, EncodedEntry
from tensorlift._format.dtypes import item_bytes
from tensorlift._frameworks import PLACING_ERRORS, Device, Tensor, cannot_place
from tensorlift._load.direct import going_direct
from tensorlift._load.finish import allocate, hand_out
from tensorlift._load.plan import LoadPlan, Planner
from tensorlift._load.prefetch import Prefetcher, stop_all
from tensorlift._load.reads import Into, Read
from tensorlift._load.request import shape_on, warn_of_narrowing
from tensorlift._load.run import LoadRun
from tensorlift._load.settings import ReadSettings
from tensorlift._load.verify import Verifier, mismatch
from tensorlift._plan.regions import Region, region_of
from tensorlift._pump import IO, Access, CopyTable, crc32c, view_at
from tensorlift._storage.local.source import LocalSource
from tensorlift._storage.tree import Shard
from tensorlift.errors import TransferError

_MOST_BYTES_WITHOUT_JOB = 256 << 10


class TensorReader:
    """Touches neither a framework nor the data before the first read. Threads may share it."""

    def __init__(self, shard: Shard, io: IO | None = None) -> None:
        self.header = shard.header
        self.name = shard.source.name
        self.shard = shard
        self._planner = Planner(io or IO())
        self._settings: dict[Device, ReadSettings] = {}
        self._prefetcher: Prefetcher | None = Prefetcher(shard, self._planner)
        self._mapping: Any = None
        self._mapping_lock = threading.Lock()

    def shape_of(self, name: str, device: Device) -> tuple[int, ...]:
        return shape_on(device, self.shard, name)

    def region_of(self, name: str, device: Device, index: Any) -> Region:
        size = item_bytes(self.header.entries[name].dtype)
        return region_of(self.shape_of(name, device), size, index)

    def is_encoded(self, name: str) -> bool:
        return isinstance(self.header.entries[name], EncodedEntry | DerivedEntry)

    def checksum_of(self, name: str) -> int | None:
        """Raises where the header is damaged."""
        if not (stored := self.header.checksums):
            return None
        stored.check_header()
        return stored.of(name)

    def plan(self, regions: Mapping[str, Region | None], device: Device, io: IO) -> LoadPlan:
        planner = Planner(io)
        reads = [planner.read(self.shard, name, device, part) for name, part in regions.items()]
        warn_of_narrowing(reads, [device])
        return planner.plan(reads)

    def read_all(self, device: Device) -> dict[str, Tensor]:
        with going_direct(self.plan(dict.fromkeys(self.header.entries), device, IO())) as plan:
            tensors = LoadRun(plan).take_all()
        return dict(zip(self.header.entries, tensors, strict=True))

    def check_all(self, device: Device) -> None:
        """Reads the file through a small buffer, and raises where its checksums do not match."""
        plan = self.plan(dict.fromkeys(self.header.entries), device, IO())
        Verifier(plan).check(plan.checksums)

    def read(self, name: str, device: Device, region: Region | None = None) -> Tensor:
        """Reads ahead for a caller who takes tensors in order."""
        read = self._planner.read(self.shard, name, device, region)
        warn_of_narrowing([read], [device])
        settings = self._settings_for(device)
        prefetcher = self._prefetcher if self._planner.route(device).on_gpu else None
        if prefetcher and (tensor := prefetcher.take(read)) is not None:
            return tensor
        try:
            return self._read_now(read, settings, prefetcher)
        except TransferError:
            if not stop_all():  # What was prefetched may be what fills the GPU.
                raise
        return self._read_now(read, settings, None)

    def run(self, read: Read, settings: ReadSettings | None = None) -> None:
        """Completes one read into an existing tensor. `settings` are those of a larger call."""
        self._read_now(read, settings or self._settings_for(read.device), None)

    def stop_prefetching(self) -> None:
        prefetcher, self._prefetcher = self._prefetcher, None
        if prefetcher:
            prefetcher.stop()

    def read_rows(self, name: str, device: Device, rows: Sequence[int]) -> Tensor:
        """Some rows of a torch tensor, stacked."""
        first = self.region_of(name, device, rows[0])
        whole = first._replace(shape=(len(rows), *first.shape), nbytes=len(rows) * first.nbytes)
        tensor, address, _ = allocate(self._planner.read(self.shard, name, device, whole))
        reads = []
        for place, row in enumerate(rows):
            into = Into(tensor[place], address + place * first.nbytes)
            region = first._replace(start=row * first.nbytes)
            reads.append(self._planner.read(self.shard, name, device, region, into=into))
        LoadRun(self._planner.plan(reads, settings=self._settings_for(device))).take_all()
        return tensor

    def views(self, names: Sequence[str], device: Device) -> dict[str, Tensor]:
        """torch tensors on the CPU that, unless encoded, are views of one private mapping."""
        from tensorlift._frameworks.torch import view_of_mapping

        mapping, entries, data_start = self._mapped(), self.header.entries, self.header.data_start
        views: dict[str, Tensor] = dict.fromkeys(names)
        if encoded := dict.fromkeys(filter(self.is_encoded, names)):
            views.update(
                zip(encoded, LoadRun(self.plan(encoded, device, IO())).take_all(), strict=True)
            )
        for name in (name for name in names if name not in encoded):
            try:
                views[name] = view_of_mapping(mapping, data_start, entries[name])
            except PLACING_ERRORS as error:
                raise cannot_place(self.name, name, device, error) from error
        return views

    def _settings_for(self, device: Device) -> ReadSettings:
        if device not in self._settings:
            sizes = {self.shard: self.shard.source.size}
            self._settings[device] = self._planner.settings(sizes, [device])
        return self._settings[device]

    def _read_now(
        self, read: Read, settings: ReadSettings, prefetcher: Prefetcher | None
    ) -> Tensor:
        """A lone straight copy needs no plan. The link idles between two of these calls."""
        if not read.as_stored:
            plan = self._planner.plan([read], settings=settings)
            return LoadRun(plan).take_all()[0]
        source, gpu = self.shard.source, read.device.gpu_stream()
        access = settings.access[self.header]
        expected = self.checksum_of(read.name) if self.header.checksums else None
        if expected is not None and not read.whole:  # Of a part, only the header is checked.
            expected = None
        small = 0 < read.nbytes <= _MOST_BYTES_WITHOUT_JOB
        if gpu is None and access is Access.READ and small and not source.remote:
            return self._read_without_job(read, expected)
        table = CopyTable("load", source.file, access, gpu)
        offset, pattern = read.locate()
        summing = expected is not None
        job, tensor = settings.open_job(summing), None
        try:
            tensor, address, capacity = allocate(read)
            table.add(
                offset, read.nbytes, address, capacity, pattern, owner=tensor, tensor_name=read.name
            )
            job.submit(table)
            if prefetcher and gpu is not None:
                prefetcher.start_after(read, settings)
            job.wait()
            source.check_unchanged()
            if summing and job.checksums(0)[0] != expected:
                raise mismatch(self.name, [read.name])
            return hand_out(read, tensor)
        finally:
            job.close()
            # A traceback keeps its frames' variables, and with them the memory.
            table.rows.clear()
            del tensor

    def _read_without_job(self, read: Read, expected: int | None) -> Tensor:
        """A job would take longer to open than this takes to read."""
        source, (offset, pattern) = self.shard.source, read.locate()
        assert isinstance(source, LocalSource)
        tensor, address, _ = allocate(read)
        content = view_at(address, read.nbytes)
        source.file.read_into(offset, content, pattern, read.name)
        source.check_unchanged()
        if expected is not None and crc32c(content) != expected:
            raise mismatch(self.name, [read.name])
        return hand_out(read, tensor)

    def _mapped(self) -> Any:
        source = self.shard.source
        assert isinstance(source, LocalSource)
        # A view of a file that has shrunk would kill the process when it is touched.
        source.check_unchanged()
        with self._mapping_lock:
            if self._mapping is None:
                self._mapping = source.file.map_privately()
            return self._mapping
