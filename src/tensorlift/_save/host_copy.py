"""`HostCopy`: the tensors of a history's last step, in host memory.

It is both the base that the next step is compared with, and the snapshot that a background save is
written from. Its tensors lie in segments, each of them a `Snapshot`, so that tensors can come and
go without a second copy of the others.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from typing import TYPE_CHECKING, cast

import msgspec

from tensorlift._encodings.delta.codec import Changes, DeltaCodec, add_hashes
from tensorlift._encodings.delta.compare import Earlier, OldValues, OwnChanges, find_changes
from tensorlift._encodings.delta.slabs import Slab, SlabBatch, words_of
from tensorlift._encodings.supply import Supply
from tensorlift._format.layout import Spec
from tensorlift._frameworks import Device
from tensorlift._plan.batches import gpu_aligned
from tensorlift._plan.boxes import Box
from tensorlift._progress import Progress, progress_bar
from tensorlift._pump import IO, address_of
from tensorlift._save import snapshot
from tensorlift._save.snapshot import Snapshot, check_room
from tensorlift._text import printable
from tensorlift.errors import TransferError

if TYPE_CHECKING:
    from tensorlift._frameworks.torch import TorchGpu
    from tensorlift._frameworks.torch.uploads import AlternatingUploads

_ALIGNMENT = 256


class _Home(msgspec.Struct, eq=False, gc=False):
    """Where the copy keeps this process's part of a tensor."""

    segment: Snapshot
    offset: int
    nbytes: int
    part: tuple[Spec, Box | None]
    is_current: bool = False
    hash: int | None = None  # Known once it has been compared.

    @property
    def address(self) -> int:
        return address_of(self.segment.memory) + self.offset


class HostCopy:
    def __init__(self) -> None:
        self.mark: str | None = None  # Of the step that it holds. None while it is between two.
        self._homes: dict[str, _Home] = {}

    def forget_values(self) -> None:
        """The memory stays, since pinning it again is slow."""
        for home in self._homes.values():
            home.is_current = False

    def holds(self, supply: Supply, name: str) -> bool:
        return self._fits(supply, name) and self._homes[name].is_current

    def compare(self, supply: Supply, names: Sequence[str]) -> dict[str, OwnChanges]:
        with ExitStack() as held:
            changes = find_changes(supply, names, _Uploads(self._homes, held))
        # Were the copy damaged, the changes would not fit the stored base. Whole is always right.
        return {n: it for n, it in changes.items() if self._homes[n].hash in (None, it.before)}

    def arrange(self, supply: Supply, names: Sequence[str], weights: Collection[str]) -> None:
        """Makes room for exactly these tensors. Raises MemoryError."""
        homes = {name: self._homes[name] for name in names if self._fits(supply, name)}
        used = dict.fromkeys((it.segment for it in homes.values()), 0)
        for home in homes.values():
            used[home.segment] += gpu_aligned(home.nbytes)
        self._homes = {
            n: it for n, it in homes.items() if used[it.segment] * 2 >= it.segment.nbytes
        }
        homes, used = {}, {}  # Frees the other segments.
        sizes = {name: supply.own_bytes(name) for name in names if name not in self._homes}
        check_room(sum(sizes.values()), supply.location)
        # The weights get segments of their own, since the rest may prove not worth keeping.
        for are_weights in (True, False):
            alike = {name: it for name, it in sizes.items() if (name in weights) == are_weights}
            for offsets, nbytes in _segments(alike):
                segment = Snapshot(max(1, nbytes), supply.location)
                for name, offset in offsets.items():
                    self._homes[name] = _Home(segment, offset, sizes[name], _part(supply, name))

    def take(self, supply: Supply, changes: Mapping[str, OwnChanges], progress: Progress) -> None:
        """Copies each tensor that `apply` cannot make current."""
        stale: dict[Snapshot, dict[str, int]] = {}
        for name, home in self._homes.items():
            if not (home.is_current and name in changes):
                home.is_current, home.hash = False, None
                stale.setdefault(home.segment, {})[name] = home.offset
        total, done = sum(it.nbytes for it in self._homes.values() if not it.is_current), 0
        with progress_bar(progress, "Saving", total) as report:
            for segment, offsets in stale.items():
                with segment.taking(supply, False, pin=True, offsets=offsets):
                    done += sum(self._homes[name].nbytes for name in offsets)
                if report:
                    report(done)

    def apply(self, changes: Mapping[str, OwnChanges], mark: str, io: IO, location: str) -> None:
        """After `take`. The copy then holds the step with this mark."""
        old = {n: it for n, it in self._homes.items() if it.is_current and changes[n].blocks}
        work = [
            (
                Changes(location, name, address_of(changes[name].content), changes[name].blocks),
                words_of(*home.part, home.address),
            )
            for name, home in old.items()
        ]
        for name, added in zip(old, DeltaCodec(io).apply([work])[0], strict=True):
            if add_hashes((changes[name].before, added)) != changes[name].after:
                raise TransferError(f"{printable(location)}: the copy in host memory is damaged.")
        for name, home in self._homes.items():
            home.is_current, home.hash = True, changes[name].after if name in changes else None
        self.mark = mark

    def contents(self) -> dict[str, memoryview]:
        return {
            name: memoryview(it.segment.memory)[it.offset :][: it.nbytes]
            for name, it in self._homes.items()
        }

    def _fits(self, supply: Supply, name: str) -> bool:
        return name in self._homes and self._homes[name].part == _part(supply, name)


