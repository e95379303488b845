"""One file whose tensors are asked for a few at a time."""

import threading
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

from tensorlift._api.ahead import LARGE_BYTES, SMALL_BYTES, Ahead, stop_all
from tensorlift._api.devices import PLACING_ERRORS, cannot_place
from tensorlift._api.loader import Loader, Routes, warn_of_narrowing
from tensorlift._api.loading import Loading, finished, place_of
from tensorlift._api.reads import Into, Read
from tensorlift._format.packing import item_bytes
from tensorlift._frameworks import Device, Tensor
from tensorlift._plan.regions import Region, region_of
from tensorlift._plan.walk import Walk
from tensorlift._pump import IO, Failure, Job, Stop
from tensorlift._storage.failures import explain, explain_read
from tensorlift._storage.shards import Shard
from tensorlift.errors import TransferError

_HABIT_STEPS = 2
_LEAST_AHEAD = 4
_SPARE_BYTES = 2 << 30


class TensorReader:
    """Touches neither a framework nor the data before the first read. Threads may share it."""

    def __init__(self, shard: Shard) -> None:
        self._predicting = True
        self._ahead = Ahead()
        self.header = shard.header
        self.name = shard.source.name
        self._shard = shard
        self._routes = Routes(IO())
        self._loaders: dict[Device, Loader] = {}
        self._roomy: dict[Device, bool] = {}
        self._guesses: dict[object, Job] = {}  # One at most. `pop` hands it to one thread only.
        self._mapping: Any = None
        self._mapping_lock = threading.Lock()

    def shape_of(self, name: str, device: Device) -> tuple[int, ...]:
        try:
            return device.shape_of(self.header.entries[name])
        except PLACING_ERRORS as error:
            raise cannot_place(self.name, name, device, error) from error

    def region_of(self, name: str, device: Device, index: Any) -> Region:
        size = item_bytes(self.header.entries[name].dtype)
        return region_of(self.shape_of(name, device), size, index)

    def start(self, regions: Mapping[str, Region | None], device: Device, io: IO) -> Loading:
        routes = Routes(io)
        reads = [routes.read(self._shard, name, device, part) for name, part in regions.items()]
        warn_of_narrowing(reads, [device])
        return Loading(Loader.for_reads(reads, routes), reads)

    def read_all(self, device: Device) -> dict[str, Tensor]:
        return self.start(dict.fromkeys(self.header.entries), device, IO()).take_all()

    def read(
        self,
        name: str,
        device: Device,
        region: Region | None = None,
        cast: str | None = None,
        *,
        predict: bool = True,
    ) -> Tensor:
        """`predict` reads ahead for a caller who takes tensors in order."""
        read = self._routes.read(self._shard, name, device, region, cast)
        warn_of_narrowing([read], [device])
        loader = self._loader_for(device)
        predict = predict and self._predicting and self._routes[device] == "gpu"
        if predict:
            self._walk.step(name, read.region)
            if (tensor := self._ahead.take(read)) is not None:
                return tensor
        try:
            return self._read_now(read, loader, predict)
        except TransferError:
            if not stop_all():  # What was loaded ahead may be what fills the GPU.
                raise
        return self._read_now(read, loader, False)

    def stop_predicting(self) -> None:
        self._predicting = False
        self._guesses = {}
        self._ahead.stop()

    def _read_now(self, read: Read, loader: Loader, predict: bool) -> Tensor:
        if read.as_stored:
            return self._read_directly(read, loader, predict)
        return Loading(loader, [read]).take_all()[read.name]

    def read_rows(self, name: str, device: Device, rows: Sequence[int]) -> Tensor:
        """Some rows of a torch tensor, stacked."""
        first = self.region_of(name, device, rows[0])
        whole = first._replace(shape=(len(rows), *first.shape), nbytes=len(rows) * first.nbytes)
        stacked = self._routes.read(self._shard, name, device, whole)
        tensor, address, _ = place_of(stacked)
        reads = []
        for place, row in enumerate(rows):
            into = Into(tensor[place], address + place * first.nbytes)
            region = first._replace(start=row * first.nbytes)
            reads.append(self._routes.read(self._shard, name, device, region, into=into))
        Loading(self._loader_for(device), reads).take_all()
        return tensor

    def views(self, names: Sequence[str], device: Device) -> dict[str, Tensor]:
        """torch tensors on the CPU that are views of one private mapping of the file."""
        from tensorlift._frameworks.torch import view_of_mapping

        mapping, entries, data_start = self._mapped(), self.header.entries, self.header.data_start
        views = {}
        for name in names:
            try:
                views[name] = view_of_mapping(mapping, data_start, entries[name])
            except PLACING_ERRORS as error:
                raise cannot_place(self.name, name, device, error) from error
        return views

    def _loader_for(self, device: Device) -> Loader:
        if device not in self._loaders:
            expected = [(self._shard, self._shard.source.size)]
            self._loaders[device] = Loader(expected, [device], self._routes)
        return self._loaders[device]

    def _read_directly(self, read: Read, loader: Loader, predict: bool) -> Tensor:
        """As short as can be, since the link idles between two of these calls."""
        source, access = self._shard.source, loader.access[self.header]
        gpu = loader.gpu_of(read.device)
        held: list[Tensor] = []
        try:
            job = self._guesses.pop((read.name, read.region), None) or Job(loader.settings)
            try:
                held += place_of(read)
                offset, pattern = read.source()
                table, patterns = [offset, read.nbytes, *held[1:]], {0: pattern} if pattern else {}
                job.add(source.file, table, access, held, gpu, read.device.stream(), patterns)
                if gpu is not None and predict and not self._load_ahead(read, loader):
                    self._guess(read, loader, gpu)
                job.wait()
            finally:
                job.close()
            source.check_unchanged()
            return finished(read, held[0])
        except Failure as failure:
            raise explain_read(Stop(*failure.args), self._shard) from None
        finally:
            held.clear()  # A traceback keeps its frames' variables, and with them the memory.

    def _load_ahead(self, last: Read, loader: Loader) -> bool:
        """Starts on the rest of a loop that has become a habit, as far as its tensors are small."""
        if self._walk.streak >= _HABIT_STEPS and self._ahead.may_start:
            roomy = self._has_room(last.device)
            most_bytes, reads = LARGE_BYTES if roomy else SMALL_BYTES, []
            for name, region in self._walk.habitual() if last.nbytes <= most_bytes else ():
                read = self._routes.read(self._shard, name, last.device, region)
                if read.nbytes > most_bytes or read.device is not last.device:
                    break
                reads.append(read)
            if len(reads) >= _LEAST_AHEAD:
                self._guesses = {}
                self._ahead.start(loader, reads, roomy)
        return self._ahead.running

    def _has_room(self, device: Device) -> bool:
        """Whether the caller could keep the whole file twice over, with memory to spare."""
        if device not in self._roomy:
            self._roomy[device] = device.free_bytes() >= 2 * self._shard.source.size + _SPARE_BYTES
        return self._roomy[device]

    def _guess(self, last: Read, loader: Loader, gpu: int) -> None:
        """Reads a large tensor into the ring only, so that a wrong guess takes no GPU memory."""
        expected = self._walk.next_large()
        if expected is None or expected in self._guesses:
            return
        read = self._routes.read(self._shard, expected[0], last.device, expected[1])
        if read.nbytes:
            offset, pattern = read.source()
            guess, access = Job(loader.settings), loader.access[self.header]
            patterns = {0: pattern} if pattern else {}
            guess.guess(self._shard.source.file, offset, read.nbytes, access, gpu, patterns)
            self._guesses = {expected: guess}  # Last: another thread may take it at once.

    @cached_property
    def _walk(self) -> Walk:
        return Walk(self.header.entries)

    def _mapped(self) -> Any:
        source = self._shard.source
        # A view of a file that has shrunk would kill the process when it is touched.
        source.check_unchanged()
        with self._mapping_lock:
            if self._mapping is None:
                try:
                    self._mapping = source.file.map_privately()
                except Failure as failure:
                    raise explain(Stop(*failure.args), source.name, "load", "its tensors") from None
            return self._mapping
