"""Running the code that modules have of their own for a load, as `load_state_dict` would."""

import contextlib
import inspect
from collections import OrderedDict, UserDict
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch.nn.modules import Module, batchnorm, instancenorm
from torch.nn.modules.module import _IncompatibleKeys
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from tensorlift._frameworks.device import UnsupportedError
from tensorlift._frameworks.torch.dtensor import is_sharded, local_part, sharded_like
from tensorlift._load.into.origins import ConvertedTensor
from tensorlift._load.into.stored import StoredTensors
from tensorlift._plan.boxes import index_of
from tensorlift.errors import SafetensorError

# The last two only put up with older checkpoints.
_ONLY_COPYING = frozenset(
    kind._load_from_state_dict for kind in (Module, batchnorm._NormBase, instancenorm._InstanceNorm)
)


class Unread(NamedTuple):
    """An entry of a state dict whose value no hook has asked for."""

    source: str | ConvertedTensor

    def read(self, stored: StoredTensors) -> Any:
        it = self.source
        return stored.read(it) if isinstance(it, str) else it.compute()[it.key]


class HookResult(NamedTuple):
    entries: dict[str, Any]  # As the hooks left them.
    missing: list[str]
    unexpected: list[str]


class _LazyState(UserDict[str, Any]):
    """A state dict that reads a tensor only when a hook asks for its value."""

    def __init__(self, entries: Mapping[str, Any], stored: StoredTensors | None = None) -> None:
        self.data, self._stored = dict(entries), stored

    def __getitem__(self, name: str) -> Any:
        if isinstance(value := self.data[name], Unread):
            assert self._stored
            self.data[name] = value.read(self._stored)
        return self.data[name]

    def copy(self) -> "_LazyState":
        return _LazyState(self.data, self._stored)

    def __or__(self, other: Any) -> Any:
        return {**self, **other}

    def __ror__(self, other: Any) -> Any:
        return {**other, **self}


class Watching(TorchFunctionMode):
    """Tells of each argument of a torch call, before the call."""

    def __init__(self, tell: Callable[[Any], None]) -> None:
        super().__init__()
        self._tell = tell

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        for argument in tree_leaves((args, kwargs)):
            self._tell(argument)
        return func(*args, **(kwargs or {}))


def has_hooks(module: Module) -> bool:
    """Whether this module, as opposed to its children, runs code of its own in a load."""
    if module._load_state_dict_pre_hooks or module._load_state_dict_post_hooks:
        return bool(pre_hooks(module) or post_hooks(module)) or loads_itself(module)
    return loads_itself(module)


def pre_hooks(module: Module) -> list[Any]:
    return _of_the_model(module._load_state_dict_pre_hooks)


def post_hooks(module: Module) -> list[Any]:
    return _of_the_model(module._load_state_dict_post_hooks)


def loads_itself(module: Module) -> bool:
    """Whether it fills its own tensors, or takes more than those, in a way that only it knows."""
    method = getattr(module._load_from_state_dict, "__func__", None)
    return method not in _ONLY_COPYING or type(module).set_extra_state is not Module.set_extra_state


def loads_everything(root: Module) -> bool:
    return getattr(root.load_state_dict, "__func__", None) is not Module.load_state_dict


def run_pre_hooks(
    module: Module, prefix: str, entries: Mapping[str, Any], stored: StoredTensors
) -> HookResult:
    """Copies nothing. Like the next three, it raises UnsupportedError where a hook objects."""
    state = _LazyState(entries, stored)
    outcome = HookResult(state.data, [], [])
    with _objections() as errors:
        for hook in pre_hooks(module):
            hook(state, prefix, {}, True, outcome.missing, outcome.unexpected, errors)
    return outcome


def let_load_itself(
    module: Module, prefix: str, entries: Mapping[str, Any], stored: StoredTensors
) -> HookResult:
    """Runs its pre hooks too, and fills its own tensors, but not those of its children."""
    state: Any = _LazyState(entries, stored)
    outcome = HookResult(state.data, [], [])
    with _objections() as errors, _cutting_for_ranks([module]):
        module._load_from_state_dict(
            state, prefix, {}, True, outcome.missing, outcome.unexpected, errors
        )
    return outcome


def let_load_everything(
    root: Module, entries: Mapping[str, Any], stored: StoredTensors, strict: bool
) -> HookResult:
    state = OrderedDict(_LazyState(entries, stored).items())
    arguments = inspect.signature(root.load_state_dict).parameters.values()
    takes_strict = any(it.name == "strict" or it.kind is it.VAR_KEYWORD for it in arguments)
    options = {"strict": False} if takes_strict and not strict else {}
    with _objections(), _cutting_for_ranks(list(root.modules())):
        keys = root.load_state_dict(state, **options)
    missing, unexpected = (getattr(keys, it, ()) for it in _IncompatibleKeys._fields)
    return HookResult({}, list(missing), list(unexpected))


def run_post_hooks(module: Module, missing: list[str], unexpected: list[str]) -> None:
    """The hooks may edit the two lists."""
    with _objections():
        for hook in post_hooks(module):
            hook(module, _IncompatibleKeys(missing, unexpected))


def _of_the_model(hooks: Mapping[int, Any]) -> list[Any]:
    """FSDP's hooks and those of activation checkpointing keep their books, and change no value."""
    homes = (getattr(getattr(it, "hook", it), "__module__", None) or "" for it in hooks.values())
    pairs = zip(hooks.values(), homes, strict=True)
    return [hook for hook, home in pairs if not home.startswith("torch.distributed.")]


@contextlib.contextmanager
def _objections() -> Iterator[list[str]]:
    """A hook objects by raising, or by adding to this list."""
    errors: list[str] = []
    try:
        yield errors
    except SafetensorError:  # A read has failed, and not the hook.
        raise
    except (AssertionError, LookupError, RuntimeError, ValueError) as error:
        raise UnsupportedError(f"{type(error).__name__}: {error}") from error
    if errors:
        raise UnsupportedError(" ".join(errors))


@contextlib.contextmanager
def _cutting_for_ranks(modules: list[Module]) -> Iterator[None]:
    """The hooks see whole tensors, but torch copies only a DTensor into a DTensor."""

    def cut(module: Module, state: Any, prefix: str, *_: Any) -> None:
        for name, own in _sharded_members(module).items():
            whole = state.get(prefix + name)
            if torch.is_tensor(whole) and not is_sharded(whole) and whole.shape == own.shape:
                local, box = local_part(own)
                part = whole[index_of(box)].to(local) if local.numel() else local
                state[prefix + name] = sharded_like(own, part)

    with contextlib.ExitStack() as stack:
        for module in filter(_sharded_members, modules):
            add: Any = module._register_load_state_dict_pre_hook
            stack.enter_context(add(cut, with_module=True))
        yield


def _sharded_members(module: Module) -> dict[str, Any]:
    members = (*module._parameters.items(), *module._buffers.items())
    return {name: it for name, it in members if is_sharded(it)}
