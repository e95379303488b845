"""The `Landing` of a delta's tensors. For all the reads of a step:

1. Existing tensors are hashed. One that holds a version of the chain starts from that, and any
   other from its origin, where it was last stored whole.
2. If existing tensors will be written, the newest delta's blocks are fetched and checked first.
3. The origins are loaded, as in any load, and hashed.
4. The changes are applied, delta after delta. Each tells what it adds to the hash.
5. Each whole tensor must now have the hash that the delta gives it.

Values that cannot be made in their tensor, such as for a cast, take steps 3 and 4 in scratch
memory, a piece at a time.

A side delta, or a delta from before a full step, only spares reading. If one of those is damaged,
steps 2 to 5 are taken again without them.
"""

import logging
import math
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack, closing, nullcontext, suppress
from typing import cast

from msgspec.structs import replace

from tensorlift._encodings.delta import DeltaEntry
from tensorlift._encodings.delta.codec import add_hashes
from tensorlift._format.dtypes import DTYPES
from tensorlift._format.entries import Entry
from tensorlift._frameworks import Device, Tensor, open_device
from tensorlift._load.deltas import blocks
from tensorlift._load.deltas.lineage import Lineage, Origin, from_held, from_origin, replaced
from tensorlift._load.deltas.pieces import (
    Piece,
    by_device,
    piece_in,
    pieces_for_scratch,
    take_hashes,
)
from tensorlift._load.deltas.versions import remember, versions_in
from tensorlift._load.direct import going_direct
from tensorlift._load.finish import Outputs, allocate
from tensorlift._load.plan import LoadPlan, Planner, Step
from tensorlift._load.reads import Into, Read
from tensorlift._load.verify import mismatch
from tensorlift._plan.batches import in_batches
from tensorlift._progress import Reporter
from tensorlift._pump import CopyTable
from tensorlift._storage.chain import DeltaShard
from tensorlift.errors import ChecksumError, SafetensorError

_SCRATCH_BYTES = 32 << 20


