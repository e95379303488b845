"""How a checkpoint keeps what the library would pickle.

What belongs in `optimizer.pt` is a training state in `training_state/optimizer.safetensors`. The
subfolder keeps it from programs that take every safetensors file beside a config for weights.

`optimizer.pt` itself holds a note. It makes the library fail where it would otherwise go on with a
fresh optimizer. It also says whose state is current, since the library's own save replaces it.
"""

from pathlib import Path
from typing import Any

import torch

from tensorlift._frameworks import is_instance
from tensorlift._load import api as loading
from tensorlift._state import restore as restoring

# No pickle starts with this character.
_NOTE_START = b"# Saved by tensorlift"
_KNOWN_DEVICES = ("cpu", "cuda", "xpu", "mps")  # Those whose generators `RandomState` keeps.
_WHOLE_ON_EACH_RANK = ("NO", "MULTI_CPU", "MULTI_GPU", "MULTI_XPU")


def state_file(pickle: Path) -> Path:
    return pickle.parent / "training_state" / f"{pickle.stem}.safetensors"


def leave_note(pickle: Path) -> Path:
    """Returns the file that the note points to."""
    (file := state_file(pickle)).parent.mkdir(exist_ok=True)
    text = (
        f" in training_state/{file.name}.\n# To resume, call tensorlift.enable(checkpoints=True) "
        "first, or start with `tensorlift run --checkpoints`.\n"
    )
    pickle.write_bytes(_NOTE_START + text.encode())
    return file


def is_note(pickle: Path) -> bool:
    try:
        with pickle.open("rb") as file:
            return file.read(len(_NOTE_START)) == _NOTE_START
    except (FileNotFoundError, IsADirectoryError, NotADirectoryError):
        return False


def restore(pickle: Path, target: Any, device: object, **options: Any) -> None:
    """The options are `torch.load`'s, for a state that could be stored in no other way."""
    if is_note(pickle):
        with loading.open(state_file(pickle)) as checkpoint:
            restoring.restore(checkpoint, into=unwrapped(target), device=device, sharded=False)
    else:
        options.setdefault("weights_only", True)
        options.setdefault("map_location", "cpu")
        target.load_state_dict(torch.load(pickle, **options))


def unwrapped(part: Any) -> Any:
    """Of torch's own optimizers, a load checks more than it can of accelerate's wrapper."""
    return part.optimizer if type(part).__name__ == "AcceleratedOptimizer" else part


def unsupported(accelerator: Any, models: list[torch.nn.Module]) -> str | None:
    """What the run uses, if one process does not hold its whole state."""
    if (kind := accelerator.distributed_type.value) not in _WHOLE_ON_EACH_RANK:
        return str(kind)
    if accelerator.device.type not in _KNOWN_DEVICES:
        return f"the device {accelerator.device.type}"
    parameters = (it for model in models for it in model.parameters())
    if (
        getattr(accelerator, "parallelism_config", None)
        or any((getattr(model, "_tp_size", None) or 1) > 1 for model in models)
        or any(is_instance(it, "torch.distributed.tensor", "DTensor") for it in parameters)
    ):
        return "a sharded model"
    return None
