"""The index of a sharded checkpoint."""

import json
from collections.abc import Collection, Mapping
from typing import NoReturn

from tensorlift._format.entries import Entry
from tensorlift._format.lookalikes import SNIFF_BYTES, recognise
from tensorlift._text import listed, printable, quoted
from tensorlift.errors import FormatError

MAX_INDEX_BYTES = 256 << 20
MISSING_SHARD = "names a shard that is missing"


def encode_index(shards: Mapping[str, Mapping[str, Entry]]) -> bytes:
    """From each file's name and its entries, as transformers writes it."""
    total = sum(entry.nbytes for entries in shards.values() for entry in entries.values())
    weight_map = {name: file for file, entries in shards.items() for name in entries}
    index = {"metadata": {"total_size": total}, "weight_map": weight_map}
    return (json.dumps(index, indent=2, sort_keys=True) + "\n").encode()


class Index:
    """Which file holds each tensor. Every file name stays inside the index's folder."""

    def __init__(self, name: str, content: bytes | bytearray) -> None:
        self._name = name
        self._tensors: dict[str, set[str]] = {}
        for tensor, file in self._weight_map(content).items():
            if not isinstance(file, str):
                self._refuse(f"the file of tensor {quoted(tensor)} is not a string.")
            self._tensors.setdefault(file, set()).add(tensor)
        if not self._tensors:
            self._refuse("its `weight_map` is empty.")
        for file in self._tensors:
            if not _stays_inside(file):
                self._refuse(f"it names {quoted(file)}, which is not a file inside its folder.")

    @property
    def files(self) -> list[str]:
        return sorted(self._tensors)

    def check(self, shards: Mapping[str, Collection[str]]) -> None:
        """Raises unless each file holds exactly the tensors that the index gives it."""
        problems = []
        for file, held in shards.items():
            expected = self._tensors[file]
            if absent := expected.difference(held):
                problems.append(f"{quoted(file)} lacks {listed(sorted(absent))}")
            if len(held) > len(expected) - len(absent):
                extra = [name for name in held if name not in expected]
                problems.append(f"{quoted(file)} also holds {listed(extra)}")
        if problems:
            self._refuse(
                f"it disagrees with its shards: {'; '.join(problems[:8])}. They may come from "
                "different saves. To load the shards as they are, pass a list of their paths."
            )

    def _weight_map(self, content: bytes | bytearray) -> dict[str, object]:
        try:
            # From bytes, json detects a byte order mark and UTF-16, as Windows editors write them.
            document = json.loads(content)
        except (ValueError, RecursionError) as error:
            start = bytes(content[:SNIFF_BYTES])
            lookalike = None if b"{" in start[:8] else recognise(start)
            self._refuse(lookalike or f"it is not valid JSON: {printable(str(error))}.")
        if isinstance(document, dict):
            weight_map = document.get("weight_map")
            if isinstance(weight_map, dict):
                return weight_map
            # accelerate also takes the map by itself.
            if document and all(str(file).endswith(".safetensors") for file in document.values()):
                return document
        self._refuse("it has no `weight_map` from tensor names to files.")

    def _refuse(self, cause: str) -> NoReturn:
        raise FormatError(f"Invalid shard index: {printable(self._name)}: {cause}") from None


def _stays_inside(file: str) -> bool:
    """Judged by the name alone: shards in the Hub's cache are symlinks that lead elsewhere."""
    parts = file.replace("\\", "/").split("/")
    encodable = not any("\ud800" <= character <= "\udfff" for character in file)
    return (
        encodable
        and "\0" not in file
        and parts[0] != ""
        and ".." not in parts
        and parts[-1] not in ("", ".")
    )
