"""Whether shards belong to one save, as their seals tell."""

import re
from collections.abc import Mapping

from tensorlift._format.checksums import WAY_OUT
from tensorlift._format.header import Header
from tensorlift._text import listed, printable
from tensorlift.errors import ChecksumError

_SHARD_NUMBER = re.compile(r"-[0-9]+(?=-of-[0-9]+[^/\\]*$)")


def check_indexed(index: str, files: Mapping[str, Header]) -> None:
    """Each sharded save must be there whole. An index may add other files to it."""
    digests = _digests_of(files)
    found = set(digests.values())
    saves = _sharded_saves(files)
    complete = [save for save in saves if save <= found]
    # A shard that is equal in two saves, such as one of frozen layers, belongs to both.
    left = {file: it for file, it in digests.items() if not any(it in save for save in complete)}
    if not (broken := [save for save in saves if not save.isdisjoint(left.values())]):
        return
    best = _refuse_strangers(left, broken)
    raise ChecksumError(
        f"{printable(index)}: it names {len(best & found)} of the {len(best)} shards that were "
        f"saved together, so tensors are missing. {WAY_OUT}"
    )


def check_listed(files: Mapping[str, Header]) -> None:
    """A list may hold parts of any checkpoints. Only files that are named alike must agree."""
    sets: dict[str, dict[str, Header]] = {}
    for file, header in files.items():
        sets.setdefault(_SHARD_NUMBER.sub("", file), {})[file] = header
    for alike in sets.values():
        if saves := _sharded_saves(alike):
            _refuse_strangers(_digests_of(alike), saves)


def _digests_of(files: Mapping[str, Header]) -> dict[str, str | None]:
    return {file: it.checksums.digest if it.checksums else None for file, it in files.items()}


def _sharded_saves(files: Mapping[str, Header]) -> list[frozenset[str]]:
    """The digests of each that one of the files is from."""
    seals = dict.fromkeys(it.checksums.seal for it in files.values() if it.checksums)
    return [frozenset(seal.digests) for seal in seals if seal and len(seal.digests) > 1]


def _refuse_strangers(
    digests: Mapping[str, str | None], saves: list[frozenset[str]]
) -> frozenset[str]:
    """Returns the save that holds all the files. Otherwise the one with most of them judges."""
    best = max(saves, key=lambda save: sum(it in save for it in digests.values()))
    if not (odd := [file for file, it in digests.items() if it not in best]):
        return best
    member = next(file for file, it in digests.items() if it in best)
    others = f", and neither is {listed(list(map(_base_name, odd[1:])))}" if odd[1:] else ""
    raise ChecksumError(
        f"{printable(odd[0])}: by the checksums, it is not from the same save as "
        f"{listed([_base_name(member)])}{others}. A copy of the checkpoint was cut off, or another "
        f"program rewrote a shard. {WAY_OUT}"
    )


def _base_name(file: str) -> str:
    return re.split(r"[/\\]", file)[-1]
