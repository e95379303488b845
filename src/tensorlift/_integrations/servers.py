"""What vLLM and SGLang share. Each layer of theirs copies its rank's part into a parameter."""

import logging
import weakref
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from tensorlift._record.recording import RecordedCopy, Recording

# The copies of each model's last load: a map from the checkpoint to the live model.
records: weakref.WeakKeyDictionary[torch.nn.Module, list[RecordedCopy]] = (
    weakref.WeakKeyDictionary()
)


def new_recording() -> Recording:
    distributed = torch.distributed
    ranks = distributed.is_available() and distributed.is_initialized()
    return Recording(sharded=ranks and distributed.get_world_size() > 1)


@contextmanager
def filling(model: torch.nn.Module, recording: Recording, log: logging.Logger) -> Iterator[None]:
    """Around the call in which the model takes its weights.

    A starting server has threads and a process group, which would rule out the direct route: its
    unpinning waits for every kernel, and a collective's kernel may wait for another rank. But until
    its model is loaded, only the loading thread launches any, and both servers themselves wait for
    the whole GPU right after. A later load may meet a running model, so it gets the usual rule.
    Every loader of theirs ends with `eval`, also the one that only makes up weights.
    """
    recording.copier.gpu_is_idle = model.training and model not in records
    try:
        yield
        recording.finish()
    finally:
        recording.copier.gpu_is_idle = False
        recording.copier.release()
    records[model] = recording.copies
    if recording.has_files:
        log.info(recording.summary())
