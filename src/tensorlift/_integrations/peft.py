"""peft. Its adapters load through the patch of safetensors, and its models get the fast `to`."""

import sys
from types import ModuleType
from typing import Any

from tensorlift._integrations.moves import attach_moves
from tensorlift._integrations.patches import Patches, check_version, seam


def attach(modeling: ModuleType, patches: Patches) -> None:
    check_version("peft", (0, 15), (1,))
    seam(sys.modules.get("peft.utils.save_and_load"), "safe_load_file", "filename", "device")
    model_class: Any = seam(modeling, "PeftModel")
    attach_moves(model_class, patches)  # Its `to` does not call that of the model inside.
