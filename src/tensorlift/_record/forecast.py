"""`Forecast`: which regions of the coming tensors a loader will copy to its GPU.

A loader treats every layer alike. So a tensor is expected to be cut as its like in other layers
were, and a rank reads ahead only its own part, with no knowledge of the model.
"""

import re
from collections.abc import Iterator, Sequence
from typing import TypeAlias

from tensorlift._plan.regions import Region
from tensorlift._record.values import Stored

StoredPart: TypeAlias = tuple[Stored, Region | None]  # None is the whole tensor.

_LAYER_NUMBER = re.compile(r"\.[0-9]+\.")


class Forecast:
    def __init__(self, order: Sequence[Stored], whole: bool) -> None:
        """`whole` expects all of a tensor whose like has not been seen, and otherwise nothing."""
        self._order = order
        self._guess: dict[Region | None, None] = {None: None} if whole else {}
        self._regions: dict[object, dict[Region | None, None]] = {}  # In the order of their use.
        self.plain_targets = True  # Until one is strided, or of another dtype than its source.
        self.served: set[StoredPart] = set()

    def expects(self, request: StoredPart) -> bool:
        return request[1] in self._regions.get(_kind(request[0]), self._guess)

    def learn(self, request: StoredPart) -> None:
        self._regions.setdefault(_kind(request[0]), {})[request[1]] = None

    def forget(self, request: StoredPart) -> None:
        self._regions.setdefault(_kind(request[0]), {}).pop(request[1], None)

    def starting_at(self, first: Stored) -> Iterator[StoredPart]:
        """Each is worked out when it is taken, from all that is known by then."""
        for number in range(first.number, len(self._order)):
            yield from self.requests_for(self._order[number])

    def requests_for(self, stored: Stored) -> Iterator[StoredPart]:
        # Until something is learnt, no name need be looked at.
        known = self._regions.get(_kind(stored)) if self._regions else None
        regions = self._guess if known is None else known
        for region in tuple(regions) if 0 not in stored.shape else ():
            if (stored, region) not in self.served:
                yield stored, region


def _kind(stored: Stored) -> object:
    """Only the first number counts as the layer's. A later one may name another rank's expert."""
    return _LAYER_NUMBER.sub("..", stored.name, 1), stored.shape, stored.dtype
