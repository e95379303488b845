"""A save to a filesystem that cannot rename, such as Mountpoint for Amazon S3.

The files are written under their final names, and the index last. An unfinished file is too short
to load. Nothing can be replaced whole that way, so only a new checkpoint can be saved.
"""

import errno

from tensorlift._storage.local.staging import LocalSave, Staging


class InPlace(Staging):
    def __init__(self, save: LocalSave) -> None:
        super().__init__(save, save.folder, save.single)
        self.names = list(save.final_names)
        self._unfinished: list[str] = []

    def begin(self) -> None:
        save = self.save
        if save.naming:
            self.folder.make()
        super().begin()
        for name in [save.single, *([save.naming.index] if save.naming else [])]:
            if self.folder.status(name):
                raise FileExistsError(
                    errno.EEXIST,
                    f"This filesystem cannot rename, so {name!r} cannot be replaced safely (remove "
                    "it first, or save to a new name or to the bucket's URL)",
                )
        for name in self.names:  # Shards of a killed save.
            self.folder.remove(name)
        self._unfinished = [*([save.index] if save.index else []), *self.names]

    def commit(self) -> None:
        if self.save.index:
            self.folder.write(self.save.index, self.save.encoded_index(self.names), None)
        self._unfinished = []
        self.folder.sync()

    def _clear_up(self) -> None:
        for name in self._unfinished:
            self.folder.remove(name)
