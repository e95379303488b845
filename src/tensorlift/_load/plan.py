"""The plan of a load: what to read, in which steps, and with which settings.

A plan is plain data. Making one allocates no tensor, and reads none of the files' data.
"""

import itertools
import math
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import msgspec

from tensorlift._encodings import Codec, DerivedEntry, EncodedEntry
from tensorlift._encodings.spans import SLAB_BYTES, Span, buffered_spans, straight_spans
from tensorlift._format.dtypes import header_shape, item_bytes, item_shape
from tensorlift._format.entries import Entry
from tensorlift._frameworks import Device
from tensorlift._load.reads import Into, Read
from tensorlift._load.route import Route, route_to
from tensorlift._load.settings import ReadSettings, read_settings
from tensorlift._plan.batches import Batcher, Sizes, SlabPiece, aligned, fill_slabs
from tensorlift._plan.regions import Region
from tensorlift._pump import IO, Access, CopyTable
from tensorlift._storage.tree import Shard
from tensorlift._text import listed, printable
from tensorlift.errors import ChecksumError

# Host arrays that wait to be copied into a framework are memory beyond the tensors.
_UNCOPIED_BYTES = 128 << 20
# So many steps share the read-ahead, so that the pump has work while one is handed out.
_STEPS_AHEAD = 8
_GPU_SLAB_BYTES, _HOST_SLAB_BYTES = 32 << 20, 16 << 20
_MOST_SPANS = 128


class Step(NamedTuple):
    """Reads from one shard to one device, which will make one table of copies.

    Derived reads make no rows, and so may be of any shards and devices.
    """

    reads: Sequence[Read]
    access: Access
    on_gpu: bool  # Whether the bytes land there, or in host memory.
    new_bytes: int
    pieces: Sequence[SlabPiece] = ()  # Through scratch: the part of each read that this step takes.
    spans: Sequence[Span] = ()  # The same for encoded reads, of which one may come several times.

    @property
    def reads_by_row(self) -> Sequence[Read]:
        """The read that each row of its table serves. A span has two rows."""
        if self.spans:
            return [read for read in self.reads for _ in range(2)]
        return () if self.reads[0].derived else self.reads

    def new_table(self) -> CopyTable:
        gpu = self.reads[0].device.gpu_stream() if self.on_gpu else None
        return CopyTable("load", self.reads[0].shard.source.file, self.access, gpu)


class Tally(msgspec.Struct):
    """The figures of a report. For derived reads, only the run can tell them."""

    bytes_read: int
    unchanged_bytes: int = 0
    direct_bytes: int = 0


class LoadPlan(NamedTuple):
    reads: Sequence[Read]
    steps: Sequence[Step]  # The same reads, in the same order.
    devices: Collection[Device]
    nbytes: int  # In the files.
    settings: ReadSettings
    checksums: Mapping[Read, int]  # The stored one of each read that will be checked.
    read_ahead: float  # The most bytes of tensors that are allocated and not yet handed out.
    slab_bytes: int  # Of one scratch buffer. 0 where no read needs one.
    tally: Tally
    verify: bool | None  # As the caller gave it.


