"""`offload` and `Offload`."""

import operator
from typing import TYPE_CHECKING, Any, Self

from tensorlift._encodings import PACKED
from tensorlift._frameworks import device_for
from tensorlift._text import size

if TYPE_CHECKING:
    from tensorlift._offload.manager import Manager


def offload(
    model: Any,
    device: object = None,
    *,
    gpu_bytes: int | None = None,
    host_bytes: int | None = None,
    pack: bool = False,
) -> "Offload":
    """Makes a CPU model run on a GPU that need not hold it, for inference or to train an adapter.

    As many weights as fit stay on the GPU. The others are copied there just before each use.

    Args:
        model: A torch module, or a diffusers pipeline, whose components then share the budget.
        device: A GPU, by default the current "cuda" one. On the CPU, nothing changes.
        gpu_bytes: The most that weights may take on the GPU, resident and in flight. None takes
            three quarters of what is free. 0 starts the model parked.
        host_bytes: The most host memory to pin. None takes up to half of what is available.
            Weights beyond it stay where they are, often in a mapped file.
        pack: Pins bfloat16 and float32 weights in packed form, which crosses the link sooner.
    """
    import torch

    from tensorlift._offload.weights import components_of

    components = components_of(model)
    gpu_bytes, host_bytes = _checked("gpu_bytes", gpu_bytes), _checked("host_bytes", host_bytes)
    if device is None:
        device = "cuda" if torch.cuda.is_available() else "cpu"
    opened: Any = device_for(f"<{type(model).__name__}>", "torch", device)
    if opened.kind == "host":
        return Offload(None, opened.name)
    if opened.kind != "gpu":
        raise ValueError(f"offload needs an NVIDIA GPU, or one of AMD or Intel, not {opened.name}")

    from tensorlift._offload import admission
    from tensorlift._offload.manager import Manager

    admission.check_movable(components)
    if admission.is_unfinished(components):
        Manager(components, opened, host_bytes).check(gpu_bytes)
        admission.finish(components, opened)
    manager = Manager(components, opened, host_bytes, PACKED if pack else None)
    manager.resize(gpu_bytes)
    return Offload(manager, opened.name, components)


class Offload:
    """What `offload` returns. As a context manager, it ends with `remove`.

    The model stays offloaded if this object is dropped.
    """

    def __init__(self, manager: "Manager | None", device: str, model: object = None) -> None:
        self._manager, self._device = manager, device
        self._model = model  # The manager holds its modules only weakly.
        self._removed = False

    @property
    def resident_bytes(self) -> int:
        """The size of the weights and buffers that stay on the GPU."""
        return self._manager.resident_bytes if self._manager else 0

    @property
    def streamed_bytes(self) -> int:
        """The size of the weights that are copied to the GPU for each use."""
        return self._manager.streamed_bytes if self._manager else 0

    @property
    def pinned_bytes(self) -> int:
        """The size of the weights that are in pinned host memory."""
        return self._manager.pinned_bytes if self._manager else 0

    def resize(self, gpu_bytes: int | None) -> None:
        """Changes the budget. 0 parks the model, which frees the GPU until the next `resize`."""
        gpu_bytes = _checked("gpu_bytes", gpu_bytes)
        if self._removed:
            raise RuntimeError("this Offload has been removed; call tensorlift.offload again")
        if self._manager:
            self._manager.resize(gpu_bytes)

    def remove(self) -> None:
        """Makes the model an ordinary CPU model again, with the parameters that it had."""
        if self._manager:
            self._manager.remove()
        self._manager, self._model, self._removed = None, None, True

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.remove()

    def __str__(self) -> str:
        if not self._manager:
            return "not offloaded: the model is on the CPU"
        pinned = f"{size(self.pinned_bytes)} pinned in host memory"
        if not self.resident_bytes and not self.streamed_bytes:
            return f"parked, with nothing on {self._device} and {pinned}"
        resident, streamed = size(self.resident_bytes), size(self.streamed_bytes)
        return f"{resident} resident on {self._device}, {streamed} streamed, {pinned}"

    def __repr__(self) -> str:
        return f"<Offload: {self}>"


def _checked(name: str, value: Any) -> int | None:
    if value is None:
        return None
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} takes a whole number of bytes, such as 8 << 30, not {value!r}")
    if value < 0:
        raise ValueError(f"{name} cannot be negative, and is {value:,}")
    return operator.index(value)
