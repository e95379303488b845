"""`Timeline`: the steps of a history in the order of their saving, and which of them are sound.

Each save records a number that is higher than that of every step which was complete before it. So
the order needs no clock and no file of its own, and it is committed together with the step.

A step may be a delta that rests on another. It is sound only while its whole chain is.
"""

import enum
import time
import warnings
from collections.abc import Container, Mapping
from typing import Any, NamedTuple

from tensorlift._encodings.delta.record import MARK_KEY
from tensorlift._load.checkpoint import Checkpoint
from tensorlift._os.signals import deferring_signals
from tensorlift._pump import IO
from tensorlift._state.format import ORDER_KEY, STATE_KEY, STEP_KEY
from tensorlift._storage.chain import bases_of, link_of, seal_of
from tensorlift._storage.series import Files, Series
from tensorlift._storage.shards import Shards
from tensorlift._text import printable
from tensorlift.errors import ChecksumError, FormatError, TransferError, _both

_MOST_LOOKS = 5  # At a history that keeps changing.
_MOST_DIGITS = 30


class Condition(enum.Enum):
    SOUND = enum.auto()  # As far as its headers show.
    DAMAGED = enum.auto()
    UNFINISHED = enum.auto()  # Its save or its removal is under way, or was killed.
    NO_STATE = enum.auto()  # The folder is empty, or holds something else.


class SavedStep(NamedTuple):
    number: int
    files: Files
    condition: Condition
    order: int | None = None  # 0 where the save recorded none. None where no file can tell.
    problem: Exception | None = None
    seal: tuple[str, ...] = ()
    mark: str | None = None
    base: int | None = None  # The step that it rests on,
    base_seal: tuple[str, ...] = ()  # and the seal which that had then.

    @property
    def rank(self) -> tuple[int, int]:
        return self.order or 0, self.number


