"""The weights of a model that is to be offloaded: finding them, grouping them, and their bytes."""

import operator
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch

from tensorlift._frameworks import torch as adapter
from tensorlift._frameworks.torch import bytes_of
from tensorlift._frameworks.torch.moving import is_bytes, is_plain
from tensorlift._plan.batches import gpu_aligned
from tensorlift._text import quoted

# One kernel of these reads the weights of several of their children.
FUSED = (torch.nn.MultiheadAttention, torch.nn.TransformerEncoderLayer)
_VERSION = operator.attrgetter("_version")  # torch's count of the writes into a tensor.
_LOST_WRITE = (
    "a write into a parameter that was taken before offload(pack=True) had no effect, since that "
    "parameter was empty. Take it from the model again."
)


@contextmanager
def plain_mode() -> Iterator[None]:
    """Tensors that are made in it can be used in any mode, and count their writes."""
    with torch.inference_mode(False), torch.no_grad():
        yield


class Weight:
    """The memory of a parameter: always in host memory, and also on the GPU while resident."""

    def __init__(self, parameter: torch.Tensor, unit: int, offset: int) -> None:
        # It is empty while the bytes exist only in packed form. It counts its own writes, since
        # parameters that were cut from one tensor share their count.
        self.host_if_any = _alias(parameter)
        self.originals: list[torch.Tensor] = []  # The model's own parameters, views of `host`.
        self._counted = [self.host_if_any]
        self.add_original(parameter)
        self._unpack: Callable[[int], None] | None = None
        self._released_version = 0
        self.layout = torch.empty_strided(
            parameter.shape, parameter.stride(), dtype=parameter.dtype, device="meta"
        )
        self.nbytes = parameter.nbytes
        self.unit, self.offset = unit, offset
        self.on_gpu: torch.Tensor | None = None
        self._versions = (0, 0)  # Of both, when they last held the same values.

    def add_original(self, parameter: torch.Tensor) -> None:
        self.originals.append(parameter)
        if not parameter.is_inference():
            self._counted.append(parameter)

    @property
    def host(self) -> torch.Tensor:
        self.restore_host()
        return self.host_if_any

    @property
    def host_version(self) -> int:
        """Grows with each write into the host copy."""
        return sum(map(_VERSION, self._counted))

    def move_host(self, memory: Any) -> None:
        """Lets go of the host tensor, whose bytes now lie at `offset` of a buffer."""
        host = self.host
        flat = torch.frombuffer(memory, dtype=host.dtype, count=host.numel(), offset=self.offset)
        self._point_at(flat.as_strided(host.shape, host.stride()))

    def release_host(self, unpack: Callable[[int], None]) -> None:
        """Lets go of the host tensor until it is needed. `unpack` writes its bytes to an address.

        Memory that torch cannot resize stays. It is usually a mapped file, which costs nothing.
        """
        if self.host.untyped_storage().resizable():
            # In this order, since freeing is slow enough for a Ctrl-C to land in it.
            self._unpack, self._released_version = unpack, self.host_version
            self._point_at(self.host_if_any.new_empty(0))

    def restore_host(self) -> None:
        if not (unpack := self._unpack):
            return
        with plain_mode():
            host = adapter.open_device("cpu").empty_with_layout(self.layout)
            unpack(host.data_ptr())
            self._point_at(host)
        self._unpack = None
        if self.host_version != self._released_version:
            warnings.warn(_LOST_WRITE, RuntimeWarning, stacklevel=2)

    def _point_at(self, host: torch.Tensor) -> None:
        for tensor in (self.host_if_any, *self.originals):
            repoint(tensor, host)

    def make_resident(self, on_gpu: torch.Tensor) -> None:
        self.on_gpu = on_gpu
        self._versions = (self.host_version, on_gpu._version)

    def write_back(self, on_gpu: torch.Tensor) -> None:
        """Takes new bytes. Within a dispatch, torch would not count the write by itself."""
        bytes_of(self.host).copy_(on_gpu)
        torch.autograd.graph.increment_version(self.host)

    def reconcile(self, *, to_host: bool) -> None:
        """Carries a write into a resident weight over to its other copy."""
        if self.on_gpu is None:
            return
        host_changed = self.host_version != self._versions[0]
        # Where both have changed the GPU wins, since the host may have counted a neighbour's write.
        if (to_host or host_changed) and self.on_gpu._version != self._versions[1]:
            self.write_back(bytes_of(self.on_gpu))
        elif host_changed and not to_host:
            bytes_of(self.on_gpu).copy_(bytes_of(self.host))
        else:
            return
        self.make_resident(self.on_gpu)


