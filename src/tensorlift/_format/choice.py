"""The checkpoints among a folder's file names, and which of them a load means."""

import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import NamedTuple, TypeAlias

from tensorlift._format.index import stays_inside
from tensorlift._format.names import (
    HIDDEN_PREFIX,
    PICKLE_SUFFIXES,
    SUFFIX,
    UNFINISHED_SUFFIXES,
    USUAL_STEMS,
    overrules_single,
    single_of_index,
)
from tensorlift._text import listed, printable, quoted
from tensorlift.errors import FormatError

NO_CHECKPOINT = "No checkpoint to open"
CONFIG = "config.json"
WEIGHTS_KEY = "transformers_weights"  # In a config, it names the file or index to load.

ConfigReader: TypeAlias = Callable[[], Mapping[str, object]]

_TRANSFORMERS, _DIFFUSERS, _PEFT = USUAL_STEMS
_KEEP_ONE = "Remove the older of the two, or pass one's path."
_ANY_SUFFIX = r"\.(?:safetensors|sft)"
# The usual form of a name comes first, and wins over the others.
_FILE_FORMS = (r"(?s)(.+)()\.safetensors", rf"(?si)(.+)(){_ANY_SUFFIX}")
_INDEX_FORMS = (
    r"(?s)(.+)\.safetensors\.index(?:\.([^.]+))?\.json",
    r"(?s)(.+)\.safetensors\.(.+)\.index\.json",  # As diffusers once named a variant's.
    rf"(?si)(.+){_ANY_SUFFIX}\.index(?:\.(.+))?\.json",
)
_NUMBERED_SHARD = re.compile(rf"(?i)-\d+-of-\d+(\.[^.]+)?{_ANY_SUFFIX}\Z")
_UNFINISHED = re.compile(rf"(?i){_ANY_SUFFIX}(\.\w+)?({'|'.join(UNFINISHED_SUFFIXES)})\Z")
# After any other stem than a library's, the dot in a name such as `sd_v1.5` starts no variant.
_VARIANT = re.compile(r"(?i)(b?fp?|b?float|int|nf)[0-9]+(_\w+)?|(non?[-_]?)?ema")


class Candidate(NamedTuple):
    """One checkpoint of a folder."""

    entry: str  # The name of its one file, or of its index.
    stem: str
    variant: str | None
    is_index: bool
    usual_form: bool

    @property
    def label(self) -> str:
        return self.stem if self.variant is None else f"{self.stem}.{self.variant}"


class Choice(NamedTuple):
    candidate: Candidate
    warnings: list[str]


def as_candidate(name: str) -> Candidate | None:
    """What the name says, if it is that of a safetensors file or an index."""
    for forms in (_FILE_FORMS, _INDEX_FORMS):
        for form in forms:
            if found := re.fullmatch(form, name):
                stem, variant = (found[1], found[2]) if found[2] else _split(found[1])
                return Candidate(name, stem, variant, forms is _INDEX_FORMS, form == forms[0])
    return None


def _split(label: str) -> tuple[str, str | None]:
    stem, _, variant = label.partition(".")
    if variant and stem in USUAL_STEMS:
        return stem, variant
    stem, _, variant = label.rpartition(".")
    return (stem, variant) if stem and _VARIANT.fullmatch(variant) else (label, None)


def is_numbered_shard(name: str) -> bool:
    return _NUMBERED_SHARD.search(name) is not None


def is_unfinished_download(name: str) -> bool:
    return _UNFINISHED.search(name) is not None


