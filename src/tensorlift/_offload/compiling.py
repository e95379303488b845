"""Noticing that blocks of a model have been compiled since its budget was divided."""

import weakref
from collections.abc import Mapping

import torch

from tensorlift._offload.members import modules_of
from tensorlift._offload.scopes import compiled_attribute


class CompileWatch:
    """Looks at the first and the last module of each class, which is cheap enough for each pass."""

    def __init__(self, components: Mapping[str, torch.nn.Module]) -> None:
        places: dict[type, list[tuple[torch.nn.Module, str]]] = {}
        for _, parent in modules_of(components):
            for name, child in parent.named_children():
                places.setdefault(type(child), []).append((parent, name))
        samples = (it for found in places.values() for it in dict.fromkeys([found[0], found[-1]]))
        self._samples = [(weakref.ref(parent), name) for parent, name in samples]
        self._seen = self._look()

    @property
    def has_changed(self) -> bool:
        return self._look() != self._seen

    def _look(self) -> list[object]:
        parents = ((reference(), name) for reference, name in self._samples)
        children = (None if it is None else it._modules.get(name) for it, name in parents)
        return [None if it is None else compiled_attribute(it) for it in children]
