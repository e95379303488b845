"""What a load needs of other processes that load with it."""

from collections.abc import Sequence
from typing import Protocol

from tensorlift._api.loader import Loader
from tensorlift._api.progress import Reporter
from tensorlift._api.reads import Read
from tensorlift._frameworks import Tensor
from tensorlift._storage.shards import Shard


class Exchange(Protocol):
    unreliable: set[str]

    def run(self, report: Reporter) -> dict[str, Tensor]: ...


class Peers(Protocol):
    def watching(self, report: Reporter) -> Reporter: ...

    def exchange(
        self, shards: Sequence[Shard], loader: Loader, reads: Sequence[Read], possible: bool
    ) -> Exchange | None:
        """None where each process should read for itself."""
