"""Saves after which a folder's library would not read the new weights, but older ones.

Where the default stem is the cause, the save is refused. A stem of the caller's gets a warning.
"""

import contextlib
import errno
import inspect
import re
import warnings
from collections.abc import Collection, Sequence
from typing import NamedTuple

from tensorlift._format.choice import CONFIG, WEIGHTS_KEY
from tensorlift._format.header import Header
from tensorlift._format.layout import Layout
from tensorlift._format.names import SHARD_NUMBERS, SHORT_SUFFIX, SUFFIX, USUAL_STEMS, Naming
from tensorlift._format.state import STATE_KEY
from tensorlift._storage.sink import Destination
from tensorlift._text import printable, quoted
from tensorlift.errors import SafetensorError, _os_error

_TRANSFORMERS, _DIFFUSERS, _PEFT = USUAL_STEMS
# The files by which other libraries know their folders, with each library and its stem.
_MARKS = {
    "adapter_config.json": ("peft", _PEFT),
    "open_clip_config.json": ("OpenCLIP", "open_clip_model"),
    "params.json": ("Mistral's loader", "consolidated"),
}


class _Advice(NamedTuple):
    text: str
    refuses: bool


def warn_of_older_weights(destination: Destination, layouts: Sequence[Layout]) -> None:
    if not (naming := destination.naming):
        return
    advice = None
    # The save itself reports a place that cannot be reached, and needs no right to read.
    with contextlib.suppress(OSError, SafetensorError):
        (advice,) = destination.tree.each(
            lambda it: _WeightsThere(destination, naming).advice(it), [layouts]
        )
    if not advice:
        return
    if advice.refuses and not destination.force:
        raise _os_error(errno.EEXIST, f"Nothing was saved, since {advice.text}", destination.name)
    text = f"{printable(destination.name)}: {advice.text}."
    warnings.warn(text, stacklevel=outside_tensorlift())


class _WeightsThere:
    def __init__(self, destination: Destination, naming: Naming) -> None:
        self._tree, self._key, self._naming = destination.tree, destination.key, naming
        self._names = sorted(self._tree.names(self._key) or ())

    def advice(self, layouts: Sequence[Layout]) -> _Advice | None:
        if STATE_KEY in (layouts[0].metadata or {}):
            return self._advice_for_state()
        stem, variant = self._naming.stem, self._naming.variant
        if "model_index.json" in self._names and stem in (_TRANSFORMERS, _DIFFUSERS):
            return _Advice(
                "this is a diffusers pipeline, which will go on reading its subfolders. To replace "
                f'a component, save into its folder, with stem="{_DIFFUSERS}" unless it is a '
                "transformers model",
                refuses=stem == _TRANSFORMERS,
            )
        library, wanted = self._library()
        if wanted == stem:
            # diffusers prefers an index to a single file, and once named a variant's like this.
            index = self._naming.older_index
            if stem == _DIFFUSERS and variant and len(layouts) == 1 and index in self._names:
                return _Advice(
                    f"diffusers will go on reading the older shards of {quoted(index)}. Remove "
                    "that file and its shards, or save under another stem= or variant=",
                    refuses=True,
                )
            return None
        older = self._weights(wanted)
        # Another stem is a choice, and fine for other tensors, such as an optimizer's.
        if older and (stem in (_TRANSFORMERS, _DIFFUSERS) or self._shares_names(older[0], layouts)):
            return _Advice(
                f"{library} will go on reading the older {quoted(older[0])}, and not what is saved "
                f'now. To replace it, save with stem="{printable(wanted)}"',
                refuses=stem == _TRANSFORMERS and self._same_model(older, layouts),
            )
        return None

    def _advice_for_state(self) -> _Advice | None:
        """A training state is not meant for the library, and must not be taken for its weights."""
        library, wanted = self._library()
        way_out = 'Give the state a stem= of its own, such as stem="state"'
        weights, stem = self._weights(wanted), self._naming.stem
        # Libraries prefer safetensors to a pickle. Pickles sort last, so here there are only those.
        if stem == wanted and weights and weights[0].endswith(".bin"):
            text = f"{library} would read the training state in place of {quoted(weights[0])}"
            return _Advice(f"{text}. {way_out}", refuses=True)
        short = self._naming.single.removesuffix(SUFFIX) + SHORT_SUFFIX
        if short in self._names and self._naming.single not in self._names:
            text = f"a load would read the training state in place of {quoted(short)}"
            return _Advice(f"{text}. {way_out}", refuses=True)
        if stem != wanted and weights and stem in USUAL_STEMS:
            text = f"it also holds {quoted(weights[0])}, so a load must choose with stem="
            return _Advice(f"{text}. {way_out}", refuses=False)
        return None

    def _library(self) -> tuple[str, str]:
        """Whose folder it is, and the stem that it reads."""
        config = self._tree.config(self._key) if CONFIG in self._names else {}
        if "_class_name" in config or "_diffusers_version" in config:
            return "diffusers", _DIFFUSERS
        if "model_type" in config or "architectures" in config:
            named = config.get(WEIGHTS_KEY)
            stem = named.partition(SUFFIX)[0] if isinstance(named, str) else _TRANSFORMERS
            return "transformers", stem
        if marked := next((_MARKS[it] for it in _MARKS if it in self._names), None):
            return marked
        if self._naming.stem == _TRANSFORMERS and self._weights(_DIFFUSERS):
            return "diffusers", _DIFFUSERS
        return "", self._naming.stem

    def _weights(self, stem: str) -> list[str]:
        """The files of any variant under a stem, and pickles last."""
        starts = re.escape(stem) + ("|pytorch_model" if stem == _TRANSFORMERS else "")
        pattern = re.compile(rf"({starts})(\.\w+)?({SHARD_NUMBERS})?(\.\w+)?\.(safetensors|bin)")
        return sorted(filter(pattern.fullmatch, self._names), key=lambda it: it.endswith(".bin"))

    def _same_model(self, older: Sequence[str], layouts: Sequence[Layout]) -> bool:
        """Whether the new tensors are meant to take the place of the older ones."""
        if older[0].endswith(".bin"):  # A pickle's names cannot be read.
            return True
        return any(self._shares_names(it, layouts) for it in older if it.endswith(SUFFIX))

    def _shares_names(self, name: str, layouts: Sequence[Layout]) -> bool:
        with contextlib.closing(self._tree.open(self._tree.inside(self._key, name))) as file:
            theirs: Collection[str] = Header(file.name, file.size, file.read).entries
        return any(name in theirs for layout in layouts for name in layout.entries)


def outside_tensorlift() -> int:
    """The `stacklevel` of the program's own call."""
    frame, level = inspect.currentframe(), 0
    while frame and frame.f_globals.get("__name__", "").partition(".")[0] == "tensorlift":
        frame, level = frame.f_back, level + 1
    return level
