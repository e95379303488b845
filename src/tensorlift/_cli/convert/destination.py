"""Where a conversion goes, and what it would replace there."""

import errno
import os
import posixpath
import re
from collections.abc import Collection

from tensorlift._format.names import SHARD_NUMBERS, SUFFIX, USUAL_STEMS, single_of_index
from tensorlift._storage.destination import find_destination
from tensorlift._storage.remote.sink import BucketDestination
from tensorlift._storage.resolve import is_url, locate
from tensorlift._storage.sink import Destination
from tensorlift._text import listed, printable, quoted

_SHARD_NUMBERS = re.compile(SHARD_NUMBERS + r"(?=\.)")


def choose_destination(
    location: str, sources: Collection[str], stem: str | None, variant: str | None
) -> Destination:
    """A folder keeps the stem that the source's library looks for, and in place any stem."""
    if location.endswith(SUFFIX):
        return find_destination(location, stem or "model", variant or None, None)
    folder, file = posixpath.split(min(sources))
    label = _SHARD_NUMBERS.sub("", file).removesuffix(SUFFIX)
    usual = next(filter(label.startswith, USUAL_STEMS), None)
    if file.endswith(SUFFIX) and _folder_name(folder) == _folder_name(location):
        base, _, tag = label.rpartition(".")
        has_variant = base in USUAL_STEMS or tag in ("fp16", "bf16", "fp32")
        if has_variant and variant is None and stem is None:
            raise ValueError(
                f"{printable(min(sources))}: it is the variant {quoted(tag)}. Pass that to "
                "--to-variant to replace it, or '' to write the folder's main checkpoint."
            )
        usual = base if has_variant else label
    return find_destination(location, stem or usual or "model", variant or None, None)


def check_may_replace(destination: Destination, sources: Collection[str], force: bool) -> None:
    tree, key = (
        (destination.tree, destination.key)
        if isinstance(destination, BucketDestination)
        else locate(destination.name)
    )
    if naming := destination.naming:
        folder, names = key, tree.names(key) or []
        shards = list(filter(naming.is_shard, names))
        taken = bool(shards) or any(
            tree.exists(tree.inside(key, it)) for it in (naming.single, naming.index)
        )
    else:
        folder, file = posixpath.split(key)
        taken = tree.exists(key)
        shards = [file] if taken and _SHARD_NUMBERS.search(file) else []
        # A single file would hide the shards of the same name.
        taken = taken or file in map(single_of_index, tree.names(folder) or ())

    here = _folder_name(tree.name(folder))
    read = {posixpath.basename(it) for it in sources if _folder_name(posixpath.dirname(it)) == here}
    own_checkpoint = read.intersection(shards) if naming else any(map(_SHARD_NUMBERS.search, read))
    if own_checkpoint and (lost := sorted(set(shards) - read)):
        raise ValueError(
            f"{printable(destination.name)}: that would replace {listed(lost)}, a part of the "
            "source's checkpoint that is not being read. Choose another DST."
        )
    if taken and not force:
        cause = "A checkpoint is there already. Pass --force to replace it"
        raise FileExistsError(errno.EEXIST, cause, destination.name)


def _folder_name(folder: str) -> str:
    return folder.rstrip("/") if is_url(folder) else os.path.realpath(os.path.expanduser(folder))
