"""Which files of a remote folder a library may want when it loads the model there.

A folder that can be listed gives all that it holds, except what no load reads. In one that cannot,
the usual names are tried. Either way, the files that those name are then added.
"""

import errno
import json
import posixpath
import re
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from tensorlift._format.index import MAX_INDEX_BYTES, stays_inside
from tensorlift._format.names import SUFFIX, USUAL_STEMS, Naming, usual_pickles
from tensorlift._storage.place import Place
from tensorlift._storage.remote.source import RemoteSource
from tensorlift._storage.remote.trees import StoreTree, WebTree
from tensorlift._storage.replacement import check_not_halfway
from tensorlift._storage.repository import TRAINING_STEP
from tensorlift._storage.tree import Source, Tree
from tensorlift._text import printable, quoted
from tensorlift.errors import FormatError, TransferError, _os_error

_MOST_NAMES = 10_000
_LARGEST_SMALL_BYTES = 256 << 20

_USUAL_NAMES = """config.json generation_config.json model_index.json adapter_config.json
    scheduler_config.json quantization_config.json tokenizer.json tokenizer_config.json
    special_tokens_map.json added_tokens.json vocab.json vocab.txt merges.txt tokenizer.model
    spiece.model sentencepiece.bpe.model spm.model source.spm target.spm tekken.json normalizer.json
    chat_template.jinja chat_template.json preprocessor_config.json processor_config.json
    video_preprocessor_config.json""".split()  # noqa: SIM905
# Weights in other formats, the state of a training, data, and the pictures of a model card.
_UNUSED = re.compile(
    r"(?is)\..*|(optimizer|rng_state|events\.out|pytorch_model|consolidated).*(?<!\.json)"
    r"|(diffusion_pytorch_model|adapter_model|openvino).*\.bin|.*\.bin\..*json"
    r"|.*\.(ckpt|pth|h5|msgpack|ot|onnx|onnx_data|gguf|tflite|distcp|parquet|arrow|jsonl|log|zip"
    r"|tar|gz|png|jpe?g|gif|webp|mp4|wav|pdf)"
)
# A subfolder without one of these is no part of the model.
_OF_A_MODEL = re.compile(r"(?s).*(config.*\.json|\.jinja|\.py|\.safetensors)")
_INDEX = re.compile(r"(?s).*\.(safetensors|bin)\.(.+\.)?index\.(.+\.)?json")
_RELATIVE_IMPORT = re.compile(rb"^\s*(?:from|import)\s+\.(\w+)", re.MULTILINE)


class Wanted(NamedTuple):
    """What a call says about the files that it needs."""

    subfolder: str = ""
    variant: str | None = None
    pickles: bool = False  # Whether they may stand in where a folder has no safetensors.
    safetensors: bool = True  # False to take the pickles in any case.
    named: tuple[str, ...] = ()  # Of any size and kind.


