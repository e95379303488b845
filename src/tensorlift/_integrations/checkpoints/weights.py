"""A model's files in a checkpoint, which both trainers write and read through safetensors."""

import functools
import os
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from types import ModuleType
from typing import Any

from tensorlift._frameworks.torch.plain import has_data
from tensorlift._integrations.checkpoints.folder_save import current_save
from tensorlift._integrations.handles import catchable
from tensorlift._integrations.patches import Patches, patchable, setting
from tensorlift._record.recording import Recording

_resuming: ContextVar[Recording | None] = ContextVar("resuming", default=None)


def attach(module: ModuleType, patches: Patches) -> None:
    save = patchable(module, "save_file", "tensors", "filename", "metadata")
    load = patchable(module, "load_file", "filename", "device")

    @functools.wraps(save)
    def save_file(tensors: Any, filename: Any, metadata: Any = None, **more: Any) -> None:
        checkpoint = current_save.get()
        is_usual = not more and isinstance(tensors, dict)
        if not (
            checkpoint
            and is_usual
            and all(map(has_data, tensors.values()))
            and checkpoint.add_weights(Path(filename), tensors, metadata)
        ):
            save(tensors, filename, metadata, **more)

    @functools.wraps(load)
    def load_file(filename: Any, *arguments: Any, **options: Any) -> Any:
        # An adapter is small, and peft reads it straight to its device.
        if (recording := _resuming.get()) and Path(filename).name.startswith("model"):
            catchable(recording.open)(paths := [os.fspath(filename)])
            return dict(recording.tensors(paths))
        return load(filename, *arguments, **options)

    patches.rebind(save, save_file)
    patches.rebind(load, load_file)


@contextmanager
def straight_into_the_model() -> Iterator[None]:
    """`load_file` gives stored tensors, so `load_state_dict` reads each into its parameter."""
    with Recording() as recording, setting(_resuming, recording):
        yield
