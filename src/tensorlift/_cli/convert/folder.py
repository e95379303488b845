"""Converting a whole folder: each checkpoint in it, and the files that make them a model.

1. Plan. `jobs.py` picks the checkpoints, `other_files.py` the files to copy, and `model_configs.py`
   the new configs. Every refusal that needs no data is raised here.
2. Write, in the first of these ways that applies:

One checkpoint and nothing else    It is one save, which is whole or not at all.
DST is a new local folder          All is built in a hidden folder, as `new_folder.py` says.
DST's mount cannot rename files    Each file is written under its own name, with no journal.
Any other DST                      Each file is replaced whole, under `journal.py`'s journal.
"""

import os
import posixpath
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing
from typing import NamedTuple

from tensorlift._cli.convert.dependants import check_breaks_no_delta
from tensorlift._cli.convert.destination import as_folder, destination_at
from tensorlift._cli.convert.files import create, leads_out, parts_of, put_file
from tensorlift._cli.convert.find_pickles import TreeKey
from tensorlift._cli.convert.index_extras import index_with, why_dropped
from tensorlift._cli.convert.jobs import ConvertJob, JobFinder
from tensorlift._cli.convert.journal import ConvertJournal
from tensorlift._cli.convert.model_configs import ModelConfigs
from tensorlift._cli.convert.new_folder import building, swept_mount_of
from tensorlift._cli.convert.other_files import OtherFiles
from tensorlift._cli.convert.rewrite import FLAGS, Conversion, Converted, Rewrite
from tensorlift._cli.output import advising, with_flags
from tensorlift._os.paths import is_ordinary
from tensorlift._storage.local.source import LocalTree
from tensorlift._storage.repository import Repository, find_repository
from tensorlift._storage.resolve import is_url, locate
from tensorlift._text import listed, printable, quoted
from tensorlift.errors import ChecksumError, FormatError


class FolderResult(NamedTuple):
    checkpoints: list[Converted]
    copied: list[str]  # Paths within DST.
    notes: list[str]


def convert_all(sources: Sequence[str], location: str, how: Conversion) -> FolderResult:
    with ExitStack() as held:
        return _FolderConversion(sources, location, how, held).run()


