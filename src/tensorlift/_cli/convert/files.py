"""Writing and removing a folder's files that a save knows nothing of, locally or in a bucket."""

import os
from collections.abc import Iterable, Iterator
from pathlib import PurePath

from tensorlift._format.names import HIDDEN_PREFIX
from tensorlift._os.files import create_file, replace, sync_file, sync_folder
from tensorlift._os.paths import real_path
from tensorlift._storage.local.folder import LocalFolder
from tensorlift._storage.local.sink import saving
from tensorlift._storage.remote.client import attempt, obstore
from tensorlift._storage.remote.trees import StoreTree
from tensorlift._storage.tree import Source, Tree

_PART_BYTES = 16 << 20
_UNPUBLISHED = ".copying"


def parts_of(source: Source) -> Iterator[bytes]:
    for at in range(0, source.size, _PART_BYTES):
        yield bytes(source.read(at, min(_PART_BYTES, source.size - at)))
    source.check_unchanged()


def put_file(tree: Tree, key: str, content: Iterable[bytes]) -> None:
    """The file appears whole. A link under its name is replaced, and not followed."""
    if isinstance(tree, StoreTree):
        return create(tree, key, content)
    folder = os.path.dirname(key) or "."
    hidden = os.path.join(folder, f"{HIDDEN_PREFIX}{os.urandom(8).hex()}{_UNPUBLISHED}")
    with saving(key):
        mode = os.stat(key).st_mode & 0o777 if os.path.exists(key) else None
        _write(hidden, content, mode)
        try:
            replace(hidden, key)
        finally:
            remove_file(tree, hidden)
        sync_folder(folder)


def create(tree: Tree, key: str, content: Iterable[bytes]) -> None:
    """Writes a new file under its own name, so that a kill may leave a part of a local one."""
    if isinstance(tree, StoreTree):
        attempt(tree.name(key), "save it", lambda: obstore().put(tree.store, key, iter(content)))
        return
    with saving(key):
        _write(key, content, None)
        sync_folder(os.path.dirname(key) or ".")


def _write(path: str, content: Iterable[bytes], mode: int | None) -> None:
    folder = LocalFolder(os.path.dirname(path), durable=True)
    folder.make()
    descriptor = create_file(path, mode)
    try:
        with open(descriptor, "wb") as file:
            file.writelines(content)
            file.flush()
            sync_file(descriptor)
    except BaseException:
        folder.discard([os.path.basename(path)])
        raise


def remove_file(tree: Tree, key: str) -> None:
    if isinstance(tree, StoreTree):
        tree.delete([key])
    else:
        folder, name = os.path.split(key)
        LocalFolder(folder, durable=False).remove(name)


def remove_unpublished(tree: Tree, folder: str) -> None:
    """What a killed `put_file` has left."""
    for name in tree.names(folder) or ():
        if name.startswith(HIDDEN_PREFIX) and name.endswith(_UNPUBLISHED):
            remove_file(tree, tree.inside(folder, name))


def leads_out(path: str, folder: str) -> bool:
    """Whether a link takes a local path out of the folder that it seems to be in."""
    return not PurePath(real_path(path)).is_relative_to(real_path(folder))
