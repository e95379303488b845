"""Letting a module's load hooks rename and convert tensors, without letting the module copy any."""

from collections import UserDict
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from tensorlift._frameworks.device import UnsupportedError
from tensorlift._frameworks.sources import Converted, Source, Stored


class _HooksDoneError(Exception):
    """Stops `_load_from_state_dict` where it would begin to copy."""


class _LazyState(UserDict[str, Any]):
    """A state dict that reads a tensor only when a hook asks for its value."""

    def __init__(self, sources: Mapping[str, Source], stored: Stored) -> None:
        super().__init__(sources)
        self._stored = stored

    def __getitem__(self, name: str) -> Any:
        value = self.data[name]
        if isinstance(value, str):
            self.data[name] = self._stored.read(value)
        elif isinstance(value, Converted):
            self.data[name] = value.compute()[value.key]
        return self.data[name]


def hooked_modules(root: torch.nn.Module) -> Iterator[tuple[str, torch.nn.Module]]:
    """With their paths, in the order in which `load_state_dict` visits them."""
    plain = torch.nn.Module._load_from_state_dict
    for path, module in root.named_modules(remove_duplicate=False):
        # These two wrappers' hooks only undo what their own `state_dict` did to the names.
        if module._modules.keys() & {"_checkpoint_wrapped_module", "_fsdp_wrapped_module"}:
            continue
        if module._load_state_dict_pre_hooks or type(module)._load_from_state_dict is not plain:
            yield path, module


def run_hooks(
    module: torch.nn.Module, prefix: str, sources: Mapping[str, Source], stored: Stored
) -> dict[str, Source]:
    """What the module would go on to copy. Raises UnsupportedError where a hook objects."""
    state = _LazyState(sources, stored)
    missing: list[str] = []
    unexpected: list[str] = []
    errors: list[str] = []

    def stop(final: Any, *_: Any) -> None:
        # An override may have passed on another mapping than the one it was given.
        state.data = dict(final.data if isinstance(final, _LazyState) else final)
        raise _HooksDoneError

    last_hook = module._register_load_state_dict_pre_hook(stop)  # type: ignore[no-untyped-call]
    try:
        with torch.no_grad():
            module._load_from_state_dict(state, prefix, {}, True, missing, unexpected, errors)
    except _HooksDoneError:
        pass
    except (AssertionError, LookupError, RuntimeError, ValueError) as error:
        raise UnsupportedError(f"{type(error).__name__}: {error}") from error
    else:
        _note_own_copying(module, prefix, state, missing, unexpected)
    finally:
        last_hook.remove()
    if errors:
        raise UnsupportedError(" ".join(errors))
    return {name: _as_source(name, value) for name, value in state.data.items()}


def _note_own_copying(
    module: torch.nn.Module,
    prefix: str,
    state: _LazyState,
    missing: list[str],
    unexpected: list[str],
) -> None:
    """An override that never calls torch's method has filled the module's own tensors itself."""
    for name, value in list(state.data.items()):
        is_own = name.removeprefix(prefix).partition(".")[0] not in module._modules
        if is_own and torch.is_tensor(value) and name not in unexpected:
            del state[name]
    for name, tensor in module.state_dict(prefix=prefix).items():
        if "." not in name.removeprefix(prefix) and name not in missing and not tensor.is_meta:
            state.data.setdefault(name, tensor)


def _as_source(name: str, value: Any) -> Source:
    if isinstance(value, str | Converted):
        return value
    if not torch.is_tensor(value):
        raise UnsupportedError(f"it gives a {type(value).__name__} for {name!r}")
    return Converted(tuple(value.shape), lambda: {name: value}, name)
