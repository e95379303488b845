"""A load whose shared bytes are read by one rank and passed to the others.

1. Each rank plans its own load, and tells the others its `_Situation`.
2. From those, all choose the same run: an `Exchange`, or each reads for itself.

In an `Exchange`:

3. Each rank allocates its tensors, and tells the others which boxes of each it wants.
4. All work out the same `Sharing`: who reads which piece, and in which round.
5. In each round, the ranks read their pieces and swap the parts that others want.
6. Each rank reads what only it wants.
7. The ranks join the checksums of what they have read.
"""

import math
import os
import zlib
from collections.abc import Iterator, Sequence
from contextlib import closing
from itertools import chain
from typing import Any, NamedTuple

import msgspec

from tensorlift._distributed.group import Ranks
from tensorlift._distributed.sums import SharedSums, SummedRun, unchecked_parts
from tensorlift._format.dtypes import item_bytes
from tensorlift._format.header import Header
from tensorlift._frameworks import Device, Tensor
from tensorlift._frameworks import torch as adapter
from tensorlift._load.checkpoint import Checkpoint
from tensorlift._load.finish import allocate
from tensorlift._load.plan import LoadPlan, Planner
from tensorlift._load.reads import Into, Read
from tensorlift._load.run import LoadRun, Run
from tensorlift._plan import boxes
from tensorlift._plan.boxes import Box
from tensorlift._plan.regions import region_of
from tensorlift._plan.sharing import SharedPiece, SharedTensor, Sharing
from tensorlift._progress import Reporter
from tensorlift._pump import IO, prefer_huge_pages
from tensorlift._storage.local.source import LocalSource
from tensorlift._storage.shards import Shards
from tensorlift._storage.tree import Shard
from tensorlift._text import printable
from tensorlift.errors import MismatchError

_READ_AHEAD_BYTES = 96 << 20


class _Situation(NamedTuple):
    """What each rank tells the others, so that all choose the same kind of run."""

    fingerprint: list[Any]
    stamps: list[Any]
    can_share: bool
    from_storage: bool
    checks_whole: bool
    checks_parts: bool


class _Parcel(NamedTuple):
    """A part of a tensor that comes from its reader in one round."""

    name: str
    box: Box


class SharedCheckpoint(Checkpoint):
    """A checkpoint that every rank of a group has opened, and loads at the same time."""

    def __init__(self, shards: Shards, io: IO, ranks: Ranks) -> None:
        super().__init__(shards, io)
        self._ranks = ranks

    def _run(self, planner: Planner, plan: LoadPlan, reporter: Reporter) -> Run:
        reporter = self._ranks.watching(reporter)
        parts = unchecked_parts(plan)
        everyone = self._gather_situations(plan, bool(parts))
        if _worth_sharing(everyone):
            checks = any(it.checks_whole or it.checks_parts for it in everyone)
            sums = SharedSums(self._ranks, plan, parts) if checks else None
            return Exchange(self._ranks, self._shards, planner, plan, reporter, sums)
        if sum(it.checks_parts for it in everyone) > 1:
            return SummedRun(self._ranks, plan, parts, reporter)
        return super()._run(planner, plan, reporter)

    def _gather_situations(self, plan: LoadPlan, checks_parts: bool) -> list[_Situation]:
        files = self._shards.files
        # With verify=True, a part's whole tensor is read, and an exchange reads only the part.
        can_share = all(read.checkable for read in plan.checksums) and all(
            isinstance(read.device, adapter.TorchDevice) and not (read.wave or read.derived)
            for read in plan.reads
        )
        own = _Situation(
            fingerprint=_fingerprint(files),
            stamps=_stamps(files),
            can_share=can_share,
            from_storage=plan.settings.remote or plan.settings.cache != "read",
            checks_whole=bool(plan.checksums),
            checks_parts=checks_parts,
        )
        everyone = [_Situation(**it) for it in self._ranks.gather(own._asdict())]
        first = everyone[0].fingerprint
        if others := [rank for rank, it in enumerate(everyone) if it.fingerprint != first]:
            raise MismatchError(
                f"{printable(files[0].source.name)}: ranks 0 and {others[0]} of the group have "
                "opened different checkpoints, or different versions of one."
            )
        return everyone


