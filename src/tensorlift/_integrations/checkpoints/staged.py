"""`StagedFolder`: a checkpoint's folder, which a library fills elsewhere and which appears whole.

1. The files are written into a workspace, whose lock shows whether its process is alive.
2. They are synced.
3. The folder is renamed to its final name (commit).

A final folder that exists may hold other things, or be someone's working folder, so it stays:

3. The folder is renamed to a ready folder inside the final one (commit).
4. Its files move up. After a kill, `finish_commit` moves the rest before anything reads them.

Where the filesystem renames no folders, as on a bucket's mount, the files just move one by one.
"""

import contextlib
import os
import shutil
from pathlib import Path

from tensorlift._os.files import replace, sync_file, sync_folder
from tensorlift._storage.local.folder import LocalFolder
from tensorlift._storage.local.lock import SaveLock
from tensorlift._storage.local.mount import probe_mount
from tensorlift._storage.local.sweep import hidden_prefix

# The Trainer pushes its whole output folder to the Hub, except for names with a leading underscore.
PREFIX = "_tensorlift-"
_READY = f"{PREFIX}ready-"


class Workspace:
    """A folder that is removed when it is closed, or after a kill by the next one beside it."""

    def __init__(self, parent: Path, name: str) -> None:
        parent.mkdir(parents=True, exist_ok=True)
        probe = f"{hidden_prefix(name)}-{os.urandom(4).hex()}"
        write_once = probe_mount(LocalFolder(str(parent), False), probe).sequential
        for path in parent.glob(f"{PREFIX}*.lock"):
            if (abandoned := SaveLock(str(path), write_once)).acquire_if_abandoned():
                shutil.rmtree(path.with_suffix(".tmp"), ignore_errors=True)
                abandoned.release(keep_note=False)
        self.path = parent / f"{PREFIX}{name}.tmp"
        self.lock = SaveLock(str(self.path.with_suffix(".lock")), write_once)
        self.lock.acquire(str(parent / name))
        shutil.rmtree(self.path, ignore_errors=True)
        self.path.mkdir()

    def close(self) -> None:
        if self.lock.held:
            shutil.rmtree(self.path, ignore_errors=True)
        self.lock.release(keep_note=False)


class StagedFolder:
    def __init__(self, final: Path, rank: int, last: str) -> None:
        """`last` names the file by which readers know a whole folder."""
        self._final, self._rank, self._last = final, rank, last
        # One that exists may be a mount of its own.
        self.workspace = Workspace(
            final if final.is_dir() else final.parent, f"{final.name}-{rank}"
        )
        self.path = self.workspace.path / final.name
        self.path.mkdir()

    @property
    def is_empty(self) -> bool:
        return not any(self.path.iterdir()) and not self._beside()

    def commit(self) -> None:
        sync_tree(self.workspace.path)
        for path in self._beside():
            _move(path, self._final.parent, self._last)
        if not os.path.lexists(self._final) and _rename(self.path, self._final):
            return
        self._final.mkdir(exist_ok=True)
        ready = self._final / f"{_READY}{self._rank}"
        _move_up(ready, self._final, self._last)  # An earlier save's, which must not land later.
        _move_up(ready if _rename(self.path, ready) else self.path, self._final, self._last)

    def _beside(self) -> list[Path]:
        """What a hook has saved under a name made from the folder's, such as `f"{folder}-ema"`."""
        return [it for it in self.workspace.path.iterdir() if it != self.path]


def finish_commit(folder: Path, last: str) -> None:
    """Completes step 4 of a killed save. Several ranks may do so at once."""
    for ready in sorted(folder.glob(f"{_READY}[0-9]*")):
        if ready.name.removeprefix(_READY).isdigit():
            _move_up(ready, folder, last)


def remove_folder(folder: Path) -> None:
    """It loses its name first, so that a kill leaves no part of a checkpoint."""
    if not folder.is_symlink():
        with contextlib.closing(Workspace(folder.parent, f"{folder.name}-old")) as workspace:
            if not _rename(folder, workspace.path / folder.name):
                shutil.rmtree(folder)


def sync_tree(top: Path) -> None:
    for folder, _, names in os.walk(top):
        for path in (Path(folder, name) for name in names):
            if path.is_file() and not path.is_symlink():
                # Windows syncs only what is open for writing. A bucket's mount refuses to open it
                # again, and has uploaded it already.
                with contextlib.suppress(PermissionError), path.open("r+b") as file:
                    sync_file(file.fileno())
        sync_folder(folder)


def _rename(folder: Path, target: Path) -> bool:
    try:
        os.rename(folder, target)
    except OSError:
        return False
    sync_folder(str(target.parent))
    return True


def _move_up(source: Path, target: Path, last: str) -> None:
    try:
        paths = sorted(source.iterdir(), key=lambda it: it.name == last)
    except FileNotFoundError:
        return
    for path in paths:
        with contextlib.suppress(FileNotFoundError):  # Another rank has moved it.
            _move(path, target, last)
    sync_folder(str(target))
    with contextlib.suppress(FileNotFoundError):
        source.rmdir()


def _move(path: Path, into: Path, last: str) -> None:
    if path.is_dir() and not path.is_symlink():
        (into / path.name).mkdir(exist_ok=True)
        _move_up(path, into / path.name, last)
    else:
        _move_file(path, into / path.name)


def _move_file(source: Path, target: Path) -> None:
    try:
        replace(str(source), str(target))
    except FileNotFoundError:
        raise
    except OSError:  # Some mounts rename nothing.
        shutil.copyfile(source, target)
        source.unlink()
