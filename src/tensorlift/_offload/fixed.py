"""Buffers, and the parameters that are in no unit. They never stream, and stay plain tensors."""

import gc
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils.weak import WeakIdKeyDictionary

from tensorlift._frameworks import torch as adapter
from tensorlift._frameworks.torch.plain import is_plain
from tensorlift._offload.home import (
    forbid_writes,
    keep_address,
    layout_of,
    lies_in,
    references_to,
    repoint,
    storage_of,
    weak_storage,
)
from tensorlift._text import quoted


@dataclass
class _Group:
    """The model's tensors that lie in one storage."""

    name: str  # Of its first tensor.
    storage: StorageWeakRef
    device: adapter.TorchDevice
    # Each of the model's tensors, followed by the entries of state dicts that stand for it.
    members: list[list[torch.Tensor]] = field(default_factory=list)

    @property
    def tensors(self) -> list[torch.Tensor]:
        return [it for member in self.members for it in member]

    def move(self, device: adapter.TorchDevice) -> torch.UntypedStorage | None:
        """Returns the old storage, if anything else can still reach it."""
        self._layouts = [_layout(member[0]) for member in self.members]
        kept = storage_of(self.storage) if any(map(references_to, self.tensors)) else None
        for member in self.members:
            copy = device.empty_with_layout(torch.empty_like(member[0], device="meta"))
            _lead(member, copy.copy_(member[0]).untyped_storage(), copy)
        return storage_of(self.storage) if kept is None else kept

    def move_back(self, storage: torch.UntypedStorage) -> None:
        for member, layout in zip(self.members, self._layouts, strict=True):
            _lead(member, storage, layout)


class FixedTensors:
    """Moves them between the host and the GPU, and leaves no view behind that takes writes."""

    def __init__(self) -> None:
        self._entries: Any = WeakIdKeyDictionary()
        # The storages that were made here. A view of any other may be older than the offload.
        self._ours: set[StorageWeakRef] = set()

    def __reduce__(self) -> tuple[type, tuple[()]]:
        """A copy of a submodule copies its hooks, and shares none of these tensors."""
        return FixedTensors, ()

    def follow(self, entry: torch.Tensor) -> None:
        """Makes an entry of a state dict move with the tensor that it was taken from."""
        self._entries[entry] = None

    def park(self, tensors: Mapping[str, torch.Tensor]) -> None:
        """Moves them to the host. One of which somebody holds a view stays on the GPU."""
        for group in self._groups(tensors, host := adapter.open_device("cpu")):
            if (held := group.move(host)) is not None and group.device is not host:
                group.move_back(held)
            else:
                self._adopt(group)

    def place(
        self,
        tensors: Mapping[str, torch.Tensor],
        device: adapter.TorchDevice,
        lay_out: Callable[[], None] | None = None,
    ) -> None:
        """Moves every one. `lay_out` may move them again within the device."""
        groups = self._groups(tensors, device)
        for group in groups:
            if (held := group.move(device)) is not None and group.storage in self._ours:
                if device.kind == "gpu" and _is_exported(held, group):
                    group.move_back(held)
                    raise RuntimeError(
                        f"cannot move {quoted(group.name)} to the GPU while NumPy or DLPack shares "
                        "its memory. Delete what you took from it, or keep a copy instead."
                    )
                for tensor in group.tensors:
                    keep_address(tensor, held)
                forbid_writes(held)
            self._adopt(group)
        if groups and lay_out:
            lay_out()
            for group in groups:
                for tensor, *entries in group.members:
                    _lead(entries, tensor.untyped_storage(), tensor)
                self._adopt(group)

    def _adopt(self, group: _Group) -> None:
        self._ours.update(weak_storage(it[0]) for it in group.members)

    def _groups(
        self, tensors: Mapping[str, torch.Tensor], device: adapter.TorchDevice
    ) -> list[_Group]:
        """The groups that must move: to reach the device, or to leave older views behind."""
        self._ours = {it for it in self._ours if storage_of(it) is not None}
        entries: dict[object, list[torch.Tensor]] = {}
        for entry in list(self._entries):
            entries.setdefault(_view_of(entry), []).append(entry)
        groups: dict[StorageWeakRef, _Group] = {}
        for name, tensor in tensors.items():
            storage = weak_storage(tensor)
            group = groups.setdefault(storage, _Group(name, storage, adapter.device_of(tensor)))
            group.members.append([tensor, *entries.pop(_view_of(tensor), ())])
        return [
            it
            for it in groups.values()
            if it.device is not device or not (device.kind == "gpu" or it.storage in self._ours)
        ]


def _lead(tensors: list[torch.Tensor], storage: torch.UntypedStorage, layout: torch.Tensor) -> None:
    for tensor in tensors:
        repoint(tensor, storage, layout)


def _view_of(tensor: torch.Tensor) -> object:
    place = weak_storage(tensor), tensor.storage_offset()
    return place, layout_of(tensor)


def _layout(tensor: torch.Tensor) -> torch.Tensor:
    items = tensor.untyped_storage().nbytes() // tensor.itemsize
    flat = torch.empty(items, dtype=tensor.dtype, device="meta")
    return flat.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


def _is_exported(storage: torch.UntypedStorage, moved: _Group) -> bool:
    """Whether anything but Python's own tensors holds it. Only their writes can be forbidden."""
    if not storage.resizable():  # torch's mark on a storage that NumPy has seen.
        return True
    views = [it for it in gc.get_objects() if is_plain(it) and lies_in(it, moved.storage)]
    bases = Counter(id(it._base) for it in views)
    return not views or any(references_to(it) > bases[id(it)] for it in views + moved.tensors)