class Timeline:
    def __init__(self, series: Series, io: IO) -> None:
        self._series, self._io = series, io
        # As last seen. Only steps whose files have changed need their headers read again.
        self._steps: dict[int, SavedStep] = {}
        self._emptied: dict[int, Files] = {}  # Old steps that have nothing of ours left.
        self._unremovable: set[int] = set()
        self._could_list = False  # For the last `next_order`.

    def sound_steps(self, *, recheck: int | None) -> list[int]:
        """The undamaged steps, from the one saved last. Warns of the damaged ones.

        The headers of the first `recheck`, or with None of all, are read even if unchanged.
        """
        steps = self._look(recheck)
        for step in steps if _sound(steps) else ():
            if step.condition is Condition.DAMAGED and not self._is_remnant(step, steps):
                message = f"Step {step.number} is damaged, and left out: {step.problem}"
                warnings.warn(message, stacklevel=3)
        if not _sound(steps):
            self._check_nothing_is_lost(steps)
        return [step.number for step in _sound(steps)]

    def sound(self) -> list[SavedStep]:
        """The undamaged steps, from the one saved last, reading only headers that have changed."""
        return _sound(self._look(recheck=0))

    def sound_as_seen(self) -> list[SavedStep]:
        """As `sound`, when `next_order` last looked."""
        return _sound(_last_first(self._with_chains(self._steps))) if self._could_list else []

    def chain_of(self, number: int) -> list[int]:
        """A step as last seen, and those beneath it."""
        return _chain(self._steps, number)

    def resting_on(self, number: int) -> list[int]:
        """The sound steps, as last seen, whose base is this one."""
        steps = _sound(_last_first(self._with_chains(self._steps)))
        return [step.number for step in steps if step.base == number]

    def next_order(self, *, has_deltas: bool) -> int:
        self._could_list = False
        try:
            steps = self._look(recheck=0)
        except (OSError, TransferError) as error:
            if has_deltas and not isinstance(error, PermissionError):
                raise  # The save might replace a step on which an unseen one rests.
            # The right to write does not bring the right to list. This is above any count of saves.
            return time.time_ns()
        self._could_list = True
        complete = (it for it in steps if it.condition is not Condition.UNFINISHED)
        return 1 + max((step.order or 0 for step in complete), default=0)

    def note_damage(self, number: int, problem: Exception) -> None:
        """Marks a step whose data is damaged, which only a load sees."""
        if step := self._steps.get(number):
            damaged = step._replace(condition=Condition.DAMAGED, problem=_bare(problem))
            self._steps = {**self._steps, number: damaged}

    def remove_old(self, keep: int) -> None:
        """Removes the steps before the last `keep` sound ones, unless those rest on them.

        Raises the first failure.
        """
        # Among deltas, most saves remove nothing, and those need not read every header again.
        if any(it.base is not None for it in self._steps.values()) and not self._old(keep, 0):
            return
        failure, still_needed = None, set[int]()
        for step in self._old(keep, recheck=keep):
            beneath = self.chain_of(step.number)[1:]
            # Without the right to delete, each save would try every step of the run again.
            if step.number in still_needed or (failure and step.number in self._unremovable):
                still_needed.update(beneath)
                continue
            try:
                self._remove(step)
            except (OSError, TransferError) as error:
                failure = failure or error
                self._unremovable.add(step.number)
                still_needed.update(beneath)
        if failure:
            raise failure

    def _old(self, keep: int, recheck: int) -> list[SavedStep]:
        """Each delta comes before its base, so that a kill in a removal leaves no broken step."""
        steps = self._look(recheck)
        if len(kept := _sound(steps)[:keep]) < keep:
            return []
        lowest = min(step.number for step in kept)
        needed = {number for step in kept for number in self.chain_of(step.number)}
        old = [
            step
            for step in reversed(steps)
            if (step.number < lowest if step.order is None else step.rank < kept[-1].rank)
            and step.number not in needed
            and self._emptied.get(step.number) != step.files
        ]
        return sorted(old, key=lambda step: -len(self.chain_of(step.number)))

    def _remove(self, step: SavedStep) -> None:
        series, number = self._series, step.number
        names = series.tensor_files(number, step.files)
        marks = series.tree.each(lambda name: series.metadata(number, name), names)
        going = [name for name, it in zip(names, marks, strict=True) if _is_ours(step, it)]
        indexed = series.indexed(number, step.files)
        if series.naming.index in step.files and not (indexed and set(indexed).isdisjoint(going)):
            going.append(series.naming.index)
        if going or not names:
            going += series.side_files(step.files)
        if going or not step.files:
            series.remove(number, going)
        if left := {name: it for name, it in step.files.items() if name not in going}:
            self._emptied[number] = left

    def _look(self, recheck: int | None) -> list[SavedStep]:
        """Lists the steps anew, from the one saved last."""
        known = self._steps
        doubted = {step.number for step in _sound(_last_first(known))[:recheck]}
        listing = self._series.listing()
        for looks_left in reversed(range(_MOST_LOOKS)):
            steps = {n: it for n, it in known.items() if listing.get(n) == it.files}
            unread = [it for it in listing.items() if it[0] in doubted or it[0] not in steps]
            try:
                read = self._series.tree.each(lambda it: self._inspect(*it), unread)
            except TransferError:
                if not looks_left or listing == (listing := self._series.listing()):
                    raise
                continue
            steps |= {step.number: step for step in read}
            # A save or a removal that goes on meanwhile can make a step seem damaged, or gone.
            is_well = len(_sound(read)) == len(read) and self._with_chains(steps) == steps
            if is_well or listing == (listing := self._series.listing()):
                break
        self._steps = steps
        return _last_first(self._with_chains(steps))

    def _with_chains(self, steps: Mapping[int, SavedStep]) -> dict[int, SavedStep]:
        """The same steps, with those as damaged whose chain is broken."""
        judged: dict[int, SavedStep] = {}
        for top in steps:
            for number in reversed(_chain(steps, top, judged)):
                step = judged[number] = steps[number]
                if step.base is None or step.condition is not Condition.SOUND:
                    continue
                if cause := _broken_link(step, judged.get(step.base)):
                    name = printable(self._series.name_of(number))
                    problem = FormatError(f"{name}: its base, step {step.base}, {cause}.")
                    judged[number] = step._replace(condition=Condition.DAMAGED, problem=problem)
        return judged

    def _inspect(self, number: int, files: Files) -> SavedStep:
        series = self._series
        problem: Exception
        try:
            if series.entry(files) and (shards := series.open(number, self._io)):
                # A handler may wait for a thread that checks records too, and in Python 3.11 all
                # objects share the lock of a `cached_property`.
                with Checkpoint(shards, self._io) as checkpoint, deferring_signals():
                    shards.check_records()
                    if STATE_KEY in (metadata := checkpoint.metadata or {}):
                        return self._sound_step(number, files, shards, metadata)
                cause = "its files do not hold one training state"
            else:
                cause = f"it lacks {series.naming.index}"
            problem = FormatError(f"{printable(series.name_of(number))}: {cause}.")
        except (FormatError, ChecksumError, FileNotFoundError) as error:
            problem = _bare(error)
        names = series.tensor_files(number, files)
        marks = next((it for n in names if (it := series.metadata(number, n)) is not None), None)
        if not (names or series.entry(files)) or (marks is not None and not _is_of_a_run(marks)):
            return SavedStep(number, files, Condition.NO_STATE)
        condition = Condition.UNFINISHED if series.may_be_unfinished(files) else Condition.DAMAGED
        return SavedStep(
            number, files, condition, None if marks is None else order_in(marks), problem
        )

    def _sound_step(
        self, number: int, files: Files, shards: Shards, metadata: Mapping[str, str]
    ) -> SavedStep:
        seal, mark = seal_of(shards.files[0].header) or (), metadata.get(MARK_KEY)
        step = SavedStep(number, files, Condition.SOUND, order_in(metadata), None, seal, mark)
        if not (link := link_of(shards)):
            return step
        if (base := self._series.number_of(link.record)) is None:
            bases_of(shards)  # Raises if that checkpoint, which is no step, is missing.
        return step._replace(base=base, base_seal=link.record.digests)

    def _is_remnant(self, step: SavedStep, steps: list[SavedStep]) -> bool:
        """Whether an interrupted removal, which takes the index first, has left this step."""
        return not self._series.entry(step.files) and step.rank < _sound(steps)[0].rank

    def _check_nothing_is_lost(self, steps: list[SavedStep]) -> None:
        """Only a run that never completed a save may start from the beginning."""
        lost = [it for it in steps if it.condition is Condition.DAMAGED or (it.order or 0) > 1]
        # A local step's folder appears with its files, so an empty one has lost them.
        lost += [
            step._replace(problem=FormatError("its folder is empty."))
            for step in steps
            if not (step.files or self._series.may_be_unfinished(step.files))
        ]
        if not lost:
            return
        kind = _both(FormatError, ChecksumError if _fails_a_checksum(lost) else FormatError)
        lines = [f"{printable(self._series.name)}: none of its steps is sound."]
        lines += [f"Step {step.number} is damaged: {step.problem}" for step in lost[:10]]
        lines.append("Restore one of them, or remove their folders to start the run anew.")
        raise kind("\n  ".join(lines))


