"""Checking a checkpoint's data. Opening it has checked its structure."""

from contextlib import closing
from dataclasses import asdict, dataclass, field

from tensorlift._cli.raw_checkpoint import RawCheckpoint
from tensorlift._cli.values import count_non_finite, may_be_non_finite
from tensorlift._progress import progress_bar
from tensorlift._pump import crc32c, extend_checksum


@dataclass
class Findings:
    """What was found in one file."""

    file: str
    tensors: int
    checksummed: int
    damaged: list[str] = field(default_factory=list)
    non_finite: dict[str, dict[str, int]] = field(default_factory=dict)
    hashed: int | None = None  # Of a delta, the tensors that were rebuilt and have their hashes.
    scanned: bool = False  # Whether all its values were searched for NaN and infinity.

    def as_json(self) -> dict[str, object]:
        return {k: v for k, v in asdict(self).items() if k != "scanned" and v is not None}


def check(
    stored: RawCheckpoint, *, finite: bool, progress: bool, rebuild: bool = False
) -> list[Findings]:
    """Reads only the tensors that there is something to check in.

    Of a delta it checks the stored bytes. With `rebuild` it checks the real tensors instead, and
    raises for the first that is wrong.
    """
    checkpoint, checksums = stored.checkpoint, stored.checksums()
    findings = {}
    for shard in stored.shards:
        file, own = shard.source.name, stored.names_in(shard)
        findings[file] = Findings(file, len(own), sum(name in checksums for name in own))
        findings[file].scanned = finite and (rebuild or not stored.link)
        findings[file].hashed = len(own) if rebuild else None
    scanned = {name for name, it in checkpoint.items() if finite and may_be_non_finite(it.dtype)}
    # Unpacking a tensor checks its frames, and so packed ones are always read.
    encoded = dict.fromkeys(it for it in checkpoint if stored.is_packed(it) or stored.delta_of(it))
    summed = {name: checksums.pop(name) for name in encoded if name in checksums}
    for name, found in stored.sum_as_stored([] if rebuild else list(summed)).items():
        if found != summed[name]:
            findings[checkpoint[name].file].damaged.append(name)
            scanned.discard(name)
            del encoded[name]
    if stored.link and not rebuild:
        return list(findings.values())
    names = [name for name in checkpoint if name in checksums or name in scanned or name in encoded]
    total, done = sum(checkpoint[name].nbytes for name in names), 0
    with progress_bar(progress, "Checking", total) as report, closing(stored.read(names)) as read:
        for name, pieces in zip(names, read, strict=True):
            info, checksum, nan, infinite = checkpoint[name], 0, 0, 0
            for piece in pieces:
                if name in checksums:
                    checksum = extend_checksum(checksum, crc32c(piece.data), len(piece))
                if name in scanned:
                    counts = count_non_finite(piece, info.dtype)
                    nan, infinite = nan + counts[0], infinite + counts[1]
                if report:
                    report(done := done + len(piece))
            if checksum != checksums.get(name, 0):
                findings[info.file].damaged.append(name)
            if nan or infinite:
                findings[info.file].non_finite[name] = {"nan": nan, "infinite": infinite}
    return list(findings.values())
