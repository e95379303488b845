"""`Placement`: where a loader has put a region of a stored tensor."""

import itertools
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import torch

from tensorlift._encodings.spans import strides_of
from tensorlift._plan.regions import Region
from tensorlift._plan.views import View, region_of_view
from tensorlift._record.values import Stored


class Placement(NamedTuple):
    """A copy into contiguous memory of a model. It keeps no tensor alive."""

    name: str  # Of the stored tensor.
    region: Region | None
    owner: str  # The parameter or buffer.
    address: int
    nbytes: int
    shape: tuple[int, ...]
    dtype: torch.dtype


def disjoint(placements: Collection[Placement]) -> list[Placement]:
    """Those that share no byte with another, by rising address."""
    rising = sorted(placements, key=lambda it: it.address)
    apart, end = [], 0
    for placement, following in itertools.zip_longest(rising, rising[1:]):
        own_end = placement.address + placement.nbytes
        if end <= placement.address and (not following or own_end <= following.address):
            apart.append(placement)
        end = max(end, own_end)
    return apart


def merged(rising: Iterable[Placement], held: Mapping[str, Stored]) -> Iterator[Placement]:
    """Makes one of neighbours that take evenly spaced parts of a tensor.

    Loaders copy fused experts one by one, and each would fetch the blocks that it shares with the
    next. Merged, they are often the whole tensor, whose hash alone tells its version.
    """
    run: list[Placement] = []
    for placement in rising:
        if run and not _continues(run, placement):
            yield from _as_one(run, held[run[0].name])
            run = []
        run.append(placement)
    if run:
        yield from _as_one(run, held[run[0].name])


def _continues(run: Sequence[Placement], new: Placement) -> bool:
    last = run[-1]
    if not (new.region and last.region and new.name == last.name):
        return False
    step = new.region.start - last.region.start
    moved = last._replace(address=last.address + last.nbytes, region=None)
    return (
        new._replace(region=None) == moved
        and (new.region.run, new.region.levels) == (last.region.run, last.region.levels)
        and step > 0
        and (len(run) == 1 or step == _step_of(run))
    )


def _step_of(run: Sequence[Placement]) -> int:
    assert run[0].region
    assert run[1].region
    return run[1].region.start - run[0].region.start


def _as_one(run: Sequence[Placement], stored: Stored) -> Sequence[Placement]:
    first, width = run[0], stored.dtype.itemsize
    if len(run) == 1 or not first.region:
        return run
    strides = tuple(it // width for it in (_step_of(run), *strides_of(first.region, width)))
    view = View((len(run), *first.region.shape), strides, first.region.start // width)
    if not (region := region_of_view(view, width)):
        return run
    one = first._replace(region=region, shape=region.shape, nbytes=first.nbytes * len(run))
    whole = region.nbytes == stored.nbytes
    return [one._replace(region=None, shape=stored.shape) if whole else one]
