"""What a save may replace: a checkpoint of its own kind, and no file of another checkpoint."""

import errno
from collections.abc import Iterable, Sequence
from contextlib import closing, suppress

from tensorlift._format.layout import Layout
from tensorlift._format.names import SUFFIX, Naming, single_of_index
from tensorlift._format.state import STATE_KEY, Kind, kind_of_file
from tensorlift._storage.sink import Destination
from tensorlift._storage.tree import Tree
from tensorlift._text import quoted
from tensorlift.errors import FormatError, TransferError, _os_error

_KINDS = {"weights": "plain weights", "state": "a training state"}
# Nothing is there, or nothing that can be judged. A save needs no right to read.
_UNREADABLE = (
    FileNotFoundError,
    NotADirectoryError,
    IsADirectoryError,
    PermissionError,
    FormatError,
)


def check_replaceable(destination: Destination, layouts: Sequence[Layout]) -> None:
    """Call it while the location's lock is held, where it has one."""
    if destination.force:
        return
    (refusal,) = destination.tree.each(lambda it: _refusal(destination, it), [layouts])
    if refusal:
        raise _os_error(errno.EEXIST, refusal, destination.name)


def _refusal(destination: Destination, layouts: Sequence[Layout]) -> str | None:
    tree = destination.tree
    if naming := destination.naming:
        folder, single = destination.key, naming.single
        way_out = 'Give this save a stem= of its own, such as stem="{}", or another folder'
    else:
        folder, single = tree.split(destination.key)
        naming = Naming(single.removesuffix(SUFFIX), None)
        way_out = "Save under another name, or remove that checkpoint first"
    indexed: list[str] = []
    with suppress(*_UNREADABLE):
        indexed = tree.files_of_index(tree.inside(folder, naming.index))
    written = naming.shards(len(layouts)) if len(layouts) > 1 else []

    kind: Kind = "state" if STATE_KEY in (layouts[0].metadata or {}) else "weights"
    # Shards whose index is lost or damaged still have their usual names.
    for names in ([single], indexed or written[:1]):
        if (old := _kind_of(tree, folder, names)) not in (None, kind):
            stem = "state" if kind == "state" and naming.stem != "state" else "weights"
            return (
                f"It holds {_KINDS[str(old)]}, which saving {_KINDS[kind]} would destroy. "
                + way_out.format(stem)
            )
    if destination.naming and (index := _other_index_of(tree, folder, naming, written, indexed)):
        return (
            f"Saving would overwrite shards of another checkpoint, that of {quoted(index)}. "
            + way_out.format("new")
        )
    return None


def _kind_of(tree: Tree, folder: str, names: Iterable[str]) -> Kind | None:
    """That of the first of a checkpoint's files that tells."""
    for name in names:
        with suppress(*_UNREADABLE), closing(tree.open(tree.inside(folder, name))) as file:
            if kind := kind_of_file(file.size, file.read):
                return kind
    return None


def _other_index_of(
    tree: Tree, folder: str, naming: Naming, written: Sequence[str], indexed: Sequence[str]
) -> str | None:
    """An index that names a file which the save would overwrite, and its own index does not."""
    if not (new := set(written).difference(indexed)):
        return None
    with suppress(*_UNREADABLE, TransferError):  # A save needs no right to list.
        present = tree.names(folder) or []
        for name in present if (new := new.intersection(present)) else ():
            other = single_of_index(name) not in (None, naming.single)
            if other and not new.isdisjoint(tree.shards_in(folder, name)):
                return name
    return None
