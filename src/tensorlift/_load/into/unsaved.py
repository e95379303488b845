"""The tensors of a module on the meta device that no checkpoint fills, such as rotary tables."""

from collections.abc import Callable, Iterable
from typing import Any, TypeAlias

from tensorlift._frameworks import Tensor
from tensorlift._load.into.target import Target
from tensorlift._text import listed

DeviceOf: TypeAlias = Callable[[str], Any]  # The torch `Device` for a name of the target.


def unsaved(target: Target, place: DeviceOf, absent: Iterable[str] = ()) -> dict[str, Tensor]:
    """The unsaved tensors that must leave the meta device. `absent` adds saved names."""
    left = target.torch.unsaved_on_meta(target.module, target.state)
    left |= {name: target.state[name] for name in absent if target.state[name].is_meta}
    return {name: it for name, it in left.items() if place(name).kind != "meta"}


def computed(target: Target, left: dict[str, Tensor]) -> dict[str, Tensor]:
    """Host tensors, for those that the module can initialise. The module stays as it is."""
    if not left:
        return {}
    from tensorlift._load.into.torch.initial import values_by_reset

    # A parameter that `state_dict` leaves out was trained, and would get random values.
    buffers = set(map(id, target.module.buffers()))
    known = (it for name, it in left.items() if id(it) in buffers or name in target.state)
    wanted = list(filter(target.torch.is_plain_meta, known))
    values: dict[int, Tensor] = {}
    for model in target.models.values():
        values |= model.compute(wanted)
    rest = [it for it in wanted if id(it) in buffers and id(it) not in values]
    values |= values_by_reset(target.module, rest)
    return {name: values[id(it)] for name, it in left.items() if id(it) in values}


def give(
    target: Target, left: dict[str, Tensor], values: dict[str, Tensor], place: DeviceOf
) -> None:
    if values:
        placed = {name: place(name).empty_like(left[name]).copy_(it) for name, it in values.items()}
        in_place_of = target.torch.in_place_of
        target.exchange((left[name], in_place_of(left[name], it)) for name, it in placed.items())


def refusal(names: list[str]) -> list[str]:
    """Some of torch's operations take a tensor on the meta device, and return garbage."""
    if not names:
        return []
    return [
        f"No checkpoint fills {listed(names)}, so the model would run with that on the meta "
        "device. Give it its values before the load, or build the model under accelerate's "
        "init_empty_weights()."
    ]
