"""`History`: the numbered checkpoints of one run."""

import errno
import inspect
import logging
import operator
import os
import warnings
from collections.abc import Iterable, Iterator
from concurrent import futures
from functools import partial
from itertools import islice
from typing import Any, Literal, overload

from tensorlift._format.checksums import CHECKSUM_KEY
from tensorlift._load.checkpoint import Checkpoint
from tensorlift._pump.settings import checked_io
from tensorlift._save.api import save
from tensorlift._save.plan import copy_metadata
from tensorlift._state.api import save_state
from tensorlift._state.format import STATE_KEY
from tensorlift._state.restore import restore
from tensorlift._storage.resolve import Path
from tensorlift._storage.series import Series
from tensorlift.errors import FormatError, _os_error

STEP_KEY = "tensorlift.step"  # Marks each file that a history may remove.


class History:
    """Checkpoints of training state, each in a subfolder such as `step-00000100`.

    Args:
        location: A folder or a bucket's URL. With `store=`, a key in that store.
        keep: How many checkpoints to keep, or None for all. With a number, every save is durable.
        save_options: The keywords of `save`, for every checkpoint.
    """

    def __init__(self, location: Path, *, keep: int | None = None, **save_options: Any) -> None:
        if "wait" in save_options:
            raise TypeError("wait= is an argument of History.save")
        given = inspect.signature(save).bind({}, location, **save_options)
        given.apply_defaults()
        stem, variant, store = (given.arguments[it] for it in ("stem", "variant", "store"))
        self._series = Series(location, stem, variant, store)
        self._keep = None if keep is None else _whole_number("keep", keep, least=1)
        self._io = checked_io(save_options.get("io"))
        self._metadata = copy_metadata(save_options.pop("metadata", None), self._series.name) or {}
        self._options = save_options | ({"durable": True} if self._keep else {})
        self._background: _Outcome | None = None

    def __repr__(self) -> str:
        return f"<History {self._series.name!r}, keep={self._keep}>"

    @property
    def steps(self) -> list[int]:
        """Those of the complete checkpoints, from the lowest."""
        return list(self._complete(self._series.numbers()))

    @property
    def latest(self) -> int | None:
        """The highest step that has a complete checkpoint."""
        return next(self._complete(reversed(self._series.numbers())), None)

    @overload
    def save(self, state: Any, step: int, *, wait: Literal[False]) -> futures.Future[None]: ...
    @overload
    def save(self, state: Any, step: int, *, wait: bool = ...) -> futures.Future[None] | None: ...
    def save(self, state: Any, step: int, *, wait: bool = True) -> futures.Future[None] | None:
        """`save_state` under a step's number, after which older checkpoints may be removed.

        If the previous save failed in the background and its future was never asked, this raises
        that error and saves nothing.
        """
        step = _whole_number("step", step, least=0)
        self._wait_for_background()
        previous, self._background = self._background, None
        if previous and previous.done() and not previous.asked and (error := previous.exception()):
            error.add_note(f"This is from the background save of step {previous.step}.")
            raise error
        metadata = {**self._metadata, STEP_KEY: str(step)}
        location = self._series.location_of(step)
        saving = save_state(state, location, wait=wait, metadata=metadata, **self._options)
        if saving is None:
            self._remove_old(step)
            return None
        self._background = outcome = _Outcome(step)
        saving.add_done_callback(partial(self._finish, outcome))
        return outcome

    def load(
        self,
        step: int | None = None,
        *,
        select: Iterable[Any] | None = None,
        into: Any = None,
        device: object = None,
    ) -> Any:
        """`load_state` of a step, by default the latest. It first waits for a background save."""
        self._wait_for_background()
        found = self.latest if step is None else _whole_number("step", step, least=0)
        if found is None or not (shards := self._series.open(found)):
            which = "" if step is None else f" of step {found}"
            raise _os_error(errno.ENOENT, f"It holds no checkpoint{which}", self._series.name)
        with Checkpoint(shards, self._io) as checkpoint:
            summed = all(CHECKSUM_KEY in (it or {}) for it in checkpoint.files.values())
            verify = summed and bool(self._options.get("checksums"))
            return restore(
                checkpoint, select=select, into=into, device=device, verify=verify, progress=False
            )

    def _wait_for_background(self) -> None:
        if self._background and self._background.process == os.getpid():
            futures.wait([self._background])

    def _finish(self, outcome: "_Outcome", saving: futures.Future[None]) -> None:
        if error := saving.exception():
            return outcome.set_exception(error)
        try:
            self._remove_old(outcome.step)
        finally:
            outcome.set_result(None)

    def _complete(self, numbers: Iterable[int]) -> Iterator[int]:
        for number in numbers:
            try:
                shards = self._series.open(number)
            except FormatError as error:
                warnings.warn(f"Step {number} is damaged, and left out: {error}", stacklevel=3)
                continue
            if shards:
                shards.close()
                if STATE_KEY in (shards.files[0].header.metadata or {}):
                    yield number

    def _remove_old(self, step: int) -> None:
        """Later steps, as of a run that was set back, neither count nor go."""
        if self._keep is None:
            return
        try:
            older = [it for it in self._series.numbers() if it < step]
            kept = [step, *islice(self._complete(reversed(older)), self._keep - 1)]
            for number in older if len(kept) == self._keep else ():
                if number < kept[-1]:
                    self._series.remove(number, partial(_is_marked, number))
        except Exception as error:  # The save stands all the same, and the next one tries again.
            logging.getLogger("tensorlift").warning(
                "Removing old checkpoints from %r failed: %s", self._series.name, error
            )


class _Outcome(futures.Future[None]):
    """The future of a background save, which notes whether anyone has learnt how it ended."""

    def __init__(self, step: int) -> None:
        super().__init__()
        self.step, self.process, self.asked = step, os.getpid(), False
        self.set_running_or_notify_cancel()

    def exception(self, timeout: float | None = None) -> BaseException | None:
        error = super().exception(timeout)
        self.asked = True
        return error

    def result(self, timeout: float | None = None) -> None:
        self.exception(timeout)
        return super().result()


def _is_marked(step: int, metadata: Any) -> bool:
    return bool(metadata.get(STEP_KEY) == str(step))


def _whole_number(name: str, value: Any, least: int) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an integer, not {type(value).__name__}")
    if (number := operator.index(value)) < least:
        raise ValueError(f"{name} must be {least} or more, not {number}")
    return number
