"""`FolderSave`: one rank's part in one checkpoint, from the library's first file to the commit."""

import functools
import inspect
import io
import logging
import warnings
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from pathlib import Path
from types import FrameType
from typing import Any

import torch
from torch.nn import Module
from torch.optim import Optimizer

from tensorlift._integrations.checkpoints import parts
from tensorlift._integrations.checkpoints.deferred import DeferredFiles
from tensorlift._integrations.checkpoints.ranks import PATIENCE_SECONDS, Guests, Offer, own_rank
from tensorlift._integrations.checkpoints.staged import StagedFolder
from tensorlift._integrations.patches import setting
from tensorlift._save.outcome import Outcome
from tensorlift._state.api import save_state

# These neither change a tensor after they have saved it, nor read the file. A program's own code
# may, as when it swaps in averaged weights for the save.
_PLAIN_SAVERS = {"accelerate", "peft", "safetensors", "sentence_transformers", "transformers"}
_PLAIN_SAVERS |= {"contextlib", "tensorlift", "torch"}

current_save: ContextVar["FolderSave | None"] = ContextVar("current_save", default=None)


class FolderSave:
    def __init__(self, final: Path, last: str, *, writes: bool, each_node: bool) -> None:
        """Only the rank that `writes` has the model and the optimizer in its folder."""
        self.final, self.writes = final.absolute(), writes
        self._guests = Guests(self.final, each_node) if writes else None
        self._staged = StagedFolder(self.final, own_rank(), last)
        self.path = self._staged.path
        self._files = DeferredFiles(str(self.final))
        self._random: tuple[str, bytes] | None = None  # Of a rank that does not write.
        self._offer: Offer | None = None

    def fill(self, library_save: Callable[..., Any], *arguments: Any, **options: Any) -> None:
        """Runs the library's own save, whose patches find this object in `current_save`."""
        with setting(current_save, self):
            library_save(*arguments, **options)

    def add_weights(self, path: Path, tensors: Any, metadata: Any) -> bool:
        """False where the caller must write them now."""
        if deferred := _has_plain_callers() and path.is_relative_to(self.path):
            self._files.add_weights(path, tensors, metadata)
        return deferred

    def add_part(self, name: str, part: Any) -> None:
        """An object whose `state_dict()` the library would pickle under this name."""
        if not self.writes:
            return
        pickle, part = self.path / name, parts.unwrapped(part)
        files = self._files if _has_plain_callers() else DeferredFiles(str(self.final))
        # A state notes more of these than their dict says. Others are asked only once, since they
        # may gather from the ranks.
        state = part if isinstance(part, Module | Optimizer) else part.state_dict()
        try:
            files.add_state(parts.state_file(pickle), state)
        except (TypeError, ValueError) as error:
            cause = str(error).removeprefix(f"{parts.state_file(pickle)}: ")
            warn_once(f"{name} stays a pickle, as tensorlift {cause}")
            torch.save(part.state_dict() if state is part else state, pickle)
            return
        parts.leave_note(pickle)
        if files is not self._files:
            files.write()

    def add_random_state(self, name: str, state: Any) -> None:
        save_state(state, content := io.BytesIO())
        if self.writes:
            self._write_small(name, content.getvalue())
        else:
            self._random = name, content.getvalue()

    def meet(self, offer_seconds: float | None) -> None:
        """Gives the writer the other ranks' random states. None says that every rank will come."""
        if self._guests:
            for name, content in self._guests.collect(all_come=offer_seconds is None).items():
                if name:
                    self._write_small(name, content)
        else:
            self._offer = Offer(self.final, *self._random or ("", b""), offer_seconds)

    def commit(self, then: Callable[[], None]) -> None:
        """`then` runs on the writer, once the checkpoint is durable."""
        self._finish(then, self._files.write)

    def commit_in_background(self, then: Callable[[], None]) -> Outcome | None:
        """None where the snapshot does not fit, and it is committed already."""
        self._staged.workspace.lock.hand_over()
        if not self.writes:
            return Outcome(str(self.final), lambda: self.commit(then), lambda _: None)
        try:
            return self._files.write_in_background(functools.partial(self._finish, then))
        except MemoryError:
            warn_once(
                "A copy of the training state does not fit in host memory, so training waits "
                "while tensorlift writes a checkpoint."
            )
        self.commit(then)
        return None

    def publish(self, write: Callable[[], None] | None = None) -> None:
        """The commit alone. The ranks stay together until `close`."""
        try:
            (write or self._files.write)()
            if self._offer and not self._offer.wait() and self._random:
                self._write_small(*self._random)
            if self.writes or not self._staged.is_empty:
                self._staged.commit()
            self._staged.workspace.close()
            if self._guests:
                self._guests.answer(committed=True)
        except BaseException as error:
            error.add_note(f"It was saving the checkpoint {str(self.final)!r}.")
            raise

    def close(self, seconds: float | None = PATIENCE_SECONDS) -> None:
        """Abandons what is not committed. The writer waits so long for the others to close."""
        self._staged.workspace.close()
        offer, self._offer = self._offer, None
        if offer:
            offer.leave()
        if self._guests:
            self._guests.answer(committed=False)
            self._guests.see_off(seconds)

    def _finish(self, then: Callable[[], None], write: Callable[[], None]) -> None:
        try:
            self.publish(write)
        finally:
            self.close()
        if self.writes:
            clear_up(then)

    def _write_small(self, name: str, content: bytes) -> None:
        parts.leave_note(self.path / name).write_bytes(content)


def clear_up(remove_old: Callable[[], None]) -> None:
    """The new checkpoint stands even if this fails, and the next save tries again."""
    try:
        remove_old()
    except OSError as error:
        logging.getLogger("tensorlift").warning("Removing old checkpoints failed: %s", error)


@functools.cache
def warn_once(message: str) -> None:
    warnings.warn(message, RuntimeWarning, stacklevel=2)


def callers() -> Iterator[FrameType]:
    """From the innermost outwards."""
    frame = inspect.currentframe()
    frame = frame and frame.f_back
    while frame:
        yield frame
        frame = frame.f_back


def module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def _has_plain_callers() -> bool:
    for frame in callers():
        if frame.f_code is FolderSave.fill.__code__:
            return True
        if module_of(frame).partition(".")[0] not in _PLAIN_SAVERS:
            break
    return False
