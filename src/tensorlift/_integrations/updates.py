"""Loading a delta, or a step of a history, into the model of vLLM or SGLang."""

import itertools
import logging
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeAlias, TypeVar

import torch

from tensorlift._encodings.delta.record import SIDE_KEY
from tensorlift._format.names import Naming
from tensorlift._format.state import STATE_KEY
from tensorlift._integrations.trained import PretrainedForm, weights_in
from tensorlift._pump import IO
from tensorlift._record.recording import Recording
from tensorlift._record.replay import ModelMap, Replay, can_replay_into
from tensorlift._record.tensor import maker_of
from tensorlift._storage.chain import DeltaShard
from tensorlift._storage.resolve import locate, open_side_delta
from tensorlift._storage.shards import Shards
from tensorlift._storage.tree import Shard

Weights: TypeAlias = Iterable[tuple[str, torch.Tensor]]
_Result = TypeVar("_Result")

_maps: weakref.WeakKeyDictionary[torch.nn.Module, ModelMap] = weakref.WeakKeyDictionary()
_forms: dict[int, PretrainedForm] = {}  # By the id of a config, which each keeps alive.


def step_of(files: Sequence[Shard], location: str) -> Shards | None:
    """None for an ordinary checkpoint. `location` is the files' folder, as the user gave it."""
    metadata = (files[0].header.metadata or {}) if files else {}
    if STATE_KEY not in metadata and not any(isinstance(it, DeltaShard) for it in files):
        return None
    step = Shards(files[0].source.name, files)
    if SIDE_KEY in metadata:
        tree, folder = locate(location, None)
        if side := open_side_delta(step, tree, folder, Naming("model", None), IO()):
            step.prefer(side)
    return step


def weights_of(step: Shards, recording: Recording, config: Any) -> Iterator[tuple[str, Any]]:
    """Its weights as stored tensors, under the names that a server's loader expects."""
    for shard in dict.fromkeys(step.holding.values()):
        if not recording.has_all_of(shard):
            recording.add([shard])
    names = weights_in(step)
    files = {stored: step.holding[stored].source.name for stored in names.values()}
    recording.step |= {name: recording.stored(file, name) for name, file in files.items()}
    tensors: dict[str, torch.Tensor] = {
        name: recording.tensor(files[stored], stored) for name, stored in names.items()
    }
    tensors = form_for(config).published(tensors, names)
    for name in sorted(tensors):
        yield name, tensors.pop(name)


def form_for(config: Any) -> PretrainedForm:
    if id(config) not in _forms:
        _forms[id(config)] = PretrainedForm(config)
    return _forms[id(config)]


def load_in_place(
    model: torch.nn.Module,
    recording: Recording,
    log: logging.Logger,
    load: Callable[[Weights], _Result],
    weights: Weights,
) -> _Result:
    """Calls `load`, which must bear being called again, as a model that takes updates does."""
    rest = iter(weights)
    first = list(itertools.islice(rest, 1))  # That opens the files.
    weights = itertools.chain((first.pop() for _ in range(len(first))), rest)
    if not (recording.step and can_replay_into(model)):
        return load(weights)

    # A loader may write to the tensors that it is given, so each call gets its own.
    makers = [(name, maker_of(tensor)) for name, tensor in weights]
    replay = Replay(model, _maps.setdefault(model, ModelMap()), recording.copier, recording.step)
    with recording.replaying(replay):
        names = [name for name, _ in makers]
        result = replay.run(lambda: load((name, make()) for name, make in makers), names)
    log.info(
        "tensorlift updated %.1f MB in place. For those and %.1f MB of whole tensors, it read "
        "%.2f MB.",
        replay.tally.unchanged_bytes / 1e6,
        (replay.nbytes - replay.tally.unchanged_bytes) / 1e6,
        replay.tally.bytes_read / 1e6,
    )
    return result
