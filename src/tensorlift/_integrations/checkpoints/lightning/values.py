"""The values of a Lightning checkpoint that a training state has no form for, such as a Namespace.

Each is stored as `{"tensorlift.kind": kind, "value": ...}`, made of what a state can hold. A file
only chooses among the kinds here, the enums that the program has defined, and the dataclasses that
it has allowed. Nothing that it names is imported or called.
"""

import copy
import dataclasses
import datetime
import enum
import io
import operator
import re
import sys
from argparse import Namespace
from collections import deque
from collections.abc import Callable, Iterator
from pathlib import PurePath
from types import SimpleNamespace
from typing import Any, NamedTuple

from tensorlift._frameworks import is_instance
from tensorlift._state.format import DICTS, MAX_DEPTH, KeyPath, spelled
from tensorlift._text import printable, quoted
from tensorlift.errors import FormatError, MismatchError

KIND = "tensorlift.kind"

_ATTRIBUTE_DICTS = ("lightning.fabric.utilities.data", "lightning_fabric.utilities.data")
_MAIN = ("__main__", "__mp_main__")
_INTERPOLATION = re.compile(r"(\\*)\$\{")


class _Kind(NamedTuple):
    take_apart: Callable[[Any], Any]
    make: Callable[[Any], Any]


def _with_attributes(kind: Any) -> _Kind:
    def make(attributes: dict[str, Any]) -> Any:
        vars(made := kind()).update(attributes)
        return made

    return _Kind(vars, make)


def _with_arguments(kind: Any, *names: str) -> _Kind:
    return _Kind(operator.attrgetter(*names), lambda arguments: kind(*arguments))


_SIMPLE: dict[type, _Kind] = {
    Namespace: _with_attributes(Namespace),
    SimpleNamespace: _with_attributes(SimpleNamespace),
    set: _Kind(list, set),
    frozenset: _Kind(list, frozenset),
    deque: _Kind(lambda it: (list(it), it.maxlen), lambda arguments: deque(*arguments)),
    complex: _with_arguments(complex, "real", "imag"),
    slice: _with_arguments(slice, "start", "stop", "step"),
    io.BytesIO: _Kind(io.BytesIO.getvalue, io.BytesIO),
    datetime.timedelta: _with_arguments(datetime.timedelta, "days", "seconds", "microseconds"),
    datetime.date: _Kind(datetime.date.isoformat, datetime.date.fromisoformat),
    datetime.datetime: _Kind(datetime.datetime.isoformat, datetime.datetime.fromisoformat),
}
_BY_NAME = {kind.__name__: it for kind, it in _SIMPLE.items()}


def encode(value: Any, location: str, path: KeyPath = ()) -> Any:
    """The value as a state that shares its tensors. Raises for whatever would not come back."""
    if len(path) > MAX_DEPTH:
        raise _refusal(location, path, "it is too deep, or contains itself", ValueError)
    kind = type(value)
    if _is_leaf(value):
        return value
    if kind in (list, tuple):
        return kind(encode(it, location, (*path, at)) for at, it in enumerate(value))
    if kind in DICTS.values() and KIND not in value and all(map(_is_plain_key, value)):
        stored = copy.copy(value)  # With the `_metadata` of a module's state.
        for key, it in value.items():
            stored[key] = encode(it, location, (*path, key))
        return stored
    if not (found := _take_apart(value)):
        name = value.__name__ if isinstance(value, type) else kind.__name__
        what = "the class" if isinstance(value, type) else "a value of type"
        raise _refusal(location, path, f"{what} {printable(name)} needs pickle", TypeError)
    try:
        return {KIND: found[0], "value": encode(found[1], location, path)}
    except RecursionError:
        raise _refusal(location, path, "it contains itself", ValueError) from None


def _is_leaf(value: Any) -> bool:
    if value is None or type(value) in (bool, int, float, bytes, range):
        return True
    if is_instance(value, "torch", "Tensor"):
        from tensorlift._state.tensors import is_subclass

        return not is_subclass(value)  # Lightning has no tensor to take its class from.
    return not isinstance(value, enum.Enum) and (
        isinstance(value, str | PurePath)
        or is_instance(value, "torch", "dtype", "device", "Size", "Generator")
        or is_instance(value, "numpy", "ndarray", "generic")
    )


def _is_plain_key(key: Any) -> bool:
    return all(map(_is_plain_key, key)) if type(key) is tuple else _is_leaf(key)


def _take_apart(value: Any) -> tuple[str, Any] | None:
    """Its kind, and what it is made of."""
    kind = type(value)
    if simple := _SIMPLE.get(kind):
        return kind.__name__, simple.take_apart(value)
    if kind in (dict, DICTS["ordered_dict"]):
        return kind.__name__, list(value.items())
    if kind.__name__ == "AttributeDict" and kind.__module__ in _ATTRIBUTE_DICTS:
        return kind.__name__, dict(value)
    if isinstance(value, enum.Enum):
        which = value.value if isinstance(value, enum.Flag) else value.name
        return "enum", (kind.__module__, kind.__qualname__, which)
    if omegaconf := sys.modules.get("omegaconf"):
        if isinstance(value, omegaconf.Container):
            # Resolved, as in Lightning's hparams.yaml: a part of a config may refer to the rest.
            return "config", omegaconf.OmegaConf.to_container(value, resolve=True)
        if value is omegaconf.DictConfig or value is _config_of:
            return "config class", None
    if dataclasses.is_dataclass(kind):
        fields = {it.name: getattr(value, it.name) for it in dataclasses.fields(kind)}
        return "dataclass", (kind.__module__, kind.__qualname__, getattr(value, "__dict__", fields))
    return None


