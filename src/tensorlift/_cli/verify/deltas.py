"""Checking a checkpoint together with its chain of bases, and with its side delta."""

import os
from contextlib import closing

from tensorlift._cli.output import cause_of
from tensorlift._cli.raw_checkpoint import RawCheckpoint, RunningHash
from tensorlift._cli.verify.check import Findings, check
from tensorlift._encodings.delta.record import SIDE_ENDING, SIDE_KEY
from tensorlift._format.names import SUFFIX
from tensorlift._storage.repository import Member
from tensorlift._storage.resolve import resolve_entry
from tensorlift._text import listed
from tensorlift.errors import ChecksumError, FormatError

_FAULTS = (FormatError, ChecksumError, FileNotFoundError)


class DeltaChecks:
    """For one run of the command, which checks a base once however many deltas rest on it."""

    def __init__(self, finite: bool, progress: bool) -> None:
        self._finite, self._progress = finite, progress
        self._asked: set[str] = set()  # The files of the checkpoints that the command was given.
        self._seen: dict[str, Findings] = {}  # Those, and the files of their bases.
        self.faults: list[str] = []
        self.notes: list[str] = []

    def check_with_chain(self, stored: RawCheckpoint) -> list[Findings]:
        """Returns the findings in the checkpoint's own files."""
        found = check(stored, finite=self._finite, progress=self._progress)
        self._asked.update(_key(it.file) for it in found)
        self._seen |= {_key(it.file): it for it in found}
        return self._rebuilt(stored, found) if stored.link else found

    def other_bases(self) -> list[Findings]:
        """The findings in the bases that the command was not given."""
        return [it for file, it in self._seen.items() if file not in self._asked]

    def check_side_delta(self, member: Member, full: RawCheckpoint) -> list[Findings]:
        """Only followers use it, so it may outlive its base. But it must lead to the full step."""
        name, tree = member.candidate.label + SUFFIX + SIDE_ENDING, member.folder.tree
        if name not in member.folder.files:
            return []
        key = tree.inside(member.folder.key, name)
        with RawCheckpoint(resolve_entry(tree, key, key)) as side:
            mark = (side.checkpoint.metadata or {}).get(SIDE_KEY)
            if not (side.link and mark and mark == (full.checkpoint.metadata or {}).get(SIDE_KEY)):
                self.notes.append(f"{side.name}: leftover: it is the side delta of another save.")
                return []
            found = check(side, finite=False, progress=self._progress)
            if wrong := _not_leading_to(full, side):
                self.faults.append(
                    f"{side.name}: this side delta leads to other values of {listed(wrong)} than "
                    f"{full.name} holds."
                )
            try:
                side.bases()
            except _FAULTS:
                return found
            return self._rebuilt(side, found) if side.link.base_is_the_same else found

    def _rebuilt(self, stored: RawCheckpoint, found: list[Findings]) -> list[Findings]:
        try:
            for base in stored.bases():
                if any(_key(shard.source.name) not in self._seen for shard in base.files):
                    own = check(RawCheckpoint(base), finite=False, progress=self._progress)
                    self._seen |= {_key(it.file): it for it in own}
            if any(it.damaged for it in found):
                return found
            return check(stored, finite=self._finite, progress=self._progress, rebuild=True)
        except _FAULTS as error:
            self.faults.append(cause_of(error))
            return found


def _key(file: str) -> str:
    """A base has an absolute name, also where the command was given a relative one."""
    return os.path.realpath(file) if os.path.exists(file) else file


def _not_leading_to(full: RawCheckpoint, side: RawCheckpoint) -> list[str]:
    """The tensors whose hash in the side delta is not that of the full step's values."""
    names = [name for name in full.checkpoint if name in side.checkpoint]
    wrong = []
    with closing(full.read(names)) as read:
        for name, pieces in zip(names, read, strict=True):
            hashed = RunningHash(full.name, full.checkpoint[name].dtype)
            for piece in pieces:
                hashed.add(piece)
            if (delta := side.delta_of(name)) and delta.after != hashed.value:
                wrong.append(name)
    return wrong
