"""The names of a checkpoint's files, and which of a folder's files is the checkpoint."""

import re
from collections.abc import Callable, Collection
from dataclasses import dataclass

from tensorlift._text import listed, printable, quoted
from tensorlift.errors import FormatError

NO_CHECKPOINT = "No checkpoint to open"
SUFFIX = ".safetensors"
PICKLE_SUFFIXES = (".bin", ".pt", ".pth", ".pth.tar", ".ckpt")
# Of transformers, diffusers and peft.
USUAL_STEMS = ("model", "diffusion_pytorch_model", "adapter_model")
# A save to a bucket may put a token of its own before the numbers.
SHARD_NUMBERS = "(-[0-9a-f]{8})?-[0-9]+-of-[0-9]+"

_INDEX = re.compile(r"(.+)\.safetensors\.index(\.[^.]+)?\.json", re.DOTALL)
_NUMBERED_SHARD = re.compile(r"-\d+-of-\d+(\.[^.]+)?\.safetensors\Z")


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
        return cls(stem, variant)

    @property
    def single(self) -> str:
        return f"{self.stem}{self._tag}{SUFFIX}"

    @property
    def index(self) -> str:
        return f"{self.stem}{SUFFIX}.index{self._tag}.json"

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


def single_of_index(name: str) -> str | None:
    """What an index's checkpoint is called as one file. None if the name is not an index's."""
    found = _INDEX.fullmatch(name)
    return found and f"{found[1]}{found[2] or ''}{SUFFIX}"


def choose_checkpoint(
    folder: str,
    names: Collection[str],
    variant: str | None,
    files_of_index: Callable[[str], Collection[str]],
) -> str:
    """The name of the one file or index to open."""
    candidates = _candidates(names, files_of_index)
    if variant is not None:
        chosen = [name for label, name in candidates.items() if label.endswith(f".{variant}")]
    else:
        # `model.fp16` is a variant of `model`, and so not the default where both exist.
        chosen = [
            name for label, name in candidates.items() if label.rpartition(".")[0] not in candidates
        ]
    if len(chosen) == 1:
        return chosen[0]

    if chosen:
        cause = f"it holds several checkpoints: {listed(chosen)}. Pass one's path, or variant=."
    elif candidates:
        cause = f"it has no variant {quoted(str(variant))}, only {listed(candidates.values())}."
    else:
        cause = _why_none(names)
    raise FormatError(f"{NO_CHECKPOINT}: {printable(folder)}: {cause}")


def _candidates(
    names: Collection[str], files_of_index: Callable[[str], Collection[str]]
) -> dict[str, str]:
    """From a stem with its variant, such as `model.fp16`, to the file that opens it."""
    visible = sorted(name for name in names if not name.startswith("."))
    indexes = {m[1] + (m[2] or ""): m[0] for m in map(_INDEX.fullmatch, visible) if m}
    singles = [n for n in visible if n.endswith(SUFFIX) and not _NUMBERED_SHARD.search(n)]
    shards = {file for index in indexes.values() if singles for file in files_of_index(index)}
    # A single file wins over an index of the same stem, as in transformers.
    return indexes | {name.removesuffix(SUFFIX): name for name in singles if name not in shards}


def _why_none(names: Collection[str]) -> str:
    if shards := sorted(name for name in names if _NUMBERED_SHARD.search(name)):
        return (
            f"it has the shards {listed(shards)} but no index. If they are complete, pass a list "
            "of their paths."
        )
    if "model_index.json" in names:
        return "it is a diffusers pipeline. Pass the folder of one of its components."
    if pickles := sorted(name for name in names if name.endswith(PICKLE_SUFFIXES)):
        return (
            f"it has no {SUFFIX} file, only {listed(pickles)}. Loading never unpickles; pass one "
            "to `tensorlift convert`."
        )
    return f"it has no {SUFFIX} file and no shard index."
