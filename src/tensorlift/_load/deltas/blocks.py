"""Fetching blocks of changes to the device of their tensors, checking them, and applying them."""

import itertools
from collections import deque
from collections.abc import Iterable, Sequence

import msgspec

from tensorlift._encodings.delta.codec import Changes, add_hashes, damaged_changes
from tensorlift._encodings.delta.record import ChangeBlock
from tensorlift._frameworks import Device
from tensorlift._load.deltas.pieces import Piece, codec_on
from tensorlift._load.plan import Planner
from tensorlift._load.scratch import new_slab
from tensorlift._plan.batches import in_batches
from tensorlift._pump import CopyTable, extend_checksum
from tensorlift._storage.chain import DeltaShard
from tensorlift._storage.tree import Shard
from tensorlift.errors import ChecksumError

_BATCH_BYTES = 64 << 20  # One is fetched while another is applied.
_LEAST_SLAB_BYTES = 1 << 16


class Patch(msgspec.Struct, eq=False, gc=False):
    """Neighbouring blocks of one delta, which may change one piece."""

    piece: Piece
    shard: DeltaShard
    file: Shard  # What holds its bytes: the shard, or what was fetched ahead of it.
    offset: int
    nbytes: int
    blocks: Sequence[ChangeBlock]
    fetched: Changes | None = None


def patches_for(piece: Piece, shard: DeltaShard) -> list[Patch]:
    entry = shard.delta_entry(piece.read.name)
    file, offsets = shard.stored_at(piece.read.name)
    start, nbytes = shard.header.data_start + offsets[0], entry.stored_nbytes
    if piece.region is None and nbytes <= _BATCH_BYTES:
        return [Patch(piece, shard, file, start, nbytes, entry.delta.blocks)]
    patches: list[Patch] = []
    for offset, block in entry.delta.blocks_between(piece.words.first, piece.words.end):
        last = patches[-1] if patches else None
        if last and last.offset + last.nbytes == start + offset and last.nbytes < _BATCH_BYTES // 2:
            last.blocks, last.nbytes = [*last.blocks, block], last.nbytes + block.nbytes
        else:
            patches.append(Patch(piece, shard, file, start + offset, block.nbytes, [block]))
    return patches


class Fetch:
    """Brings patches into one slab of their device, where they stay until it is closed."""

    def __init__(self, patches: Sequence[Patch], device: Device, planner: Planner) -> None:
        self.patches = patches
        self._by_file: dict[Shard, list[Patch]] = {}
        for patch in patches:
            self._by_file.setdefault(patch.file, []).append(patch)
        sizes = {file: sum([it.nbytes for it in own]) for file, own in self._by_file.items()}
        self._settings = planner.settings(sizes, [device])
        # In few sizes, which the framework's allocator can use again.
        nbytes = -(-sum(sizes.values()) // _LEAST_SLAB_BYTES) * _LEAST_SLAB_BYTES
        self._slab = new_slab(device, nbytes, patches[0].piece.read)
        self._job = self._settings.open_job(checksums=True)

    def start(self) -> None:
        (content, address, capacity, device), used = self._slab, 0
        for (source, header), own in self._by_file.items():
            table = CopyTable(
                "load", source.file, self._settings.access[header], device.gpu_stream()
            )
            own.sort(key=lambda it: it.offset)
            for patch in own:
                name, nbytes = patch.piece.read.name, patch.nbytes
                table.add(
                    patch.offset,
                    nbytes,
                    address,
                    capacity,
                    owner=content,
                    start=used,
                    tensor_name=name,
                )
                patch.fetched = Changes(source.name, name, address + used, patch.blocks)
                used += nbytes
            self._job.submit(table)
        self._job.start()

    def check(self) -> None:
        """Waits for the bytes, and raises unless they have their checksums."""
        self._job.wait()
        for number, (file, own) in enumerate(self._by_file.items()):
            file.source.check_unchanged()
            for patch, found in zip(own, self._job.checksums(number), strict=True):
                if found != _checksum_of(patch):
                    patch.shard.source.suspect_damage()
                    raise ChecksumError(damaged_changes(file.source.name, patch.piece.read.name))

    def close(self) -> None:
        self._job.close()
        del self._slab
        for patch in self.patches:
            patch.fetched = None


def apply(patches: Iterable[Patch], device: Device, planner: Planner) -> None:
    """From the oldest delta on, fetching those that are not there yet. It keeps the hashes true."""
    in_order = sorted(patches, key=lambda it: -it.shard.link.depth)
    there = [it for it in in_order if it.fetched]  # Only ever those of the newest delta.
    fetches: deque[Fetch] = deque()

    def apply_oldest() -> None:
        fetches[0].check()
        _apply_fetched(fetches[0].patches, device, planner)
        fetches.popleft().close()

    try:
        for batch in in_batches([it for it in in_order if not it.fetched], _BATCH_BYTES):
            fetches.append(Fetch(batch, device, planner))
            fetches[-1].start()
            if len(fetches) > 1:
                apply_oldest()
        if fetches:
            apply_oldest()
    finally:
        for fetch in fetches:
            fetch.close()
    _apply_fetched(there, device, planner)


def _checksum_of(patch: Patch) -> int | None:
    header, name = patch.shard.header, patch.piece.read.name
    if header.checksums and patch.nbytes == header.entries[name].stored_nbytes:
        return header.checksums.of(name)
    total = 0
    for block in patch.blocks:
        total = extend_checksum(total, block.checksum, block.nbytes)
    return total


def _apply_fetched(patches: Sequence[Patch], device: Device, planner: Planner) -> None:
    if not patches:
        return
    by_delta = itertools.groupby(patches, lambda it: it.shard.link.depth)
    steps = [[(it.fetched, it.piece.words) for it in own if it.fetched] for _, own in by_delta]
    added = codec_on(device, planner.io).apply(steps)
    for patch, change in zip(patches, itertools.chain(*added), strict=True):
        patch.piece.hash = add_hashes((patch.piece.hash, change))