class Planner:
    """Makes reads, and then a plan of them. It chooses each device's route once."""

    def __init__(self, io: IO, gpu_slab_bytes: int | None = None) -> None:
        self.io = io
        self._gpu_slab_bytes = gpu_slab_bytes or _GPU_SLAB_BYTES
        self._routes: dict[Device, Route] = {}

    def route(self, device: Device) -> Route:
        if device not in self._routes:
            self._routes[device] = route_to(device, self.io)
        return self._routes[device]

    def casts_in_place(self, device: Device, stored: str, wanted: str | None) -> bool:
        """Whether a cast needs no scratch. On the host, scratch is the faster: it stays cached."""
        same_width = {stored, wanted} == {"F16", "BF16"}
        return same_width and device.casts_in_place and self.route(device).on_gpu

    def read(
        self,
        shard: Shard,
        name: str,
        device: Device,
        region: Region | None = None,
        *,
        cast: str | None = None,
        into: Into | None = None,
        entry: Entry | None = None,
    ) -> Read:
        """`cast` is the code of another dtype than the file's. `entry` replaces the header's."""
        entry = entry or shard.header.entries[name]
        result = _result_of(entry, region, cast) if region or cast else entry
        if region and region.nbytes == entry.nbytes and region.shape == entry.shape:
            region = None
        nbytes = 0 if device.kind == "meta" else (region or entry).nbytes
        encoded = entry if nbytes and isinstance(entry, EncodedEntry) else None
        fits = self._fits_tensor(device, entry.dtype, cast, into, region, entry if nbytes else None)
        device = device.serving(result, fits and self.route(device).on_gpu)
        straight = fits and self.route(device).lands
        spans = (straight_spans if straight else buffered_spans)(encoded, region) if encoded else ()
        return Read(
            shard=shard,
            name=name,
            entry=entry,
            region=region,
            nbytes=sum(span.frames.nbytes for span in spans) if spans else nbytes,
            result=result,
            device=device,
            straight=straight,
            into=into,
            spans=spans,
        )

    def settings(self, sizes: Mapping[Shard, int], devices: Collection[Device]) -> ReadSettings:
        """`sizes` gives the bytes that may be read from each shard."""
        return read_settings(self.io, sizes, {device: self.route(device) for device in devices})

    def plan(
        self,
        reads: Sequence[Read],
        *,
        verify: bool | None = None,
        read_ahead: float = math.inf,
        settings: ReadSettings | None = None,
    ) -> LoadPlan:
        """A caller who makes many small plans passes `settings`, which cost system calls."""
        groups = [list(group) for _, group in itertools.groupby(reads, _kind)]
        devices = {group[0].device for group in groups}
        stored = [group for group in groups if not group[0].derived]
        sizes = {group[0].shard: 0 for group in groups} | _bytes_by_shard(stored)
        nbytes = sum(sizes.values()) + sum(
            it.nbytes for group in groups if group[0].derived for it in group
        )
        settings = settings or self.settings(sizes, devices)
        if any(device.copies for device in devices):
            read_ahead = min(read_ahead, _UNCOPIED_BYTES)
        slab_bytes = self._slab_bytes(
            [it for it in stored if it[0].spans or not it[0].straight], devices
        )
        step_bytes = read_ahead / _STEPS_AHEAD
        batcher = Batcher(step_bytes)
        steps: list[Step] = []
        for group in groups:
            access = settings.access[group[0].shard.header]
            on_gpu = self._lands_on_gpu(group[0].device, group[0].codec)
            if group[0].derived:
                _add_derived(steps, group, access, read_ahead / 2)
            elif group[0].spans:
                steps += _encoded_steps(group, access, on_gpu, step_bytes, slab_bytes)
            elif group[0].straight:
                steps += _straight_steps(group, access, on_gpu, batcher)
            else:
                steps += _scratch_steps(group, access, on_gpu, step_bytes, slab_bytes)
        return LoadPlan(
            reads=reads,
            steps=steps,
            devices=devices,
            nbytes=nbytes,
            settings=settings,
            checksums=_checksums_for(groups, verify),
            read_ahead=read_ahead,
            slab_bytes=slab_bytes,
            tally=Tally(nbytes),
            verify=verify if verify is None else bool(verify),
        )

    def _fits_tensor(
        self,
        device: Device,
        stored: str,
        cast: str | None,
        into: Into | None,
        region: Region | None,
        entry: Entry | None,
    ) -> bool:
        """Whether the values can be put end to end into the tensor, with no scratch between."""
        if into and into.address is None:
            return False
        if cast and not self.casts_in_place(device, stored, cast):
            return False
        route = self.route(device)
        if isinstance(entry, DerivedEntry):
            return not route.on_gpu or (route.name == "gpu" and entry.runs_on(device.ordinal))
        if not isinstance(entry, EncodedEntry):
            return True
        # A codec writes one run of values, on the device where it works.
        if region and region.levels:
            return False
        return self._lands_on_gpu(device, entry.codec) == route.on_gpu

    def _lands_on_gpu(self, device: Device, codec: type[Codec] | None) -> bool:
        """Where the stored bytes go. Frames go to the host unless their codec runs on the GPU."""
        route = self.route(device)
        return route.name == "gpu" and codec.runs_on(device.ordinal) if codec else route.on_gpu

    def _slab_bytes(self, groups: Sequence[Sequence[Read]], devices: Iterable[Device]) -> int:
        if not groups:
            return 0
        needed = sum(aligned(read.nbytes) for read in itertools.chain(*groups))
        if any(group[0].spans for group in groups):
            return min(needed, SLAB_BYTES)
        on_gpu = any(self.route(device).on_gpu for device in devices)
        return min(max(needed, aligned(1)), self._gpu_slab_bytes if on_gpu else _HOST_SLAB_BYTES)


