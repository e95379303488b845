"""Replacing a checkpoint in a folder that exists, whole or not at all.

New files are written under hidden names. Then one rename or one removal is the commit:

One file      Rename it into place (commit). In a folder, then remove the old index.
Shards        1. If the live index names none of the new shards' names, rename them into place.
                 Otherwise publish an index of the hidden names (commit), and then give each shard
                 its usual name as well.
              2. Publish the index of the usual names (commit, if step 1 was not).
              3. Remove an old single file. That wins over an index, so this is then the commit.

An old index may name the single file among its shards. Without that index, the file would pass for
the whole checkpoint. So an index of the hidden names that overrules it comes first (commit).

A sweep (see `sweep.py`) then removes what is obsolete. On Windows, another program can keep a file
from being replaced or removed, so all of them are tried before the first step.
"""

import contextlib
from collections.abc import Sequence

from tensorlift._format.names import OVERRULING, is_usual_single, overrules_single
from tensorlift._os.paths import folded
from tensorlift._storage.local.staging import LocalSave, Staging
from tensorlift._storage.local.sweep import note_files, sweep


class Replacement(Staging):
    def __init__(self, save: LocalSave) -> None:
        super().__init__(save, save.folder, save.single)
        self._old_shards: set[str] = set()
        self._index_mode: int | None = None

    def begin(self) -> None:
        super().begin()
        others = []
        if naming := self.save.naming:
            if not self.lock.inherited:
                sweep(self.folder, self.prefix, self.lock)
            self._old_shards = self.folder.files_of_index(naming.index) or set()
            others = [self.save.single, *sorted(self._old_shards), naming.index]
        modes = {name: self.folder.mode_to_keep(name) for name in [*self.save.final_names, *others]}
        # A file with a new name is as private as the checkpoint that it replaces.
        usual = next((mode for mode in modes.values() if mode is not None), None)
        modes = {name: usual if mode is None else mode for name, mode in modes.items()}
        self.modes = [modes[name] for name in self.save.final_names]
        self._index_mode = modes[naming.index] if naming else None

    def commit(self) -> None:
        save = self.save
        if save.naming:
            old = sorted(self._old_shards)
            self.folder.check_removable([save.single, save.naming.index, *save.final_names, *old])
            # An index that was copied for a variant may name another checkpoint's one file.
            files = [(name, name) for name in old if not is_usual_single(name)]
            files += zip(save.final_names, self.names, strict=True)
            note_files(self.folder, self.lock, [it for it in files if it[0] != save.single])
        if save.naming and self._single_is_a_part():
            self._commit_through_hidden_names(save.naming.index)
        elif save.index:
            self._commit_shards(save.index)
        else:
            self._commit_file(save.naming.index if save.naming else None)

    def _clear_up(self) -> None:
        if self.save.naming:
            sweep(self.folder, self.prefix, self.lock)
        else:
            super()._clear_up()

    def _replaces_a_shard(self) -> bool:
        return not set(map(folded, self._old_shards)).isdisjoint(map(folded, self.save.final_names))

    def _single_is_a_part(self) -> bool:
        old = set(map(folded, self._old_shards))
        return (len(old) > 1 and folded(self.save.single) in old) or overrules_single(old)

    def _commit_file(self, index: str | None) -> None:
        if index and self._replaces_a_shard():
            # It must not come to describe the new file.
            self.folder.remove(index)
            self.folder.sync()
        self.folder.rename(self.names[0], self.save.single)
        self.folder.sync()
        if index:
            self.folder.remove(index)
            self.folder.sync()

    def _commit_shards(self, index: str) -> None:
        if not self._replaces_a_shard():
            for hidden, name in zip(self.names, self.save.final_names, strict=True):
                self.folder.displace(hidden, name)
            return self._finish(index)
        self._commit_through_hidden_names(index)

    def _commit_through_hidden_names(self, index: str) -> None:
        if self._single_is_a_part():
            self.folder.rename(self.names[0], marked := self.token + OVERRULING)
            self.names[0] = marked
        try:
            self._publish_index(index, self.names)
            self._give_usual_names(index)
        except BaseException:
            # The fault may have passed, and weights in hidden files get lost when people copy.
            with contextlib.suppress(OSError):
                if self.folder.files_of_index(index) == set(self.names):
                    self._give_usual_names(index)
            raise

    def _give_usual_names(self, index: str) -> None:
        if overrules_single(self.names):
            self.folder.remove(self.save.single)
            self.folder.sync()
        for hidden, name in zip(self.names, self.save.final_names, strict=True):
            self.folder.remove(copy := f"{hidden}.copy")
            self.folder.duplicate(hidden, copy)
            self.folder.displace(copy, name)
        self._finish(index)

    def _finish(self, index: str) -> None:
        if self.save.index:
            self._publish_index(index, list(self.save.final_names))
            self.folder.remove(self.save.single)
        else:
            self.folder.sync()
            self.folder.remove(index)
        self.folder.sync()

    def _publish_index(self, index: str, names: Sequence[str]) -> None:
        self.folder.remove(hidden := f"{self.token}.index")
        self.folder.write(hidden, self.save.encoded_index(names), self._index_mode)
        self.folder.sync()
        self.folder.rename(hidden, index)
        self.folder.sync()