class ModelFiles:
    """The open files, by their paths from the top folder. They are of one version."""

    def __init__(self, tree: Tree, key: str, wanted: Wanted) -> None:
        self._tree, self._key, self._wanted = tree, key, wanted
        self.sources: dict[str, Source] = {}
        self.contents: dict[str, bytes] = {}  # Of the files that had to be read.
        self._tried: set[str] = set()
        self._denied: PermissionError | None = None

    def add_file(self, name: str) -> None:
        self._open([name], guessed=False)

    def add_folder(self) -> None:
        start = posixpath.normpath(self._wanted.subfolder or ".")
        level = ["" if start == "." else self._checked(start, "subfolder=")]
        self._open([posixpath.join(level[0], it) for it in self._wanted.named], guessed=False)
        is_top = True
        while level:
            listings = self._tree.each(self._list, level)
            below: list[str] = []
            for folder, (names, folders) in zip(level, listings, strict=True):
                if is_top or names is None or any(map(_OF_A_MODEL.fullmatch, names)):
                    self._add_files(folder, names)
                    found = self._components(folder) if names is None else folders
                    below += [posixpath.join(folder, it) for it in found]
            self._count(below)
            level, is_top = below, False
        if not self.sources:
            cause = "No file of a model is there"
            raise self._denied or _os_error(
                errno.ENOENT, cause, self._tree.name(self._key_of(start))
            )
        if isinstance(self._tree, StoreTree | WebTree):  # A web server may serve a bucket.
            check_not_halfway(self._tree, self._key, self.sources)
        self._check_not_replaced()

    def reopen(self, path: str) -> Source:
        """The same version of a file, for one load."""
        source = self.sources[path]
        if isinstance(source, RemoteSource) and source.may_change:
            return source.reopened()
        return self._tree.open(self._key_of(path))

    def place_of(self, path: str) -> Place:
        return Place(self._tree, self._key_of(path))

    def _list(self, folder: str) -> tuple[list[str] | None, list[str]]:
        key = self._key_of(folder)
        if (names := self._tree.names(key)) is None:
            return None, []
        folders = [it for it in self._tree.folders(key) if _is_plain(it)]
        files = [it for it in names if _is_plain(it) and it not in folders]
        return files, [it for it in folders if not TRAINING_STEP.fullmatch(it)]

    def _add_files(self, folder: str, listed: list[str] | None) -> None:
        def inside(names: Iterable[str]) -> list[str]:
            return [posixpath.join(folder, it) for it in names if listed is None or it in listed]

        variants = list(dict.fromkeys([self._wanted.variant, None]))
        if listed is None:
            usual = [*_USUAL_NAMES, *(name for it in variants for name in _usual_weights(it))]
            self._open(inside(usual), guessed=True)
        else:
            used = (it for it in listed if it.endswith(SUFFIX) or not _UNUSED.fullmatch(it))
            paths = [posixpath.join(folder, it) for it in used]
            self._open(paths, guessed=False, most_bytes=_LARGEST_SMALL_BYTES)
        for variant in variants if self._wanted.pickles else ():
            if self._wanted.safetensors and self._has_any(inside(_usual_weights(variant))):
                return
            self._open(pickles := inside(usual_pickles(variant)), guessed=listed is None)
            if self._has_any(pickles):
                return

    def _has_any(self, paths: Iterable[str]) -> bool:
        return not self.sources.keys().isdisjoint(paths)

    def _open(self, paths: Iterable[str], guessed: bool, most_bytes: int | None = None) -> None:
        """And what they name. Many servers deny access to a guessed name that is absent."""

        def open_one(path: str) -> list[str]:
            try:
                source = self._tree.open(self._key_of(self._checked(path, "the call")))
            except (FileNotFoundError, PermissionError) as error:
                if not guessed:
                    raise
                self._denied = error if isinstance(error, PermissionError) else self._denied
                return []
            if most_bytes and source.size > most_bytes and not path.endswith(SUFFIX):
                return []
            self.sources[path] = source
            return list(self._named_by(path))

        if not (new := [it for it in dict.fromkeys(paths) if it not in self._tried]):
            return
        self._count(new)
        self._tried.update(new)
        named = [it for found in self._tree.each(open_one, new) for it in found]
        # A missing shard is the library's to report: its index may be that of an unused variant.
        self._open(named, guessed=True)

    def _named_by(self, path: str) -> Iterator[str]:
        folder, name = posixpath.split(path)
        found: Iterable[object] = ()
        if _INDEX.fullmatch(name):
            found = _mapping(self._document(path).get("weight_map")).values()
        elif name.endswith(".py"):
            found = (f"{it.decode()}.py" for it in _RELATIVE_IMPORT.findall(self._content(path)))
        elif name.endswith("config.json"):
            document = self._document(path)
            found = [document.get("transformers_weights"), *_modules(document.get("auto_map"))]
        for file in dict.fromkeys(it for it in found if isinstance(it, str)):
            file = self._checked(file, self.sources[path].name)
            yield posixpath.normpath(posixpath.join(folder, file))

    def _components(self, folder: str) -> list[str]:
        """Those of a diffusers pipeline, which has no pipelines inside it."""
        path = posixpath.join(folder, "model_index.json")
        is_pipeline = path in self.sources and folder == self._wanted.subfolder.strip("/")
        parts = self._document(path).items() if is_pipeline else ()
        return [name for name, it in parts if isinstance(it, list) and any(it) and _is_plain(name)]

    def _document(self, path: str) -> dict[str, Any]:
        """Empty for a broken file, which is the library's to report."""
        try:
            return _mapping(json.loads(self._content(path)))
        except (ValueError, RecursionError):
            return {}

    def _content(self, path: str) -> bytes:
        if (source := self.sources[path]).size > MAX_INDEX_BYTES:
            raise FormatError(
                f"{printable(source.name)}: it has {source.size:,} bytes, and the limit is "
                f"{MAX_INDEX_BYTES:,}."
            )
        if path not in self.contents:
            self.contents[path] = bytes(source.read(0, source.size))
        return self.contents[path]

    def _check_not_replaced(self) -> None:
        """A save replaces an index before any shard that it names, and the configs after that."""

        def check(path: str) -> None:
            if not self._tree.still_holds(self._key_of(path), source := self.sources[path]):
                raise TransferError(
                    f"{printable(source.name)}: a save replaced it while the model was being "
                    "opened. Load it again."
                )

        self._tree.each(check, [it for it in self.contents if it.endswith(".json")])

    def _key_of(self, path: str) -> str:
        return self._key if path in ("", ".") else self._tree.inside(self._key, path)

    def _checked(self, path: str, named_by: str) -> str:
        if not stays_inside(path):
            raise FormatError(
                f"{printable(named_by)} names {quoted(path)}, which is not inside the folder."
            )
        return path

    def _count(self, more: list[str]) -> None:
        if len(self._tried) + len(more) > _MOST_NAMES:
            raise ValueError(
                f"{printable(self._tree.name(self._key))}: it has over {_MOST_NAMES:,} files or "
                "folders. Pass the folder of one model."
            )


def _is_plain(name: str) -> bool:
    """Whether a name from a listing is that of something visible in the folder itself."""
    return bool(re.fullmatch(r"[^./\\][^/\\]*", name)) and stays_inside(name)


def _usual_weights(variant: str | None) -> list[str]:
    namings = (Naming.checked(stem, variant) for stem in USUAL_STEMS)
    return [name for it in namings for name in (it.single, it.index, it.older_index)]


def _mapping(value: object) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}


def _modules(auto_map: object) -> Iterator[str]:
    """The files of a model's own classes. A name with "--" is that of another repository's."""
    for classes in _mapping(auto_map).values():
        for name in classes if isinstance(classes, list) else [classes]:
            if isinstance(name, str) and (found := re.fullmatch(r"(\w+)\.\w+", name)):
                yield f"{found[1]}.py"
