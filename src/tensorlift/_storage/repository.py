"""Every checkpoint in a folder and its subfolders, as in a diffusers pipeline."""

import json
import posixpath
import re
from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from functools import cached_property
from typing import Any, NamedTuple

from tensorlift._format.choice import (
    CONFIG,
    NO_CHECKPOINT,
    Candidate,
    Choice,
    is_numbered_shard,
    is_unfinished_download,
)
from tensorlift._format.header import Header
from tensorlift._format.index import MAX_INDEX_BYTES
from tensorlift._format.names import HIDDEN_PREFIX, Naming, usual_pickle
from tensorlift._pump import IO
from tensorlift._storage.resolve import locate, resolve_entry
from tensorlift._storage.shards import Shards
from tensorlift._storage.tree import Tree
from tensorlift._text import listed, printable, quoted
from tensorlift.errors import FormatError

MOST_FOLDERS = 10_000
JOURNAL = ".tensorlift.convert"  # In a folder while a conversion of several steps writes to it.

# diffusers and sentence-transformers list a model's components in these.
_MANIFESTS = {"model_index.json", "modules.json"}
_NUMBERED_MODULE = re.compile(r"[0-9]+_[A-Za-z]")  # Such as 2_Dense.
TRAINING_STEP = re.compile(r"(checkpoint|ckpt|(global_)?step|epoch|iter)[-_]?[0-9]+")


class ModelFolder:
    """One folder of a repository."""

    def __init__(self, tree: Tree, key: str, path: str, taken: set[str]) -> None:
        """`taken` has the paths of the shards that the indexes of folders above it name."""
        self.tree, self.key = tree, key
        self.path = path  # From the top of the repository, where it is "".
        self.name = tree.name(key)
        self.is_numbered_module = _NUMBERED_MODULE.match(posixpath.basename(path)) is not None
        self.subfolders = sorted(filter(None, tree.folders(key)))
        self.files = sorted(set(tree.names(key) or ()).difference(self.subfolders))
        self._own = [it for it in self.files if posixpath.join(path, it) not in taken]
        self.listing = tree.listing(key, self._own)

    @cached_property
    def shards(self) -> set[str]:
        """What its indexes name."""
        indexes = (it for it in [*self.listing.candidates, *self.listing.hidden] if it.is_index)
        named = (self.tree.shards_in(self.key, it.entry) for it in indexes)
        return {posixpath.normpath(file) for files in named for file in files}

    def choose(self, variant: str | None, stem: str | None) -> Choice:
        """What a load of this folder takes."""
        return self.listing.choose(variant, stem, lambda: self.tree.config(self.key))

    def choice(self, variant: str | None, stem: str | None) -> Choice | None:
        try:
            return self.choose(variant, stem)
        except FormatError:
            return None

    def pickle(self, variant: str | None = None) -> str | None:
        """The pickle or its index, where the folder's library would load that."""
        return None if self.listing.candidates else usual_pickle(self._own, variant)

    def unfinished(self) -> str | None:
        """Says so where a download, a save or a conversion has left this folder incomplete."""
        cause = None if self.listing.candidates else self.listing.unfinished()
        return self.half_converted or (cause and f"{printable(self.name)}: {cause}")

    @cached_property
    def half_converted(self) -> str | None:
        key = self.tree.inside(self.key, JOURNAL)
        if JOURNAL not in self.files or not json_in(self.tree, key).get("in_parts"):
            return None
        return (
            f"{printable(self.name)}: a conversion into it was cut off or is still running. Run "
            f"the same command again to finish it, or remove {JOURNAL} to take the folder as it is."
        )

    def leftovers(self) -> Iterator[str]:
        """Says what a load ignores here, beside the checkpoints."""
        unused = [it for it in self._own if it not in self.shards]
        kinds = {
            "of a save that was cut off or is still running, for the next save to remove": [
                it for it in unused if it.startswith(HIDDEN_PREFIX)
            ],
            "of a conversion, which the same command finishes if it was cut off": [
                it for it in unused if it.startswith(JOURNAL)
            ],
            "an unfinished download": list(filter(is_unfinished_download, unused)),
            "a shard that no index names": [
                it for it in unused if is_numbered_shard(it) and not it.startswith(".")
            ],
        }
        for other, winner in self.listing.hidden.items():
            if dispute := self.listing.dispute(winner):
                yield dispute  # The index may well be the newer of the two, and so no leftover.
            else:
                kind = f"hidden from a load by {quoted(winner.entry)}"
                kinds.setdefault(kind, []).append(other.entry)
        for kind, names in kinds.items():
            if names:
                yield f"{printable(self.name)}: leftover {listed(names)}: {kind}."


class Member(NamedTuple):
    """One checkpoint of a repository."""

    folder: ModelFolder
    candidate: Candidate
    is_default: bool  # Whether it is what a load of its folder takes.

    @property
    def path(self) -> str:
        """Of its file or index, from the top of the repository."""
        return posixpath.join(self.folder.path, self.candidate.entry)

    @property
    def key(self) -> str:
        return self.folder.tree.inside(self.folder.key, self.candidate.entry)

    def open(
        self, parse: type[Header] = Header, io: IO | None = None, base: str | None = None
    ) -> Shards:
        known_as = self.folder.key if self.is_default else self.key
        return resolve_entry(self.folder.tree, self.key, known_as, parse, io, base)