@dataclass(eq=False)
class Unit:
    """Weights that are copied together, each at its `offset` of `nbytes`."""

    component: str  # Of a pipeline.
    path: str  # Of the module.
    weights: list[Weight] = field(default_factory=list)
    nbytes: int = 0

    @property
    def weight_bytes(self) -> int:
        return sum(weight.nbytes for weight in self.weights)

    def pieces(self, memory: torch.Tensor) -> list[torch.Tensor]:
        return [memory[it.offset : it.offset + it.nbytes] for it in self.weights]


def components_of(model: Any) -> dict[str, torch.nn.Module]:
    """A module itself, with no name, or those of a diffusers pipeline."""
    if isinstance(model, torch.nn.Module):
        return {"": model}
    components = getattr(model, "components", None)
    if not isinstance(components, Mapping):
        raise TypeError(
            f"offload takes a module or a diffusers pipeline, not {type(model).__name__}"
        )
    return {name: it for name, it in components.items() if isinstance(it, torch.nn.Module)}


def check_movable(components: Mapping[str, torch.nn.Module]) -> None:
    for name, root in components.items():
        for module in root.modules():
            hooks = getattr(getattr(module, "_diffusers_hook", None), "hooks", ())
            if hasattr(module, "_hf_hook") or "group_offloading" in hooks:
                raise ValueError(
                    "cannot offload a model that accelerate or diffusers already places or "
                    "offloads. Load it without a device_map, and enable no other offloading."
                )
        for path, tensor in (*root.named_parameters(name), *root.named_buffers(name)):
            if problem := _problem(tensor):
                raise ValueError(f"cannot offload tensor {quoted(path)}: {problem}")


def _problem(tensor: torch.Tensor) -> str | None:
    if getattr(tensor, "is_offloaded", False):
        return "it is already offloaded. Call resize() or remove() on that Offload."
    if tensor.is_meta:
        return "it is on the meta device, and holds no data. Load the weights first."
    if not is_plain(tensor):
        return f"this {type(tensor).__name__} is a tensor subclass, sparse or quantised."
    if (device := adapter.device_of(tensor)).kind != "host":
        return f"it is on {device.name}. Move the model to the CPU first."
    return None


def find_units(components: Mapping[str, torch.nn.Module]) -> list[Unit]:
    """One for each module that has parameters of its own. Tied ones go with their first module."""
    units: list[Unit] = []
    by_view: dict[object, Weight] = {}
    for name, root in components.items():
        for path, module in root.named_modules():
            if isinstance(module, torch.nn.RNNBase):  # cuDNN lays these weights out itself.
                continue
            unit = Unit(name, path)
            for it in module.parameters(recurse=isinstance(module, FUSED)):
                view = (it.data_ptr(), it.dtype, it.shape, it.stride())
                if view in by_view:
                    by_view[view].add_original(it)
                elif it.nbytes and is_bytes(it):
                    by_view[view] = weight = Weight(it, len(units), unit.nbytes)
                    unit.weights.append(weight)
                    unit.nbytes += gpu_aligned(weight.nbytes)
            if unit.weights:
                units.append(unit)
    return units


def empty_bytes(device: adapter.TorchDevice, nbytes: int) -> torch.Tensor:
    return device.empty_like(torch.empty(nbytes, dtype=torch.uint8, device="meta"))


def repoint(tensor: torch.Tensor, data: torch.Tensor) -> None:
    """Gives a tensor other memory. It stays the same object, so ties and references hold."""
    with torch.inference_mode(tensor.is_inference()):
        torch.Tensor.data.__set__(tensor, _alias(data))  # type: ignore[attr-defined]


def _alias(tensor: torch.Tensor) -> torch.Tensor:
    """The same memory. Unlike a view, it is an inference tensor only if made in that mode."""
    alias = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
    layout = (tensor.storage_offset(), tensor.shape, tensor.stride())
    return alias.set_(tensor.untyped_storage(), *layout)
