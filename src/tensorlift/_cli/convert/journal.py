"""A conversion of several steps into a place that exists, which the same command can finish.

1. Write a journal there: the command, and what each checkpoint is to become.
2. Replace the checkpoints one after the other, each whole, and then write the other files.
3. Remove the journal.

While a journal says that the folder is in parts, `verify` fails. A second run of the command does
not edit again what the first has replaced in place, since a rename would then apply twice.
"""

import hashlib
import os
import posixpath
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from typing import Any

import msgspec

from tensorlift._cli.convert.destination import real_folder, remove_obsolete
from tensorlift._cli.convert.files import create, remove_file, remove_unpublished
from tensorlift._cli.convert.find_pickles import TreeKey
from tensorlift._cli.convert.jobs import ConvertJob
from tensorlift._cli.convert.rewrite import Conversion, Rewrite
from tensorlift._format.checksums import OWN_PREFIX
from tensorlift._format.choice import as_candidate
from tensorlift._format.index import stays_inside
from tensorlift._format.names import overrules_single
from tensorlift._storage.local.source import LocalSource
from tensorlift._storage.repository import JOURNAL, json_in
from tensorlift._storage.resolve import is_url, resolve_entry
from tensorlift.errors import FormatError


class _Planned(msgspec.Struct):
    """One checkpoint. Names are within its folder."""

    folder: str  # Within DST.
    entry: str  # The result's file or index.
    digest: str  # Of the result's names, dtypes, shapes and metadata.
    versions: dict[str, str | None]  # Stamps of the one file and the index that were there before.
    in_place: bool
    shards_read: list[str]  # In place, those of the source's index.
    obsolete: list[str]
    index_extras: dict[str, Any]

    @property
    def replaces_a_shard(self) -> bool:
        """Whether the result gets the name of a source shard, so that the index may go first."""
        return self.entry in self.shards_read


class _JournalFile(msgspec.Struct):
    command: str
    in_parts: bool  # Whether the folder is no sound model between the steps.
    checkpoints: dict[str, _Planned]