class Listing:
    """The checkpoints that one folder holds, known from its names and its indexes."""

    def __init__(
        self, folder: str, names: Collection[str], files_of_index: Callable[[str], Collection[str]]
    ) -> None:
        self._folder, self._names, self._files_of_index = folder, names, files_of_index
        visible = (it for it in names if not it.startswith(".") and not is_numbered_shard(it))
        found = list(filter(None, map(as_candidate, sorted(visible, reverse=True))))
        indexes = [it for it in found if it.is_index]
        if len(indexes) < len(found):
            shards: set[str | None] = set()
            for index in indexes:
                files = files_of_index(index.entry)
                shards.update(file.removeprefix("./") for file in files)
                if overrules_single(files):
                    shards.add(single_of_index(index.entry))
            found = [it for it in found if it.entry not in shards]
        # A single file wins over an index of the same stem, as in transformers.
        by_label: dict[str, Candidate] = {}
        for candidate in sorted(found, key=lambda it: (not it.usual_form, it.is_index)):
            by_label.setdefault(candidate.label, candidate)
        self.candidates = sorted(by_label.values(), key=lambda it: it.label)
        # Each that another of the same stem and variant hides, with that other.
        self.hidden = {it: by_label[it.label] for it in found if by_label[it.label] is not it}

    def choose(self, variant: str | None, stem: str | None, config: ConfigReader) -> Choice:
        """`config` reads the folder's config.json, which is needed only where names leave doubt."""
        fitting = _fitting([it for it in self.candidates if it.usual_form], variant, stem)
        if len(fitting) != 1 or stem is not None:
            fitting = _fitting(self.candidates, variant, stem)
        if len(fitting) != 1 and stem is None:
            settings = config() if CONFIG in self._names else {}
            if variant is None and (named := _named_by(settings)):
                return Choice(named, [])
            fitting = self._of_its_library(fitting, variant, settings) or fitting
        if len(fitting) != 1:
            cause = self._why_not(fitting, variant, stem)
            raise FormatError(f"{NO_CHECKPOINT}: {printable(self._folder)}: {cause}")
        return Choice(fitting[0], list(self._warnings(fitting[0], variant, stem)))

    def dispute(self, chosen: Candidate) -> str | None:
        """Says so where diffusers would read the shards of an index in place of this one file."""
        index = self._rival(chosen)
        return index and (
            f"{printable(self._folder)}: it holds both {quoted(chosen.entry)} and "
            f"{quoted(index.entry)}, which diffusers prefers. {_KEEP_ONE}"
        )

    def loaded_for(self, chosen: Candidate) -> Candidate:
        """A load settles a dispute as diffusers does, unless the index has lost its shards."""
        if index := self._rival(chosen):
            files = {it.removeprefix("./") for it in self._files_of_index(index.entry)}
            if not files.isdisjoint(self._names):
                return index
        return chosen

    def _rival(self, chosen: Candidate) -> Candidate | None:
        """diffusers saves shards over one file without removing it, and then reads the shards."""
        rivals = (it for it, winner in self.hidden.items() if winner == chosen and it.is_index)
        return next(rivals, None) if chosen.stem == _DIFFUSERS else None

    def unfinished(self) -> str | None:
        """For a folder without a checkpoint: the signs that one was on its way there."""
        names = sorted(self._names)
        if parts := list(filter(is_unfinished_download, names)):
            return f"{listed(parts)} is an unfinished download. Resume it, or download it again."
        if staged := [name for name in names if name.startswith(HIDDEN_PREFIX)]:
            return f"a save to it was cut off or is still running, and has left {listed(staged)}."
        if shards := [it for it in names if is_numbered_shard(it) and not it.startswith(".")]:
            return (
                f"it has the shards {listed(shards)} but no index. If they are complete, pass a "
                "list of their paths."
            )
        return None

    def _of_its_library(
        self, fitting: Sequence[Candidate], variant: str | None, config: Mapping[str, object]
    ) -> list[Candidate]:
        """What `from_pretrained` would take. It looks for its own stem, and ignores all else."""
        present = {it.stem for it in self.candidates}
        stems = present & {_TRANSFORMERS, _DIFFUSERS}
        if len(stems) > 1 and "_class_name" in config:
            stems = {_DIFFUSERS}
        elif len(stems) > 1 and "model_type" in config:
            stems = {_TRANSFORMERS}
        elif not stems and "adapter_config.json" in self._names:
            stems = {_PEFT}
        return [it for it in fitting if it.stem in stems and it.variant == variant]

    def _warnings(self, chosen: Candidate, variant: str | None, stem: str | None) -> Iterable[str]:
        start = f"{printable(self._folder)}: took {quoted(chosen.entry)}"
        others = [
            it
            for it in self.candidates
            if it.stem != chosen.stem
            and (variant is None or it.variant == variant)
            # Mistral publishes the same weights a second time under this stem.
            and (chosen.stem, it.stem.partition(".")[0]) != (_TRANSFORMERS, "consolidated")
        ]
        if others and stem is None:
            yield (
                f"{start}, but it also holds {_entries(others)}. To choose, pass "
                f"stem={quoted(chosen.stem)} or stem={quoted(others[0].stem)}."
            )
        for other, winner in self.hidden.items():
            if winner is chosen and not other.is_index:
                yield f"{start}, but it also holds {quoted(other.entry)}. {_KEEP_ONE}"
        if dispute := self.dispute(chosen):
            yield dispute

    def _why_not(self, fitting: Sequence[Candidate], variant: str | None, stem: str | None) -> str:
        if fitting:
            way = "stem=" if len({it.stem for it in fitting}) > 1 else "variant="
            return f"it holds several checkpoints: {_entries(fitting)}. Pass one's path, or {way}."
        if self.candidates:
            asked = {"stem": stem, "variant": variant}
            words = (f"{key} {quoted(str(it))}" for key, it in asked.items() if it is not None)
            return f"it has no {' with the '.join(words)}, only {_entries(self.candidates)}."
        return self.why_none()

    def why_none(self) -> str:
        if cause := self.unfinished():
            return cause
        if "model_index.json" in self._names:
            return "it is a diffusers pipeline. Pass the folder of one of its components."
        if pickles := sorted(name for name in self._names if name.endswith(PICKLE_SUFFIXES)):
            return (
                f"it has no {SUFFIX} file, only {listed(pickles)}. Loading never unpickles; pass "
                "one to `tensorlift convert`."
            )
        return f"it has no {SUFFIX} file and no shard index."


def _fitting(
    candidates: Sequence[Candidate], variant: str | None, stem: str | None
) -> list[Candidate]:
    if stem is not None:
        label = stem if variant is None else f"{stem}.{variant}"
        exact = [it for it in candidates if it.label == label]
        return exact or [it for it in candidates if it.stem == label]
    if variant is not None:
        return [it for it in candidates if it.label.endswith(f".{variant}")]
    # `model.fp16` is a variant of `model`, and so not the default where both exist.
    labels = {it.label for it in candidates}
    return [it for it in candidates if it.label.rpartition(".")[0] not in labels]


def _named_by(config: Mapping[str, object]) -> Candidate | None:
    name = config.get(WEIGHTS_KEY)
    if not isinstance(name, str) or not stays_inside(name):
        return None
    found = as_candidate(name.rpartition("/")[2])
    return found and found._replace(entry=name.removeprefix("./"))


def _entries(candidates: Iterable[Candidate]) -> str:
    return listed([it.entry for it in candidates])
