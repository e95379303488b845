"""accelerate. It names the device when it opens a file, and so is served as safetensors' caller."""

from types import ModuleType

from tensorlift._integrations.patches import Patches, check_version, seam


def attach(modeling: ModuleType, patches: Patches) -> None:
    check_version("accelerate", (1,), (2,))
    seam(modeling, "safe_open")
    seam(modeling, "safe_load_file", "filename", "device")
