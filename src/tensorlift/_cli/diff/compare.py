"""Comparing two checkpoints, tensor by tensor."""

from collections.abc import Iterable
from contextlib import closing
from dataclasses import dataclass, replace

from tensorlift._cli.raw_checkpoint import RawCheckpoint
from tensorlift._cli.values import Difference, compare
from tensorlift._encodings.delta.record import SIDE_KEY
from tensorlift._format.checksums import CHECKSUM_KEYS
from tensorlift._load.checkpoint import TensorInfo
from tensorlift._progress import progress_bar


@dataclass
class Change:
    a: TensorInfo
    b: TensorInfo
    values: Difference | None  # None where the shapes differ.

    def within(self, tolerance: float | None) -> bool:
        largest = self.values.largest if self.values else None
        return tolerance is not None and largest is not None and largest <= tolerance


@dataclass
class Comparison:
    only_in_a: list[str]
    only_in_b: list[str]
    changes: list[Change]
    identical: int
    metadata_keys: list[str]  # Those that differ.

    def add(self, other: "Comparison", prefix: str) -> None:
        """Takes in that of one more pair of checkpoints, whose names get a prefix."""
        self.only_in_a += [prefix + name for name in other.only_in_a]
        self.only_in_b += [prefix + name for name in other.only_in_b]
        for change in other.changes:
            change.a = replace(change.a, name=prefix + change.a.name) if prefix else change.a
            self.changes.append(change)
        self.identical += other.identical
        self.metadata_keys += [prefix + key for key in other.metadata_keys]


def compare_checkpoints(
    first: RawCheckpoint, second: RawCheckpoint, *, progress: bool
) -> Comparison:
    a, b = first.checkpoint, second.checkpoint
    for side in (first, second):
        side.bases()  # A missing one is reported here with its side's flag.
    shared = [name for name in a if name in b]
    names = [name for name in shared if a[name].shape == b[name].shape]
    found: dict[str, Difference] = {}  # Only of tensors that differ, which are usually few.
    with (
        progress_bar(progress, "Comparing", sum(a[name].nbytes for name in names)) as report,
        closing(first.read(names)) as ours,
        closing(second.read(names)) as theirs,
    ):
        done = 0
        for name, *pieces in zip(names, ours, theirs, strict=True):
            differences, codes = [], (a[name].dtype, b[name].dtype)
            for one, other in zip(*pieces, strict=True):
                differences.append(compare(one, codes[0], other, codes[1]))
                if report:
                    report(done := done + len(one))
            if (values := _together(differences)) != Difference(0, 0) or codes[0] != codes[1]:
                found[name] = values
    changes = [
        Change(a[name], b[name], found.get(name))
        for name in shared
        if name in found or a[name].shape != b[name].shape
    ]
    keys = {key for key, _ in (a.metadata or {}).items() ^ (b.metadata or {}).items()}
    return Comparison(
        [name for name in a if name not in b],
        [name for name in b if name not in a],
        changes,
        len(shared) - len(changes),
        sorted(keys - CHECKSUM_KEYS - {SIDE_KEY}),
    )


def _together(differences: Iterable[Difference]) -> Difference:
    total, most = 0, 0.0
    for differing, largest in differences:
        if differing is None or largest is None:
            return Difference(None, None)
        total, most = total + differing, max(most, largest)
    return Difference(total, most)
