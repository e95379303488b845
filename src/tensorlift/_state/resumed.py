"""Where each resumed module's tensors stood in its state, for an optimizer that is loaded later."""

from collections.abc import Iterable, Mapping
from typing import Any

from torch.utils.weak import WeakIdKeyDictionary

from tensorlift._frameworks import Tensor

# It holds ids, since even a weak reference to a tensor would keep torch from swapping it.
_by_module: Any = WeakIdKeyDictionary()


def remember_places(module: Any, places: Mapping[str, Tensor]) -> None:
    _by_module[module] = {place: id(it) for place, it in places.items()}


def remembered_places(parameters: Iterable[Tensor]) -> dict[str, Tensor]:
    wanted = set(map(id, parameters))
    found: dict[str, Tensor] = {}
    for module, places in list(_by_module.items()):
        if not wanted.isdisjoint(places.values()):
            own = {id(it): it for it in module.parameters() if id(it) in wanted}
            found |= {place: own[it] for place, it in places.items() if it in own}
    return found
