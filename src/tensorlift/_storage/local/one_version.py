"""Whether shards that were opened one by one, with no index, belong to one version."""

import os
from collections.abc import Sequence
from pathlib import Path

from tensorlift._format.names import HIDDEN_PREFIX
from tensorlift._format.one_save import check_listed
from tensorlift._storage.local.source import LocalTree
from tensorlift._storage.tree import Shard
from tensorlift._text import printable
from tensorlift.errors import TransferError


def check_one_version(shards: Sequence[Shard]) -> None:
    """For open files of a folder. `replacement.py` says in which order a save changes them."""
    for _, header in shards:
        if header.checksums:
            header.checksums.check_header()
    if len(shards) < 2:
        return
    # A mirror has checked its files, and each is held to its version.
    if all(source.remote_version is None for source, _ in shards):
        _check_not_replaced(shards)
    check_listed({source.name: header for source, header in shards})


def _check_not_replaced(shards: Sequence[Shard]) -> None:
    first = shards[0].source.name
    if _is_being_renamed(Path(first)):
        raise TransferError(
            f"{printable(first)}: a save is replacing the checkpoint, or was cut off while it did. "
            "Load it again."
        )
    for source, _ in shards:
        if not LocalTree().still_holds(source.name, source):
            raise TransferError(
                f"{printable(source.name)}: it was replaced while the checkpoint was being opened. "
                "Load it again."
            )


def _is_being_renamed(shard: Path) -> bool:
    """While its index names hidden files, some shards of the usual names are old and some new."""
    names = os.listdir(shard.parent)
    return any(name.startswith(HIDDEN_PREFIX) for name in names) and any(
        f'"{HIDDEN_PREFIX}'.encode() in shard.with_name(name).read_bytes()
        for name in names
        if ".safetensors.index." in name and shard.name.startswith(name.partition(".")[0] or "/")
    )