class DerivedCopies:
    def __init__(
        self,
        plan: LoadPlan,
        outputs: Outputs,
        report: Reporter,
        run: Callable[[LoadPlan, Reporter], None],
    ) -> None:
        """`run` completes another plan."""
        self._plan, self._outputs, self._report, self._run = plan, outputs, report, run
        self._io, self._planner = plan.settings.io, Planner(plan.settings.io)
        self._done = 0  # For the progress, in the bytes of the tensors.
        self._lineages: dict[Read, Lineage] = {}
        self._patches: dict[Piece, list[blocks.Patch]] = {}

    def begin(self, step: Step) -> CopyTable:
        return step.new_table()

    def end(self, step: Step, table: CopyTable) -> list[tuple[Read, Tensor]]:
        reads = [read for read in step.reads if read.nbytes]
        # Before any memory is taken: only the base can prove an unchanged tensor's shape.
        self._lineages = {it: from_origin(_shard(it), it.name) for it in reads if not it.into}
        tensors = {read: allocate(read) for read in step.reads}
        straight = [piece_in(it, *tensors[it][:2]) for it in reads if it.straight]
        staged = [
            piece
            for read in reads
            if not read.straight
            for piece in pieces_for_scratch(read, self._scratch_device(read), _SCRATCH_BYTES)
        ]
        results = {read: it[0] for read, it in tensors.items()}
        # The plan has counted the real tensors. What is read for them is added as that happens.
        self._plan.tally.bytes_read -= sum(it.nbytes for it in straight + staged)
        before = self._done, self._plan.tally.unchanged_bytes
        try:
            self._trace([it for it in reads if it.into], straight)
            try:
                self._fill(straight, staged, results)
            except ChecksumError as error:
                if not self._drop_shortcuts():
                    raise
                self._done, self._plan.tally.unchanged_bytes = before
                self._fill(straight, staged, results)
                logging.getLogger("tensorlift").warning("The load did without a file: %s", error)
        finally:
            self._lineages, self._patches = {}, {}
        return list(results.items())

    def _fill(
        self, straight: list[Piece], staged: list[Piece], tensors: dict[Read, Tensor]
    ) -> None:
        """Steps 2 to 5."""
        self._prove_bases(self._lineages)
        self._patches = {piece: self._patches_of(piece) for piece in straight + staged}
        with ExitStack() as held:
            if any(read.overwrites for read in self._lineages):
                self._fetch_newest(held)
            self._fill_straight(straight)
            self._fill_staged(staged, tensors)

    def _drop_shortcuts(self) -> bool:
        """Starts each tensor from its origin, if that does without a file which was to be read."""
        with suppress(OSError, SafetensorError):
            plain = {it: from_origin(_shard(it), it.name, use_side=False) for it in self._lineages}
            if any(self._lineages[read].files - it.files for read, it in plain.items()):
                self._lineages = plain
                return True
        return False

    def _trace(self, existing: Sequence[Read], straight: Sequence[Piece]) -> None:
        uncast = [it for it in straight if it.read.overwrites and not _is_cast(it.read)]
        take_hashes(uncast, self._io)
        for piece in uncast:
            read, held = piece.read, versions_in(piece)
            if held and (lineage := from_held(_shard(read), read.name, held)):
                self._lineages[read] = lineage
                self._plan.tally.unchanged_bytes += read.nbytes
        for read in existing:
            if read not in self._lineages:
                self._lineages[read] = from_origin(_shard(read), read.name)

    def _prove_bases(self, reads: Iterable[Read]) -> None:
        """A part's hash proves nothing, so all of its origin is read unless a seal vouches."""
        for read in reads:
            origin = self._lineages[read].origin
            if read.whole or not origin:
                continue
            link = origin.link or _shard(read).link
            vouched = not origin.link or link.base_is_the_same
            if read.name in link.proven or (vouched and not self._plan.verify):
                continue
            device, hashes = self._scratch_device(read), []
            for piece in pieces_for_scratch(replace(read, region=None), device, _SCRATCH_BYTES):
                self._load_origins([(_in_scratch(piece), origin)], None)
                hashes.append(piece.hash)
                piece.tensor = None
            _check_origin(read, origin, add_hashes(hashes))
            link.proven.add(read.name)

    def _patches_of(self, piece: Piece) -> list[blocks.Patch]:
        deltas = self._lineages[piece.read].deltas
        patches = [patch for shard in deltas for patch in blocks.patches_for(piece, shard)]
        self._plan.tally.bytes_read += sum(it.nbytes for it in patches)
        return patches

    def _fetch_newest(self, held: ExitStack) -> None:
        for device, pieces in by_device(list(self._patches)).items():
            patches = (patch for piece in pieces for patch in self._patches[piece])
            if newest := [it for it in patches if it.shard is it.piece.read.shard]:
                fetch = held.enter_context(closing(blocks.Fetch(newest, device, self._planner)))
                fetch.start()
                fetch.check()

    def _fill_straight(self, pieces: Sequence[Piece]) -> None:
        written = (it for it in pieces if self._patches[it] or self._lineages[it.read].origin)
        self._outputs.unreliable.update(it.read for it in written if it.read.into)
        origins = self._make(pieces, self._plan.read_ahead == math.inf)
        for piece in pieces:
            read = piece.read
            self._check(read, origins.get(piece), piece.hash)
            if not read.whole and not _is_cast(read):
                remember(piece, cast(DeltaEntry, read.entry).delta.after)

    def _fill_staged(self, pieces: Sequence[Piece], tensors: dict[Read, Tensor]) -> None:
        hashes: dict[Read, list[tuple[int, int]]] = {}
        for batch in in_batches(pieces, _SCRATCH_BYTES):
            origins = self._make([_in_scratch(piece) for piece in batch], direct=False)
            for piece in batch:
                hashes.setdefault(piece.read, []).append((origins[piece], piece.hash))
                values, piece.tensor = piece.tensor, None
                content = values if piece.device.kind == "gpu" else values.reshape(-1).view("u1")
                self._outputs.write(piece.read, tensors[piece.read], piece.window, content)
        for read, pairs in hashes.items():
            self._check(read, *map(add_hashes, zip(*pairs, strict=True)))

    def _make(self, pieces: Sequence[Piece], direct: bool) -> dict[Piece, int]:
        """Gives the pieces their values. Returns the hash of each origin that it loaded."""
        loading = [(it, origin) for it in pieces if (origin := self._lineages[it.read].origin)]
        report, done = self._report, self._done
        self._load_origins(loading, report and (lambda nbytes: report(done + nbytes)), direct)
        origins = {piece: piece.hash for piece, _ in loading}
        for device, own in by_device(pieces).items():
            blocks.apply(
                [patch for it in own for patch in self._patches[it]], device, self._planner
            )
        self._done += sum(piece.nbytes for piece in pieces)
        if report:
            report(self._done)
        return origins

    def _load_origins(
        self, loading: Sequence[tuple[Piece, Origin]], report: Reporter, direct: bool = False
    ) -> None:
        if not loading:
            return
        reads = [self._origin_read(*it) for it in loading]
        reads.sort(key=lambda it: (it.shard.source.name, it.entry.data_offsets))
        plan = self._planner.plan(reads, verify=False)  # The hashes check more than the checksums.
        with going_direct(plan) if direct else nullcontext(plan) as plan:
            self._run(plan, report)
        self._plan.tally.bytes_read += plan.nbytes
        self._plan.tally.direct_bytes += plan.settings.direct_bytes
        take_hashes([piece for piece, _ in loading], self._io)

    def _origin_read(self, piece: Piece, origin: Origin) -> Read:
        read, into = piece.read, Into(piece.tensor, piece.words.address)
        entry = origin.encoded or Entry(read.entry.dtype, read.entry.shape, origin.offsets)
        if not read.straight and DTYPES[entry.dtype].bits < 8:
            entry = Entry("U8", (entry.nbytes,), origin.offsets)
        return self._planner.read(
            origin.shard, read.name, piece.device, piece.region, into=into, entry=entry
        )

    def _check(self, read: Read, origin_hash: int | None, found: int) -> None:
        if not read.whole:
            return
        if (origin := self._lineages[read].origin) and origin_hash is not None:
            _check_origin(read, origin, origin_hash)
        if found != cast(DeltaEntry, read.entry).delta.after:
            raise mismatch(read.shard.source.name, [read.name])

    def _scratch_device(self, read: Read) -> Device:
        device = read.device
        on_gpu = self._planner.route(device).name == "gpu" and DeltaEntry.runs_on(device.ordinal)
        return device if on_gpu and device.casts_in_place else open_device("numpy", None)


def _shard(read: Read) -> DeltaShard:
    assert isinstance(read.shard, DeltaShard)
    return read.shard


def _is_cast(read: Read) -> bool:
    return read.result.dtype != read.entry.dtype


def _check_origin(read: Read, origin: Origin, found: int) -> None:
    if found != origin.hash:
        origin.shard.source.suspect_damage()
        if origin.link:
            raise replaced(origin.link, origin.name, read.name)
        raise mismatch(origin.name, [read.name])


def _in_scratch(piece: Piece) -> Piece:
    """Gives it memory of its own."""
    assert piece.region
    code = "U8" if DTYPES[piece.read.entry.dtype].bits < 8 else piece.read.entry.dtype
    entry = Entry(code, piece.region.shape, (0, piece.nbytes))
    piece.tensor, address, _ = allocate(
        replace(piece.read, device=piece.device, result=entry, into=None)
    )
    piece.words = piece.words._replace(address=address)
    return piece
