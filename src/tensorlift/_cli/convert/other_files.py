"""What becomes of a folder's files that are not converted. Each is copied, or named as left out.

Left out are hidden files, a trainer's steps, the weights in other forms, and what DST has already.
"""

import os
import posixpath
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import closing, suppress

from tensorlift._cli.convert.dependants import is_delta
from tensorlift._cli.convert.files import parts_of
from tensorlift._cli.convert.find_pickles import TreeKey
from tensorlift._cli.convert.formats import is_another_form, is_folder_of_weights, is_model_stem
from tensorlift._cli.convert.jobs import ConvertJob
from tensorlift._format.choice import CONFIG, Candidate, as_candidate
from tensorlift._format.names import USUAL_STEMS
from tensorlift._storage.local.source import LocalTree
from tensorlift._storage.repository import ModelFolder, Repository
from tensorlift._text import printable, quoted
from tensorlift.errors import FormatError

_OURS = ".tensorlift"  # What our locks, journals and unfinished files start with.

_NOT_CONVERTED = "did not convert {}. --variant, --from-stem or a subfolder's path picks another"
_OTHER_FORM = "left out {}: the weights in another form"
_HIDDEN = "left out {}: hidden"
_STEP = "left out {}: the steps of a training run"
_UNREADABLE = "left out {}: a broken link, a special file or unreadable"
_THERE = "did not copy {}: DST has other files of these names, which stay"
_ONE_FILE = "left out {}: DST is one file"


class OtherFiles:
    def __init__(
        self, repository: Repository, jobs: Sequence[ConvertJob], read: Collection[str]
    ) -> None:
        """`read` has the names of the files and indexes that the jobs convert."""
        self._repository, self._jobs = repository, jobs
        self._read = set(map(posixpath.normpath, read))
        self._left: dict[str, dict[str, None]] = {}  # The paths, for each reason.
        self.copies: dict[str, TreeKey] = {}  # By their paths within DST.

    def copy_none(self, folders: Iterable[ModelFolder], one_file: bool) -> None:
        """Only notes what is left out, for a conversion in place or into one file."""
        for folder in folders:
            for candidate in self._not_converted(folder):
                self._leave(_NOT_CONVERTED, folder, candidate.entry)
            for name in self._unread(folder) if one_file and not folder.path else ():
                if not as_candidate(name):
                    self._leave(_ONE_FILE, folder, name)

    def copy_into(self, folders: Iterable[ModelFolder], dst: TreeKey) -> None:
        for folder in folders:
            if self._repository.is_training_step(folder):
                self._leave_folder(_STEP, folder.path.partition("/")[0])
            elif whole := next(filter(is_folder_of_weights, _paths_to(folder)), None):
                self._leave_folder(_OTHER_FORM, whole)
            else:
                self._sort_files(folder, dst)

    def notes(self) -> Iterator[str]:
        for reason, paths in self._left.items():
            text = reason.format(", ".join(map(quoted, paths)))
            yield f"{printable(self._repository.top.name)}: {text}"

    def _sort_files(self, folder: ModelFolder, dst: TreeKey) -> None:
        stems = {_stem_of(job) for job in self._jobs if job.folder is folder}
        along: set[str] = set()  # The files of checkpoints that are copied as they are.
        named: set[str] = set()  # And of those that are named as not converted.
        for candidate in self._not_converted(folder):
            files = {candidate.entry, *_shards_of(folder, candidate)}
            if self._stands_apart(folder, candidate):
                along |= files
            else:
                named |= files
                self._leave(_NOT_CONVERTED, folder, candidate.entry)
        for name in (it for it in self._unread(folder) if it not in named):
            path = posixpath.join(folder.path, name)
            if name[0] == ".":
                self._leave(_HIDDEN, folder, name)
            elif name not in along and (as_candidate(name) or is_another_form(path, stems)):
                self._leave(_OTHER_FORM, folder, name)
            else:
                self._copy(folder, name, TreeKey(dst.tree, dst.tree.inside(dst.key, path)))
        for name in (it for it in folder.subfolders if _is_hidden_by_someone(it)):
            self._leave(_HIDDEN, folder, f"{name}/")

    def _copy(self, folder: ModelFolder, name: str, to: TreeKey) -> None:
        origin = TreeKey(folder.tree, folder.tree.inside(folder.key, name))
        if not _is_readable(origin):
            self._leave(_UNREADABLE, folder, name)
        elif not (os.path.exists if isinstance(to.tree, LocalTree) else to.tree.exists)(to.key):
            self.copies[posixpath.join(folder.path, name)] = origin
        elif name != CONFIG and not _same_content(origin, to):  # A config is compared by its keys.
            self._leave(_THERE, folder, name)

    def _stands_apart(self, folder: ModelFolder, candidate: Candidate) -> bool:
        """Whether it is other tensors than the model's, which no load of DST would take for it."""
        main = next((it for it in self._jobs if it.folder is folder and it.is_default), None)
        if not main or _stem_of(main) not in USUAL_STEMS or is_model_stem(candidate.stem):
            return False
        if is_delta(TreeKey(folder.tree, folder.key), candidate):
            return False  # A copy would lose its base, or find it changed.
        return not (main.how.stem or main.how.from_stem or main.how.new_variant)

    def _not_converted(self, folder: ModelFolder) -> list[Candidate]:
        taken = {
            job.candidate.entry for job in self._jobs if job.candidate and job.folder is folder
        }
        return [it for it in folder.listing.candidates if it.entry not in taken]

    def _unread(self, folder: ModelFolder) -> Iterator[str]:
        for name in folder.files:
            location = folder.tree.name(folder.tree.inside(folder.key, name))
            if posixpath.normpath(location) not in self._read and not name.startswith(_OURS):
                yield name

    def _leave(self, reason: str, folder: ModelFolder, name: str) -> None:
        self._left.setdefault(reason, {})[posixpath.join(folder.path, name)] = None

    def _leave_folder(self, reason: str, path: str) -> None:
        self._leave(reason, self._repository.top, f"{path}/")


def _stem_of(job: ConvertJob) -> str:
    """The stem of the job's checkpoint. A pickle counts as `model`."""
    return job.candidate.stem if job.candidate else USUAL_STEMS[0]


def _shards_of(folder: ModelFolder, candidate: Candidate) -> Iterable[str]:
    files = folder.tree.shards_in(folder.key, candidate.entry) if candidate.is_index else ()
    return map(posixpath.normpath, files)


def _paths_to(folder: ModelFolder) -> list[str]:
    parts = folder.path.split("/")
    return ["/".join(parts[: end + 1]) for end in range(len(parts))]


def _is_hidden_by_someone(name: str) -> bool:
    return name.startswith(".") and not name.startswith(_OURS)


def _is_readable(file: TreeKey) -> bool:
    local = isinstance(file.tree, LocalTree)
    return not local or (os.path.isfile(file.key) and os.access(file.key, os.R_OK))


def _same_content(one: TreeKey, other: TreeKey) -> bool:
    with (
        suppress(OSError, FormatError),
        closing(one.tree.open(one.key)) as a,
        closing(other.tree.open(other.key)) as b,
    ):
        pairs = zip(parts_of(a), parts_of(b), strict=True)
        return a.size == b.size and all(ours == theirs for ours, theirs in pairs)
    return False
