"""`Burst`: the saves and removals that Lightning asks for at one moment of the training.

`ModelCheckpoint` saves the best checkpoint, removes an old one, and then saves or links `last`.

- A process has one snapshot, so the second save would stop training until the first is written.
  Its tensors are the same, though. It takes them from the first one's file, in the background.
- The old checkpoint may be the one that `last` still leads to, so removals come at the very end.
"""

import logging
from collections.abc import Hashable, Mapping
from functools import partial
from typing import Any, cast

from tensorlift._compat.safe_open import safe_open
from tensorlift._frameworks import is_instance
from tensorlift._integrations.checkpoints.lightning.backlog import backlog, finish
from tensorlift._integrations.checkpoints.lightning.files import CheckpointFile
from tensorlift._save.outcome import Outcome

_MOST_COPIED_BYTES = 16 << 20  # Of tensors that only the second save has, such as a new score.


class Burst:
    def __init__(self) -> None:
        self._first: CheckpointFile | None = None
        # The first save's tensors with their names. Held, so that no other gets one's address.
        self._saved: dict[Hashable, tuple[str, Any]] = {}
        self._begun: list[CheckpointFile] = []
        self._landed = 0  # How many of those are durable.
        self._to_remove: dict[str, CheckpointFile] = {}

    @property
    def is_in_background(self) -> bool:
        return bool(self._begun)

    def save(
        self, file: CheckpointFile, tensors: Mapping[str, Any], metadata: Mapping[str, str]
    ) -> None:
        self._to_remove.pop(file.identity, None)
        self._begun.append(file)
        if not self._save_from_first(file, tensors, metadata):
            backlog.wait_for_own()
            try:
                saving = cast(Outcome, file.write(tensors, metadata, wait=False))
            except MemoryError:  # There is no room for a snapshot.
                file.write(tensors, metadata, wait=True)
            else:
                backlog.add(partial(finish, saving))
            self._first = file
            self._saved = {key: (name, it) for name, it in tensors.items() if (key := _version(it))}
        backlog.add(partial(self._land, file))
        backlog.expected[file.identity] = True

    def note_other_save(self, file: CheckpointFile) -> None:
        """Its caller is not known, and may change the tensors."""
        self._to_remove.pop(file.identity, None)
        self._first, self._saved = None, {}

    def remove(self, file: CheckpointFile) -> None:
        self._to_remove[file.identity] = file
        backlog.expected[file.identity] = False

    def end(self, failed: bool) -> None:
        self._first, self._saved = None, {}
        if failed:
            self._to_remove.clear()
        if self._begun:
            backlog.add(self._clear_up)
        elif self._to_remove:
            backlog.wait_for_own()
            self._clear_up()

    def _land(self, file: CheckpointFile) -> None:
        file.upload()
        self._landed += 1

    def _clear_up(self) -> None:
        for file in self._begun:
            file.discard_staging()
        # The program may have caught a save's error, and gone on.
        for file in self._to_remove.values() if self._landed == len(self._begun) else ():
            try:
                file.remove()
            except OSError as error:  # The new checkpoint stands, so the training may go on.
                logging.getLogger("tensorlift").warning("Removing %r failed: %s", file.name, error)

    def _save_from_first(
        self, file: CheckpointFile, tensors: Mapping[str, Any], metadata: Mapping[str, str]
    ) -> bool:
        if not (first := self._first):
            return False
        found = {name: self._saved.get(_version(it)) for name, it in tensors.items()}
        new = {name: it for name, it in tensors.items() if not found[name]}
        if sum(it.nbytes for it in new.values()) > _MOST_COPIED_BYTES:
            return False
        copies = {name: _copy(it) for name, it in new.items()}
        names = {name: it and it[0] for name, it in found.items()}

        def write() -> None:
            # Mapped, so that host memory holds no second copy.
            with safe_open(first.local_path, "pt") as source:
                stored, ties = source.get_tensors(), source.metadata() or {}
                values = {
                    name: stored[old if old in stored else ties[old]] if old else copies[name]
                    for name, old in names.items()
                }
                file.write(values, metadata, wait=True)

        backlog.add(write)
        return True


def _version(value: Any) -> Hashable:
    """Equal for two tensors with the same memory that torch has not written to in between."""
    if not is_instance(value, "torch", "Tensor") or value.is_inference() or not value.numel():
        return None
    view = value.dtype, value.shape, value.stride(), value.is_conj(), value.is_neg()
    return value.device, value.data_ptr(), value._version, view


def _copy(value: Any) -> Any:
    is_tensor = is_instance(value, "torch", "Tensor")
    return value.detach().to("cpu", copy=True) if is_tensor else value.copy()
