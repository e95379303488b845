"""Uploading the folder that a library's `save_pretrained` has written.

1. The weights go as any save to a bucket does, so each checkpoint there is whole, old or new.
2. The other files follow, except those by which a library knows a folder to be a model.
3. Those go last, from the deepest folder to the top one. A new folder that loads is thus complete.

An old folder has such files already, so `replacing` keeps loads from a mix of the two.
"""

import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tensorlift._format.choice import Candidate
from tensorlift._format.names import Naming
from tensorlift._frameworks import open_device
from tensorlift._load.reader import TensorReader
from tensorlift._save.api import save
from tensorlift._storage.local.source import LocalTree
from tensorlift._storage.remote.trees import StoreTree, tree_of
from tensorlift._storage.replacement import replacing
from tensorlift._storage.resolve import open_shard

# In the order of their upload.
_MARKERS = ("tokenizer_config.json", "adapter_config.json", "config.json", "model_index.json")


class FolderUpload:
    def __init__(self, url: str) -> None:
        """Refuses a URL that no save can go to, before the library has written anything."""
        if re.match("(https?|hf):", url, re.IGNORECASE):
            raise ValueError(
                "save_pretrained goes to a local path or a bucket, not to a web server or the Hub"
            )
        tree, self._key = tree_of(url, None, saving=True)
        assert isinstance(tree, StoreTree)
        self._tree = tree

    def upload(self, top: Path) -> None:
        def path_of(file: Path) -> str:
            return file.relative_to(top).as_posix()

        def put(file: Path) -> None:
            self._tree.put(self._key_of(file, top), file)

        others = {it for it in top.rglob("*") if it.is_file()}
        folders = sorted({it.parent for it in others})
        checkpoints = [(folder, *it) for folder in folders for it in _checkpoints_in(folder)]
        namings = {}
        for folder, candidate, files in checkpoints:
            others -= {folder / candidate.entry, *files}
            entry = path_of(folder / candidate.entry)
            namings[entry] = Naming.checked(candidate.stem, candidate.variant)
        markers = [it for it in others if it.name in _MARKERS]
        markers.sort(key=lambda it: (-len(it.parts), _MARKERS.index(it.name)))

        with replacing(self._tree, self._key, namings, {path_of(it): it for it in others}):
            for folder, candidate, files in checkpoints:
                self._save(self._key_of(folder, top), candidate, files)
            self._tree.each(put, others.difference(markers))
            for marker in markers:
                self._tree.each(put, [marker])

    def _save(self, key: str, candidate: Candidate, files: list[Path]) -> None:
        """From mappings of the files, so that it takes no memory."""
        tensors: dict[str, Any] = {}
        metadata: dict[str, str] = {}
        shard_bytes, host = 1, open_device("torch", None)
        for shard in map(open_shard, files):
            tensors |= TensorReader(shard).views(list(shard.header.entries), host)
            metadata |= shard.header.metadata or {}
            shard_bytes = max(shard_bytes, sum(it.nbytes for it in shard.header.entries.values()))
        save(
            tensors,
            f"{self._tree.name(key).rstrip('/')}/",
            metadata=metadata or None,
            max_shard_bytes=shard_bytes,
            stem=candidate.stem,
            variant=candidate.variant,
        )

    def _key_of(self, path: Path, top: Path) -> str:
        return "/".join(filter(None, [self._key, *path.relative_to(top).parts]))


def _checkpoints_in(folder: Path) -> Iterator[tuple[Candidate, list[Path]]]:
    tree = LocalTree()
    for candidate in tree.listing(str(folder), os.listdir(folder)).candidates:
        if candidate.usual_form:
            entry = folder / candidate.entry
            names = tree.files_of_index(str(entry)) if candidate.is_index else [candidate.entry]
            yield candidate, [folder / name for name in names]