def _worth_sharing(everyone: Sequence[_Situation]) -> bool:
    # From the page cache, a rank reads faster than it could be sent anything.
    if not all(it.can_share for it in everyone) or not any(it.from_storage for it in everyone):
        return False
    # Equal headers do not make equal files: every step of a training run has the same ones.
    return all(it.stamps == everyone[0].stamps for it in everyone)


class Exchange:
    """The `Run` of a load in which the ranks take turns to read, and send each other the rest."""

    def __init__(
        self,
        ranks: Ranks,
        shards: Shards,
        planner: Planner,
        plan: LoadPlan,
        report: Reporter,
        sums: SharedSums | None,
    ) -> None:
        self._ranks, self._planner, self._reads, self._report = ranks, planner, plan.reads, report
        self._checksums, self._sums = plan.checksums, sums
        self._shard_of = shards.holding
        self._targets: dict[str, dict[Box, list[tuple[Read, Tensor]]]] = {}
        self.unreliable: set[Read] = set()

    def take_all(self) -> list[Tensor]:
        tensors = {read: allocate(read)[0] for read in self._reads}
        try:
            for read, tensor in tensors.items():
                if read.nbytes:
                    self._add_target(read, tensor)
            sharing = Sharing(self._gather_wishes(), self._ranks.rank, self._ranks.world)
            self.unreliable = {read for read in self._reads if read.into}
            done = self._pass_around(sharing.rounds)
            self._read_alone(sharing.alone, done)
            if self._sums:
                self._sums.check(self._checksums)
        except BaseException:
            tensors.clear()
            raise
        finally:
            self._targets.clear()
            for device in {read.device for read in self._reads}:
                device.synchronize()
        return list(tensors.values())

    def _add_target(self, read: Read, tensor: Tensor) -> None:
        box = read.region.box if read.region else boxes.whole(self._shape(read.name))
        target = tensor.detach().view(boxes.shape_of(box))
        if target.is_cpu and not read.into:
            prefer_huge_pages(target.data_ptr(), target.nbytes)
        self._targets.setdefault(read.name, {}).setdefault(box, []).append((read, target))

    def _run(self, reads: Sequence[Read], report: Reporter, ahead: float = math.inf) -> LoadRun:
        plan = self._planner.plan(reads, verify=False, read_ahead=ahead)
        return LoadRun(plan, report, take_sum=self._sums.take if self._sums else None)

    def _gather_wishes(self) -> Iterator[SharedTensor]:
        own = {
            name: [[(it.start, it.stop, it.step) for it in box] for box in targets]
            for name, targets in self._targets.items()
        }
        wishes: dict[str, dict[Box, list[int]]] = {}
        for rank, theirs in enumerate(self._ranks.gather(own)):
            for name, parts in theirs.items():
                for part in parts:
                    box = tuple(range(*taken) for taken in part)
                    wishes.setdefault(name, {}).setdefault(box, []).append(rank)
        for name in filter(wishes.__contains__, self._shard_of):
            yield SharedTensor(name, self._shape(name), item_bytes(self._code(name)), wishes[name])

    def _pass_around(self, rounds: list[list[SharedPiece]]) -> int:
        """Returns how many bytes this rank has received."""
        ranks, done = self._ranks, 0
        device = adapter.open_device(ranks.device)
        own = (piece for pieces in rounds for piece in pieces if piece.reader == ranks.rank)
        reads = [self._read(piece.name, piece.box, device) for piece in own]
        with closing(self._run(reads, ranks.watching(None), _READ_AHEAD_BYTES)) as run:
            for pieces in rounds:
                done += self._swap(self._to_send(pieces, run), self._to_receive(pieces))
                if self._report:
                    self._report(done)
        return done

    def _to_send(self, pieces: list[SharedPiece], run: LoadRun) -> list[list[Tensor]]:
        """For each rank, its parts of the pieces that this rank reads in a round."""
        sending: list[list[Tensor]] = [[] for _ in range(self._ranks.world)]
        for piece in (it for it in pieces if it.reader == self._ranks.rank):
            taken = run.take()
            assert taken
            _, values = taken
            for box, receivers in piece.parts:
                for receiver in receivers:
                    sending[receiver].append(values[boxes.within(box, piece.box)])
        return sending

    def _to_receive(self, pieces: list[SharedPiece]) -> list[list[_Parcel]]:
        """For each rank, what it sends to this one in a round."""
        coming: list[list[_Parcel]] = [[] for _ in range(self._ranks.world)]
        for piece in pieces:
            own = (box for box, receivers in piece.parts if self._ranks.rank in receivers)
            coming[piece.reader] += (_Parcel(piece.name, box) for box in own)
        return coming

    def _swap(self, sending: list[list[Tensor]], coming: list[list[_Parcel]]) -> int:
        """Writes what arrives into this rank's tensors, and returns its size."""
        sizes = [sum(map(self._bytes, parcels)) for parcels in coming]
        received, at = self._ranks.swap(sending, sizes), 0
        for parcel in chain(*coming):
            code, content = self._code(parcel.name), received[at : at + self._bytes(parcel)]
            at += len(content)
            if content.storage_offset() % item_bytes(code):
                content = content.clone()
            for read, target in self._targets_of(parcel.name, parcel.box):
                read.device.write(target, (), content, code)
        return at

    def _read_alone(self, parts: dict[str, list[Box]], done: int) -> None:
        reads = [
            it for name, own in parts.items() for box in own for it in self._reads_of(name, box)
        ]
        report = self._report
        self._run(reads, report and (lambda nbytes: report(done + nbytes))).take_all()

    def _reads_of(self, name: str, part: Box) -> Iterator[Read]:
        for read, target in self._targets_of(name, part):
            same = target.dtype == adapter.torch_dtype(self._code(name))
            straight = same and target.is_contiguous() and read.straight
            into = Into(target, target.data_ptr() if straight else None)
            yield self._read(name, part, read.device, into)

    def _targets_of(self, name: str, part: Box) -> Iterator[tuple[Read, Tensor]]:
        """A part was cut from one of this rank's boxes, and may happen to lie in others too."""
        for box, targets in self._targets[name].items():
            if boxes.clipped(box, part) == part:
                yield from ((read, it[boxes.within(part, box)]) for read, it in targets)

    def _read(self, name: str, box: Box, device: Device, into: Into | None = None) -> Read:
        region = region_of(self._shape(name), item_bytes(self._code(name)), boxes.index_of(box))
        return self._planner.read(self._shard_of[name], name, device, region, into=into)

    def _code(self, name: str) -> str:
        return self._shard_of[name].header.entries[name].dtype

    def _shape(self, name: str) -> tuple[int, ...]:
        return adapter.torch_shape(self._shard_of[name].header.entries[name])

    def _bytes(self, parcel: _Parcel) -> int:
        return boxes.items_in(parcel.box) * item_bytes(self._code(parcel.name))


def _fingerprint(shards: Sequence[Shard]) -> list[Any]:
    """Ranks may have copies of one file under different paths."""
    remote = [it.remote_version for it, _ in shards if it.remote_version]
    return [list(map(_sum_of, (shard.header for shard in shards))), remote]


def _stamps(shards: Sequence[Shard]) -> list[Any]:
    """A stamp for each file, equal on two ranks only where they surely have the same file."""
    return [
        [it.name, it.modified_ns or os.urandom(8).hex()]
        if isinstance(it, LocalSource) and it.remote_version is None
        else it.name
        for it, _ in shards
    ]


def _sum_of(header: Header) -> int:
    return zlib.crc32(msgspec.json.encode([dict(header.entries), header.metadata]))
