"""Which version of its tensor a part holds.

A delta has the hashes of whole tensors, which say nothing of a rank's part. So each part's hash is
noted when it is loaded. A note counts only while the memory still has that hash, so one that
outlives its tensor does no harm.
"""

import threading
from collections import OrderedDict
from collections.abc import Hashable

from tensorlift._encodings.delta import DeltaEntry
from tensorlift._encodings.delta.record import SIDE_KEY
from tensorlift._format.state import STATE_KEY
from tensorlift._frameworks import Device
from tensorlift._load.deltas.lineage import Version
from tensorlift._load.deltas.pieces import Piece, piece_in, take_hashes
from tensorlift._load.plan import LoadPlan
from tensorlift._load.reads import Read
from tensorlift._load.route import route_to
from tensorlift._pump import IO
from tensorlift._pump.compiled import NATIVE_PROBLEM
from tensorlift._storage.chain import seal_of
from tensorlift._storage.tree import Shard

_MOST_NOTES = 1 << 17  # More than the tensors of any model.

_notes: OrderedDict[Hashable, tuple[int, Version]] = OrderedDict()
_lock = threading.RLock()


def versions_in(piece: Piece) -> set[Version]:
    """For a piece whose hash has been taken. Empty where nothing is known of it."""
    if piece.read.whole:
        return {piece.hash}
    noted = _notes.get(_key(piece))
    return {noted[1]} if noted and noted[0] == piece.hash else set()


def remember(piece: Piece, version: Version) -> None:
    with _lock:
        _notes[key := _key(piece)] = piece.hash, version
        _notes.move_to_end(key)
        if len(_notes) > _MOST_NOTES:
            _notes.popitem(last=False)


def remember_parts(plan: LoadPlan) -> None:
    """After a load into existing tensors, for the parts that came from a possible base."""
    if NATIVE_PROBLEM:
        return  # Hashing would take longer than the load.
    shards = {step.reads[0].shard for step in plan.steps if not step.reads[0].derived}
    seals = {shard: _seal_of_base(shard) for shard in shards}
    # Where tensors share memory, a later wave has overwritten some of an earlier one.
    reads = plan.reads if any(seals.values()) and not plan.reads[-1].wave else ()
    io = plan.settings.io
    for device in (
        plan.devices if any(SIDE_KEY in (it.header.metadata or {}) for it in seals) else ()
    ):
        can_hash_on(device, io)  # Deltas will follow. The driver compiles their kernel now.
    pieces = [
        piece_in(read, read.into.tensor, read.into.address)
        for read in reads
        if read.into and read.into.address and seals.get(read.shard) and _is_plain_part(read, io)
    ]
    take_hashes(pieces, io)
    for piece in pieces:
        remember(piece, seals[piece.read.shard] or ())


def _seal_of_base(shard: Shard) -> tuple[str, ...] | None:
    """A training state that is no step among deltas is loaded to resume, and gets no hashes."""
    seal = seal_of(shard.header)
    metadata = (shard.header.metadata or {}) if seal else {}
    return seal if SIDE_KEY in metadata or STATE_KEY not in metadata else None


def _is_plain_part(read: Read, io: IO) -> bool:
    if not read.nbytes or read.whole or read.result.dtype != read.entry.dtype:
        return False
    return can_hash_on(read.device, io)


def can_hash_on(device: Device, io: IO) -> bool:
    on_gpu = route_to(device, io).name == "gpu"
    return device.kind == "host" or (on_gpu and DeltaEntry.runs_on(device.ordinal))


def _key(piece: Piece) -> Hashable:
    return piece.device.name, piece.read.name, piece.words
