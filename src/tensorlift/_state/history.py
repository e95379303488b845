"""`History`: the numbered checkpoints of one run."""

import errno
import inspect
import logging
import operator
from collections.abc import Iterable
from concurrent.futures import Future
from typing import Any, Literal, cast, overload

from tensorlift._format.checksums import CHECKSUM_KEY
from tensorlift._load.checkpoint import Checkpoint
from tensorlift._os.signals import deferring_signals
from tensorlift._pump.settings import checked_io
from tensorlift._save.api import save
from tensorlift._save.flatten import flatten
from tensorlift._save.outcome import Outcome, wait_for_saves
from tensorlift._save.plan import copy_metadata
from tensorlift._state.api import save_state
from tensorlift._state.following import Follower
from tensorlift._state.format import ORDER_KEY, STEP_KEY
from tensorlift._state.publisher import Publisher
from tensorlift._state.restore import restore
from tensorlift._state.timeline import Timeline
from tensorlift._storage.chain import link_of
from tensorlift._storage.destination import find_destination
from tensorlift._storage.resolve import Path
from tensorlift._storage.series import Series
from tensorlift._storage.shards import Shards
from tensorlift.errors import ChecksumError, FormatError, TransferError, _os_error


class History:
    """Checkpoints of training state, each in a subfolder such as `step-00000100`.

    Args:
        location: A folder or a bucket's URL. With `store=`, a key in that store.
        keep: How many checkpoints to keep, or None for all. With a number, every save is durable.
            The steps that a kept delta rests on stay too.
        full_every: Above 1, only every so many saves store a whole checkpoint, and the others a
            delta. The history then keeps one copy of the last step in host memory.
        save_options: The keywords of `save`, for every checkpoint. `pack` is for the full ones.
    """

    def __init__(
        self, location: Path, *, keep: int | None = None, full_every: int = 1, **save_options: Any
    ) -> None:
        if "wait" in save_options:
            raise TypeError("wait= is an argument of History.save")
        if "base" in save_options:
            raise TypeError("a History chooses each step's base itself. Pass full_every=")
        given = inspect.signature(save).bind({}, location, **save_options)
        given.apply_defaults()
        stem, variant, store = (given.arguments[it] for it in ("stem", "variant", "store"))
        self._series = Series(location, stem, variant, store)
        self._keep = None if keep is None else _whole_number("keep", keep, least=1)
        self._io = checked_io(save_options.get("io"))
        self._timeline = Timeline(self._series, self._io)
        self._follower = Follower(self._series, self._timeline, self._io)
        self._metadata = copy_metadata(save_options.pop("metadata", None), self._series.name) or {}
        self._options = save_options | ({"durable": True} if self._keep else {})
        self._max_shard_bytes = given.arguments["max_shard_bytes"]
        self._publisher: Publisher | None = None
        if (full_every := _whole_number("full_every", full_every, least=1)) > 1:
            if not (given.arguments["checksums"] is None or given.arguments["checksums"]):
                raise ValueError(
                    "a delta always has checksums. Leave out checksums= or full_every="
                )
            self._publisher = Publisher(self._series, self._timeline, full_every)
        self._saves = 0
        self._background: tuple[int, Outcome] | None = None  # The last such save, with its step.

    def __repr__(self) -> str:
        return f"<History {self._series.name!r}, keep={self._keep}>"

    @property
    def steps(self) -> list[int]:
        """The step numbers of the undamaged checkpoints, in rising order."""
        return sorted(self._timeline.sound_steps(recheck=None))

    @property
    def latest(self) -> int | None:
        """The undamaged step that was saved last, or None. Raises if all are damaged."""
        return next(iter(self._timeline.sound_steps(recheck=1)), None)

    @overload
    def save(self, state: Any, step: int, *, wait: Literal[False]) -> Future[None]: ...
    @overload
    def save(self, state: Any, step: int, *, wait: bool = ...) -> Future[None] | None: ...
    def save(self, state: Any, step: int, *, wait: bool = True) -> Future[None] | None:
        """`save_state` under a step's number, after which older checkpoints may be removed.

        If the previous save failed in the background and its future was never asked, this raises
        that error and saves nothing.
        """
        step = _whole_number("step", step, least=0)
        wait_for_saves(self._series.prefix if wait else "")
        self._raise_earlier_failure()
        self._follower.forget()
        if wait:
            self._save_now(state, step)
            return None
        # A handler that saves must find this save either not begun, or in the background.
        with deferring_signals(ctrl_c=False):
            return self._save_in_background(state, step)

    def load(
        self,
        step: int | None = None,
        *,
        select: Iterable[Any] | None = None,
        into: Any = None,
        device: object = None,
        strict: bool = True,
        verify: bool | None = None,
    ) -> Any:
        """`load_state` of a step, by default the latest. It first waits for a background save."""
        wait_for_saves(self._series.prefix)
        found = self.latest if step is None else _whole_number("step", step, least=0)
        if found is None or not (shards := self._open(found, into is not None)):
            which = "" if step is None else f" of step {found}"
            raise _os_error(errno.ENOENT, f"It holds no checkpoint{which}", self._series.name)
        with Checkpoint(shards, self._io) as checkpoint:
            try:
                state = self._restore(
                    checkpoint,
                    select=select,
                    into=into,
                    device=device,
                    strict=strict,
                    verify=verify,
                    progress=False,
                )
            except ChecksumError as error:
                # No other step is loaded in its place: the caller may have asked `latest` already.
                if all(CHECKSUM_KEY in (it or {}) for it in checkpoint.files.values()):
                    self._timeline.note_damage(found, error)
                    error.add_note(self._advice_on_damage(found, shards))
                if into is not None:
                    self._follower.note_damage()
                raise
        self._follower.note_loaded(found, shards)
        if self._publisher:
            self._publisher.note_loaded(found)
        return state

    def wait(self, timeout: float | None = None) -> int | None:
        """Waits for a step that was saved after the one last loaded, and returns the latest.

        It fetches that step's changes into host memory, so `load(step, into=...)` then takes only
        as long as the update itself. Before any load, the latest step counts as new.

        Args:
            timeout: The seconds after which to return None. By default it waits for ever.
        """
        return self._follower.wait(timeout)

    def _advice_on_damage(self, step: int, shards: Shards) -> str:
        if link_of(shards):
            return (
                f"Step {step} is a delta, and it or a step that it rests on is damaged. "
                f"`tensorlift verify` on {self._series.name!r} tells which. To resume from the one "
                "before that, remove the damaged step's folder, or pass that earlier step to load."
            )
        return (
            f"Step {step} is damaged. To resume from the one before it, remove "
            f"{self._series.name_of(step)!r}, or pass that step to load."
        )

    def _raise_earlier_failure(self) -> None:
        if background := self._background:
            step, outcome = background
            if error := outcome.take_error():
                error.add_note(f"This is from the background save of step {step}.")
                raise error

    def _save_now(self, state: Any, step: int) -> None:
        order, saves = self._next_order(step), self._saves
        try:
            self._write(state, step, order, wait=True)
            again = self._publisher is not None and self._saves > saves + 1
        except (OSError, TransferError):
            if self._saves == saves:
                raise
            again = True
        if again:
            # A signal's handler has saved meanwhile. That may have cleared away this save's files,
            # or its base.
            wait_for_saves(self._series.prefix)
            if self._publisher:
                self._next_order(step)
            self._write(state, step, order, wait=True, with_base=False)
        self._log_removal(self._remove_old())

    def _save_in_background(self, state: Any, step: int) -> Outcome:
        wait_for_saves()  # A handler may have started one just now.
        saving = cast(Outcome, self._write(state, step, self._next_order(step), wait=False))
        removal_error = None

        def finish() -> None:
            nonlocal removal_error
            saving.join()
            if error := saving.take_error():
                raise error
            removal_error = self._remove_old()

        outcome = Outcome(
            self._series.name_of(step), finish, lambda _: self._log_removal(removal_error)
        )
        self._background = step, outcome
        return outcome

    def _write(
        self, state: Any, step: int, order: int, wait: bool, with_base: bool = True
    ) -> Future[None] | None:
        marks = {STEP_KEY: str(step), ORDER_KEY: str(order)}
        location, metadata = self._series.location_of(step), self._metadata | marks
        options = self._options | {"metadata": metadata}
        if self._publisher:
            options["base"] = self._publisher.step(step, with_base)
        saving = self._save_state(state, location, wait=wait, **options)
        self._saves += 1
        return saving

    def _flatten(self, step: int) -> None:
        """Makes a delta a full step. One whose data is damaged has nothing to lose."""
        naming, store = self._series.naming, self._options.get("store")
        location = self._series.location_of(step)
        destination = find_destination(location, naming.stem, naming.variant, store)
        try:
            if shards := self._series.open(step, self._io):
                flatten(shards, destination, self._io, self._max_shard_bytes)
        except (ChecksumError, FormatError) as error:
            self._timeline.note_damage(step, error)

    def _remove_old(self) -> Exception | None:
        """Returns its failure. The save stands all the same, and the next one tries again."""
        try:
            if self._keep:
                self._timeline.remove_old(self._keep)
        except Exception as error:
            return error
        return None

    def _log_removal(self, error: Exception | None) -> None:
        if error:
            logging.getLogger("tensorlift").warning(
                "Removing old checkpoints from %r failed: %s", self._series.name, error
            )

    # `distributed.History` has its ranks do the following together.

    def _next_order(self, step: int) -> int:
        """For a save of this step, on which no other may then rest."""
        order = self._timeline.next_order(has_deltas=self._publisher is not None)
        if resting := self._timeline.resting_on(step):
            for number in resting:
                self._flatten(number)
            self._timeline.next_order(has_deltas=True)  # Sees their new files.
        return order

    def _save_state(self, state: Any, to: str, wait: bool, **options: Any) -> Future[None] | None:
        return save_state(state, to, wait=wait, **options)

    def _open(self, step: int, in_place: bool) -> Shards | None:
        return self._follower.open(step, in_place)

    def _restore(self, checkpoint: Checkpoint, **options: Any) -> Any:
        return restore(checkpoint, **options)


def _whole_number(name: str, value: Any, least: int) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an integer, not {type(value).__name__}")
    if (number := operator.index(value)) < least:
        raise ValueError(f"{name} must be {least} or more, not {number}")
    return number
