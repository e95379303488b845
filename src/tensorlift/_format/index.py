"""The index of a sharded checkpoint."""

import json
import re
from collections.abc import Callable, Mapping, Set
from typing import NamedTuple, NoReturn, Protocol

from tensorlift._format.entries import Entry
from tensorlift._format.lookalikes import SNIFF_BYTES, recognise
from tensorlift._os.paths import is_ordinary
from tensorlift._text import listed, printable, quoted
from tensorlift.errors import FormatError

MAX_INDEX_BYTES = 256 << 20
MISSING_SHARD = "names a shard that is missing"

_MEANT_AS_JSON = re.compile(rb'(?s).{0,7}[{\[]|.*"(metadata|weight_map)"')


def encode_index(shards: Mapping[str, Mapping[str, Entry]]) -> bytes:
    """The index as transformers writes it. `shards` has the entries of each file."""
    total = sum(entry.nbytes for entries in shards.values() for entry in entries.values())
    weight_map = {name: file for file, entries in shards.items() for name in entries}
    index = {"metadata": {"total_size": total}, "weight_map": weight_map}
    return (json.dumps(index, indent=2, sort_keys=True) + "\n").encode()


class Sized(Protocol):
    @property
    def stored_nbytes(self) -> int: ...


class Settlement(NamedTuple):
    repeated: dict[str, str]  # For each name that several files hold, the file whose copy counts.
    warning: str | None


class Index:
    """Which file holds each tensor. Every file name stays inside the index's folder."""

    def __init__(self, name: str, content: bytes | bytearray) -> None:
        self._name = name
        self._total_bytes: int | None = None
        self._tensors: dict[str, set[str]] = {}
        for tensor, file in self._weight_map(content).items():
            if not isinstance(file, str):
                self._refuse(f"the file of tensor {quoted(tensor)} is not a string.")
            self._tensors.setdefault(file, set()).add(tensor)
        if not self._tensors:
            self._refuse("its `weight_map` is empty.")
        for file in self._tensors:
            if not stays_inside(file):
                self._refuse(f"it names {quoted(file)}, which is not a file inside its folder.")

    @property
    def files(self) -> list[str]:
        return sorted(self._tensors)

    def tensors_of(self, file: str) -> set[str]:
        return self._tensors.get(file, set())

    def settle(
        self, shards: Mapping[str, Mapping[str, Sized]], equal: Callable[[str, str, str], bool]
    ) -> Settlement:
        """Compares the index with the tensors of each file, given in the order of `files`.

        transformers and diffusers take only the files' names from an index, and then all that the
        files hold. So does a load, unless that may give the wrong weights. `equal(name, a, b)`
        says whether two files hold the same tensor under that name.
        """
        if all(held.keys() == self._tensors[file] for file, held in shards.items()):
            return Settlement({}, None)
        holders: dict[str, list[str]] = {}
        for file, held in shards.items():
            for name in held:
                holders.setdefault(name, []).append(file)
        repeated = {
            name: self._copy_to_take(name, files, equal)
            for name, files in holders.items()
            if len(files) > 1
        }
        problems = []
        for file, held in shards.items():
            if absent := self._tensors[file].difference(held):
                problems.append(f"{quoted(file)} lacks {listed(sorted(absent))}")
            unlisted = (name for name in held if name not in self._tensors[file])
            if extra := [name for name in unlisted if repeated.get(name, file) == file]:
                problems.append(f"{quoted(file)} also holds {listed(extra)}")
        cause = f"it disagrees with its shards: {'; '.join(problems[:8])}."
        if self._weights_are_lost(shards, holders.keys()):
            self._refuse(
                f"{cause} They may come from different saves. To load the shards as they are, "
                "pass a list of their paths."
            )
        warning = f"{printable(self._name)}: {cause} A load takes what the shards hold."
        return Settlement(repeated, warning if problems else None)

    def _copy_to_take(
        self, name: str, files: list[str], equal: Callable[[str, str, str], bool]
    ) -> str:
        """The libraries take whichever copy they read last, whatever the index says."""
        named, last = [file for file in files if name in self._tensors[file]], files[-1]
        for other in named or files:
            if other != last and not equal(name, other, last):
                says = "names the first, while transformers and diffusers would take the second"
                self._refuse(
                    f"{quoted(other)} and {quoted(last)} hold different tensors named "
                    f"{quoted(name)}, and the index {says if named else 'names neither'}. Drop "
                    "the wrong copy with `tensorlift convert SHARD SHARD --force --exclude NAME`, "
                    "and let the index name the other."
                )
        return named[0] if named else last

    def _weights_are_lost(self, shards: Mapping[str, Mapping[str, Sized]], found: Set[str]) -> bool:
        """A name that no shard holds may be a mere leftover, such as that of a tied weight."""
        lacking = [file for file in shards if not self._tensors[file] <= found]
        nbytes = sum(it.stored_nbytes for held in shards.values() for it in held.values())
        if not lacking or self._total_bytes == nbytes:
            return False
        if self._total_bytes is not None and self._total_bytes > nbytes:
            return True
        return any(self._tensors[file].isdisjoint(shards[file]) for file in lacking)

    def _weight_map(self, content: bytes | bytearray) -> dict[str, object]:
        try:
            # From bytes, json detects a byte order mark and UTF-16, as Windows editors write them.
            document = json.loads(content)
        except (ValueError, RecursionError) as error:
            start = bytes(content[:SNIFF_BYTES])
            lookalike = None if _MEANT_AS_JSON.match(start) else recognise(start)
            self._refuse(lookalike or f"it is not valid JSON: {printable(str(error))}.")
        if isinstance(document, dict):
            weight_map = document.get("weight_map")
            if isinstance(weight_map, dict):
                match document:
                    case {"metadata": {"total_size": int(total)}}:
                        self._total_bytes = total
                return weight_map
            # accelerate also takes the map by itself.
            if document and all(str(file).endswith(".safetensors") for file in document.values()):
                return document
        self._refuse("it has no `weight_map` from tensor names to files.")

    def _refuse(self, cause: str) -> NoReturn:
        raise FormatError(f"Invalid shard index: {printable(self._name)}: {cause}") from None


def stays_inside(file: str) -> bool:
    """Whether the name stays in its folder. Links may leave it, as the Hub cache's do."""
    parts = file.replace("\\", "/").split("/")
    encodable = not any("\ud800" <= character <= "\udfff" for character in file)
    return (
        encodable
        and "\0" not in file
        and parts[0] != ""
        and ".." not in parts
        and parts[-1] not in ("", ".")
        and is_ordinary(file)
    )
