"""A checkpoint's one file, which is a training state under whatever name Lightning gives it.

Lightning lists and removes remote files through fsspec, so ours go the same way, with the same
credentials. They pass through a temporary file.
"""

import contextlib
import os
import re
import shutil
import tempfile
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future
from typing import IO, Any

from tensorlift._format.names import HIDDEN_PREFIX
from tensorlift._integrations.checkpoints.lightning.values import decode
from tensorlift._load import api as loading
from tensorlift._save.api import save
from tensorlift._state.api import name_of
from tensorlift._state.format import STATE_KEY
from tensorlift._state.restore import restore
from tensorlift._storage.local.folder import LocalFolder
from tensorlift._storage.local.sink import LocalDestination
from tensorlift._text import printable

_DEVICE = re.compile(r'"device":"([^"\\]+)"')  # A quote inside a string of the tree is escaped.


class CheckpointFile:
    def __init__(self, path: Any) -> None:
        import fsspec

        self.name = name_of(path)
        self._url = os.fspath(path)
        filesystem, key = fsspec.core.url_to_fs(self._url)
        self._key: str = key
        self._is_local = isinstance(filesystem, fsspec.implementations.local.LocalFileSystem)
        # The same for every way to spell it, and after a change of the working folder.
        self.identity: str = self._key if self._is_local else filesystem.unstrip_protocol(self._key)
        self._staging: tempfile.TemporaryDirectory[str] | None = None  # It goes with this object.

    @property
    def local_path(self) -> str:
        """Where `write` puts the bytes."""
        if self._is_local:
            return os.path.normpath(self._key)
        self._staging = self._staging or tempfile.TemporaryDirectory(prefix="tensorlift-")
        return os.path.join(self._staging.name, "checkpoint")

    def write(
        self, tensors: Mapping[str, Any], metadata: Mapping[str, str], wait: bool
    ) -> Future[None] | None:
        os.makedirs(os.path.dirname(self.local_path), exist_ok=True)
        destination: Any = LocalDestination(self.local_path, None)
        destination.force = True
        return save(tensors, destination, metadata=metadata, durable=self._is_local, wait=wait)

    def upload(self) -> None:
        """Follows `write`."""
        if not self._is_local:
            filesystem = self._filesystem()
            filesystem.makedirs(os.path.dirname(self._key), exist_ok=True)
            with filesystem.transaction:
                filesystem.put_file(self.local_path, self._key)

    def discard_staging(self) -> None:
        if self._staging:
            self._staging.cleanup()

    def remove(self) -> None:
        if self._is_local and os.path.islink(self._key):
            os.remove(self._key)
        elif (filesystem := self._filesystem()).exists(self._key):
            filesystem.rm(self._key, recursive=True)

    def link_to(self, target: "CheckpointFile") -> None:
        """In one step, so that a kill leaves the old link or the new one."""
        os.stat(target.local_path)  # The old link is better than one that leads nowhere.
        folder, name = os.path.split(self.local_path)
        hidden = os.path.join(folder, f"{HIDDEN_PREFIX}link-{name}.new")
        with contextlib.suppress(FileNotFoundError):
            os.remove(hidden)
        try:
            os.symlink(os.path.relpath(target.local_path, folder), hidden)
        except OSError:  # Windows needs a privilege for it, and some filesystems have no links.
            LocalFolder(folder, durable=True).duplicate(target.local_path, hidden)
        if os.path.isdir(self.local_path) and not os.path.islink(self.local_path):
            shutil.rmtree(self.local_path)
        os.replace(hidden, self.local_path)
        LocalFolder(folder, durable=True).sync()

    def open(self) -> Any:
        return self._filesystem().open(self._key, "rb")

    def fetch(self) -> str:
        """A local path with the file's bytes."""
        if not self._is_local:
            self._filesystem().get_file(self._key, self.local_path)
        return self.local_path

    def _filesystem(self) -> Any:
        """Each thread has its own, and with it its own transaction."""
        import fsspec

        return fsspec.core.url_to_fs(self._url)[0]


def is_ours(source: Any) -> bool:
    """Whether a path or a file object starts as a safetensors file does, and no pickle."""
    if isinstance(source, str | os.PathLike):
        # What cannot be opened here is left to Lightning, which has its own ways and errors.
        with contextlib.suppress(Exception), CheckpointFile(source).open() as file:
            return _starts_like_ours(file)
        return False
    start = source.tell()
    try:
        return _starts_like_ours(source)
    finally:
        source.seek(start)


def _starts_like_ours(file: IO[bytes]) -> bool:
    return file.read(10)[4:] == b'\0\0\0\0{"'


def read(source: Any, map_location: Any) -> Any:
    """The checkpoint, with its tensors where `torch.load` would put them."""
    name = name_of(source)
    with _as_local_file(source) as path, loading.open([path]) as checkpoint:
        saved_on = set(_DEVICE.findall((checkpoint.metadata or {}).get(STATE_KEY, "")))
        moves = {it: _device_for(it, map_location) for it in saved_on - {"cpu"}}
        stays = all(old == new for old, new in moves.items())
        if not stays and len(set(moves.values())) > 1:
            raise ValueError(
                f"{printable(name)}: map_location must leave its devices as they are, or map "
                "them all to one."
            )
        state = restore(checkpoint, device=None if stays else next(iter(moves.values())))
    return decode(state, name, _mover(_device_for("cpu", map_location)))


@contextlib.contextmanager
def _as_local_file(source: Any) -> Iterator[str]:
    if isinstance(source, str | os.PathLike):
        file = CheckpointFile(source)
        try:
            yield file.fetch()
        finally:
            file.discard_staging()
        return
    with tempfile.TemporaryDirectory(prefix="tensorlift-") as folder:
        with open(path := os.path.join(folder, "checkpoint"), "wb") as copy:
            shutil.copyfileobj(source, copy)
        yield path


def _device_for(saved_on: str, map_location: Any) -> str:
    import torch

    if isinstance(map_location, Mapping):
        return str(map_location.get(saved_on, saved_on))
    if callable(map_location):
        placed = map_location(torch.empty(0, device="cpu").untyped_storage(), saved_on)
        return saved_on if placed is None else str(placed.device)
    return saved_on if map_location is None else str(map_location)


def _mover(device: str) -> Callable[[Any], Any]:
    """For the tensors that were saved from the CPU. Tied ones stay one."""
    moved: dict[Any, Any] = {}

    def move(tensor: Any) -> Any:
        if tensor.is_cpu and tensor not in moved:
            moved[tensor] = tensor.to(device)
        return moved.get(tensor, tensor)

    return move
