"""Giving an optimizer its state past torch's `load_state_dict`, which would change it.

That method casts each tensor to its parameter's dtype, and rebuilds all else that can be iterated
over, which turns a string into the name of a generator. The optimizer's own hooks still run.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from tensorlift._state.values import items_of, mapped

_DEEPEST_WRAPPER = 4
_MOST_OPTIMIZERS = 64  # A longer list is something else, such as a data set.


@contextmanager
def keeping_state_uncast(target: Any) -> Iterator[None]:
    """Inside it, no optimizer that the target is or holds casts the state that it loads."""
    with ExitStack() as hooks:
        for optimizer in {id(it): it for it in optimizers_in(target)}.values():
            bypass = _Bypass()
            hooks.enter_context(optimizer.register_load_state_dict_pre_hook(bypass.take))
            hooks.enter_context(optimizer.register_load_state_dict_post_hook(bypass.give, True))
        yield


class _Bypass:
    def __init__(self) -> None:
        self._taken: dict[str, Any] = {}

    def take(self, optimizer: Any, state_dict: dict[str, Any]) -> dict[str, Any]:
        self._taken = state_dict
        return {**state_dict, "state": {}}

    def give(self, optimizer: Any) -> None:
        state = defaultdict[Any, Any](dict, self._taken["state"])
        for saved, group in zip(self._taken["param_groups"], optimizer.param_groups, strict=True):
            step_moves = bool(saved.get("fused") or saved.get("capturable"))
            for key, parameter in zip(saved["params"], group["params"], strict=True):
                if key in state:
                    state[parameter] = _moved(state.pop(key), parameter.device, step_moves)
        # This is where an optimizer brings the state of an older version up to date.
        optimizer.__setstate__({"state": state, "param_groups": optimizer.param_groups})


def _moved(value: Any, device: torch.device, step_moves: bool) -> Any:
    """The value on the device where torch would put it."""
    if isinstance(value, torch.Tensor):
        return value if value.device == device else value.to(device)
    if isinstance(value, dict):
        value = value.copy()
    return mapped(
        value,
        lambda key, it: it if key == "step" and not step_moves else _moved(it, device, step_moves),
    )


def optimizers_in(value: Any, depth: int = 0) -> Iterator[Any]:
    if isinstance(value, torch.nn.Module) or depth > _DEEPEST_WRAPPER:
        return
    inside: Mapping[Any, Any] = {}
    if hasattr(type(value), "load_state_dict"):
        inside = getattr(value, "__dict__", {})
    elif type(value) in (dict, list, tuple) and len(value) <= _MOST_OPTIMIZERS:
        inside = items_of(value)
    # A wrapper may be an Optimizer too, but one that torch has never set up.
    if (
        isinstance(value, torch.optim.Optimizer)
        and "_optimizer_load_state_dict_pre_hooks" in inside
    ):
        yield value
    for item in inside.values():
        yield from optimizers_in(item, depth + 1)