def _part(supply: Supply, name: str) -> tuple[Spec, Box | None]:
    return supply.specs[name], supply.box_of(name)


def _segments(sizes: Mapping[str, int]) -> Iterator[tuple[dict[str, int], int]]:
    """The offsets in each, and its size. Each can be pinned at once, unless one tensor fills it."""
    offsets, end = dict[str, int](), 0
    for name, nbytes in sizes.items():
        if offsets and end + nbytes > snapshot.PIN_BYTES:
            yield offsets, end
            offsets, end = {}, 0
        offsets[name], end = end, end + gpu_aligned(nbytes)
    if offsets:
        yield offsets, end


class _Uploads(Earlier):
    """The CPU compares with the copy where it lies. To a GPU it streams, a batch ahead."""

    def __init__(self, homes: Mapping[str, _Home], held: ExitStack) -> None:
        self._homes, self._held = homes, held
        self._uploads: dict[Device, AlternatingUploads] = {}

    def fetch(self, batch: SlabBatch) -> OldValues:
        if not batch.device:
            return OldValues([self._homes[it.name].address + it.offset for it in batch.slabs], None)
        from tensorlift._frameworks.torch.uploads import AlternatingUploads, HostRun

        if batch.device not in self._uploads:
            uploads = AlternatingUploads(cast("TorchGpu", batch.device))
            self._uploads[batch.device] = self._held.enter_context(closing(uploads))
        joined, targets = self._join(batch.slabs)
        runs = []
        for segment, start, end, target in joined:
            while start < end:  # One copy cannot span two pins.
                nbytes = min(end - start, snapshot.PIN_BYTES - start % snapshot.PIN_BYTES)
                runs.append(HostRun(segment.memory, start, nbytes, target))
                start, target = start + nbytes, target + nbytes
        address, wait = self._uploads[batch.device].start(runs)
        return OldValues([address + it for it in targets], None, wait)

    def _join(
        self, slabs: Sequence[Slab]
    ) -> tuple[list[tuple[Snapshot, int, int, int]], list[int]]:
        """Neighbours travel in one copy. Also returns each slab's offset on the GPU."""
        runs: list[tuple[Snapshot, int, int, int]] = []  # A segment, two ends, and the target.
        targets, filled = [], 0
        for slab in slabs:
            home = self._homes[slab.name]
            at = home.offset + slab.offset
            if (
                runs
                and runs[-1][0] is home.segment
                and runs[-1][2] <= at <= gpu_aligned(runs[-1][2])
            ):
                _, start, _, target = runs.pop()
            else:
                start, target = at, filled + (at - filled) % _ALIGNMENT
            runs.append((home.segment, start, at + slab.nbytes, target))
            targets.append(target + at - start)
            filled = targets[-1] + slab.nbytes
        return runs, targets
