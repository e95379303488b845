"""Sharing tensors out among shards."""

import re
from collections.abc import Mapping


def split_into_shards(sizes: Mapping[str, int], max_shard_bytes: float) -> list[list[str]]:
    """The names in each of one or more shards. A tensor above the limit gets its own.

    The order comes from the names alone, with numbers compared as numbers so that layers stay
    together. Equal mappings thus give equal files, however they were built.
    """
    if sum(sizes.values()) <= max_shard_bytes:
        return [list(sizes)]
    shards: list[list[str]] = [[]]
    filled = 0
    for name in sorted(sizes, key=natural_order):
        if shards[-1] and filled + sizes[name] > max_shard_bytes:
            shards.append([])
            filled = 0
        shards[-1].append(name)
        filled += sizes[name]
    return shards


def natural_order(name: str) -> tuple[str, str]:
    return re.sub("[0-9]+", lambda number: number[0].zfill(12), name), name