def _last_first(steps: Mapping[int, SavedStep]) -> list[SavedStep]:
    return sorted(steps.values(), key=lambda step: step.rank, reverse=True)


def _chain(steps: Mapping[int, SavedStep], top: int, known: Container[int] = ()) -> list[int]:
    """From a step down, as far as the bases are there and are not `known`."""
    chain: dict[int, None] = {}
    number: int | None = top
    while number is not None and number in steps and number not in chain and number not in known:
        chain[number], number = None, steps[number].base
    return list(chain)


def _broken_link(step: SavedStep, base: SavedStep | None) -> str | None:
    if base is None or base.condition is not Condition.SOUND:
        return "is damaged" if base and base.condition is Condition.DAMAGED else "is missing"
    # A base that was flattened or packed has another seal, but has kept its place in the order.
    if step.base_seal in ((), base.seal) or (base.order or 0) < (step.order or 0):
        return None
    return "was replaced"


def _sound(steps: list[SavedStep]) -> list[SavedStep]:
    return [step for step in steps if step.condition is Condition.SOUND]


def _fails_a_checksum(steps: list[SavedStep]) -> bool:
    return any(isinstance(step.problem, ChecksumError) for step in steps)


def order_in(metadata: Mapping[str, Any]) -> int:
    text = str(metadata.get(ORDER_KEY))
    return int(text) if text.isdecimal() and len(text) <= _MOST_DIGITS else 0


def _is_of_a_run(metadata: Mapping[str, Any]) -> bool:
    return not metadata.keys().isdisjoint((STATE_KEY, STEP_KEY, ORDER_KEY))


def _is_ours(step: SavedStep, metadata: Mapping[str, Any] | None) -> bool:
    """Whether a history wrote this file for this step. Damage may have hit the very mark."""
    if metadata is None or metadata.get(STEP_KEY) == str(step.number):
        return True
    return step.condition is Condition.DAMAGED and ORDER_KEY in metadata


def _bare(error: Exception) -> Exception:
    """A copy of the error without its frames, which hold headers and tensors."""
    return (ChecksumError if isinstance(error, ChecksumError) else FormatError)(str(error))
