"""How the other ranks give their random states to the rank that writes a checkpoint.

Programs call a trainer's save on every rank or on the first alone, and a signal reaches the ranks
at different steps. So this uses no collective, which would hang there. Each rank has a key in the
process group's store, whose value goes through these states:

1. The rank offers its file.
2. The writer takes it. Or nobody does in time, and the rank withdraws it and writes it itself.
3. The writer answers: the checkpoint is committed, it has failed, or it is another checkpoint.
4. The rank is done with the checkpoint. The writer waits for that, since it may hold the store.
"""

import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch.distributed as dist

from tensorlift._text import printable
from tensorlift.errors import TransferError

# How long a rank waits for another that may never come.
PATIENCE_SECONDS = 10.0

_OFFERED, _TAKEN, _WITHDRAWN, _IDLE = b"offered", b"taken", b"withdrawn", b"idle"
_COMMITTED, _FAILED, _ELSEWHERE = b"committed", b"failed", b"elsewhere"

_absent: set[int] = set()  # The ranks that did not come to the last save.


def own_rank() -> int:
    return dist.get_rank() if _world() > 1 else 0


class Guests:
    """The writer's side."""

    def __init__(self, folder: Path, each_node: bool) -> None:
        size = int(os.environ.get("LOCAL_WORLD_SIZE", 1)) if each_node else _world()
        self._ranks = range(own_rank() + 1, min(own_rank() + size, _world()))
        self._store: Any = _store() if self._ranks else None
        self._folder = os.fsencode(folder)
        self._taken: list[str] = []  # Keys.

    def collect(self, all_come: bool) -> dict[str, bytes]:
        """The files that are offered, by name."""
        store, files, missing = self._store, {}, set(self._ranks)

        def look() -> bool:
            for rank in sorted(missing):
                state = store.compare_set(f"state/{rank}", _OFFERED, _TAKEN)
                if state in (_TAKEN, _WITHDRAWN):
                    _absent.discard(rank)
                if state == _TAKEN:
                    missing.remove(rank)
                    folder, name, content = store.get(f"file/{rank}").split(b"\0", 2)
                    if folder == self._folder:
                        files[name.decode()] = content
                        self._taken.append(f"state/{rank}")
                    else:
                        store.set(f"state/{rank}", _ELSEWHERE)
            # A program that saves on the first rank alone waits only once.
            return not missing or (not all_come and missing <= _absent)

        if missing:
            _poll(store, look, None if all_come else PATIENCE_SECONDS)
        _absent.update(missing)
        return files

    def answer(self, committed: bool) -> None:
        for key in self._taken:
            self._store.compare_set(key, _TAKEN, _COMMITTED if committed else _FAILED)

    def see_off(self, seconds: float | None) -> None:
        keys, self._taken = self._taken, []
        if keys:
            answers, store = (_COMMITTED, _FAILED), self._store
            _poll(store, lambda: all(store.get(key) not in answers for key in keys), seconds)


class Offer:
    """The side of another rank."""

    def __init__(self, folder: Path, name: str, content: bytes, seconds: float | None) -> None:
        """Returns once it is taken or withdrawn."""
        self._store, self._key, self._folder = _store(), f"state/{own_rank()}", folder
        parts = [os.fsencode(folder), name.encode(), content]
        self._store.set(f"file/{own_rank()}", b"\0".join(parts))
        self._store.set(self._key, _OFFERED)
        try:
            _poll(self._store, lambda: self._store.get(self._key) != _OFFERED, seconds)
        finally:
            self._store.compare_set(self._key, _OFFERED, _WITHDRAWN)

    def wait(self) -> bool:
        """Whether the writer has committed the file. Raises if its save has failed."""
        _poll(self._store, lambda: self._store.get(self._key) != _TAKEN, float("inf"))
        if (answer := self._store.get(self._key)) == _FAILED:
            location = printable(str(self._folder))
            raise TransferError(f"{location}: the rank that writes this checkpoint has failed.")
        return bool(answer == _COMMITTED)

    def leave(self) -> None:
        if self._store.get(self._key) != _WITHDRAWN:
            self._store.set(self._key, _IDLE)


def _world() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


def _store() -> Any:
    # torchrun keeps its store when it restarts the ranks.
    prefix = f"tensorlift/checkpoints/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}"
    return dist.distributed_c10d.PrefixStore(prefix, dist.distributed_c10d._get_default_store())


def _poll(store: Any, is_done: Callable[[], bool], seconds: float | None) -> None:
    """None waits as long as a collective would. The store's `wait` would lock out other threads."""
    seconds = store.timeout.total_seconds() if seconds is None else seconds
    started = time.monotonic()
    while not is_done() and (waited := time.monotonic() - started) < seconds:
        time.sleep(min(0.001 + waited / 20, 0.25))