def _refusal(location: str, path: KeyPath, cause: str, kind: type[Exception]) -> Exception:
    advice = "Turn it into numbers, strings, lists, dicts or tensors"
    if len(path) > 1 and str(path[0]).endswith("hyper_parameters"):
        advice = (
            f"Leave it out with save_hyperparameters(ignore=[{quoted(str(path[1]))}]), and pass "
            "it to load_from_checkpoint"
        )
    return kind(f"{printable(location)}: cannot save {spelled(path)}: {cause}. {advice}.")


def decode(stored: Any, location: str, place: Callable[[Any], Any]) -> Any:
    """The inverse of `encode`, in place. `place` gives each tensor its device."""
    if type(stored) in (list, tuple):
        return type(stored)(decode(it, location, place) for it in stored)
    if not isinstance(stored, dict):
        return place(stored) if is_instance(stored, "torch", "Tensor") else stored
    for key, it in stored.items():
        stored[key] = decode(it, location, place)
    if KIND not in stored:
        return stored
    try:
        return _make(stored[KIND], stored["value"])
    except MismatchError as error:
        raise MismatchError(f"{printable(location)}: {error}") from None
    except (TypeError, ValueError, KeyError, AttributeError, OverflowError) as error:
        kind, cause = quoted(str(stored[KIND])[:80]), printable(str(error)[:200])
        raise FormatError(f"{printable(location)}: cannot read its {kind}: {cause}.") from None


def _make(kind: str, value: Any) -> Any:
    match kind:
        case "dict":
            return dict(value)
        case "OrderedDict":
            return DICTS["ordered_dict"](value)
        case "AttributeDict":
            module = next(filter(None, map(sys.modules.get, _ATTRIBUTE_DICTS)), None)
            return module.AttributeDict(value) if module else value
        case "enum":
            return _member(*value)
        case "config":
            return _config_of(value)
        case "config class":
            return _config_of
        case "dataclass":
            return _instance(*value)
    if kind not in _BY_NAME:
        raise ValueError("that kind of value needs a newer tensorlift")
    return _BY_NAME[kind].make(value)


def _member(module: str, name: str, which: Any) -> Any:
    """`which` is its name, or the value of a combination of flags."""
    kind = _class_named(module, name, _subclasses(enum.Enum))
    if not kind:
        raise MismatchError(
            f"it holds a member of the enum {quoted(f'{module}.{name}')}, which this program has "
            "not defined. Import that before loading."
        )
    if issubclass(kind, enum.Flag):
        return kind(operator.index(which))
    if which not in kind.__members__:
        raise MismatchError(f"the enum {quoted(name)} has no member {quoted(which)} any more.")
    return kind.__members__[which]


def _instance(module: str, name: str, attributes: dict[str, Any]) -> Any:
    """Any class might act on its attributes, so it takes the consent that `torch.load` asks for."""
    import torch

    allowed = [it for it in torch.serialization.get_safe_globals() if isinstance(it, type)]
    if not (kind := _class_named(module, name, filter(dataclasses.is_dataclass, allowed))):
        raise MismatchError(
            f"it holds an instance of the dataclass {quoted(f'{module}.{name}')}. If you trust "
            "that class, pass it to torch.serialization.add_safe_globals before loading."
        )
    made = object.__new__(kind)
    for key, it in attributes.items():
        if key.startswith("__"):
            raise ValueError(f"{quoted(key)} is not a field")
        object.__setattr__(made, key, it)
    return made


def _class_named(module: str, name: str, classes: Iterator[Any]) -> Any:
    """The newest of that name. A script that is imported has another name than when it is run."""
    named = [it for it in classes if it.__qualname__ == name]
    if exact := [it for it in named if it.__module__ == module]:
        return exact[-1]
    moved = [it for it in named if module in _MAIN or it.__module__ in _MAIN]
    return moved[-1] if len({it.__module__ for it in moved}) == 1 else None


def _subclasses(kind: type) -> Iterator[type]:
    inner: type
    for inner in type.__subclasses__(kind):
        yield inner
        yield from _subclasses(inner)


def _config_of(content: Any) -> Any:
    from omegaconf import OmegaConf

    if not isinstance(content, dict | list):  # OmegaConf would parse a string as YAML.
        raise TypeError("it is neither a dict nor a list")
    return OmegaConf.create(_escaped(content))


def _escaped(content: Any) -> Any:
    """OmegaConf would call the resolver that a string such as "${oc.env:KEY}" names."""
    if isinstance(content, str) and not isinstance(content, enum.Enum):
        return _INTERPOLATION.sub(r"\1\1\\${", content)
    if isinstance(content, dict):
        return {key: _escaped(it) for key, it in content.items()}
    return [_escaped(it) for it in content] if isinstance(content, list | tuple) else content
