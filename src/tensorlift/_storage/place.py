"""`Place`: where a delta's file is, and from that where its base is."""

import errno
import os
from typing import NamedTuple

from tensorlift._encodings.delta.record import Base
from tensorlift._os.paths import absolute
from tensorlift._storage.local.source import LocalTree
from tensorlift._storage.tree import Tree


class Place(NamedTuple):
    tree: Tree
    key: str

    def fixed(self) -> "Place":
        """The same place after a change of the working folder."""
        return self._replace(key=absolute(self.key)) if isinstance(self.tree, LocalTree) else self

    def of_base(self, base: Base) -> "Place":
        """Beside the file as it was named or, if nothing is there, beside where its links lead."""
        named = self._beside(self.key, base)
        if isinstance(self.tree, LocalTree) and not self.tree.exists(named.key):
            real = self._beside(os.path.realpath(self.key), base)
            return real if self.tree.exists(real.key) else named
        return named

    def _beside(self, key: str, base: Base) -> "Place":
        if base.beside == "folder":
            key = self.tree.split(key)[0]
            if self.tree.split(key)[1] in (os.curdir, os.pardir):
                key = os.path.realpath(key) if isinstance(self.tree, LocalTree) else ""
            if not self.tree.split(key)[1]:
                raise FileNotFoundError(errno.ENOENT, "No folder is above the delta's", base.name)
        return Place(self.tree, self.tree.beside(key, base.name))
