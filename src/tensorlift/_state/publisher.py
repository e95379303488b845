"""`Publisher`: saving a history's steps as deltas.

1. Rank 0 chooses the base among the sound steps, and whether this step is a full one.
2. Each rank compares its parts with its host copy. What that lacks, it reads from the base's files.
3. The tensors that are stored whole are copied into the host copy. A background save returns here.
4. The delta is written. A full step writes it as its side delta, and then all of its tensors.
5. A thread applies the changes to the host copy. A full step in the background does that first.

Every step has a random mark. The host copy counts only if a sound step has the copy's mark, so a
save that failed or was killed is never a base.
"""

import copy
import os
import weakref
from collections.abc import Collection, Iterator
from concurrent.futures import Future
from contextlib import ExitStack, closing, contextmanager, suppress
from typing import NamedTuple

from tensorlift._encodings.delta.compare import OwnChanges
from tensorlift._encodings.delta.record import MARK_KEY, MAX_CHAIN, SIDE_ENDING, SIDE_KEY, Base
from tensorlift._encodings.delta.supply import DeltaSupply, Difference, agree
from tensorlift._encodings.supply import Supply
from tensorlift._format.layout import Layout
from tensorlift._os.process import after_fork
from tensorlift._progress import Progress
from tensorlift._save.background import write_in_background
from tensorlift._save.base import Publishing
from tensorlift._save.host_copy import HostCopy
from tensorlift._save.outcome import Outcome
from tensorlift._save.plan import SavePlan
from tensorlift._save.run import finish_save, open_sink
from tensorlift._save.samples import mostly_changed, take_samples
from tensorlift._save.stored_base import StoredBase
from tensorlift._state.timeline import Timeline
from tensorlift._storage.local.folder import LocalFolder
from tensorlift._storage.series import Series
from tensorlift._storage.sink import Sink
from tensorlift.errors import ChecksumError, FormatError, SafetensorError

_SIDE_WHOLE_BYTES = 4 << 20  # Of the tensors that a side delta stores whole, in all.

_publishers: weakref.WeakSet["Publisher"] = weakref.WeakSet()


def release_host_copies() -> None:
    """One that is being written is freed when its save ends."""
    for publisher in list(_publishers):
        publisher.memory = PublisherMemory()


after_fork(release_host_copies)  # A child does not inherit their pages.


class PublisherMemory:
    """What one process remembers of the last step."""

    def __init__(self) -> None:
        self.copy = HostCopy()
        self.samples: dict[str, bytes] = {}
        self.quiet: Collection[str] = ()  # The tensors that were stored as changes.


class BaseStep(NamedTuple):
    number: int
    mark: str | None
    digests: tuple[str, ...]
    depth: int  # The deltas in its chain.


class Publisher:
    def __init__(self, series: Series, timeline: Timeline, full_every: int) -> None:
        self.series, self._timeline = series, timeline
        self.full_every = min(full_every, MAX_CHAIN + 1)
        self.memory = PublisherMemory()
        self._last_mark: str | None = None  # Of the last save, which may have failed.
        self._goes_on_from: int | None = None  # Otherwise.
        _publishers.add(self)

    def note_loaded(self, step: int) -> None:
        self._last_mark, self._goes_on_from = None, step

    def step(self, number: int, with_base: bool) -> Publishing:
        return _Publication(self, number, with_base)

    def choose_base(self, step: int, mark: str) -> BaseStep | None:
        """Among the steps as the timeline last saw them. `mark` is that of the new step."""
        sound = self._timeline.sound_as_seen()
        choices = [it for it in sound if it.mark and it.mark == self._last_mark]
        choices += [it for it in sound if it.number == self._goes_on_from] + sound
        self._last_mark = mark
        if not choices:
            return None
        self._goes_on_from = (base := choices[0]).number
        chain = self._timeline.chain_of(base.number)
        return (
            None if step in chain else BaseStep(base.number, base.mark, base.seal, len(chain) - 1)
        )


