"""Which config.json describes each converted checkpoint, and what it is to say afterwards.

DST keeps a config that it has, and otherwise gets SRC's. Either then states the result's dtype.
"""

import posixpath
from collections.abc import Collection, Mapping

from tensorlift._cli.convert.config import Config, edit_config, read_config, stated_dtype
from tensorlift._cli.convert.find_pickles import TreeKey
from tensorlift._cli.convert.jobs import ADAPTER, ConvertJob
from tensorlift._cli.convert.rewrite import Rewrite
from tensorlift._format.choice import CONFIG, WEIGHTS_KEY, as_candidate
from tensorlift._format.names import SUFFIX, USUAL_STEMS, Naming
from tensorlift._text import listed, printable

_ABOUT_THE_SAVE = ("dtype", WEIGHTS_KEY, "_version", "_name_or_path")  # The ends of keys.


class ModelConfigs:
    def __init__(self, dst: TreeKey, copied: Collection[str], dtype: str | None) -> None:
        self._dst, self._copied, self._dtype = dst, copied, dtype
        self.edited: dict[str, bytes] = {}  # By their paths within DST.
        self.notes: list[str] = []

    def follow(self, job: ConvertJob, rewrite: Rewrite) -> None:
        naming = rewrite.target.destination.naming
        path = posixpath.join(job.path, CONFIG)
        origin = _config_of_source(job)
        if origin and self._dtype:
            origin.check_valid()
        if not naming:
            self._note_dtype_beside(rewrite.target.entry(files=1))
            return
        config = origin if path in self._copied else self._own_config(job.path, naming)
        if not config:
            return
        if self._dtype:
            config.check_valid()
        if origin and config is not origin:
            self._compare(config, origin)
        if rewrite.names.changed and (gone := rewrite.names.gone_from(config.settings)):
            cause = f"it is stale: it names {listed(gone)}, which the result lacks"
            self.notes.append(f"{printable(config.name)}: {cause}")
        # Without a cast, DST's own config may still speak of the weights that were there before.
        stated = origin and stated_dtype(origin.settings)
        dtype = self._dtype or (stated if stated != stated_dtype(config.settings) else None)
        entry = rewrite.target.entry(len(rewrite.layouts))
        if config.settings and (new := edit_config(config.content, dtype, entry)) != config.content:
            self.edited[path] = new

    def _note_dtype_beside(self, file: str) -> None:
        """Where DST is one file, no other file changes."""
        if not self._dtype or file.removesuffix(SUFFIX) not in USUAL_STEMS[:2]:
            return
        config = read_config(self._dst.tree, self._dst.tree.split(self._dst.key)[0])
        if config and stated_dtype(config.settings) not in (None, self._dtype):
            cause = "it is stale: it states the old dtype. It follows only where DST is a folder"
            self.notes.append(f"{printable(config.name)}: {cause}")

    def _own_config(self, path: str, naming: Naming) -> Config | None:
        """The one that DST has, if the checkpoint of this name is what it describes."""
        tree = self._dst.tree
        folder = tree.inside(self._dst.key, path) if path else self._dst.key
        if CONFIG not in (names := tree.names(folder) or ()):
            return None
        config, label = read_config(tree, folder), naming.single.removesuffix(SUFFIX)
        weights = config and config.settings.get(WEIGHTS_KEY)
        if named := as_candidate(posixpath.basename(str(weights))):
            return config if label == named.label else None
        has_rivals = any(it.label != label for it in tree.listing(folder, names).candidates)
        is_the_model = label in USUAL_STEMS[:2] or not (has_rivals or naming.stem == ADAPTER)
        return config if is_the_model else None

    def _compare(self, own: Config, origin: Config) -> None:
        own.check_fits_weights_of(origin)
        if differing := _differing(own.settings, origin.settings):
            cause = f"it stays, though it differs from SRC's in {listed(differing)}"
            self.notes.append(f"{printable(own.name)}: {cause}")


def _config_of_source(job: ConvertJob) -> Config | None:
    folder, is_adapter = job.folder, job.candidate and job.candidate.stem == ADAPTER
    if not folder or not job.is_default or is_adapter or CONFIG not in folder.files:
        return None
    return read_config(folder.tree, folder.key)


def _differing(ours: Mapping[str, object], theirs: Mapping[str, object]) -> list[str]:
    def differs(key: str) -> bool:
        a, b = ours.get(key), theirs.get(key)
        if isinstance(a, dict) and isinstance(b, dict):
            return bool(_differing(a, b))
        return a != b and not key.endswith(_ABOUT_THE_SAVE)

    return sorted(filter(differs, {*ours, *theirs}))
