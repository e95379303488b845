"""A first save, whose folder appears only once it holds the whole checkpoint.

Programs take the newest folder for the newest checkpoint, so a killed save must leave none.

1. The files are written under hidden names, in the nearest folder that exists. The lock is there.
2. They move into a hidden folder, with their index.
3. That folder is renamed (commit).

Where someone has made the folder meanwhile, or the filesystem renames no folders, the files move
into it and are committed as a `Replacement`.
"""

import contextlib
import os
import shutil
from pathlib import Path

from tensorlift._os.files import replace
from tensorlift._storage.local.folder import LocalFolder
from tensorlift._storage.local.replacement import Replacement
from tensorlift._storage.local.staging import LocalSave, Staging
from tensorlift._storage.local.sweep import LOCK_SUFFIX, hidden_prefix


class NewFolder(Staging):
    def __init__(self, save: LocalSave, above: LocalFolder) -> None:
        inside = os.path.relpath(save.folder.real_path(), above.real_path())
        super().__init__(save, above, os.path.join(inside, save.single))
        self._paths = [above.path(name) for name in self.names]  # Where each file is now.

    def commit(self) -> None:
        missing = self.save.folder.missing()
        if not (missing and self._rename_folder(missing[-1])):
            self._move_files()

    def _rename_folder(self, topmost: str) -> bool:
        hidden, durable = self.folder.path(self.token), self.folder.durable
        inside = os.path.relpath(self.save.folder.path(""), topmost)
        built = LocalFolder(hidden if inside == "." else os.path.join(hidden, inside), durable)
        built.make()
        for number, name in enumerate(self.save.final_names):
            replace(self._paths[number], built.path(name))
            self._paths[number] = built.path(name)
        if self.save.index:
            built.write(self.save.index, self.save.encoded_index(list(self.save.final_names)), None)
        built.sync()
        try:
            replace(hidden, topmost)
        except OSError:
            return False
        LocalFolder(os.path.dirname(topmost), durable).sync()
        return True

    def _move_files(self) -> None:
        self.save.folder.make()
        with contextlib.closing(Replacement(self.save)) as there:
            there.begin()
            for path, name, mode in zip(self._paths, there.names, there.modes, strict=True):
                if mode is not None:
                    with contextlib.suppress(OSError):  # Not every filesystem has modes.
                        os.chmod(path, mode)
                replace(path, there.folder.path(name))
            there.commit()

    def _clear_up(self) -> None:
        super()._clear_up()
        if self.folder.status(self.token):
            shutil.rmtree(self.folder.path(self.token))


def wait_for_first_saves(save: LocalSave) -> None:
    """One may have begun before the folder was made, and must not land after this save."""
    target = Path(save.folder.real_path(), save.single)
    for above in target.parents[1:]:
        if os.path.lexists(above / (hidden_prefix(str(target.relative_to(above))) + LOCK_SUFFIX)):
            earlier = NewFolder(save, LocalFolder(str(above), save.folder.durable))
            # It may be another user's, in a folder that is not ours to change.
            with contextlib.suppress(PermissionError), contextlib.closing(earlier):
                earlier.begin()
