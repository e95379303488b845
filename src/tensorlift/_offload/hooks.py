"""The hooks of an offloaded model. No weight's copy depends on them."""

import sys
from collections.abc import Callable, Collection, Iterator, Mapping
from functools import partial
from itertools import takewhile
from typing import Any, NoReturn

import torch

from tensorlift._frameworks.torch.plain import is_plain
from tensorlift._offload.calls import CANNOT_COPY
from tensorlift._offload.fixed import FixedTensors
from tensorlift._offload.members import has_subclass, inner_of, modules_of, rebuilt
from tensorlift._offload.stand_in import StandIn
from tensorlift._offload.weights import FUSED

_MEMORY_ADVICE = (
    " This model is offloaded: to leave more room for activations, pass a smaller gpu_bytes to "
    "tensorlift.offload, or call resize() on its result."
)


def add_pass_hooks(
    components: Mapping[str, torch.nn.Module],
    begin_pass: Callable[[torch.nn.Module], None],
    device_type: str,
    compiled: Collection[torch.nn.Module],
) -> Iterator[Any]:
    """A hook would break the graph of a `compiled` module, and stop a fused one's fast kernels."""
    hooks = _PassHooks(begin_pass, device_type)
    for root in components.values():
        # Calls such as `generate` and `decode` enter below the root, and peft skips two levels.
        children = [it for it in root.children() if it._modules]
        stacks = (it for it in root.modules() if _holds_blocks(it))
        for module in dict.fromkeys([root, *children, next(stacks, root)]):
            if not (isinstance(module, FUSED) or module in compiled):
                yield module.register_forward_pre_hook(hooks.before)
                yield module.register_forward_hook(hooks.after, always_call=True)


def add_state_hooks(
    components: Mapping[str, torch.nn.Module], fixed: FixedTensors
) -> Iterator[Any]:
    roots = list(components.values())
    for _, module in modules_of(components):
        if module._parameters or module._buffers or module in roots:
            hook = partial(_make_state_follow, fixed, module in roots)
            yield module._register_state_dict_hook(hook)  # type: ignore[no-untyped-call]


def _holds_blocks(module: torch.nn.Module) -> bool:
    return any(isinstance(it, torch.nn.ModuleList) for it in module.children())


class _PassHooks:
    def __init__(self, begin_pass: Callable[[torch.nn.Module], None], device_type: str) -> None:
        self._begin_pass, self._device_type = begin_pass, device_type

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def before(self, module: torch.nn.Module, _: object) -> None:
        self._begin_pass(module)
        if torch.is_autocast_enabled(self._device_type):
            # It would keep a cast copy of every weight. Leaving autocast undoes this.
            torch.set_autocast_cache_enabled(False)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def after(self, *_: Any) -> None:
        error = sys.exception()
        if isinstance(error, torch.cuda.OutOfMemoryError) and _MEMORY_ADVICE not in str(error):
            error.args = (f"{error}{_MEMORY_ADVICE}",)

    def __reduce__(self) -> NoReturn:
        raise TypeError(CANNOT_COPY)


def _make_state_follow(
    fixed: FixedTensors, is_root: bool, module: Any, state: dict[str, Any], prefix: str, _: Any
) -> None:
    """Whatever saves a state needs tensors with memory. `keep_vars` keeps the parameters."""
    # A root also serves the modules that have been added since, and have no hook.
    options = {"recurse": is_root, "remove_duplicate": False}
    members = dict([*module.named_parameters(**options), *module.named_buffers(**options)])
    names = list(members)
    if has_subclass(module):  # It has just saved its scales too.
        own = takewhile(lambda it: it.startswith(prefix), reversed(state))
        names = [it.removeprefix(prefix) for it in own]
    for name in names:
        value, member = state.get(prefix + name), members.get(name)
        if value is member or not isinstance(value, torch.Tensor):
            continue
        if isinstance(value, StandIn):
            state[prefix + name] = value.with_memory()
        elif any(isinstance(it, StandIn) for _, _, it in inner_of(value)):
            state[prefix + name] = rebuilt(value, _with_memory)
        elif is_plain(value):
            fixed.follow(value)


def _with_memory(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.with_memory() if isinstance(tensor, StandIn) else tensor
