"""`CheckpointIO`, the plugin."""

import importlib
import importlib.util
import sys
import threading
import warnings
from typing import Any, Self

from tensorlift._integrations.checkpoints.lightning import hooks
from tensorlift._integrations.checkpoints.lightning.backlog import backlog
from tensorlift._integrations.checkpoints.lightning.files import CheckpointFile, is_ours, read
from tensorlift._integrations.checkpoints.lightning.values import encode
from tensorlift._integrations.patches import Patches, UnrecognisedError
from tensorlift._save.background import release_snapshot
from tensorlift._state.flatten import Flattened, metadata_with

_lock = threading.RLock()
_attached: set[str] = set()


class CheckpointIO:
    """A plugin for Lightning's Trainer and Fabric: `Trainer(plugins=[CheckpointIO()])`.

    A checkpoint is one safetensors file with no pickle, which appears whole or not at all. Older
    checkpoints of Lightning's own are read as Lightning reads them. Once the plugin is in use,
    `load_from_checkpoint` reads both kinds.

    `ModelCheckpoint` and `fabric.save` save in the background. Every load waits for that, on every
    rank. So do the end of training, and any code that asks `ModelCheckpoint` for a path. A failure
    is raised there or by the next save, and nothing old is removed. `trainer.save_checkpoint`, and
    a subclass of `ModelCheckpoint` with methods of its own, return with the file complete.

    A checkpoint may hold what `save_state` takes, and also namespaces, `AttributeDict`, OmegaConf's
    configs (resolved), sets, dates, enums and dataclasses. To load an enum, the program must have
    defined it. A dataclass must be in `torch.serialization.add_safe_globals`. Classes, functions,
    modules and tensor subclasses raise `TypeError`, for hyperparameters before training starts.

    Args:
        wait: With True, every save returns with its file complete.
    """

    def __new__(cls, *arguments: Any, **options: Any) -> Self:
        # Not in `__init__`, which a spawned rank does not run when it unpickles its plugin.
        if not any(name in sys.modules for name in hooks.FABRICS):
            has_new_name = importlib.util.find_spec("lightning")
            importlib.import_module("lightning" if has_new_name else "pytorch_lightning")
        attach_for_good()
        return super().__new__(cls)

    def __init__(self, *, wait: bool = False) -> None:
        self.wait = wait

    def save_checkpoint(self, checkpoint: Any, path: Any, storage_options: Any = None) -> None:
        """Writes a checkpoint to a local path, or to a URL of fsspec's."""
        if storage_options is not None:
            raise TypeError("tensorlift's CheckpointIO takes no storage_options")
        file = CheckpointFile(path)
        flat = Flattened(encode(checkpoint, file.name), file.name)
        metadata = metadata_with(flat.tree, None, file.name)
        if burst := hooks.current_burst():
            if hooks.may_go_to_background(path) and not self.wait:
                return burst.save(file, flat.tensors, metadata)
            burst.note_other_save(file)
        backlog.wait_for_own()
        try:
            file.write(flat.tensors, metadata, wait=True)
            file.upload()
        finally:
            file.discard_staging()

    def load_checkpoint(
        self, path: Any, map_location: Any = "cpu", weights_only: bool | None = None
    ) -> Any:
        """Reads a checkpoint. `weights_only` bears only on those that are pickles."""
        backlog.wait()
        if is_ours(path):
            return read(path, map_location)
        fabric = next(sys.modules[name] for name in hooks.FABRICS if name in sys.modules)
        options = {} if weights_only is None else {"weights_only": weights_only}
        return fabric.plugins.TorchCheckpointIO().load_checkpoint(path, map_location, **options)

    def remove_checkpoint(self, path: Any) -> None:
        """Removes a checkpoint, once every earlier save is on the disk."""
        if burst := hooks.current_burst():
            return burst.remove(CheckpointFile(path))
        backlog.wait_for_own()
        CheckpointFile(path).remove()

    def teardown(self) -> None:
        """Waits for this process's saves, raises their failure, and frees the snapshot."""
        release_snapshot()
        backlog.wait_for_own()


def attach_for_good() -> None:
    """To the parts of Lightning that are imported. A plugin needs that for as long as it lives."""
    with _lock:
        for name in hooks.PARTS:
            if name in _attached or not (module := sys.modules.get(name)):
                continue
            _attached.add(name)
            if name in hooks.FABRICS:
                module.plugins.CheckpointIO.register(CheckpointIO)
            try:
                hooks.attach_readers(module, patches := Patches())
                hooks.attach_background(module, patches, CheckpointIO)
            except UnrecognisedError as error:
                message = f"tensorlift cannot save {name}'s checkpoints in the background: {error}."
                warnings.warn(message, RuntimeWarning, stacklevel=3)
