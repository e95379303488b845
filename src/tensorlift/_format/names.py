"""The names of a checkpoint's files."""

import re
from collections.abc import Collection
from dataclasses import dataclass

from tensorlift._os.paths import is_ordinary

SUFFIX = ".safetensors"
SHORT_SUFFIX = ".sft"
PICKLE_SUFFIXES = (".bin", ".pt", ".pth", ".pth.tar", ".ckpt")
# What browsers and download tools add to the name of a file until it is complete.
UNFINISHED_SUFFIXES = (".part", ".partial", ".crdownload", ".download", ".incomplete", ".tmp")
HIDDEN_PREFIX = ".tensorlift-"  # Of the files of a save that has not ended.
# An index that names a hidden file with this ending wins over the single file of its stem.
OVERRULING = f".overruling{SUFFIX}"
# Of transformers, diffusers and peft.
USUAL_STEMS = ("model", "diffusion_pytorch_model", "adapter_model")
# A save to a bucket may put a token of its own before the numbers.
SHARD_NUMBERS = "(-[0-9a-f]{8})?-[0-9]+-of-[0-9]+"

_PICKLE_STEMS = ("pytorch_model", "diffusion_pytorch_model", "adapter_model")
_INDEX = re.compile(r"(.+)\.safetensors\.index(\.[^.]+)?\.json", re.DOTALL)


@dataclass(frozen=True)
class Naming:
    """The usual names of a checkpoint's files."""

    stem: str
    variant: str | None

    @classmethod
    def checked(cls, stem: str, variant: str | None) -> "Naming":
        if not isinstance(stem, str) or not re.fullmatch(r"[^./\\\0][^/\\\0]*", stem):
            raise ValueError(f"stem must be the start of a visible file's name, not {stem!r}")
        if variant is not None and not (
            isinstance(variant, str) and re.fullmatch(r"[^./\\\0]+", variant)
        ):
            raise ValueError(f"variant must be a word without dots or slashes, not {variant!r}")
        if not is_ordinary((naming := cls(stem, variant)).single):
            raise ValueError(f"stem and variant give {naming.single!r}, which is no file name here")
        return naming

    @property
    def single(self) -> str:
        return f"{self.stem}{self._tag}{SUFFIX}"

    @property
    def index(self) -> str:
        return f"{self.stem}{SUFFIX}.index{self._tag}.json"

    @property
    def index_wins(self) -> bool:
        """Whether its library reads the index where the single file is there too."""
        return self.stem == USUAL_STEMS[1]

    @property
    def older_index(self) -> str:
        """The name that older versions of diffusers gave to a variant's index."""
        return f"{self.stem}{SUFFIX}{self._tag}.index.json"

    def shards(self, count: int) -> list[str]:
        if count == 1:
            return [self.single]
        start = f"{self.stem}{self._tag}"
        return [f"{start}-{number:05}-of-{count:05}{SUFFIX}" for number in range(1, count + 1)]

    def is_shard(self, name: str) -> bool:
        pattern = re.escape(self.stem + self._tag) + SHARD_NUMBERS + re.escape(SUFFIX)
        return bool(re.fullmatch(pattern, name))

    @property
    def _tag(self) -> str:
        return "" if self.variant is None else f".{self.variant}"


def is_usual_single(name: str) -> bool:
    """Whether a library would load this file as a checkpoint by itself."""
    stem, *variant = name.removesuffix(SUFFIX).split(".")
    return stem in USUAL_STEMS and len(variant) <= 1 and not re.search(SHARD_NUMBERS, name)


def overrules_single(files: Collection[str]) -> bool:
    """Whether a save wrote the index of these files, and has yet to remove the single file."""
    return any(it.startswith(HIDDEN_PREFIX) and it.endswith(OVERRULING) for it in files)


def single_of_index(name: str) -> str | None:
    """What an index's checkpoint is called as one file. None if the name is not an index's."""
    found = _INDEX.fullmatch(name)
    return found and f"{found[1]}{found[2] or ''}{SUFFIX}"


def usual_pickle(names: Collection[str], variant: str | None) -> str | None:
    """The pickle, or the index of pickles, that a library would load from a folder."""
    return next((it for it in usual_pickles(variant) if it in names), None)


def usual_pickles(variant: str | None) -> list[str]:
    tag = "" if variant is None else f".{variant}"
    forms = (f"{tag}.bin", f".bin.index{tag}.json", f".bin{tag}.index.json")
    return [stem + form for stem in _PICKLE_STEMS for form in forms]
