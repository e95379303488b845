"""`Follower`: the step that a history loaded last, and waiting for a newer one."""

import time

from tensorlift._encodings.delta.record import MARK_KEY
from tensorlift._load.deltas.ahead import bytes_ahead, fetch_ahead
from tensorlift._os.machine import available_memory
from tensorlift._pump import IO
from tensorlift._state.timeline import SavedStep, Timeline, order_in
from tensorlift._storage.chain import DeltaShard, seal_of
from tensorlift._storage.series import Series
from tensorlift._storage.shards import Shards
from tensorlift.errors import SafetensorError

_LOCAL_POLL_SECONDS, _BUCKET_POLL_SECONDS = 0.02, 0.2
_MOST_MISSED_STEPS = 8  # That are fetched ahead. A follower that is further behind is new.
_MOST_SHARE_OF_MEMORY = 1 / 4


class Follower:
    def __init__(self, series: Series, timeline: Timeline, io: IO) -> None:
        self._series, self._timeline, self._io = series, timeline, io
        self._loaded: tuple[int, int] | None = None  # The rank of that step,
        self._loaded_save: object = None  # and what tells its save from any other.
        self._fetched: tuple[SavedStep, Shards] | None = None

    def wait(self, timeout: float | None) -> int | None:
        deadline = None if timeout is None else time.monotonic() + timeout
        pause = _BUCKET_POLL_SECONDS if self._series.is_remote else _LOCAL_POLL_SECONDS
        while not ((step := self._newer()) and self._fetch(step)):
            left = pause if deadline is None else deadline - time.monotonic()
            if left <= 0:
                return None
            time.sleep(min(pause, left))
        return step.number

    def open(self, number: int, in_place: bool) -> Shards | None:
        """The files to load a step from. `in_place` adds the side delta of a full step."""
        if self._fetched and self._fetched[0].number == number and in_place:
            (_, shards), self._fetched = self._fetched, None
            return shards
        self.forget()
        return self._series.open(number, self._io, with_side=in_place)

    def note_loaded(self, number: int, shards: Shards) -> None:
        header = shards.files[0].header
        metadata = header.metadata or {}
        self._loaded = order_in(metadata), number
        self._loaded_save = metadata.get(MARK_KEY) or seal_of(header) or ()

    def note_damage(self) -> None:
        """The target may hold parts of two steps, so even the one last loaded is new to it."""
        self._loaded = None

    def forget(self) -> None:
        """Drops what was fetched ahead, which a save may have outdated."""
        fetched, self._fetched = self._fetched, None
        if fetched:
            fetched[1].close()

    def _newer(self) -> SavedStep | None:
        steps = self._timeline.sound()
        if not steps or not self._loaded or steps[0].rank > self._loaded:
            return next(iter(steps), None)
        # A run that has started anew counts from the beginning again.
        saves = [(it.rank, it.mark or it.seal) for it in steps]
        return None if (self._loaded, self._loaded_save) in saves else steps[0]

    def _fetch(self, step: SavedStep) -> bool:
        """False where the step has gone meanwhile."""
        if self._fetched and self._fetched[0] == step:
            return True
        self.forget()
        try:
            if not (shards := self._series.open(step.number, self._io, with_side=True)):
                return False
            self._fetched = step, shards
            if self._loaded:
                self._fetch_deltas(shards, step.rank[0] - self._loaded[0])
        except BaseException as error:
            self.forget()
            if isinstance(error, OSError | SafetensorError) and step not in self._timeline.sound():
                return False
            raise
        return True

    def _fetch_deltas(self, newest: Shards, missed: int) -> None:
        room = available_memory() * _MOST_SHARE_OF_MEMORY
        shards: Shards | None = newest
        for left in reversed(range(missed if 0 < missed <= _MOST_MISSED_STEPS else 1)):
            holders = dict.fromkeys(shards.holding.values()) if shards else {}
            deltas = [it for it in holders if isinstance(it, DeltaShard)]
            room -= sum(map(bytes_ahead, deltas))
            if not deltas or room < 0:
                return
            for shard in deltas:
                fetch_ahead(shard, self._io)
            shards = deltas[0].link.earlier() if left else None
