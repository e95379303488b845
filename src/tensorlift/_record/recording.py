"""`Recording`: one load by another library, from handing it stored tensors to the last check."""

import contextlib
import gc
import time
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice
from typing import Self

import torch

from tensorlift._frameworks import torch as adapter
from tensorlift._frameworks.torch import TorchDevice
from tensorlift._frameworks.torch.data_assignment import watch_data_assignments
from tensorlift._load.request import shape_on
from tensorlift._plan.regions import Region
from tensorlift._plan.shards import natural_order
from tensorlift._plan.views import whole_view
from tensorlift._pump import IO
from tensorlift._record.copier import Copier
from tensorlift._record.lazy import Lazy, Memory
from tensorlift._record.pending import Pending
from tensorlift._record.replay import Replay
from tensorlift._record.tensor import (
    StoredTensor,
    give_storage,
    real_tensor,
    stored_tensor,
)
from tensorlift._record.values import Stored
from tensorlift._storage.local.one_version import check_one_version
from tensorlift._storage.resolve import open_shard
from tensorlift._storage.tree import Shard

# Collecting garbage takes longer than reading so much that nobody wants.
_BYTES_WORTH_COLLECTING = 16 << 20
# A loader that wants the memory of a larger tensor gets a mapping of the file, as it would without
# us. Some keep tables of many gigabytes there, or take the address of one rank's rows.
_MOST_BYTES_HELD = 64 << 20