class Repository:
    """A folder with all that is below it, except what is hidden. It holds no file open."""

    def __init__(self, tree: Tree, key: str, variant: str | None, stem: str | None) -> None:
        if stem is not None:
            Naming.checked(stem, None)
        self.variant, self.stem = variant, stem
        self.notes: list[str] = []  # What could not be looked at.
        (self.top,) = tree.each(lambda it: ModelFolder(tree, it, "", set()), [key])
        self.folders = sorted(self._walk(), key=lambda it: it.path)
        # What a load of the top folder takes.
        self.choice = self.top.choice(variant, stem)
        self.has_manifest = not _MANIFESTS.isdisjoint(self.top.files)

    def members(self, folder: ModelFolder) -> list[Member]:
        """The default comes first. A variant or a stem leaves only the checkpoints that have it.

        As in diffusers, a component without the variant counts with its plain weights.
        """
        choice = folder.choice(self.variant, self.stem)
        if not choice and self.variant is not None and self._has_variant:
            choice = folder.choice(None, self.stem)
        found = [Member(folder, choice.candidate, True)] if choice else []
        return found + [
            Member(folder, it, False)
            for it in folder.listing.candidates
            if not (choice and it.entry == choice.candidate.entry)
            and self.stem is None
            and self.variant in (None, it.variant)
        ]

    def all_members(self) -> list[Member]:
        return [member for folder in self.folders for member in self.members(folder)]

    def is_component(self, folder: ModelFolder) -> bool:
        """Whether a subfolder is a part of the model, and no backup or step of its training."""
        first = folder.path.partition("/")[0]
        if self.has_manifest:
            return bool(first) and not TRAINING_STEP.fullmatch(first)
        if self.top.listing.candidates or self.top.pickle():
            return _NUMBERED_MODULE.match(first) is not None
        return bool(first)

    def is_training_step(self, folder: ModelFolder) -> bool:
        first = folder.path.partition("/")[0]
        return TRAINING_STEP.fullmatch(first) is not None and not self.is_component(folder)

    def skipped(self) -> list[str]:
        """Says which folders hold weights that are in no member."""
        notes = self.notes + [cause for it in self.folders if (cause := it.unfinished())]
        return notes + self.without_weights() + self.pickles()

    def without_weights(self) -> list[str]:
        """Says which models of a diffusers pipeline have a config and no weights."""
        if "model_index.json" not in self.top.files:
            return []
        return [
            f"{printable(it.name)}: it has a model's {CONFIG} but no weights. Download or save "
            "this component again."
            for it in filter(self.is_component, self.folders)
            if {name for name in it.files if name[0] != "."} - {"generation_config.json"}
            == {CONFIG}
            and not (it.subfolders or it.unfinished())
            and it.tree.config(it.key).keys() & {"_class_name", "model_type"}
        ]

    def pickles(self) -> list[str]:
        return [
            f"{printable(it.name)}: skipped the pickle {quoted(name)}, which only `convert` reads."
            for it in self.folders
            if (name := it.pickle())
        ]

    def refusal(self) -> FormatError:
        """For a repository without members."""
        for folder in self.folders:
            if folder.listing.candidates or folder.pickle():
                try:
                    folder.choose(self.variant, self.stem)
                except FormatError as error:
                    return error
        cause = self.top.listing.why_none()
        if "model_index.json" in self.top.files:
            cause = "it is a diffusers pipeline, and none of its components has weights."
        return FormatError(f"{NO_CHECKPOINT}: {printable(self.top.name)}: {cause}")

    @cached_property
    def _has_variant(self) -> bool:
        """Whether falling back on plain weights would hide no misspelt variant."""
        parts = [self.top, *filter(self.is_component, self.folders)]
        return any(it.choice(self.variant, self.stem) for it in parts)

    def _walk(self) -> Iterator[ModelFolder]:
        tree, level, count = self.top.tree, [self.top], 1
        taken: set[str] = set()

        def enter(place: tuple[ModelFolder, str]) -> ModelFolder | None:
            above, name = place
            key = tree.inside(above.key, name)
            try:
                return ModelFolder(tree, key, posixpath.join(above.path, name), taken)
            except (PermissionError, FileNotFoundError) as error:
                self.notes.append(f"{printable(tree.name(key))}: skipped: {error.strerror}.")
                return None

        while level:
            yield from level
            below = [(it, name) for it in level for name in it.subfolders if name[:1] != "."]
            if (count := count + len(below)) > MOST_FOLDERS:
                raise ValueError(
                    f"{printable(self.top.name)}: it has over {MOST_FOLDERS:,} folders. Pass a "
                    "smaller folder, or a checkpoint's file or index."
                )
            for folder in (it for it in level if it.subfolders):
                taken.update(posixpath.join(folder.path, it) for it in folder.shards)
            level = list(filter(None, tree.each(enter, below)))


def json_in(tree: Tree, key: str) -> dict[str, Any]:
    """A file's JSON object. Empty where the file is absent or holds anything else."""
    with suppress(FileNotFoundError, NotADirectoryError, FormatError, ValueError, RecursionError):
        with closing(tree.open(key)) as file:
            document = json.loads(file.read(0, min(file.size, MAX_INDEX_BYTES)))
        return document if isinstance(document, dict) else {}
    return {}


def find_repository(
    locations: Sequence[str], variant: str | None, stem: str | None
) -> Repository | None:
    """None unless the location is one folder that can be listed."""
    if len(locations) != 1:
        return None
    tree, key = locate(locations[0])
    if tree.is_file(key) or not any(
        tree.each(lambda it: tree.names(it) or tree.folders(it), [key])
    ):
        return None
    return Repository(tree, key, variant, stem)