def _result_of(entry: Entry, region: Region | None, code: str | None) -> Entry:
    """The tensor that a region of an entry makes when it is cast to `code`."""
    shape = header_shape(entry.dtype, region.shape) if region else entry.shape
    items = (region or entry).nbytes // item_bytes(entry.dtype)
    code = code or entry.dtype
    return Entry(code, shape, (0, items * item_bytes(code)))


def _kind(read: Read) -> object:
    """Neighbours of one kind can share a step."""
    return read.shard.header, read.device, read.straight, read.codec, read.wave


def _bytes_by_shard(groups: Iterable[Sequence[Read]]) -> dict[Shard, int]:
    sizes: dict[Shard, int] = {}
    for group in groups:
        sizes[group[0].shard] = sizes.get(group[0].shard, 0) + sum(read.nbytes for read in group)
    return sizes


def _checksums_for(groups: Iterable[Sequence[Read]], verify: bool | None) -> dict[Read, int]:
    """Raises for a damaged header, and where a checksum is demanded and absent."""
    found: dict[Read, int] = {}
    for group in groups if verify is None or verify else ():
        if stored := group[0].shard.header.checksums:
            stored.check_header()
            if group[0].derived:
                continue  # Their landing checks them.
            for read in group:
                if (verify or read.checkable) and (checksum := stored.of(read.name)) is not None:
                    found[read] = checksum
        if verify:
            _demand_checksums(group, found)
    return found


def _demand_checksums(group: Sequence[Read], found: Collection[Read]) -> None:
    source, header = group[0].shard
    if group[0].device.kind == "meta":
        raise ValueError("verify=True needs a device that holds data, not meta")
    if not header.checksums:
        raise ChecksumError(
            f"{printable(source.name)}: it has no checksums. Save it with checksums=True, or load "
            "it without verify=True."
        )
    if absent := [read.name for read in group if read not in found]:
        raise ChecksumError(f"{printable(source.name)}: it has no checksum for {listed(absent)}.")


def _straight_steps(
    reads: Sequence[Read], access: Access, on_gpu: bool, batcher: Batcher
) -> Iterator[Step]:
    for part in batcher.split([read.nbytes for read in reads]):
        yield Step(reads[part], access, on_gpu, sum(read.new_bytes for read in reads[part]))


def _scratch_steps(
    reads: Sequence[Read], access: Access, on_gpu: bool, most_bytes: float, slab_bytes: int
) -> Iterator[Step]:
    for pieces in fill_slabs(list(map(_sizes_of, reads)), most_bytes, slab_bytes):
        new_bytes = sum(reads[it.tensor].new_bytes for it in pieces if not it.position)
        yield Step([reads[it.tensor] for it in pieces], access, on_gpu, new_bytes, pieces)


def _encoded_steps(
    reads: Sequence[Read], access: Access, on_gpu: bool, most_bytes: float, slab_bytes: int
) -> Iterator[Step]:
    """Each fits one slab, and allocates up to `most_bytes` or one tensor."""
    taken: list[Read] = []
    spans: list[Span] = []
    used = allocated = 0
    for read in reads:
        for span in read.spans:
            new = read.new_bytes if span is read.spans[0] else 0
            held = max(allocated, taken[0].new_bytes if taken else 0)
            full = used + span.frames.nbytes > slab_bytes or (new and held + new > most_bytes)
            if taken and (full or len(taken) == _MOST_SPANS):
                yield Step(taken, access, on_gpu, allocated, spans=spans)
                taken, spans, used, allocated = [], [], 0, 0
            taken.append(read)
            spans.append(span)
            used, allocated = used + span.frames.nbytes, allocated + new
    yield Step(taken, access, on_gpu, allocated, spans=spans)


def _add_derived(
    steps: list[Step], reads: Sequence[Read], access: Access, most_bytes: float
) -> None:
    """Their steps are as long as may be, so that all is checked before the first is written."""
    taken: list[Read] = []
    allocated = 0
    if steps and steps[-1].reads[0].derived and steps[-1].reads[0].wave == reads[0].wave:
        last = steps.pop()
        taken, allocated = list(last.reads), last.new_bytes
    for read in reads:
        if taken and allocated + read.new_bytes > most_bytes:
            steps.append(Step(taken, access, False, allocated))
            taken, allocated = [], 0
        taken.append(read)
        allocated += read.new_bytes
    steps.append(Step(taken, access, False, allocated))


def _sizes_of(read: Read) -> Sizes:
    code = read.entry.dtype
    shape = read.region.shape if read.region else item_shape(code, read.entry.shape)
    # Without a shape, allocating the tensor is what raises.
    return Sizes(
        shape if shape and read.nbytes else (), item_bytes(code), read.nbytes, read.new_bytes
    )
