"""Which checkpoints of a folder are converted.

The top folder     What a load of it takes, and a peft adapter beside that.
A component        Every checkpoint and variant. Beside components, so is the top folder's.
Another subfolder  The same, but the model can do without it. Not in place, where a backup must not
                   change along with the model, and never a trainer's step.

One file takes only what a load of the top folder takes. A variant whose name the conversion would
make false is left out.
"""

import posixpath
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from tensorlift._cli.convert.destination import real_folder
from tensorlift._cli.convert.edits import code_of
from tensorlift._cli.convert.find_pickles import TreeKey
from tensorlift._cli.convert.rewrite import Conversion, InputRef
from tensorlift._format.choice import Candidate
from tensorlift._storage.repository import Member, ModelFolder, Repository
from tensorlift._text import printable
from tensorlift.errors import FormatError

ADAPTER = "adapter_model"


class ConvertJob(NamedTuple):
    source: InputRef
    how: Conversion
    folder: ModelFolder | None = None  # None where SRC is no folder that can be listed.
    is_default: bool = False  # Whether it is what a load of its folder takes.
    is_needed: bool = True

    @property
    def path(self) -> str:
        """The path of its folder, within SRC and DST."""
        return self.folder.path if self.folder else ""

    @property
    def candidate(self) -> Candidate | None:
        return self.source.candidate if isinstance(self.source, Member) else None

    @property
    def name(self) -> str:
        """Its key in the journal, which a conversion in place does not change."""
        label = self.candidate.label if self.candidate and not self.is_default else ""
        return posixpath.join(self.path, label)


class JobFinder:
    def __init__(self, repository: Repository, how: Conversion, dst: str, one_file: bool) -> None:
        self._repository, self._how, self._one_file = repository, how, one_file
        self._dst = posixpath.join(real_folder(dst), "")
        self.in_place = real_folder(repository.top.name) == real_folder(dst)
        components = filter(repository.is_component, repository.folders)
        self._has_components = any(map(_has_weights, components))

    def folders(self) -> list[ModelFolder]:
        """The folders of SRC, each once and without any that is a part of DST."""
        real = {it: posixpath.join(real_folder(it.name), "") for it in self._repository.folders}
        if self.in_place:  # A link may give a folder a second name.
            first = {path: it for it, path in reversed(real.items())}
            return [it for it, path in real.items() if first[path] is it]
        dst_is_inside = self._dst.startswith(real[self._repository.top])
        return [
            it for it, path in real.items() if not (dst_is_inside and path.startswith(self._dst))
        ]

    def jobs(self) -> list[ConvertJob]:
        self._check_top()
        jobs = [job for it in self.folders() if self._is_covered(it) for job in self._jobs_of(it)]
        if not jobs:
            raise self._repository.refusal()
        return jobs

    def _check_top(self) -> None:
        """Only a folder with components can do without a checkpoint of its own."""
        repository, top, how = self._repository, self._repository.top, self._how
        if repository.choice or top.pickle(how.variant):
            return
        if not self._has_components:
            top.choose(how.variant, how.from_stem)  # Raises, and says why.
        if self._one_file or how.stem:
            raise ValueError(
                f"{printable(top.name)}: it holds several checkpoints, which need a folder for "
                "DST and keep their stems. To convert one alone, pass its folder."
            )
        if self.in_place and not (repository.has_manifest or top.listing.candidates):
            raise ValueError(
                f"{printable(top.name)}: it is no model, so its subfolders may be backups or "
                "the steps of a training run. To replace one in place, pass that folder."
            )

    def _is_covered(self, folder: ModelFolder) -> bool:
        if not folder.path:
            return True
        if self.in_place:
            return self._repository.is_component(folder)
        return not self._one_file and not self._repository.is_training_step(folder)

    def _jobs_of(self, folder: ModelFolder) -> Iterator[ConvertJob]:
        how, is_component = self._how, self._repository.is_component(folder)
        is_needed = is_component or not folder.path
        if folder.path:
            how = replace(how, stem=None)
        if _reads_no_shards(folder):
            how = replace(how, sharded=False)
        if pickle := folder.pickle(how.variant) or (is_component and folder.pickle()):
            if how.from_stem is None:
                place = TreeKey(folder.tree, folder.tree.inside(folder.key, pickle))
                yield ConvertJob(place, how, folder, True, is_needed)
            return
        if folder.path:
            how = replace(how, key=None)
        for found in self._members_of(folder):
            # In place one of the two would be removed, and a component might get the older.
            if (self.in_place or is_component) and (it := folder.listing.dispute(found.candidate)):
                raise FormatError(it)
            member = found._replace(candidate=folder.listing.loaded_for(found.candidate))
            if member.is_default:
                own = replace(how, keep_stem=self._takes_all_of(folder))
            else:
                own = _under_its_own_name(member.candidate, how)
            yield ConvertJob(member, own, folder, member.is_default, is_needed)

    def _members_of(self, folder: ModelFolder) -> list[Member]:
        is_component = self._repository.is_component(folder)
        if is_component and (cause := folder.unfinished()):
            raise FormatError(cause)
        members = self._repository.members(folder)
        wanted = [it for it in members if it.is_default or self._goes_along(it)]
        if is_component and members and not wanted:
            folder.choose(self._how.variant, self._how.from_stem)  # Raises, and says why.
        return wanted

    def _goes_along(self, member: Member) -> bool:
        """Whether to convert a checkpoint that is not its folder's default."""
        if self._one_file or self._how.new_variant:
            return False
        # With an adapter's config, which is copied, `from_pretrained` needs the adapter too.
        if member.candidate.label == ADAPTER and "adapter_config.json" in member.folder.files:
            return True
        dtype, named_dtype = self._how.dtype, code_of(member.candidate.variant or "")
        name_stays_true = self._how.new_variant is None and (
            not dtype or named_dtype in (None, dtype)
        )
        return self._takes_all_of(member.folder) and name_stays_true

    def _takes_all_of(self, folder: ModelFolder) -> bool:
        """Whether all of the folder's checkpoints are converted, or only its default."""
        return bool(folder.path) or (self._has_components and not self._one_file)


def _under_its_own_name(candidate: Candidate, how: Conversion) -> Conversion:
    stem, variant = candidate.stem, candidate.variant
    if "." in (variant or ""):
        stem, variant = candidate.label, None
    return replace(how, stem=stem, new_variant=variant, sharded=how.sharded and stem != ADAPTER)


def _has_weights(folder: ModelFolder) -> bool:
    return bool(folder.listing.candidates or folder.pickle() or folder.unfinished())


def _reads_no_shards(folder: ModelFolder) -> bool:
    """Whether its library reads only one file, as peft and sentence-transformers' modules do."""
    if "adapter_config.json" in folder.files:
        return {it.stem for it in folder.listing.candidates} <= {ADAPTER}
    return folder.is_numbered_module and "model_type" not in folder.tree.config(folder.key)
