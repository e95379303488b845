"""Which checkpoint of one location to compare with which of the other."""

import posixpath
from collections.abc import Collection, Iterator

from tensorlift._cli.diff.compare import Comparison, compare_checkpoints
from tensorlift._cli.output import Flags, advising, with_flags
from tensorlift._cli.raw_checkpoint import CheckpointRef, RawCheckpoint
from tensorlift._storage.repository import Member, Repository, find_repository
from tensorlift._text import listed, printable
from tensorlift.errors import FormatError


class Side:
    def __init__(
        self, location: str, variant: str | None, stem: str | None, base: str | None, flags: Flags
    ) -> None:
        self.name, self.flags = location, flags
        self.notes: list[str] = []
        self._variant, self._stem, self._base = variant, stem, base
        # By the prefix of their tensors' names, which is the same for two that belong together.
        self.sources: dict[str, CheckpointRef] = {"": [location]}
        self.required = {""}  # Those whose absence on the other side is a difference.
        with advising(flags):
            self.repository = find_repository([location], variant, stem)
            if self.repository:
                self._take(self.repository)

    def open(self, prefix: str) -> RawCheckpoint:
        stored = RawCheckpoint(
            self.sources[prefix], self._variant, self._stem, flags=self.flags, base=self._base
        )
        self.notes += stored.warnings
        if not prefix:
            self.name = stored.name
        return stored

    def leave_out(self, compared: Collection[str]) -> None:
        rest = (it for prefix, it in self.sources.items() if prefix not in compared)
        if paths := [it.path for it in rest if isinstance(it, Member)]:
            assert self.repository
            advice = f"{self.flags.stem}, {self.flags.variant} or a subfolder's path picks another"
            self.notes.append(
                f"{printable(self.repository.top.name)}: did not compare {listed(paths)}. {advice}."
            )

    def _take(self, repository: Repository) -> None:
        members = repository.all_members()
        components = [it for it in members if repository.is_component(it.folder)]
        if not components:
            if not repository.top.listing.candidates:
                raise repository.refusal()
            repository.top.choose(self._variant, self._stem)
        for folder in filter(repository.is_component, repository.folders):
            if cause := folder.unfinished():
                raise FormatError(cause)
        self.name, self.notes = repository.top.name, repository.skipped()
        self.notes += filter(None, (it.folder.listing.dispute(it.candidate) for it in components))
        self.sources = {_prefix(it): it for it in members}
        # A variant on one side only is no difference, as it is none between two plain folders.
        with_default = {it.folder for it in members if it.is_default}
        self.required = {
            _prefix(it)
            for it in members
            if (it in components or (it.is_default and not it.folder.path))
            and (it.is_default or it.folder not in with_default)
        }
        if repository.choice:
            self.notes += [with_flags(it, self.flags) for it in repository.choice.warnings]

    @property
    def has_components(self) -> bool:
        return self.required != {""}


def _prefix(member: Member) -> str:
    parts = (member.folder.path, "" if member.is_default else member.candidate.label)
    return posixpath.join(*filter(None, parts), "")


def compare_sides(first: Side, second: Side, *, progress: bool) -> Comparison:
    found = Comparison([], [], [], 0, [])
    prefixes = list(_to_compare(first, second))
    for prefix in prefixes:
        if prefix in first.sources and prefix in second.sources:
            with first.open(prefix) as a, second.open(prefix) as b:
                found.add(compare_checkpoints(a, b, progress=progress), prefix)
            continue
        for side, alone in ((first, found.only_in_a), (second, found.only_in_b)):
            if prefix in side.sources:
                with side.open(prefix) as stored:
                    alone += [prefix + name for name in stored.checkpoint]
    first.leave_out(prefixes)
    second.leave_out(prefixes)
    return found


def _to_compare(first: Side, second: Side) -> Iterator[str]:
    if not (first.repository and second.repository):
        for side in (first, second):
            if "" not in side.sources:
                raise ValueError(
                    f"{printable(side.name)}: it holds {listed(sorted(side.required))}, and the "
                    "other side is one checkpoint. Pass the folder of one of them."
                )
        yield ""
        return
    whole = first.has_components or second.has_components
    for prefix in sorted(first.sources.keys() | second.sources.keys()):
        if prefix in first.required or prefix in second.required:
            yield prefix
        elif prefix in first.sources and prefix in second.sources:
            # Two plain folders are compared by what a load takes from each of them.
            member = first.sources[prefix]
            if whole or (isinstance(member, Member) and member.is_default):
                yield prefix
