"""The weights of a model that is to be offloaded: finding them, grouping them, and their bytes."""

import operator
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from tensorlift._frameworks import torch as adapter
from tensorlift._frameworks.torch import addresses_of, bytes_of
from tensorlift._frameworks.torch.plain import is_bytes
from tensorlift._offload.fingerprint import fingerprint, is_unchanged
from tensorlift._offload.home import Home, as_plain, layout_of, plain_mode, repoint, tensor_over
from tensorlift._offload.members import attached_to, inner_of
from tensorlift._plan.batches import gpu_aligned

# One kernel of these reads the weights of several of their children.
FUSED = (torch.nn.MultiheadAttention, torch.nn.TransformerEncoderLayer)
# An attached tensor up to this size stays on the GPU. Many layers may share such a table.
_TABLE_BYTES = 4096
_VERSION = operator.attrgetter("_version")  # torch's count of the writes into a tensor.
_LOST_WRITE = (
    "a write into a parameter that was taken before offload(pack=True) had no effect, since that "
    "parameter was empty. Take it from the model again."
)


class Weight:
    """The memory of a parameter, or of one of the tensors that a quantised parameter consists of.

    Its home is on the GPU while it is resident, and else on the host. Every write goes to the
    home. The host copy of a resident weight is brought up to date when the weight leaves the GPU,
    if its fingerprint has changed.
    """

    def __init__(self, parameter: torch.Tensor, unit: int, offset: int) -> None:
        self.layout = torch.empty_strided(
            parameter.shape, parameter.stride(), dtype=parameter.dtype, device="meta"
        )
        self.nbytes = parameter.nbytes
        self.unit, self.offset = unit, offset
        # Flat bytes, or none while they exist only in packed form.
        self._host = bytes_of(tensor_over(parameter.untyped_storage(), parameter))
        self._unpack: Callable[[int], None] | None = None
        self.home = Home(self._host)
        self.is_resident = False
        self.was_lent = False  # Whether its host memory was lent since this was last cleared.
        # Of the host copy, as it was at `_fingerprinted_version`.
        self._fingerprint: torch.Tensor | None = None
        self.originals: list[torch.Tensor] = []  # The model's own parameters, on the host.
        self._counted: list[torch.Tensor] = []
        self._writes = 0  # Counts our own writes into the host copy.
        self._fingerprinted_version = self._released_version = 0

    def add_original(self, parameter: torch.Tensor) -> None:
        if any(it is parameter for it in self.originals):
            return
        self.originals.append(parameter)
        if not parameter.is_inference():
            # This shares its count of writes, which a subclass would be slow to report.
            counter = as_plain(parameter)
            counter.data = torch.empty(0, device="cpu")
            self._counted.append(counter)

    @property
    def host(self) -> torch.Tensor:
        """Flat bytes."""
        self.restore_host()
        return self._host

    @property
    def host_version(self) -> int:
        """Grows with each write into the host copy, but for those through a lent tensor."""
        return self._writes + sum(map(_VERSION, self._counted))

    @property
    def is_plain_on_host(self) -> bool:
        """Whether `host` exists without being unpacked."""
        return self._unpack is None

    @property
    def is_lent_on_host(self) -> bool:
        """Whether its bytes may change at any time, so that no copy of them can be trusted."""
        return not self.is_resident and self.home.is_lent

    @property
    def is_held_on_host(self) -> bool:
        """Whether it must stay in the host memory that it has now."""
        return not self.is_resident and self.home.is_held

    def part_of(self, unit_memory: torch.Tensor) -> torch.Tensor:
        return unit_memory[self.offset : self.offset + self.nbytes]

    def lend(self, layout: torch.Tensor) -> torch.Tensor:
        """A view of its home, for anyone to keep and to write to."""
        if not self.is_resident:
            self._lend_host()
        return self.home.lend(layout)

    def move_host(self, memory: Any) -> None:
        """Lets go of the host copy, whose bytes now lie at `offset` of a buffer."""
        self._move_host(
            torch.frombuffer(memory, dtype=torch.uint8, count=self.nbytes, offset=self.offset)
        )

    def copy_host(self) -> None:
        """Gives it host memory of its own."""
        self._move_host(self.host.clone())

    def release_host(self, unpack: Callable[[int], None]) -> None:
        """Lets go of the host copy until it is needed. `unpack` writes its bytes to an address.

        Memory that torch cannot resize stays. It is usually a mapped file, which costs nothing.
        """
        if self.host.untyped_storage().resizable() and not self.is_lent_on_host:
            # In this order, since freeing is slow enough for a Ctrl-C to land in it.
            self._unpack, self._released_version = unpack, self.host_version
            self._move_host(self._host.new_empty(0))

    def restore_host(self) -> None:
        """Makes the host copy exist, with the model's own parameters pointing at it."""
        if not self.is_resident and self.home.memory is not self._host:
            self._point_at(self.home.memory)  # `share_memory_` has moved it.
        if not (unpack := self._unpack):
            return
        with plain_mode():
            host = empty_bytes(adapter.open_device("cpu"), self.nbytes)
            unpack(host.data_ptr())
            self._move_host(host)
        self._unpack = None
        if self.host_version != self._released_version:
            warnings.warn(_LOST_WRITE, RuntimeWarning, stacklevel=2)

    def make_resident(self, on_gpu: torch.Tensor) -> None:
        """Takes a copy of its bytes as its home."""
        # Models that take turns come back unchanged, and need not pay for it again.
        if self._fingerprint is None or self.host_version != self._fingerprinted_version:
            self._take_fingerprint(on_gpu)
        self.home.move(on_gpu)
        self.is_resident = True

    def evict(self) -> None:
        """Makes the host its home. No kernel may still be writing to it."""
        self._update_host()
        if self.home.is_lent:
            self._lend_host()
        self.home.abandon(self._host)
        self.is_resident = False

    def write_back(self, on_gpu: torch.Tensor) -> None:
        """Gives the host copy new bytes."""
        self.host.copy_(on_gpu)
        self._writes += 1

    def catch_up(self) -> None:
        """Carries a write through a parameter of before `offload` over to a resident weight."""
        if not self.is_resident or self.host_version == self._fingerprinted_version:
            return
        # Where both have changed the GPU wins, since the host may have counted a neighbour's write.
        self._update_host()
        self._take_fingerprint(self.home.memory.copy_(self.host))

    def _take_fingerprint(self, on_gpu: torch.Tensor) -> None:
        self._fingerprint, self._fingerprinted_version = fingerprint(on_gpu), self.host_version

    def _lend_host(self) -> None:
        self.restore_host()
        self.was_lent, self._fingerprint = True, None

    def _update_host(self) -> None:
        if not is_unchanged(self.home.memory, self._fingerprint):
            self.write_back(self.home.memory)

    def _move_host(self, host: torch.Tensor) -> None:
        if not self.is_resident:
            self.home.move(host)
        self._point_at(host)

    def _point_at(self, host: torch.Tensor) -> None:
        self._host, layout = host, self.layout
        with plain_mode():
            values = host.view(layout.dtype)
            if len(host):
                values = values.as_strided(layout.shape, layout.stride())
        for original in self.originals:
            repoint(original, host.untyped_storage(), values)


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

    @property
    def is_lent_on_host(self) -> bool:
        return any(weight.is_lent_on_host for weight in self.weights)

    @property
    def host_versions(self) -> list[int]:
        return [weight.host_version for weight in self.weights]

    def pieces(self, memory: torch.Tensor) -> list[torch.Tensor]:
        return [it.part_of(memory) for it in self.weights]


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


