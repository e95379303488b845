"""Lightning's Trainer and Fabric. Under `enable(checkpoints=True)`, our plugin is their default.

`plugin.py` is that plugin, `values.py` and `files.py` are its format, and `backlog.py` is its
background work. `hooks.py` adds what Lightning's plugin interface leaves out.
"""

import functools
import warnings
from types import ModuleType
from typing import Any

from tensorlift._integrations.checkpoints.lightning.hooks import (
    FABRICS,
    attach_readers,
    connector_of,
    has_own_checkpoints,
)
from tensorlift._integrations.checkpoints.lightning.plugin import CheckpointIO
from tensorlift._integrations.patches import Patches

_left_alone: set[str] = set()


def attach(module: ModuleType, patches: Patches) -> None:
    if module.__name__.endswith(".cli"):
        return attach_readers(module, patches)
    connector = connector_of(module)
    attach_readers(module, patches)
    set_up = connector._lazy_init_strategy
    # A program that was written for Fabric's own plugin goes on to use the file that it has saved.
    wait = module.__name__ in FABRICS

    @functools.wraps(set_up)
    def set_up_with_default(self: Any) -> None:
        set_up(self)
        if not patches.active or self.strategy._checkpoint_io is not None:
            return
        if not has_own_checkpoints(self.strategy, module):
            self.strategy.checkpoint_io = CheckpointIO(wait=wait)
        elif (name := type(self.strategy).__name__) not in _left_alone:
            _left_alone.add(name)
            message = f"tensorlift leaves Lightning's {name} to write its own checkpoints."
            warnings.warn(message, UserWarning, stacklevel=2)

    patches.set(connector, "_lazy_init_strategy", set_up_with_default)