class _Publication(Publishing):
    """The save of one step."""

    def __init__(self, publisher: Publisher, step: int, with_base: bool) -> None:
        self._publisher, self._step, self._with_base = publisher, step, with_base
        self._series, self._mark = publisher.series, ""
        self._delta: tuple[Base, Difference] | None = None
        self._own: dict[str, OwnChanges] = {}  # The changes to this process's parts.
        self._is_full = True

    def save(
        self, plan: SavePlan, supply: Supply, wait: bool, progress: Progress
    ) -> Future[None] | None:
        # A signal's handler that saves meanwhile starts with nothing, and so disturbs nothing.
        memory, self._publisher.memory = self._publisher.memory, PublisherMemory()
        try:
            plain = supply.without_copies()
            restless = self._compare(plain, self._agree_on_base(plain), memory)
            plan = self._planned(plan, plain)
            if not wait:
                return self._save_in_background(plan, plain, memory.copy, progress)
            with closing(open_sink(plan, plain.team)) as sink:
                self._write(plan, sink, plain, progress)
            # The step is saved. Without the copy, the next one reads its base from the files.
            with suppress(MemoryError):
                kept = [name for name in plain.held if name not in restless]
                memory.copy.arrange(plain, kept, self.weights)
                memory.copy.take(plain, self._own, False)
                self._apply_later(memory.copy, plain)
            return None
        finally:
            self._publisher.memory = memory

    def _agree_on_base(self, plain: Supply) -> BaseStep | None:
        mark, base = os.urandom(8).hex(), None
        if plain.team.rank == 0:
            base = self._publisher.choose_base(self._step, mark)
        self._mark, theirs = plain.team.gather([mark, base])[0]
        return BaseStep(*theirs) if theirs and self._with_base else None

    def _compare(self, plain: Supply, base: BaseStep | None, memory: PublisherMemory) -> set[str]:
        """Step 2. Returns the tensors that seem to change wholly."""
        if not (base and base.mark and base.mark == memory.copy.mark):
            memory.copy.forget_values()
        memory.copy.mark = None
        old, memory.samples = memory.samples, take_samples(plain, but=memory.quiet)
        restless = mostly_changed(plain, old, memory.samples)
        if self.weights:  # Beside weights, a large tensor is most likely an optimizer's.
            unknown = memory.samples.keys() - old.keys() - set(self.weights)
            restless |= {name for name in unknown if not memory.copy.holds(plain, name)}
        memory.quiet = ()
        if not base:
            return restless

        names = [name for name in plain.held if plain.own_bytes(name) and name not in restless]
        in_copy = dict.fromkeys(name for name in names if memory.copy.holds(plain, name))
        own = memory.copy.compare(plain, list(in_copy))
        with ExitStack() as held:
            stored, is_damaged = None, False
            try:
                if rest := [name for name in names if name not in in_copy]:
                    stored = self._open(base, plain, held)
                    own |= stored.compare(
                        plain, stored.shared_with({n: plain.specs[n] for n in rest})
                    )
            except (ChecksumError, FormatError, FileNotFoundError):
                is_damaged = True
            difference = agree(plain, [n for n, it in plain.specs.items() if it.nbytes], own)
            try:
                if stored:
                    stored.check_hashes(difference.tensors)
            except ChecksumError:
                is_damaged = True
        if not any(plain.team.gather(is_damaged)):  # Otherwise a full step makes a new start.
            self._delta = self._series.as_base(base.number, tuple(base.digests)), difference
            self._own, memory.quiet = difference.own, set(difference.tensors)
            self._is_full = base.depth + 1 >= self._publisher.full_every
        return restless

    def _open(self, base: BaseStep, plain: Supply, held: ExitStack) -> StoredBase:
        if not (shards := self._series.open(base.number, plain.io)):
            raise FileNotFoundError(self._series.name_of(base.number))
        return StoredBase(held.enter_context(closing(shards)), plain.io)

    def _planned(self, plan: SavePlan, plain: Supply) -> SavePlan:
        marks = {MARK_KEY: self._mark} | ({SIDE_KEY: self._mark} if self._is_full else {})
        plan = plan._replace(layouts=[it.storing({}, marks) for it in plan.layouts])
        if self._delta and not self._is_full:
            return plan._replace(encoding=None).cut_for(DeltaSupply(plain, *self._delta))
        return plan

    def _save_in_background(
        self, plan: SavePlan, plain: Supply, host: HostCopy, progress: Progress
    ) -> Outcome:
        @contextmanager
        def taking(held: ExitStack) -> Iterator[dict[str, memoryview]]:
            host.arrange(plain, list(plain.held), self.weights)
            host.take(plain, self._own, progress)
            yield host.contents()

        def finish(sink: Sink, copied: Supply) -> None:
            if self._is_full:
                host.apply(self._own, self._mark, copied.io, copied.location)
            self._write(plan, sink, copied, False)
            if not self._is_full:
                self._apply_later(host, copied)

        return write_in_background(plan, plain, taking, finish)

    def _write(self, plan: SavePlan, sink: Sink, plain: Supply, progress: Progress) -> None:
        """Step 4."""
        if self._delta and not self._is_full:
            return finish_save(plan, sink, DeltaSupply(plain, *self._delta), progress)
        if self._delta and self._delta[1].tensors:
            names = _names_of_side(plain, self._delta[1])
            self._write_side(plan, DeltaSupply(plain, *self._delta, only=names))
        return finish_save(plan, sink, plan.encoded(plain), progress)

    def _write_side(self, full: SavePlan, supply: Supply) -> None:
        folder, name = full.destination, self._series.naming.single + SIDE_ENDING
        file = copy.copy(folder)
        file.key, file.naming, file.force = folder.tree.inside(folder.key, name), None, True
        file.name = folder.tree.name(file.key)
        if supply.team.rank == 0 and not self._series.is_remote:
            LocalFolder(folder.key, full.durable).make()
        plan = SavePlan(file, [Layout(supply.specs, {SIDE_KEY: self._mark}, True)], full.durable)
        with closing(open_sink(plan, supply.team)) as sink:
            finish_save(plan, sink, supply)

    def _apply_later(self, host: HostCopy, plain: Supply) -> None:
        """Step 5, for which the history's next save waits, but not this one's future."""
        own, mark, io, location = self._own, self._mark, plain.io, plain.location

        def apply() -> None:
            with suppress(SafetensorError, MemoryError):  # It then has no mark.
                host.apply(own, mark, io, location)

        Outcome(f"{self._series.prefix}copy", apply, lambda _: None)


def _names_of_side(plain: Supply, difference: Difference) -> list[str]:
    """With the smallest whole tensors, such as counters, which followers then fetch ahead too."""
    names, room = list(difference.tensors), _SIDE_WHOLE_BYTES
    whole = [
        (it.nbytes, name) for name, it in plain.specs.items() if name not in difference.tensors
    ]
    for nbytes, name in sorted(whole):
        if (room := room - nbytes) >= 0:
            names.append(name)
    return names
