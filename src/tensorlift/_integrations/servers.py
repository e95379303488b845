"""What vLLM and SGLang share. Each layer of theirs copies its rank's part into a parameter."""

import logging
import weakref
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from tensorlift._record.recording import Recording

_loaded: weakref.WeakSet[torch.nn.Module] = weakref.WeakSet()


def new_recording() -> Recording:
    distributed = torch.distributed
    ranks = distributed.is_available() and distributed.is_initialized()
    return Recording(sharded=ranks and distributed.get_world_size() > 1)


def is_starting(model: torch.nn.Module) -> bool:
    """Every loader of theirs ends with `eval`, also the one that only makes up weights."""
    return model.training and model not in _loaded


@contextmanager
def filling(model: torch.nn.Module, recording: Recording, log: logging.Logger) -> Iterator[None]:
    """Around the call in which the model takes its weights.

    A starting server has threads and a process group, which would rule out the direct route: its
    unpinning waits for every kernel, and a collective's kernel may wait for another rank. But until
    its model is loaded, only the loading thread launches any, and both servers themselves wait for
    the whole GPU right after. A later load may meet a running model, so it gets the usual rule.
    """
    recording.copier.gpu_is_idle = is_starting(model)
    try:
        yield
        recording.finish()
    finally:
        recording.copier.gpu_is_idle = False
        recording.copier.release()
    _loaded.add(model)
    if recording.has_files:
        log.info(recording.summary())
