"""`CheckpointPatches`, which attaches to each trainer as its module is imported."""

import importlib
import sys
import threading
import warnings

from tensorlift._integrations.patches import Patches, UnrecognisedError

# From a library's module to our file in this package, whose `attach(module, patches)` patches it.
TRAINERS: dict[str, str] = {
    "lightning.fabric": "lightning",
    "lightning.pytorch": "lightning",
    "lightning.pytorch.cli": "lightning",
    "lightning_fabric": "lightning",
    "pytorch_lightning": "lightning",
    "pytorch_lightning.cli": "lightning",
    "safetensors.torch": "weights",
    "accelerate.accelerator": "accelerator",
    "transformers.trainer": "trainer",
}

_lock = threading.RLock()


class CheckpointPatches:
    """Apart from the other patches: a trainer that is not recognised still loads fast."""

    def __init__(self) -> None:
        self.patches = Patches()
        self._seen: set[str] = set()

    def catch_up(self) -> None:
        for name in TRAINERS:
            if sys.modules.get(name) is not None:
                self.attach(name)

    def attach(self, name: str) -> None:
        # Before the lock, which a thread that is in the middle of an import may be waiting for.
        adapter = importlib.import_module(f"{__package__}.{TRAINERS[name]}")
        with _lock:
            if not self.patches.active or name in self._seen:
                return
            self._seen.add(name)
            try:
                adapter.attach(sys.modules[name], self.patches)
            except UnrecognisedError as error:
                library = name.partition(".")[0]
                message = f"tensorlift leaves {library} to write its own checkpoints: {error}."
                warnings.warn(message, RuntimeWarning, stacklevel=2)
