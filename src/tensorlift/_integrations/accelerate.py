"""accelerate. It gives safetensors the device, so `enable`'s patch of safetensors speeds it up."""

from types import ModuleType

from tensorlift._integrations.patches import Patches, check_version, patchable


def attach(modeling: ModuleType, patches: Patches) -> None:
    check_version("accelerate", (1,), (2,))
    patchable(modeling, "safe_open")
    patchable(modeling, "safe_load_file", "filename", "device")
