"""A local folder as one more tree, so that a tool can look around in any location."""

import os

from tensorlift._storage.remote import is_url
from tensorlift._storage.remote.trees import Tree, tree_of
from tensorlift._storage.shards import local_path
from tensorlift._storage.source import Source


class LocalTree(Tree):
    def name(self, key: str) -> str:
        return key

    def open(self, key: str) -> Source:
        return Source.from_path(key)

    def exists(self, key: str, size: int | None = None) -> bool:
        return os.path.lexists(key)

    def names(self, folder: str) -> list[str] | None:
        return os.listdir(folder or ".") if os.path.isdir(folder or ".") else None


def locate(location: str) -> tuple[Tree, str]:
    return tree_of(location, None) if is_url(location) else (LocalTree(), local_path(location))