class ConvertJournal:
    def __init__(
        self, dst: TreeKey, one_file: bool, sources: Sequence[str], how: Conversion
    ) -> None:
        self._tree, self._folder, name = dst.tree, dst.key, JOURNAL
        if one_file:
            self._folder, file = dst.tree.split(dst.key)
            name += f"-{_digest(file)}"
        self._key = self._tree.inside(self._folder, name)
        options = replace(how, force=False, progress=False)
        places = [it if is_url(it) else os.path.abspath(it) for it in sources]
        self._command = _digest([places, options])
        self._earlier: dict[str, _Planned] = {}  # From a run of this command that was cut off.
        with suppress(msgspec.ValidationError, PermissionError):
            record = msgspec.convert(json_in(self._tree, self._key), _JournalFile)
            self._earlier = record.checkpoints if record.command == self._command else {}
        self._landed = {name for name, it in self._earlier.items() if self._has_landed(it)}

    @property
    def resumes(self) -> bool:
        return bool(self._earlier)

    def remove_replaced(self) -> None:
        """Removes old files that the first run left, which would look like other checkpoints."""
        for planned in map(self._earlier.__getitem__, self._landed):
            names = [it for it in planned.obsolete if _is_weights_inside(it)]
            remove_obsolete(self._tree, self._key_of(planned, ""), self._result(planned), names)

    def resumed(self, job: ConvertJob) -> ConvertJob:
        """What is left to do of a job. Writing a result once more also ends its unfinished save."""
        if not (planned := self._earlier.get(job.name)):
            return job
        if job.name in self._landed and planned.in_place:
            result = TreeKey(self._tree, self._key_of(planned, self._result(planned)))
            return job._replace(source=result, how=replace(job.how.without_edits(), force=True))
        if self._has_lost_its_index(planned):
            files = [self._tree.name(self._key_of(planned, it)) for it in planned.shards_read]
            stem = planned.entry.partition(".")[0]
            how = replace(job.how, variant=None, from_stem=None, stem=stem, force=True)
            return job._replace(source=files, how=how)
        # Only what the first run found or wrote is replaced without --force.
        is_known = job.name in self._landed or self._is_untouched(planned)
        return job._replace(how=replace(job.how, force=job.how.force or is_known))

    def index_extras(self, job: ConvertJob) -> dict[str, Any]:
        """The extra keys of the job's index, where the first run has replaced that index."""
        return self._earlier[job.name].index_extras if job.name in self._landed else {}

    @contextmanager
    def kept(self, jobs: Sequence[tuple[ConvertJob, Rewrite]], in_parts: bool) -> Iterator[None]:
        """A failure that has changed no checkpoint takes the journal back."""
        if self.resumes:
            yield
            return self._remove()
        planned = {job.name: self._plan(job, rewrite) for job, rewrite in jobs}
        other = json_in(self._tree, self._key) if self._tree.exists(self._key) else None
        in_parts |= bool(other and other.get("in_parts"))
        in_parts |= any(it.replaces_a_shard for it in planned.values())
        self._write(msgspec.json.encode(_JournalFile(self._command, in_parts, planned)))
        try:
            yield
        except BaseException:
            with suppress(OSError):
                if all(map(self._is_untouched, planned.values())):
                    self._write(msgspec.json.encode(other)) if other else self._remove()
            raise
        self._remove()

    def remove_leftovers(self, paths: set[str]) -> None:
        """Removes the files that the first run was writing, in these folders within DST."""
        for path in paths if self.resumes else ():
            remove_unpublished(self._tree, self._tree.inside(self._folder, path))

    def _write(self, content: bytes) -> None:
        with suppress(PermissionError):  # A bucket's object is replaced all the same.
            if self._tree.exists(self._key):
                remove_file(self._tree, self._key)
        create(self._tree, self._key, [content])

    def _remove(self) -> None:
        try:
            remove_file(self._tree, self._key)
        except PermissionError:  # A bucket may allow writing and no removing.
            create(self._tree, self._key, [b"{}"])

    def _plan(self, job: ConvertJob, rewrite: Rewrite) -> _Planned:
        target = rewrite.target
        # A pickle stays in its folder, but the result hides it from the same command.
        is_beside = job.folder and real_folder(job.folder.name) == real_folder(
            target.destination.name
        )
        planned = _Planned(
            folder=job.path,
            entry=target.entry(len(rewrite.layouts)),
            digest=_digest_of_checkpoint(rewrite.specs, rewrite.metadata),
            versions={},
            in_place=bool(is_beside) or target.replaces_source(),
            shards_read=target.shards_read() if target.replaces_source() else [],
            obsolete=sorted(target.obsolete),
            index_extras=rewrite.index_extras,
        )
        planned.versions = {it: self._version(planned, it) for it in map(target.entry, (1, 2))}
        return planned

    def _is_untouched(self, planned: _Planned) -> bool:
        return all(self._version(planned, name) == it for name, it in planned.versions.items())

    def _has_lost_its_index(self, planned: _Planned) -> bool:
        indexes = (it for it, was in planned.versions.items() if was and it != planned.entry)
        return planned.replaces_a_shard and not all(self._version(planned, it) for it in indexes)

    def _has_landed(self, planned: _Planned) -> bool:
        """Whether the first run wrote this result. The digest tells it from anyone else's file."""
        if not _is_weights_inside(posixpath.join(planned.folder, planned.entry)):
            return False
        entry = self._result(planned)
        if self._version(planned, entry) in (None, planned.versions.get(entry)):
            return False
        key = self._key_of(planned, entry)
        with suppress(OSError, FormatError), closing(resolve_entry(self._tree, key, key)) as shards:
            entries = {name: it.header.entries[name] for name, it in shards.holding.items()}
            return _digest_of_checkpoint(entries, shards.files[0].header.metadata) == planned.digest
        return False

    def _result(self, planned: _Planned) -> str:
        """The result's entry, or the index through which an interrupted save published it."""
        folder = self._key_of(planned, "")
        others = (it for it in planned.versions if it != planned.entry and _is_weights_inside(it))
        indexes = (it for it in others if it.endswith(".json"))
        found = (it for it in indexes if overrules_single(self._tree.shards_in(folder, it)))
        return next(found, planned.entry)

    def _version(self, planned: _Planned, name: str) -> str | None:
        key = self._key_of(planned, name)
        with suppress(OSError, FormatError), closing(self._tree.open(key)) as file:
            if isinstance(file, LocalSource):
                return f"{file.size} {file.modified_ns} {os.fstat(file.file.fileno()).st_ino}"
            return f"{file.size} {getattr(file, 'version', '')}"
        return None

    def _key_of(self, planned: _Planned, name: str) -> str:
        path = posixpath.join(planned.folder, name).rstrip("/")
        return self._tree.inside(self._folder, path) if path else self._folder


def _is_weights_inside(path: str) -> bool:
    """Whether a path names weights within DST. A downloaded folder may bring any journal."""
    return stays_inside(path) and as_candidate(posixpath.basename(path)) is not None


def _digest_of_checkpoint(tensors: Mapping[str, Any], metadata: Mapping[str, str] | None) -> str:
    plain = {key: it for key, it in (metadata or {}).items() if not key.startswith(OWN_PREFIX)}
    described = sorted((name, it.dtype, tuple(it.shape)) for name, it in tensors.items())
    return _digest([described, sorted(plain.items())])


def _digest(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:32]
