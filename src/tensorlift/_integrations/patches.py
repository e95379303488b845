"""Patching other libraries in a way that can be undone."""

import inspect
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from types import ModuleType
from typing import Any, TypeVar

_Value = TypeVar("_Value")

_ABSENT = object()


class UnrecognisedError(Exception):
    """A library is not as its adapter expects. Adapters raise it before they change anything."""


class Patches:
    def __init__(self) -> None:
        # A program may keep a replacement, so each passes its call on once this is False.
        self.active = True
        self._attributes: list[tuple[Any, str, object, object]] = []
        self._rebound: list[tuple[object, object]] = []

    def set(self, owner: Any, name: str, replacement: object) -> None:
        self._attributes.append((owner, name, vars(owner).get(name, _ABSENT), replacement))
        setattr(owner, name, replacement)

    def rebind(self, original: object, replacement: object) -> None:
        """Under every name that a module has for it, since most import it by name."""
        self._rebound.append((original, replacement))
        _swap(original, replacement)

    def leave_alone(self, package: str) -> None:
        for original, replacement in self._rebound:
            _swap(replacement, original, package)

    def undo(self) -> None:
        self.active = False
        for owner, name, original, replacement in reversed(self._attributes):
            if vars(owner).get(name) is replacement:
                delattr(owner, name) if original is _ABSENT else setattr(owner, name, original)
        for original, replacement in self._rebound:
            _swap(replacement, original)


def check_version(package: str, first: tuple[int, ...], end: tuple[int, ...]) -> None:
    text = str(getattr(sys.modules[package], "__version__", "unknown"))
    if not first <= tuple(map(int, re.findall("[0-9]+", text)[:3])) < end:
        span = " to before ".join(".".join(map(str, version)) for version in (first, end))
        raise UnrecognisedError(f"it is version {text}, and tensorlift knows {span}")


def patchable(owner: Any, name: str, *parameters: str) -> Callable[..., Any]:
    """The library's function of that name. Raises unless it starts with these parameters."""
    function = getattr(owner, name, None)
    if not callable(function):
        raise UnrecognisedError(f"it has no {name}")
    if (
        parameters
        and tuple(inspect.signature(function).parameters)[: len(parameters)] != parameters
    ):
        raise UnrecognisedError(f"its {name} takes other parameters")
    found: Callable[..., Any] = function
    return found


@contextmanager
def setting(variable: ContextVar[_Value], value: _Value) -> Iterator[None]:
    """How an outer patch tells an inner one, across the library's own calls."""
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


def _swap(old: object, new: object, package: str | None = None) -> None:
    for names in _namespaces(package):
        for name in [name for name, value in list(names.items()) if value is old]:
            names[name] = new


def _namespaces(package: str | None) -> Iterator[dict[str, Any]]:
    for name, module in list(sys.modules.items()):
        top = name.partition(".")[0]
        wanted = top == package if package else top != "tensorlift"
        if (
            wanted
            and issubclass(type(module), ModuleType)
            and not name.endswith("_safetensors_rust")
        ):
            # A lazy module would load itself if it were asked in the usual way.
            yield object.__getattribute__(module, "__dict__")