def find_units(
    components: Mapping[str, torch.nn.Module], staying: Sequence[torch.Tensor]
) -> list[Unit]:
    """One for each module that has weights of its own. Tied ones go with their first module."""
    units: list[Unit] = []
    by_view: dict[object, Weight] = {}
    left_out = set(map(id, staying))
    for name, root in components.items():
        for path, module in root.named_modules():
            if isinstance(module, torch.nn.RNNBase):  # cuDNN lays these weights out itself.
                continue
            unit = Unit(name, path)
            for it in _candidates(module):
                plain = as_plain(it)
                if id(it) in left_out or not (plain.nbytes and is_bytes(plain)):
                    continue
                view = plain.data_ptr(), layout_of(plain)
                if view not in by_view:
                    by_view[view] = Weight(plain, len(units), unit.nbytes)
                    unit.weights.append(by_view[view])
                    unit.nbytes += gpu_aligned(plain.nbytes)
                by_view[view].add_original(it)
            if unit.weights:
                units.append(unit)
    return units


def _candidates(module: torch.nn.Module) -> Iterator[torch.Tensor]:
    for parameter in module.parameters(recurse=isinstance(module, FUSED)):
        yield from [it for _, _, it in inner_of(parameter)] or [parameter]
    for _, _, it in attached_to(module):
        is_alias = any(it.data_ptr() == own.data_ptr() for own in module.parameters(recurse=False))
        if it.nbytes > _TABLE_BYTES or is_alias:
            yield it


def separate(weights: Sequence[Weight]) -> None:
    """Gives overlapping weights their own memory, as a move to the GPU would."""
    end = 0
    for weight in sorted(weights, key=lambda it: it.host.data_ptr()):
        if (addresses := addresses_of(weight.host)).start < end:
            weight.copy_host()
        else:
            end = addresses.stop


def empty_bytes(device: adapter.TorchDevice, nbytes: int) -> torch.Tensor:
    return device.empty_like(torch.empty(nbytes, dtype=torch.uint8, device="meta"))