class Recording:
    """Leaving it as a context manager completes the load, and ends the use of the files."""

    def __init__(self, *, sharded: bool = False, mapping: bool = False) -> None:
        """`sharded` says that other ranks load other parts of the same files.

        With `mapping`, a tensor that stays on the CPU is a view of its file, as with safetensors.
        """
        self.step: dict[str, Stored] = {}  # The weights, if they are a delta's or a trainer's.
        self._replay: Replay | None = None
        self._mapping = mapping
        self._order: list[Stored] = []
        self._files: dict[str, dict[str, Stored]] = {}
        # Through the page cache, ranks share what one of them has read from the disk.
        self.copier = Copier(IO(cache="keep" if sharded else "auto"), self._order, not sharded)
        self._pending = Pending(self.copier)
        self._host = adapter.open_device(None)
        self.made: list[weakref.ref[torch.Tensor]] = []
        self._unrecorded: set[Stored] = set()
        self._started = time.perf_counter()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        try:
            if kind is None:
                self.finish()
                self._fill_survivors()
                self.copier.check_parts()
        finally:
            self.copier.failure = None  # Its traceback holds tensors.
            self._pending.abandon()
            self.copier.release()
            for shard in self.copier.readers:
                if shard.source.remote:
                    shard.source.close()  # A download folder then fetches what was skipped.

    def open(self, paths: Iterable[str], wanted: Callable[[str], bool] | None = None) -> None:
        """Adds files that belong together, or does nothing where it has them all."""
        if not self._files.keys() >= set(paths := list(paths)):
            self.add(shards := list(map(open_shard, paths)), wanted)
            for path, shard in zip(paths, shards, strict=True):  # A placeholder has another name.
                self._files[path] = self._files[shard.source.name]

    def add(
        self,
        shards: Sequence[Shard],
        wanted: Callable[[str], bool] | None = None,
        *,
        across_files: bool = False,
    ) -> None:
        """Loaders go through the files in this order, and through each by name.

        One that goes `across_files` takes all names in natural order instead.
        """
        check_one_version(shards)
        watch_data_assignments()
        self._pending.complete()
        if not self._files:
            self._started = time.perf_counter()
        self.copier.add(shards)
        added = []
        for shard in shards:
            file = self._files[shard.source.name] = {}
            for name in sorted(
                filter(wanted, shard.header.entries) if wanted else shard.header.entries
            ):
                entry, shape = shard.header.entries[name], shape_on(self._host, shard, name)
                dtype = adapter.torch_dtype(entry.dtype)
                file[name] = Stored(shard, name, dtype, shape, entry.nbytes, -1)
                added.append(file[name])
        if across_files:
            added.sort(key=lambda it: natural_order(it.name))
        for stored in added:
            stored.number = len(self._order)
            self._order.append(stored)

    @property
    def has_files(self) -> bool:
        return bool(self._files)

    def has(self, path: str) -> bool:
        return path in self._files

    def has_all_of(self, shard: Shard) -> bool:
        return len(self._files.get(shard.source.name, ())) == len(shard.header.entries)

    def shards(self, paths: Iterable[str]) -> list[Shard]:
        return [it.shard for path in paths for it in islice(self._files[path].values(), 1)]

    def stored(self, path: str, name: str) -> Stored:
        return self._files[path][name]

    def tensor(self, path: str, name: str, device: TorchDevice | None = None) -> StoredTensor:
        """It claims to be on the CPU, or on a device that the library will send it to anyway."""
        stored, device = self._files[path][name], device or self._host
        memory = Memory(stored, self, device)
        return stored_tensor(Lazy(memory, whole_view(stored.shape), stored.dtype))

    def tensors(self, paths: Iterable[str]) -> Iterator[tuple[str, StoredTensor]]:
        return ((name, self.tensor(path, name)) for path in paths for name in self._files[path])

    @contextlib.contextmanager
    def replaying(self, replay: Replay) -> Iterator[None]:
        """Few copies are left for the loader to make, so nothing is read ahead of it."""
        self._replay, self.copier.reads_ahead = replay, False
        try:
            yield
        finally:
            self._replay, self.copier.reads_ahead = None, True

    def set_later(
        self,
        setter: Callable[[torch.Tensor], object],
        tensor: torch.Tensor,
        gpu: TorchDevice | None,
    ) -> None:
        """Calls `setter` with a real tensor, on the GPU if one is given, by the next `complete`."""
        if isinstance(tensor, StoredTensor):
            tensor = self.start_reading(tensor, gpu)
        self._pending.then(lambda: setter(tensor))

    def start_reading(self, tensor: StoredTensor, gpu: TorchDevice | None = None) -> torch.Tensor:
        """A real tensor, which nobody may use before `complete`."""
        real = None
        if lazy := tensor._lazy:
            device = gpu or lazy.memory.device
            if self.copier.planner.route(device).on_gpu or self.copier.remote:
                real = lazy.new_tensor(device, self._pending.copy)
        return real_tensor(tensor) if real is None else real

    def complete(self) -> None:
        """Waits for the pending reads, and makes the calls that were put off for them."""
        try:
            self._pending.complete()
        except BaseException:
            self._pending.abandon()
            raise

    def finish(self) -> None:
        """Raises unless every copy so far was right. Stored tensors stay usable."""
        try:
            if failure := self.copier.failure:
                raise failure
            self.complete()
            self.copier.check_parts()
        finally:
            self.copier.release()

    def summary(self) -> str:
        """For a log, after `finish`."""
        seconds, moved = time.perf_counter() - self._started, self.copier.bytes_to
        total = sum(moved.values())
        pumped = sum(moved[it] for it in moved if self.copier.planner.route(it).on_gpu)
        direct = min(self.copier.direct_bytes, pumped)
        return (
            f"tensorlift loaded {total / 1e9:.2f} GB in {seconds:.2f} s "
            f"({total / 1e9 / seconds:.1f} GB/s): {direct / 1e9:.2f} GB by the direct route, "
            f"{(pumped - direct) / 1e9:.2f} GB through the ring, and {(total - pumped) / 1e9:.2f} "
            f"GB into host memory. {len(self._unrecorded):,} of {len(self._order):,} tensors could "
            "not be recorded."
        )

    # The calls of `Reader`, which stored tensors make.

    def copy(self, stored: Stored, region: Region | None, target: torch.Tensor) -> None:
        if not (self._replay and self._replay.skips(stored, region, target)):
            self.copier.copy(stored, region, target)

    def read(self, stored: Stored, region: Region | None, target: torch.Tensor) -> None:
        self._unrecorded.add(stored)
        self.copier.copy(stored, region, target)

    def mapped(self, stored: Stored, whole: bool) -> torch.Tensor | None:
        reader, name = self.copier.readers[stored.shard], stored.name
        if stored.shard.source.remote:
            return None
        if not self._mapping:
            if stored.nbytes <= _MOST_BYTES_HELD or reader.is_encoded(name):
                return None
            self._unrecorded.add(stored)
            self.copier.check([stored] if whole else [])
        view: torch.Tensor = reader.views([name], self._host)[name]
        return view

    def _fill_survivors(self) -> None:
        """What the library has kept becomes a plain tensor, which no longer depends on its file."""
        self.made = [it for it in self.made if it() is not None]
        if sum(it.nbytes for it in self._survivors()) > _BYTES_WORTH_COLLECTING:
            gc.collect()
        survivors = self._survivors()
        self.made.clear()
        for tensor in reversed(survivors):  # Views first, since they hold their bases.
            give_storage(tensor)
            plain = real_tensor(tensor).requires_grad_(tensor.requires_grad)
            if isinstance(tensor, torch.nn.Parameter):
                plain = torch.nn.Parameter(plain, tensor.requires_grad)
            vars(plain).update({k: v for k, v in vars(tensor).items() if k != "_lazy"})
            # torch refuses where it holds the tensor itself, which then works as it is.
            with contextlib.suppress(RuntimeError):
                torch.utils.swap_tensors(tensor, plain)  # type: ignore[no-untyped-call]

    def _survivors(self) -> list[StoredTensor]:
        alive = (reference() for reference in self.made)
        return [it for it in alive if isinstance(it, StoredTensor)]
