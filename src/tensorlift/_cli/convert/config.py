"""Keeping a model's config.json true. Only the values change, and every other byte stays."""

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import closing
from typing import NamedTuple

from tensorlift._cli.convert.edits import DTYPE_NAMES, code_of
from tensorlift._format.choice import CONFIG, WEIGHTS_KEY
from tensorlift._format.index import MAX_INDEX_BYTES
from tensorlift._storage.tree import Tree
from tensorlift._text import listed, printable
from tensorlift.errors import FormatError

_TOKEN = re.compile(r'("(?:[^"\\]|\\.)*+")(\s*:)?|[{}\[\]]')
_DTYPE_KEYS = ("dtype", "torch_dtype")
_NO_MODELS = re.compile("quant|compress")
# Configs that differ in one of these cannot fit the same weights.
_DEFINING = re.compile(
    r"model_type|_class_name|quantization_config|(.*_)?(size|layers?|heads?|dim|channels|experts)"
)


class Config(NamedTuple):
    name: str  # For messages.
    content: bytes
    settings: Mapping[str, object]
    fault: str | None = None  # Why it has no settings.

    def check_valid(self) -> None:
        if self.fault:
            raise FormatError(
                f"{printable(self.name)}: {self.fault}, so it cannot be made to follow --dtype. "
                "Mend it, or pass the checkpoint's own file or index and another DST."
            )

    def check_fits_weights_of(self, source: "Config") -> None:
        ours, theirs = self.settings, source.settings
        shared = (key for key in ours if key in theirs or key == "quantization_config")
        if differing := [k for k in shared if _DEFINING.fullmatch(k) and ours[k] != theirs.get(k)]:
            raise ValueError(
                f"{printable(self.name)}: it describes another model than SRC's, with another "
                f"{listed(differing)}. Remove it to have SRC's copied, or choose another DST."
            )


def read_config(tree: Tree, folder: str) -> Config | None:
    name = tree.name(key := tree.inside(folder, CONFIG))
    try:
        with closing(tree.open(key)) as file:
            content = bytes(file.read(0, min(file.size, MAX_INDEX_BYTES)))
    except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
        return None
    except (PermissionError, FormatError):
        return Config(name, b"", {}, "it cannot be read") if tree.names(folder) else None
    try:
        document = json.loads(content)
    except (ValueError, RecursionError) as error:
        return Config(name, content, {}, f"it is not valid JSON ({printable(str(error))})")
    return Config(name, content, document if isinstance(document, dict) else {})


def stated_dtype(config: Mapping[str, object]) -> str | None:
    """The code of the dtype that it gives for the whole model."""
    return next(filter(None, (code_of(str(config.get(key))) for key in _DTYPE_KEYS)), None)


def edit_config(content: bytes, dtype: str | None, entry: str) -> bytes:
    """`dtype` is the code of the new weights, and `entry` their new file or index."""
    encoding: str = json.detect_encoding(content)
    if encoding == "utf-16":  # Its byte order mark must stay as it is.
        encoding += "-le" if content[0] == 0xFF else "-be"
    text = content.decode(encoding)
    parts, end = [], 0
    for path, found in _strings(text):
        value = json.loads(found[1])
        if dtype and _is_dtype_of_weights(path) and code_of(value) not in (None, dtype):
            new = "torch." * value.startswith("torch.") + DTYPE_NAMES[dtype][0]
        elif path == (WEIGHTS_KEY,) and value != entry:
            new = entry
        else:
            continue
        parts += [text[end : found.start()], json.dumps(new)]
        end = found.end()
    return "".join([*parts, text[end:]]).encode(encoding)


def _is_dtype_of_weights(path: tuple[str, ...]) -> bool:
    """Whether this key is the dtype of the model, or of one inside it, as `text_config` is."""
    return path[-1] in _DTYPE_KEYS and all(
        it.endswith(("_config", "encoder", "decoder", "generator")) and not _NO_MODELS.search(it)
        for it in path[:-1]
    )


def _strings(text: str) -> Iterator[tuple[tuple[str, ...], re.Match[str]]]:
    """Each string value of a valid JSON object, with the keys that lead to it."""
    keys: list[str] = []
    for found in _TOKEN.finditer(text):
        if found[2]:
            keys[-1] = json.loads(found[1])
        elif found[1]:
            yield tuple(keys), found
        elif found[0] in "{[":
            keys.append("")
        else:
            keys.pop()