class _FolderConversion:
    """Making one is the plan, and `run` writes."""

    def __init__(
        self, sources: Sequence[str], location: str, how: Conversion, held: ExitStack
    ) -> None:
        self._location, self._how, self._held = location, how, held
        destination = destination_at(location)
        self._dst = TreeKey(destination.tree, destination.key)
        self._one_file = destination.naming is None
        self._notes: list[str] = []
        self._opened: list[tuple[ConvertJob, Rewrite]] = []
        self._copies: dict[str, TreeKey] = {}  # By their paths within DST.
        self._journal = ConvertJournal(self._dst, self._one_file, sources, how)
        self._journal.remove_replaced()
        with advising(FLAGS):
            repository = find_repository(sources, how.variant, how.from_stem)
        if repository:
            self._plan_folder(repository)
        else:
            self._plan_files(sources)
        if how.base and len(self._opened) > 1:
            raise ValueError(
                f"{printable(location)}: --base is for one checkpoint, and SRC has several. Pass "
                "one's file or index."
            )
        if not self._journal.resumes:  # A resumed run was checked when it began.
            self._check_all_matched()
        check_breaks_no_delta([rewrite for _, rewrite in self._opened])
        configs = ModelConfigs(self._dst, self._copies, how.dtype)
        for job, rewrite in self._opened:
            configs.follow(job, rewrite)
        self._configs = configs.edited
        self._notes += configs.notes

    def run(self) -> FolderResult:
        done = self._write()
        notes = (
            [note for it in done for note in it.notes] + self._notes + list(self._notes_on_rivals())
        )
        return FolderResult(done, list(self._copies), notes)

    def _plan_files(self, sources: Sequence[str]) -> None:
        rewrite = self._open(ConvertJob(sources, self._how))
        tree, key = locate(sources[0])
        named_itself = tree.name(key) in (*rewrite.source.files, rewrite.source.index)
        if is_url(sources[0]) and not (self._one_file or tree.is_file(key) or named_itself):
            cause = "its server lists no folders, so no other file of it was copied"
            self._notes.append(f"{printable(tree.name(key))}: {cause}")

    def _plan_folder(self, repository: Repository) -> None:
        finder = JobFinder(
            repository, self._how, self._dst.tree.name(self._dst.key), self._one_file
        )
        finishes_it = finder.in_place and self._journal.resumes
        if (cause := repository.top.half_converted) and not finishes_it:
            raise FormatError(cause)
        with advising(FLAGS):
            jobs = finder.jobs()
        for job in jobs:
            self._check_stays_inside(job.path)
        read = [name for job in jobs for name in self._open_if_sound(job, jobs)]
        others = OtherFiles(repository, jobs, read)
        if finder.in_place or self._one_file:
            others.copy_none(finder.folders(), self._one_file)
        else:
            others.copy_into(finder.folders(), self._dst)
        self._copies = others.copies
        for path in self._copies:
            self._check_name(path)
        for path in set(map(posixpath.dirname, self._copies)):
            self._check_stays_inside(path)
        warnings = repository.choice.warnings if repository.choice else ()
        self._notes += (with_flags(it, FLAGS) for it in warnings)
        self._notes += [*repository.notes, *repository.without_weights(), *others.notes()]

    def _open(self, job: ConvertJob) -> Rewrite:
        location = self._location
        if job.path:
            location = as_folder(self._dst.tree.inside(location, job.path))
        left = self._journal.resumed(job)
        rewrite = Rewrite(left.source, location, left.how, self._held)
        rewrite.index_extras = self._journal.index_extras(job) or rewrite.index_extras
        self._opened.append((job, rewrite))
        return rewrite

    def _open_if_sound(self, job: ConvertJob, jobs: Sequence[ConvertJob]) -> list[str]:
        """Returns the files that it reads. A damaged backup does not stop its model."""
        try:
            return self._open(job).files_read
        except (FormatError, ChecksumError, ImportError) as error:  # A pickle needs torch.
            if job.is_needed or not any(it.is_needed for it in jobs):
                raise
            self._notes.append(f"did not convert {quoted(job.path)}: {error}")
            return []

    def _check_all_matched(self) -> None:
        """Refuses a rule that matches in no checkpoint: it is mistyped, or was already applied."""
        name = self._opened[0][1].source.name
        self._how.renaming.check_all_matched(name)
        matched = {glob for _, rewrite in self._opened for glob in rewrite.matched_globs}
        for glob, value in self._how.metadata.items():
            if value is None and glob not in matched:
                raise ValueError(
                    f"{printable(name)}: --unset {quoted(glob)} matches no metadata key. "
                    "`tensorlift inspect` lists the keys."
                )

    def _is_in_parts(self) -> bool:
        return len(self._opened) > 1 or bool(self._copies)

    def _is_one_save(self) -> bool:
        if self._is_in_parts() or self._configs or self._journal.resumes:
            return False
        ((_, rewrite),) = self._opened
        return not (rewrite.index_extras or rewrite.target.replaces_source())

    def _write(self) -> list[Converted]:
        if self._is_one_save():
            return self._write_files()
        if isinstance(self._dst.tree, LocalTree) and not self._one_file:
            mount = swept_mount_of(self._dst.key)
            with building(self._dst.key, mount) as hidden:
                if hidden:
                    return self._write_files(hidden)
            if not mount.renames:
                return self._write_without_journal()
        return self._write_with_journal()

    def _write_without_journal(self) -> list[Converted]:
        """A mount that renames no file may not remove a journal either."""
        self._check_data()
        return self._write_files(renames=False)

    def _write_with_journal(self) -> list[Converted]:
        self._check_data()
        folders = {job.path for job, _ in self._opened} | set(map(posixpath.dirname, self._copies))
        with self._journal.kept(self._opened, self._is_in_parts()):
            self._journal.remove_leftovers(folders)
            return self._write_files()

    def _check_data(self) -> None:
        """Finds damage before DST changes. The first checkpoint's own save checks that one."""
        for _, rewrite in self._in_write_order()[1:]:
            rewrite.check_data()

    def _in_write_order(self) -> list[tuple[ConvertJob, Rewrite]]:
        """A delta comes before its base, so it is flat by the time that is replaced."""
        return sorted(self._opened, key=lambda it: -len(it[1].source.bases))

    def _write_files(self, hidden: str | None = None, renames: bool = True) -> list[Converted]:
        """Writes into DST, or into the hidden folder that is to become DST."""
        tree, root = self._dst.tree, hidden or self._dst.key
        put = put_file if renames else create
        done = {}
        for job, rewrite in self._in_write_order():
            folder = tree.inside(root, job.path) if job.path else root
            done[rewrite] = rewrite.run(hidden and folder)
            if rewrite.index_extras and renames:
                index = TreeKey(
                    tree, tree.inside(folder, rewrite.target.entry(len(rewrite.layouts)))
                )
                put_file(*index, [index_with(rewrite.index_extras, index)])
            else:
                self._notes += why_dropped(rewrite.index_extras, "DST can replace no file")
        # The top folder's come last, since libraries know a model by them.
        for path in sorted({*self._copies, *self._configs}, key=lambda it: ("/" not in it, it)):
            if path in self._configs:
                put(tree, tree.inside(root, path), [self._configs[path]])
                continue
            origin = self._copies[path]
            with closing(origin.tree.open(origin.key)) as file:
                put(tree, tree.inside(root, path), parts_of(file))
        return [done[rewrite] for _, rewrite in self._opened]

    def _notes_on_rivals(self) -> Iterator[str]:
        """Says so where a new stem or variant leaves DST with no default checkpoint."""
        if self._one_file or not any(it.is_default and not it.path for it, _ in self._opened):
            return
        tree, key = self._dst
        if len((listing := tree.listing(key, tree.names(key) or ())).candidates) > 1:
            try:
                listing.choose(None, None, lambda: tree.config(key))
            except FormatError:
                entries = listed([it.entry for it in listing.candidates])
                name = printable(tree.name(key))
                yield f"{name}: it now holds {entries}, so a load of it must choose one"

    def _check_stays_inside(self, path: str) -> None:
        if not path or not isinstance(self._dst.tree, LocalTree):
            return
        self._check_name(path)
        key = self._dst.tree.inside(self._dst.key, path)
        if leads_out(key, self._dst.key):
            raise ValueError(
                f"{printable(key)}: a link takes it out of the folder, to "
                f"{quoted(os.path.realpath(key))}, and convert writes through none. Choose "
                "another DST, or convert that folder by itself."
            )
        if os.path.lexists(key) and not os.path.isdir(key):
            raise ValueError(f"{printable(key)}: it is no folder, as it is in SRC. Move it away.")

    def _check_name(self, path: str) -> None:
        """Refuses a bucket's name that Windows would take for a drive, a device or a way up."""
        splits = any(os.sep in part for part in path.split("/"))
        if isinstance(self._dst.tree, LocalTree) and (splits or not is_ordinary(path)):
            raise ValueError(
                f"{printable(self._location)}: SRC has {quoted(path)}, which is no file name on "
                "this system. Pass the checkpoint's own file or index."
            )
