"""peft. Its adapters load through the patch of safetensors, and its models get the fast `to`."""

import functools
import os
import sys
from types import ModuleType
from typing import Any

from tensorlift._integrations.moves import attach_moves
from tensorlift._integrations.patches import Patches, check_version, patchable
from tensorlift._integrations.urls import signed_mirrors
from tensorlift._storage.resolve import is_url, locate
from tensorlift.errors import TransferError


def attach(modeling: ModuleType, patches: Patches) -> None:
    check_version("peft", (0, 15), (1,))
    saving = sys.modules.get("peft.utils.save_and_load")
    patchable(saving, "safe_load_file", "filename", "device")
    is_on_hub = patchable(saving, "check_file_exists_on_hf_hub", "repo_id", "filename")
    model_class: Any = patchable(modeling, "PeftModel")

    @functools.wraps(is_on_hub)
    def exists(repo_id: Any, filename: str, **options: Any) -> Any:
        """peft saves resized embeddings only where it finds the config of the base model."""
        if not (patches.active and is_url(repo_id)):
            return is_on_hub(repo_id, filename, **options)
        if (repo_id, "") in signed_mirrors:
            return os.path.exists(os.path.join(signed_mirrors[repo_id, ""].path, filename))
        try:
            tree, key = locate(repo_id)
            return tree.each(tree.exists, [tree.inside(key, filename)])[0]
        except TransferError:
            return None  # peft then warns, and saves the adapter all the same.

    patches.set(saving, "check_file_exists_on_hf_hub", exists)
    attach_moves(model_class, patches)  # Its `to` does not call that of the model inside.
