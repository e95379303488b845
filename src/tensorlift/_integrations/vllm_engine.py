"""vLLM's weight-transfer backend "tensorlift", which follows a `History`.

vLLM imports this module when a server asks for that backend.
"""

import contextlib
import dataclasses
import errno
import importlib
import logging
import threading
from collections.abc import Iterator
from typing import Any

import torch

from tensorlift._integrations import servers, updates
from tensorlift._state.history import History
from tensorlift._storage.shards import Shards
from tensorlift._text import without_secrets
from tensorlift.errors import SafetensorError, _os_error

_base: Any = importlib.import_module("vllm.distributed.weight_transfer.base")
_reload: Any = importlib.import_module("vllm.model_executor.model_loader.reload")
_log = logging.getLogger("vllm.tensorlift")

_POLL_SECONDS = 0.5
_PLAIN_METHODS = ("NoneType", "UnquantizedLinearMethod", "UnquantizedEmbeddingMethod")


@dataclasses.dataclass
class FollowInfo(_base.WeightTransferInitInfo):  # type: ignore[misc]
    history: str  # A folder or a bucket's URL.


@dataclasses.dataclass
class StepInfo(_base.WeightTransferUpdateInfo):  # type: ignore[misc]
    step: int  # Always given, since ranks that each took the latest might take different ones.


class HistoryEngine(_base.WeightTransferEngine):  # type: ignore[misc]
    init_info_cls, update_info_cls = FollowInfo, StepInfo
    supports_draft_weight_update = False

    _watch: "_Watch | None" = None
    _in_reload = False

    def init_transfer_engine(self, init_info: FollowInfo) -> None:
        self.shutdown()
        updates.form_for(self.model_config.hf_config)  # Now, since it takes a moment.
        self._watch = _Watch(init_info.history)

    def start_weight_update(self) -> None:
        if hasattr(_reload, "start_reload"):
            _reload.start_reload(self.model)
        elif not self._in_reload and (self.vllm_config.lora_config or _derives(self.model)):
            self._in_reload = True
            _reload.initialize_layerwise_reload(self.model)

    def receive_weights(self, update_info: StepInfo) -> None:
        if not self._watch:
            raise RuntimeError('Call init_weight_transfer_engine with {"history": ...} first.')
        with (
            torch.no_grad(),
            self._watch.opened(update_info.step) as step,
            servers.new_recording() as recording,
            servers.filling(model := self.model, recording, _log),
        ):
            weights = updates.weights_of(step, recording, self.model_config.hf_config)
            updates.load_in_place(model, recording, _log, model.load_weights, weights)

    def finish_weight_update(self) -> None:
        if hasattr(_reload, "finish_reload"):
            _reload.finish_reload(self.model, self.model_config, self.device)
        elif self._in_reload:
            self._in_reload = False
            _reload.finalize_layerwise_reload(self.model, self.model_config)

    def shutdown(self) -> None:
        watch, self._watch = self._watch, None
        if watch:
            watch.stop()

    @staticmethod
    def trainer_send_weights(*_: Any, **__: Any) -> None:
        raise NotImplementedError("The trainer publishes its weights with History.save.")


class _Watch:
    """Fetches each new step's changes while the server still answers requests."""

    def __init__(self, location: str) -> None:
        self._history, self._location = History(location), location
        self._lock, self._stopped = threading.Lock(), threading.Event()
        self._thread = threading.Thread(target=self._run, name="tensorlift-watch", daemon=True)
        self._thread.start()

    @contextlib.contextmanager
    def opened(self, number: int) -> Iterator[Shards]:
        """A step's files, for as long as it is loaded."""
        if type(number) is not int or number < 0:
            raise ValueError(f"step must be a whole number, not {number!r}")
        with self._lock:
            follower = self._history._follower
            follower.wait(0)  # What was fetched ahead may have been saved again since.
            if not (step := follower.open(number, in_place=True)):
                cause = f"It holds no checkpoint of step {number}"
                raise _os_error(errno.ENOENT, cause, without_secrets(self._location))
            with contextlib.closing(step):
                step.check_records()
                yield step
            follower.note_loaded(number, step)

    def stop(self) -> None:
        self._stopped.set()
        self._thread.join()
        self._history._follower.forget()

    def _run(self) -> None:
        while not self._stopped.wait(_POLL_SECONDS):
            # The update meets a lasting failure itself, and reports it.
            with self._lock, contextlib.suppress(OSError, SafetensorError):
                self._history.wait(0)


def _derives(model: torch.nn.Module) -> bool:
    """Whether anything may be made from the weights after loading.

    An older vLLM can only reload into new tensors, layer by layer. Plain layers need no reload.
    """
    return any(
        type(getattr(module, "quant_method", None)).__name__ not in _PLAIN_METHODS
        or hasattr(module, "cpu_linear")
        or getattr(getattr(module, "impl", None), "sinks", None) is not None
        or (
            hasattr(module, "process_weights_after_loading")
            and type(module).__name__ != "Attention"
        )
        for module in model.modules()
    )
