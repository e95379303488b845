"""`distributed.History`: a `History` whose saves and loads the ranks make together.

Only rank 0 lists the steps and removes old ones, and it tells the others what it has found. So the
ranks agree even where their views of a shared folder lag. A removal involves no other rank, and a
background save has connections of its own, so neither meets the training's collectives.
"""

import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

from tensorlift._distributed.api import save_state
from tensorlift._distributed.group import Ranks
from tensorlift._distributed.load import SharedCheckpoint
from tensorlift._load.checkpoint import Checkpoint
from tensorlift._state import history
from tensorlift._state.format import Rank
from tensorlift._state.restore import restore
from tensorlift._storage.resolve import Path
from tensorlift._storage.shards import Shards
from tensorlift._text import printable
from tensorlift.errors import TransferError

_Result = TypeVar("_Result")

_LONGEST_SILENCE_SECONDS = 1.0  # Of rank 0 in `wait`. The others' collective has a time limit.


class History(history.History):
    """`tensorlift.History` for a state whose tensors may be DTensors, such as FSDP2's.

    Every rank makes every call, and that includes reading `latest` and `steps`. So a signal's
    handler must not save: it sets a flag, on which the ranks agree between two steps.

    Args:
        location: A bucket's URL, or a folder that every rank sees.
        group: The ranks' process group. The default is all ranks.
        options: `keep` and the other keywords of `tensorlift.History`. With `full_every`, each
            rank compares only its own parts, and keeps only those in host memory.
    """

    def __init__(self, location: Path, *, group: Any = None, **options: Any) -> None:
        super().__init__(location, **options)
        self._group = group
        # Noted at each save, since a removal may outlast the process group.
        self._removes = False

    @property
    def steps(self) -> list[int]:
        """The step numbers of the undamaged checkpoints, in rising order."""
        return self._ask_rank_0(lambda: super(History, self).steps)

    @property
    def latest(self) -> int | None:
        """The undamaged step that was saved last, or None. Raises if all are damaged."""
        return self._ask_rank_0(lambda: super(History, self).latest)

    def wait(self, timeout: float | None = None) -> int | None:
        """`tensorlift.History.wait`, by rank 0's clock. Every rank gets the same step."""
        deadline = time.monotonic() + (float("inf") if timeout is None else timeout)

        def look() -> tuple[int | None, bool]:
            left = deadline - time.monotonic()
            step = self._follower.wait(min(left, _LONGEST_SILENCE_SECONDS))
            return step, left <= _LONGEST_SILENCE_SECONDS

        step, is_late = None, False
        while step is None and not is_late:
            step, is_late = self._ask_rank_0(look)
        if step is not None:  # Each fetches the changes ahead for itself.
            Ranks(self._group, "loading").together(lambda: self._follower.wait(0))
        return step

    def _ask_rank_0(self, question: Callable[[], _Result]) -> _Result:
        ranks = Ranks(self._group, "loading")
        answer: _Result = ranks.together(
            lambda: ranks.gather(question() if ranks.rank == 0 else None)[0]
        )
        return answer

    def _raise_earlier_failure(self) -> None:
        """Some ranks may have asked their futures, and they must not go on alone."""
        ranks = Ranks(self._group, "saving")
        self._removes = ranks.rank == 0
        ranks.together(super()._raise_earlier_failure)

    def _next_order(self, step: int) -> int:
        return self._ask_rank_0(lambda: super(History, self)._next_order(step))

    def _save_state(self, state: Any, to: str, wait: bool, **options: Any) -> Future[None] | None:
        return save_state(state, to, wait=wait, group=self._group, **options)

    def _remove_old(self) -> Exception | None:
        return super()._remove_old() if self._removes else None

    def _open(self, step: int, in_place: bool) -> Shards | None:
        ranks, name = Ranks(self._group, "loading"), printable(self._series.name)

        def open_on_all() -> Shards | None:
            if len(steps := set(ranks.gather(step))) > 1:
                raise ValueError(f"{name}: the ranks ask for different steps: {sorted(steps)}")
            shards = super(History, self)._open(step, in_place)
            if any(found := ranks.gather(shards is not None)) and not shards:
                raise TransferError(
                    f"{name}: rank {found.index(True)} sees step {step}, and this rank does not. "
                    "The folder must be one that all ranks share."
                )
            return shards

        return ranks.together(open_on_all)

    def _restore(self, checkpoint: Checkpoint, **options: Any) -> Any:
        ranks = Ranks(self._group, "loading")
        shared = SharedCheckpoint(checkpoint._shards, self._io, ranks)
        return ranks.together(
            lambda: restore(shared, rank=Rank(ranks.rank, ranks.world), **options)
        )
